"""Runs a third party's adapter as a backend."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernelcache import host
from kernelcache.adapters.tracing import Tracer
from kernelcache.errors import KernelCacheError, LoadError, SpecError
from kernelcache.plan import (
    Backend,
    Built,
    Context,
    InProcessAdapter,
    Inputs,
    Library,
    LibraryAdapter,
    Loaded,
    MemoryPlan,
    Plan,
    Request,
)
from kernelcache.sources import check_format
from kernelcache.spec import KernelSpec
from kernelcache.stamps import Stamps, Watch
from kernelcache.target import Target


def check_adapter(adapter: Any) -> LibraryAdapter | InProcessAdapter:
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
    checked: LibraryAdapter | InProcessAdapter = adapter
    return checked


def _stores(adapter: object) -> bool:
    return hasattr(adapter, "build") and hasattr(adapter, "load")


class External(Backend):
    def __init__(self, context: Context, adapter: Any) -> None:
        super().__init__(context)
        self._adapter = adapter

    def describe(self, kind: str) -> str:
        sort = "library" if _stores(self._adapter) else "in-process"
        return f"{sort} adapter {type(self._adapter).__module__}.{type(self._adapter).__name__}"

    def resolve(self, target: Target, watch: Watch) -> Target:
        if target.kind != "cuda":
            return target
        from kernelcache.adapters.cuda.device import Gpus

        return Gpus().resolve(target, watch)

    def plan(self, request: Request) -> Plan | MemoryPlan:
        spec, abi = _resolved(request), host.platform_abi()
        if "native" in request.target.archs or any("=native" in flag for flag in spec.flags):
            abi["cpu"] = host.cpu_identity()
        keyed: dict[str, Any] = {
            "label": request.label,
            "parts": request.parts(adapter="external"),
            "roots": request.roots(),
            "toolchain": self._identity(spec),
            "abi": abi,
            "compatible": {"libc": host.no_newer_than(abi["libc"])},
            "units": request.units,
        }
        if not _stores(self._adapter):
            return MemoryPlan(**keyed, compile=lambda: self._compile(request, spec))
        return Plan(
            **keyed, build=lambda folder: self._build(request, spec, folder), load=self._load
        )

    def _identity(self, spec: KernelSpec) -> dict[str, str]:
        identity = self._adapter.identity(spec)
        pairs = identity.items() if isinstance(identity, Mapping) else [(None,)]
        if all(isinstance(text, str) for pair in pairs for text in pair):
            return dict(identity)
        raise SpecError(f"{spec.backend}.identity() must map text to text, not {identity!r}")

    def _compile(self, request: Request, spec: KernelSpec) -> tuple[Loaded, Inputs]:
        tracer = Tracer(Stamps(), request.roots(), {}, request.units)
        return _loaded(self._adapter.compile(spec)), tracer.finish()

    def _build(self, request: Request, spec: KernelSpec, folder: Path) -> Built:
        roots = request.roots()
        tracer = Tracer(self.context.stamps, roots, {}, request.units, folder)
        library = self._adapter.build(spec, folder)
        if not isinstance(library, Library):
            raise SpecError(f"{spec.backend}.build() must return a Library, not {library!r}")
        for path in library.dependencies:
            tracer.reported(str(Path(path).absolute()), [(root, "") for root in roots])
        return Built(library, tracer.finish())

    def _load(self, library: Library) -> Loaded:
        try:
            return _loaded(self._adapter.load(library))
        except KernelCacheError:
            raise
        except Exception as error:
            raise LoadError(f"{self._adapter.name} cannot load {library.path}: {error}") from error


def _resolved(request: Request) -> KernelSpec:
    """The spec as the adapter sees it: with what is keyed in place of what was asked."""
    for unit in request.units:
        check_format(unit, set(), set())
    given = request.spec.sources
    sources = [
        item if unit.on_disk or unit.text == getattr(item, "text", item) else unit.text
        for item, unit in zip(given, request.units, strict=True)
    ]
    return request.spec.replace(
        source=sources if isinstance(request.spec.source, tuple) else sources[0],
        target=request.label.target,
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
