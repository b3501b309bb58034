"""The memory tier. It holds what this cache has loaded, and touches no file of the store."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from kernelcache.base.hashes import RequestId
from kernelcache.base.stamps import Stamps, Watch
from kernelcache.cache.action import Action
from kernelcache.module import Module
from kernelcache.spec import KernelSpec
from kernelcache.store.inputs import InputSet


@dataclass(eq=False, repr=False)
class Slot:
    """A loaded module, and just enough to tell whether it still fits. It is kept for ever."""

    module: Module
    toolchain: Mapping[str, str]
    abi: Mapping[str, str]
    device: int | None
    inputs: InputSet
    record_path: str | None
    used_ns: int = 0
    """When it last gave a hit that the store's order of use does not yet show."""


class Memory:
    def __init__(self) -> None:
        self._by_spec: dict[KernelSpec, tuple[Watch, Slot]] = {}
        self._by_request: dict[RequestId, list[Slot]] = {}
        self._used: list[Slot] = []

    def recall(self, spec: KernelSpec) -> Module | None:
        """The module of an equal spec, if no file behind it has a new stamp. Needs no plan."""
        known = self._by_spec.get(spec)
        if known is None or not known[0].holds():
            return None
        return self.use(known[1])

    def match(self, wanted: Action, stamps: Stamps, watch: Watch | None = None) -> Slot | None:
        """The module of an equal request, if its inputs still have the same content."""
        for slot in reversed(self._by_request.get(wanted.request, ())):
            same_tools = (slot.toolchain, slot.abi) == (wanted.toolchain, wanted.abi)
            same_tools &= slot.device == wanted.device
            if same_tools and not slot.inputs.first_change(wanted.roots, stamps.digest, watch):
                return slot
        return None

    def add(self, request: RequestId, slot: Slot) -> None:
        self._by_request.setdefault(request, []).append(slot)

    def shortcut(self, spec: KernelSpec, watch: Watch, slot: Slot) -> None:
        """Let `recall` answer for `spec` while `watch` holds."""
        if watch.reliable:
            self._by_spec[spec] = (watch, slot)

    def use(self, slot: Slot) -> Module:
        if not slot.used_ns and slot.record_path:
            self._used.append(slot)
        slot.used_ns = time.time_ns()
        return slot.module

    def take_uses(self) -> list[tuple[str, int]]:
        """The records that gave memory hits since the last call, and when."""
        slots, self._used = self._used, []
        uses = [(slot.record_path, slot.used_ns) for slot in slots if slot.record_path]
        for slot in slots:
            slot.used_ns = 0
        return uses

    def clear(self) -> None:
        self._by_spec.clear()
        self._by_request.clear()
