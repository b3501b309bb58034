"""From a spec to a plan: resolve the target and the backend, read the sources, run the hook."""

import os
from collections.abc import Iterable
from dataclasses import replace

from kernelcache.adapters import platforms, targets
from kernelcache.adapters.external import External, check_adapter
from kernelcache.adapters.interface import Adapter, Backend, Context, MemoryPlan, Plan, Request
from kernelcache.adapters.sources import Hook, apply_hook, read_units
from kernelcache.base.forks import KeyedLocks
from kernelcache.base.host import working_folder
from kernelcache.base.messages import suggest
from kernelcache.base.stamps import Watch
from kernelcache.cache.action import Label
from kernelcache.errors import SpecError, ToolchainError
from kernelcache.spec import KernelSpec

ENTRY_POINT_GROUP = "kernelcache.adapters"


class Planner:
    """Adapters passed as arguments beat built-in ones, which beat entry points."""

    def __init__(self, context: Context, adapters: Iterable[Adapter], hook: Hook | None) -> None:
        if hook is not None and not callable(hook):
            raise SpecError(f"hook must be a function of (source, target), not {hook!r}")
        self.context = context
        self.hook = hook
        self.given: dict[tuple[str, str], Adapter] = {}
        for adapter in map(check_adapter, adapters):
            if clash := self.given.keys() & _pairs(adapter).keys():
                raise SpecError(f"two adapters are named {adapter.name!r} for {min(clash)[0]}")
            self.given |= _pairs(adapter)
        self._published: dict[tuple[str, str], Adapter] | None = None
        self.broken: dict[str, Exception] = {}
        """Entry points that failed to load, by name."""
        self._backends: dict[tuple[str, str], Backend] = {}
        self._making = KeyedLocks()
        self._tools_are_stale = False

    def look_again(self) -> None:
        """Have the next request find its tools anew, by the variables as they are then."""
        self._tools_are_stale = True

    def plan(self, spec: KernelSpec, watch: Watch, kind: str = "kernel") -> Plan | MemoryPlan:
        return self.finish(self.request(spec, watch, kind))

    def request(self, spec: KernelSpec, watch: Watch, kind: str = "kernel") -> Request:
        """Read all that depends on the caller: its current device and folder, and the sources.

        `kind` is the label's, and not the target's.
        """
        if not isinstance(spec, KernelSpec):
            raise SpecError(f"expected a KernelSpec, not {type(spec).__name__}; wrap it in one")
        target = targets.parse(spec.target or targets.kind_by_suffix(spec))
        name = self._backend_name(target.kind, spec.backend.strip())
        backend = self.backend(target.kind, name)
        target = backend.platform.resolve(target, watch)
        whole = read_units(spec, next(iter(backend.platform.suffixes), ""), watch)
        units = [part for unit in whole for part in backend.split(unit)]
        label = Label(
            spec.name or ", ".join(spec.functions) or units[0].name, str(target), name, kind
        )
        return Request(spec, target, label, units, watch, working_folder())

    def finish(self, request: Request) -> Plan | MemoryPlan:
        label = request.label
        if self.hook is not None and label.kind == "kernel":
            request.watch.reliable = False  # The hook may answer differently next time.
            request.units = [apply_hook(self.hook, unit, label.target) for unit in request.units]
        return self.backend(request.target.kind, label.backend).plan(request)

    def backend(self, kind: str, name: str) -> Backend:
        if self._tools_are_stale:
            self.context = replace(self.context, environ={**os.environ, "PWD": working_folder()})
            self._backends, self._tools_are_stale = {}, False
        backends = self._backends
        if (pair := (kind, name)) not in backends:
            with self._making.hold(pair):
                if pair not in backends:
                    backends[pair] = self._make(pair)
        return backends[pair]

    def pairs(self) -> list[tuple[str, str]]:
        """Every (target kind, backend) on offer."""
        built_in = [(each.kind, name) for each in platforms.installed() for name in each.backends]
        return list(dict.fromkeys([*built_in, *self.given, *self._entry_points()]))

    def _make(self, pair: tuple[str, str]) -> Backend:
        platform, name = platforms.find(pair[0]), pair[1]
        if name in platform.backends and pair not in self.given:
            backend: Backend = platform.backend_class(name)(self.context, platform)
            return backend
        return External(self.context, platform, self.given.get(pair) or self._entry_points()[pair])

    def _backend_name(self, kind: str, asked: str) -> str:
        built_in = platforms.backends_of(kind)
        name = next(iter(built_in), "auto") if asked.lower() == "auto" else asked
        if name in built_in or (kind, name) in self.given:
            return name
        pairs = self.pairs()
        offered = [backend for target, backend in pairs if target == kind]
        matching = [backend for backend in offered if name.lower() in ("auto", backend.lower())]
        if len(matching) == 1:
            return matching[0]
        if name in self.broken:
            error = self.broken[name]
            raise ToolchainError(f"the adapter {name!r} failed to load: {error!r}") from error
        if not offered:
            meant = (each.kind for each in platforms.installed() if kind in each.mistaken_for)
            hint = suggest(next(meant, kind), {target for target, _ in pairs})
            raise SpecError(f"unknown target {kind!r}{hint} (such as {targets.examples()})")
        if matching:
            raise SpecError(
                f"target {kind!r} has no default backend; name one of: {', '.join(offered)}"
            )
        if fits := [target for target, backend in pairs if backend == name]:
            raise SpecError(
                f"backend {name!r} is for {', '.join(fits)}, not for target {kind!r}; "
                f"valid for {kind}: auto, {', '.join(offered)}"
            )
        raise SpecError(f"unknown backend {name!r} for {kind}{suggest(name, ['auto', *offered])}")

    def _entry_points(self) -> dict[tuple[str, str], Adapter]:
        """Loaded only when a name is not otherwise known, since the search takes tens of ms."""
        if self._published is None:
            from importlib.metadata import entry_points

            published: dict[tuple[str, str], Adapter] = {}
            for point in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda p: p.value):
                try:
                    found = point.load()
                    is_factory = isinstance(found, type) or not hasattr(found, "identity")
                    published |= _pairs(check_adapter(found() if is_factory else found))
                except Exception as error:  # noqa: BLE001 - raised when that adapter is asked for.
                    self.broken[point.name] = error
            self._published = published
        return self._published


def _pairs(adapter: Adapter) -> dict[tuple[str, str], Adapter]:
    return {(targets.parse(target).kind, adapter.name): adapter for target in adapter.targets}
