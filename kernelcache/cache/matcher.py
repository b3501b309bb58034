"""The second step of a look-up: which of a request's variants, if any, fits here and now."""

import re
from collections.abc import Callable, Mapping

from kernelcache.base.stamps import Notes, Stamps, Watch
from kernelcache.base.text import split_words
from kernelcache.cache.action import Action, Inputs
from kernelcache.cache.hit import NEW, Hit, Miss
from kernelcache.cache.packages import PackageLayer
from kernelcache.migrations import older_kernels
from kernelcache.migrations.weak_keys import weakness
from kernelcache.store.disk import RecordFile, Store
from kernelcache.store.files import Damaged
from kernelcache.store.inputs import InputSet
from kernelcache.store.records import LIBRARY, Blob, Record

HASH = r"[0-9a-f]{16,}"
# From the variant that came closest to fitting to the one that was furthest off.
_CLOSENESS = ("damaged", "untrusted", "input", "toolchain", "machine", "outdated", "new")
CAUSES = (*_CLOSENESS, "remote", "untracked")
"""Every category of a miss."""


def closest(misses: list[Miss]) -> Miss:
    return min(misses, key=lambda miss: _CLOSENESS.index(miss.category), default=NEW)


class Matcher:
    """Finds the variant in a store that fits an action, without a lock, a process or a write."""

    def __init__(
        self, notes: Notes, stamps: Stamps, objection: Callable[[Record], str | None]
    ) -> None:
        self._notes = notes
        self._objection = objection
        self._stamps = stamps
        self._system_sets: dict[Blob, InputSet] = {}
        self._systems_checked: set[tuple[object, ...]] = set()

    def find(self, store: Store, action: Action) -> Hit | Miss:
        variants = store.variants(action.request)
        if len(variants) > 1:  # One built for exactly this machine beats one that merely runs here.
            variants.sort(key=lambda file: file.record is None or file.record.abi != action.abi)
        misses = []
        for file in variants:
            found = self._examine(store, file, action)
            if isinstance(found, Hit):
                return found
            misses.append(found)
        return closest(misses)

    def _examine(self, store: Store, file: RecordFile, action: Action) -> Hit | Miss:
        if (record := file.record) is None:
            return Miss("damaged", f"damaged: {file.problem}")
        if record.key in action.passed_over:
            return NEW
        any_tools = takes_any_tools(store, action)
        if miss := mismatch(record, action, any_tools=any_tools):
            return miss
        if why := action.refused.get(record.files[LIBRARY].name):
            return Miss("machine", f"the stored binary cannot be used: {why}")
        if why := self._objection(record):
            return Miss("untrusted", f"the stored entry is not trusted: {why}")
        try:
            if action.missing_tool is None and (why := older_kernels.fault(record, store)):
                return Miss("toolchain", why)
            inputs = Inputs()
            if blob := record.inputs.get("user"):
                inputs.user = _read_inputs(store, blob)
                if change := inputs.user.first_change(action.roots, self._stamps.digest):
                    return Miss("input", change)
            if (blob := record.inputs.get("system")) and not any_tools:
                check = (blob, *action.roots.items())
                # Once per cache; but a build must not link an object from before an upgrade.
                if check not in self._systems_checked or action.label.kind == "step":
                    if change := self.system_change(store, blob, action.roots):
                        return Miss("toolchain", change)
                    self._systems_checked.add(check)
                if record.kind == "step":  # They become inputs of the build that it serves.
                    inputs.system = self._system_set(store, blob)
            for blob in record.files.values():
                store.check_blob(blob, self._stamps.digest)
        except Damaged as error:
            return Miss("damaged", f"damaged: {error}")
        return Hit(store, record, inputs)

    def system_change(self, store: Store, blob: Blob, roots: Mapping[str, str]) -> str | None:
        """What differs here from a list of system inputs, if anything does. Raises Damaged.

        The stamps behind a match are kept for the next process. They go by only those roots that
        the list names, so that kernels from other folders, and `run/prefetch.py`, share them.
        """
        if (named := self._notes.read("roots", blob.name)) is None:
            self._notes.write("roots", blob.name, named := list(self._system_set(store, blob).tree))
        name = repr((blob.name, [roots.get(root) for root in named]))
        if self._stamps.still_holds(name):
            store.check_blob(blob, self._stamps.digest)
            return None
        inputs, watch = self._system_set(store, blob), Watch()
        if not (change := inputs.first_change(roots, self._stamps.digest, watch)):
            self._stamps.save_watch(name, watch)
        return change

    def _system_set(self, store: Store, blob: Blob) -> InputSet:
        if blob not in self._system_sets:
            self._system_sets[blob] = _read_inputs(store, blob)
        return self._system_sets[blob]


def takes_any_tools(store: Store, action: Action) -> bool:
    """Whether an entry fits whatever compiler and system headers built it."""
    return bool(action.missing_tool) or (isinstance(store, PackageLayer) and not action.exact_tools)


def mismatch(record: Record, action: Action, *, any_tools: bool = False) -> Miss | None:
    """The miss, if the record alone shows that it is for another machine or from other tools."""
    if why := weakness(record):
        return Miss("outdated", why)
    if record.abi != action.abi:
        for name in sorted({*record.abi, *action.abi}):
            built, here = record.abi.get(name, ""), action.abi.get(name, "")
            if built != here and not (name in action.compatible and action.compatible[name](built)):
                return Miss(
                    "machine", f"built for another machine: {describe_change(name, built, here)}"
                )
    # What this very machine would build is a hit whatever stands in its way: it is for others.
    own = not action.missing_tool and (record.toolchain, record.abi) == (
        action.toolchain,
        action.abi,
    )
    if not own and (why := action.obstacle(record)):
        return Miss("machine", why)
    if not (any_tools or action.missing_tool) and record.toolchain != action.toolchain:
        if older_kernels.has_same_tools(record, action.toolchain):
            return None
        changes = [
            describe_change(name, built, here)
            for name in sorted({*record.toolchain, *action.toolchain})
            if (built := record.toolchain.get(name, "")) != (here := action.toolchain.get(name, ""))
        ]
        return Miss("toolchain", "; ".join(changes))
    return None


def describe_change(name: str, old: str, new: str) -> str:
    """Such as "flags: -O2 became -O3"."""
    if name == "recipe" and old and new:
        return f"another release of kernelcache built it (build recipe {old}, now {new})"
    if old and new and re.search(HASH, old) and re.search(HASH, new):
        return f"{name} changed"
    if not (old and new) and re.fullmatch(HASH, old or new):
        return f"{name} was {'removed' if old else 'added'}"
    old_words, new_words = split_words(old), split_words(new)
    gone = " ".join(word for word in old_words if word not in new_words)
    came = " ".join(word for word in new_words if word not in old_words)
    if gone and came:
        shared = old_words[0] + " " if name == "compiler" and old_words[0] == new_words[0] else ""
        return f"{name}: {shared}{gone} became {came}"
    if gone or came:
        return f"{name}: {gone} was removed" if gone else f"{name}: {came} was added"
    return f"{name}: {old} became {new}"


def _read_inputs(store: Store, blob: Blob) -> InputSet:
    try:
        return InputSet.decode(store.read_blob(blob))
    except ValueError as error:
        raise Damaged(f"blob {blob.name[:12]}: {error}") from None
