"""Whether this machine would load an entry, judged from its record with no spec at hand.

The user's own headers are not judged: only a spec says where they are.
"""

from dataclasses import replace

from kernelcache.adapters import machine, platforms, targets
from kernelcache.cache.action import Action, Label, Needs
from kernelcache.cache.matcher import mismatch
from kernelcache.errors import KernelCacheError
from kernelcache.manager import KernelCache
from kernelcache.store.files import Damaged
from kernelcache.store.inputs import InputSet
from kernelcache.store.records import Record

Verdict = tuple[bool | None, str]


class Fitter:
    def __init__(self, cache: KernelCache) -> None:
        self._cache = cache
        self._verdicts: dict[str, Verdict] = {}

    def judge(self, record: Record) -> Verdict:
        """True, False or None (unknown), and the reason for either of the last two."""
        system = record.inputs.get("system")
        alike = repr((record.target, record.backend, record.toolchain, record.abi, system))
        if alike not in self._verdicts:
            try:
                self._verdicts[alike] = self._judge(record)
            except KernelCacheError as error:
                self._verdicts[alike] = (False, str(error))
        return self._verdicts[alike]

    def _judge(self, record: Record) -> Verdict:
        here = machine.needs_like(record)
        abi = {name: here.abi[name] for name in record.abi}
        if why := _misfit(record, replace(here, abi=abi, toolchain=record.toolchain)):
            return False, why
        kind = record.target.partition(":")[0]
        unknown = f"{record.backend} decides when it is asked for"
        if record.backend not in platforms.find(kind).backends:
            return None, unknown
        backend = self._cache.planner.backend(kind, record.backend)
        target = targets.parse(record.target)
        if why := backend.platform.mismatch(target):
            return False, why.partition("; ")[0]
        if (needs := backend.needs(target)) is None:
            return None, unknown
        cpu = machine.this_machine("cpu") if "cpu" in record.abi else {}
        why = needs.obstacle(record) or _misfit(record, replace(needs, abi={**needs.abi, **cpu}))
        if not (why or needs.missing_tool):
            why = self._system_change(record, needs)
        return not why, why or ""

    def _system_change(self, record: Record, needs: Needs) -> str | None:
        builds = self._cache.builds
        if (blob := record.inputs.get("system")) is None:
            return None
        try:
            inputs = InputSet.decode(builds.store.read_blob(blob))
            change = inputs.first_change(needs.roots, builds.stamps.digest)
            builds.stamps.save()  # Or the first load would hash every header again.
            return change
        except (Damaged, ValueError) as error:
            return f"its list of inputs cannot be read: {error}"


def _misfit(record: Record, needs: Needs) -> str | None:
    label = Label(record.name, record.target, record.backend)
    miss = mismatch(record, Action(label=label, parts={}, **vars(needs)))
    return miss.reason if miss else None
