"""Runs a third party's adapter as a backend."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from kernelcache.adapters import machine
from kernelcache.adapters.interface import (
    Adapter,
    Backend,
    Context,
    Loaded,
    MemoryPlan,
    Plan,
    Request,
)
from kernelcache.adapters.platforms import Platform
from kernelcache.adapters.sources import check_format
from kernelcache.adapters.toolchain.input_recorder import InputRecorder
from kernelcache.adapters.toolchain.roots import Root
from kernelcache.base.hashes import join
from kernelcache.base.stamps import Stamps
from kernelcache.cache.action import Inputs, Library, Outputs
from kernelcache.errors import KernelCacheError, SpecError, ToolchainError, Unloadable
from kernelcache.spec import KernelSpec, Source


def check_adapter(adapter: Any) -> Adapter:
    if isinstance(adapter, type):
        raise SpecError(f"pass an instance of the adapter {adapter.__name__}, not the class")
    lacks = [name for name in ("name", "targets", "identity") if not hasattr(adapter, name)]
    if not (_stores(adapter) or hasattr(adapter, "compile")):
        lacks.append("either build and load, or compile")
    if lacks:
        raise SpecError(f"{type(adapter).__name__} is not an adapter: it lacks {', '.join(lacks)}")
    if not isinstance(adapter.name, str) or isinstance(adapter.targets, str):
        raise SpecError(
            f"{type(adapter).__name__} needs a name that is text, and targets such as ('cpu',)"
        )
    return cast(Adapter, adapter)


def _stores(adapter: object) -> bool:
    return hasattr(adapter, "build") and hasattr(adapter, "load")


class External(Backend):
    def __init__(self, context: Context, platform: Platform, adapter: Any) -> None:
        super().__init__(context, platform)
        self._adapter = adapter

    def describe(self) -> str:
        sort = "library" if _stores(self._adapter) else "in-process"
        return f"{sort} adapter {type(self._adapter).__module__}.{type(self._adapter).__name__}"

    def plan(self, request: Request) -> Plan | MemoryPlan:
        spec = _resolved(request, self.platform)
        native = "native" in request.target.archs or any("=native" in flag for flag in spec.flags)
        needs = machine.needs(native=native)
        roots, device = request.roots() | _flag_roots(request), request.target.device
        stores = _stores(self._adapter)
        try:
            needs.toolchain = self._identity(spec)
        except ToolchainError as error:
            if not stores:
                raise
            needs.missing_tool = error
        keyed = request.keyed(needs, roots, adapter="external")
        if stores:
            build = partial(self._build, request, spec, roots)
            return Plan(**keyed, device=device, build=build, load=partial(self._load, device))
        # An in-process adapter cannot say what it read, so its folders count as its toolchain.
        keyed["toolchain"] |= {"folders": join(list(roots.values()))}
        compile = partial(self._compile, request, spec, roots)
        return MemoryPlan(**keyed, device=device, compile=compile)

    def _identity(self, spec: KernelSpec) -> dict[str, str]:
        identity = self._adapter.identity(spec)
        pairs = identity.items() if isinstance(identity, Mapping) else [(None,)]
        if all(isinstance(text, str) for pair in pairs for text in pair):
            return dict(identity)
        raise SpecError(f"{spec.backend}.identity() must map text to text, not {identity!r}")

    def _compile(
        self, request: Request, spec: KernelSpec, roots: Mapping[str, str]
    ) -> tuple[Loaded, Inputs]:
        recorder = InputRecorder(Stamps(), roots, {})
        loaded = _loaded(self._adapter.compile(spec))
        return loaded, _inputs(recorder, request, roots, ())

    def _build(
        self, request: Request, spec: KernelSpec, roots: Mapping[str, str], folder: Path
    ) -> Outputs:
        recorder = InputRecorder(self.context.stamps, roots, {}, folder)
        library = self._adapter.build(spec, folder)
        if not isinstance(library, Library):
            raise SpecError(f"{spec.backend}.build() must return a Library, not {library!r}")
        return Outputs(library, _inputs(recorder, request, roots, library.dependencies))

    def _load(self, device: int | None, library: Library) -> Loaded:
        try:
            return _loaded(self._adapter.load(replace(library, device=device)))
        except KernelCacheError:
            raise
        except Exception as error:
            raise Unloadable(f"{self._adapter.name} cannot load {library.path}: {error}") from error


def _flag_roots(request: Request) -> dict[str, str]:
    """The folders that the flags name, if they read like a C compiler's."""
    try:
        return request.read_flags().roots
    except SpecError:
        return {}


def _inputs(
    recorder: InputRecorder,
    request: Request,
    roots: Mapping[str, str],
    dependencies: Iterable[Path],
) -> Inputs:
    """The reported files; and all of `include_dirs`, unless the adapter reports files in them."""
    search = [(root, "") for root in roots]
    read = {
        root
        for path in dependencies
        for root, _ in recorder.reported(os.path.join(request.cwd, path), search)
    }
    if not any(map(Root.INCLUDE.names, read)):
        for root in request.include_roots():
            recorder.note_folder((root, ""))
    on_disk = (unit for unit in request.units if unit.on_disk)
    return recorder.finish({f"{unit.folder}/{unit.name}": unit.text for unit in on_disk})


def _resolved(request: Request, platform: Platform) -> KernelSpec:
    """The spec as the adapter sees it: with what is keyed in place of what was asked."""
    for unit in request.units:
        check_format(unit, set(), set())
    given = request.spec.sources
    sources = [
        unit.text
        if isinstance(item, str)
        else item
        if unit.on_disk
        else Source(unit.name, unit.text, folder=unit.folder)
        for item, unit in zip(given, request.units, strict=True)
    ]
    target = request.target
    numbered = target.device is not None and not target.archs and not platform.backends
    return request.spec.replace(
        source=sources if isinstance(request.spec.source, tuple) else sources[0],
        target=f"{target.kind}:{target.device}" if numbered else request.label.target,
        backend=request.label.backend,
    )


def _loaded(native: Any) -> Loaded:
    def kernel(name: str) -> Any:
        if isinstance(native, Mapping):
            if name not in native:
                raise AttributeError(name)
            return native[name]
        return getattr(native, name)

    return Loaded(native, kernel)
