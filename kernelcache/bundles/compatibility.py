"""Whether this machine would load an entry, judged from its record with no spec at hand.

The user's own headers are not judged: only a spec says where they are.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from kernelcache.adapters import machine, platforms, targets
from kernelcache.cache.action import Action, Label, Needs
from kernelcache.cache.matcher import mismatch
from kernelcache.cache.packages import PackageLayer
from kernelcache.errors import KernelCacheError, ToolchainError
from kernelcache.integrations import surroundings
from kernelcache.manager import KernelCache
from kernelcache.migrations import older_kernels
from kernelcache.migrations.weak_keys import weakness
from kernelcache.store.disk import Store
from kernelcache.store.files import Damaged
from kernelcache.store.inputs import InputSet
from kernelcache.store.records import Record

Verdict = tuple[bool | None, str]


class Fitter:
    def __init__(self, cache: KernelCache) -> None:
        self._cache = cache
        self._verdicts: dict[str, Verdict] = {}

    def judge(
        self, record: Record, store: Store | None = None, *, thorough: bool = False
    ) -> Verdict:
        """True, False or None (unknown), and the reason for either of the last two.

        `store` holds the entry, if not the root. `thorough` may import frameworks, and ask the GPU.
        """
        if why := weakness(record):
            return False, why
        keyed = record.metadata.get("keyed", {}) if thorough else None
        abi = {name: fact for name, fact in record.abi.items() if name != "contents"}
        system = record.inputs.get("system")
        alike = repr((record.target, record.backend, record.toolchain, abi, keyed, system))
        alike += type(store).__name__ + (record.key if older_kernels.is_of_recipe_1(record) else "")
        if alike not in self._verdicts:
            try:
                self._verdicts[alike] = self._judge(
                    record, store or self._cache.builds.store, keyed
                )
            except KernelCacheError as error:
                self._verdicts[alike] = (False, str(error))
        return self._verdicts[alike]

    def _judge(self, record: Record, store: Store, keyed: dict[str, str] | None) -> Verdict:
        here = machine.needs_like(record)
        abi = {name: here.abi[name] for name in record.abi}
        if why := _misfit(record, replace(here, abi=abi, toolchain=record.toolchain)):
            return False, why
        kind = record.target.partition(":")[0]
        unknown = f"{record.backend} decides when it is asked for"
        if record.backend not in platforms.find(kind).backends:
            if keyed is not None:
                found = surroundings.values_here(keyed, self._cache)
                if changes := [*surroundings.differences(keyed, found), *_other_gpu(record)]:
                    return False, "; ".join(changes)
            return None, unknown
        backend = self._cache.planner.backend(kind, record.backend)
        target = targets.parse(record.target)
        if why := backend.platform.mismatch(target):
            return False, why.partition("; ")[0]
        if (needs := backend.needs(target)) is None:
            return None, unknown
        if isinstance(store, PackageLayer):
            needs = replace(needs, missing_tool=ToolchainError("it fits any compiler"))
        cpu = machine.this_machine("cpu") if "cpu" in record.abi else {}
        why = needs.obstacle(record) or _misfit(record, replace(needs, abi={**needs.abi, **cpu}))
        if not (why or needs.missing_tool):
            why = self._system_change(record, store, needs)
        return not why, why or ""

    def _system_change(self, record: Record, store: Store, needs: Needs) -> str | None:
        builds = self._cache.builds
        if (blob := record.inputs.get("system")) is None:
            return None
        try:
            inputs = InputSet.decode(store.read_blob(blob))
            change = inputs.first_change(needs.roots, builds.stamps.digest)
            builds.stamps.save()  # Or the first load would hash every header again.
            return change or older_kernels.fault(record, store)
        except (Damaged, ValueError) as error:
            return f"its list of inputs cannot be read: {error}"


def _other_gpu(record: Record) -> Iterator[str]:
    """A framework compiles for the very architecture that it finds."""
    kind, _, named = record.target.partition(":")
    built = set(re.findall(r"sm_\d+", named))
    if built and not built & (here := platforms.find(kind).architectures()):
        yield f"it is for {named}, and this machine has {', '.join(sorted(here)) or 'no GPU'}"


def _misfit(record: Record, needs: Needs) -> str | None:
    label = Label(record.name, record.target, record.backend)
    miss = mismatch(record, Action(label=label, parts={}, **vars(needs)))
    return miss.reason if miss else None
