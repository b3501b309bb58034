"""The three Metal backends.

`torch` compiles in the process. `metallib` and `tvm_ffi` store the same libraries, and differ in
what loads them. Each has entries of its own, so `on_miss="error"` may need both to be warmed.
"""

import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from kernelcache.adapters.interface import (
    Backend,
    Context,
    Loaded,
    MemoryPlan,
    Plan,
    Request,
)
from kernelcache.adapters.metal import device, torch_headers, torch_runtime
from kernelcache.adapters.metal.direct_runtime import Queue
from kernelcache.adapters.metal.formats import check_unit, file_fault
from kernelcache.adapters.metal.inliner import to_ascii
from kernelcache.adapters.metal.kernels import LoadedPart, Shaders, assemble, check_distinct
from kernelcache.adapters.metal.metallib import build_part
from kernelcache.adapters.metal.options import Options, choose_dialect, read_options
from kernelcache.adapters.metal.parts import split_unit, starts_source, title
from kernelcache.adapters.metal.signatures import Signature, read_signatures
from kernelcache.adapters.metal.xcrun import find_xcrun
from kernelcache.adapters.platforms import Platform, Target
from kernelcache.adapters.shared_library.recipe import Recipe
from kernelcache.adapters.sources import Unit
from kernelcache.adapters.steps import Step
from kernelcache.adapters.toolchain.compilers import Tool
from kernelcache.adapters.toolchain.input_recorder import InputRecorder
from kernelcache.adapters.toolchain.roots import Root
from kernelcache.base.forks import KeyedLocks, cached_property
from kernelcache.base.hashes import digest
from kernelcache.base.stamps import Stamps
from kernelcache.base.threads import in_parallel
from kernelcache.cache.action import Inputs, Library, Needs, Outputs
from kernelcache.errors import SpecError, ToolchainError, Unloadable

# It is a part of every stored request, so it must never change. Raise `_BUILD_VERSION` instead.
_RECIPE_VERSION = "1"
# Raise it with any change to how a build runs, or to the signatures that are stored with it. It is
# in the toolchain, so older entries are rebuilt where there is a compiler, and load where not.
_BUILD_VERSION = {"recipe": "2"}
# The parts of a request that make no difference to one metallib, or that its step restates.
_NOT_FOR_STEPS = ("backend", "functions", "source", "source_dirs", "declarations")
# Metal's compiler is clang and would read these; torch's cannot, and the three backends agree.
_HIDDEN_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "CCC_OVERRIDE_OPTIONS")


class _Metal(Backend):
    def split(self, unit: Unit) -> list[Unit]:
        return split_unit(unit)

    @cached_property
    def _torch_root(self) -> dict[str, str]:
        return torch_headers.find_root()


class Torch(_Metal):
    """Memory-only, so it uses none of the context's stamps, notes or steps."""

    def __init__(self, context: Context, platform: Platform) -> None:
        super().__init__(context, platform)
        self._stamps = Stamps()
        self._compiling = KeyedLocks()
        self._compiled: WeakValueDictionary[tuple[str, str, bytes | None], LoadedPart]
        self._compiled = WeakValueDictionary()

    def describe(self) -> str:
        return _describe_torch("compile_shader")

    def plan(self, request: Request) -> MemoryPlan:
        options = _checked_options(request)
        if refused := [*options.other, *options.flags.link]:
            raise SpecError(
                f"the torch backend for Metal cannot take the flags {shlex.join(refused)}, since "
                "torch.mps.compile_shader has none; remove them, or use backend='metallib'"
            )
        roots = _whole_sources(request).roots() | options.flags.roots | self._torch_root

        def compile() -> tuple[Loaded, Inputs]:
            recorder = InputRecorder(self._stamps, roots, {})
            texts = [
                torch_headers.inline_all(u, Root.SOURCE.at(n), options, recorder, roots)[0]
                for u, n in _numbered(request.units)
            ]
            inputs = recorder.finish()
            salt = request.spec.salt
            parts = [self._part(*pair, salt) for pair in zip(request.units, texts, strict=True)]
            check_distinct(part.signatures for part in parts)
            return assemble(parts, request.spec.functions), inputs

        return MemoryPlan(
            label=request.label,
            parts=_parts(request, options),
            roots=roots,
            units=request.units,
            compile=compile,
        )

    def _part(self, unit: Unit, text: str, salt: str) -> LoadedPart:
        """Shared with any live module that has the same part, so an edit recompiles one."""
        key = (digest({"text": text}), salt, unit.payload)
        with self._compiling.hold(key):
            if (part := self._compiled.get(key)) is None:
                if unit.payload is None:
                    shaders = torch_runtime.compile_source(to_ascii(text), unit)
                else:
                    shaders = torch_runtime.load_library(unit.payload)
                versions = torch_runtime.language_versions()
                part = self._compiled[key] = LoadedPart(shaders, read_signatures(text, versions))
            return part


class _Stored(_Metal):
    """Each part is a step, whose key does not say which backend asked for it."""

    def open(self, path: Path) -> Shaders:
        raise NotImplementedError

    def describe(self) -> str:
        return "{compiler}, SDK {SDK}".format_map(self._xcrun.identity)

    def needs(self, target: Target) -> Needs:
        try:
            return Needs(
                toolchain=self._xcrun.identity | _BUILD_VERSION,
                roots=self._xcrun.roots | self._torch_root,
            )
        except ToolchainError as error:
            return Needs(missing_tool=error)

    def plan(self, request: Request) -> Plan:
        options = _checked_options(request)
        dialect = choose_dialect(options.other, self.context.environ)
        whole = _whole_sources(request)
        parts = _parts(request, options) | dialect.parts() | {"recipe": _RECIPE_VERSION}
        compiles = any(unit.payload is None for unit in request.units)
        needs = self.needs(request.target) if compiles else Needs()
        roots, missing = {**whole.roots(), **options.flags.roots, **needs.roots}, needs.missing_tool

        def build(unit: Unit, source: int, folder: Path) -> Outputs:
            environ = {n: v for n, v in self.context.environ.items() if n not in _HIDDEN_VARIABLES}
            context = replace(self.context, environ=environ)
            recipe = Recipe(
                context, whole, plan, [] if unit.payload else [self._xcrun], options.flags
            )
            built = build_part(recipe, options, dialect, unit, source, folder)
            if not unit.payload and find_xcrun(self.context).identity != self._xcrun.identity:
                built.inputs.untracked = "Xcode changed while the program ran; start it again"
            return built

        steps = [
            Step(
                label=replace(request.label, name=title(unit), kind="step"),
                parts={name: value for name, value in parts.items() if name not in _NOT_FOR_STEPS}
                | _step_parts(unit, source),
                roots=roots,
                toolchain=needs.toolchain if unit.payload is None else {},
                missing_tool=missing if unit.payload is None else None,
                units=[unit],
                build=partial(build, unit, source),
            )
            for unit, source in _numbered(request.units)
        ]
        plan = Plan(
            label=request.label,
            parts=parts,
            roots=roots,
            toolchain=needs.toolchain,
            missing_tool=missing,
            units=request.units,
            build=partial(self._gather, steps),
            load=lambda library: self._load(library, request.spec.functions),
        )
        # What the other backend stored needs no compiler to become an entry of this one.
        stored = partial(self.context.steps.shared, build=False)
        if missing and not stored(plan) and all(map(stored, steps)):
            return replace(plan, missing_tool=None)
        return plan

    def _gather(self, steps: Sequence[Step], folder: Path) -> Outputs:
        """The first part is the entry's library, and the others are its extras."""
        parts = in_parallel([partial(self.context.steps.obtain, s, folder) for s in steps])
        libraries = [part.library for part in parts]
        check_distinct(_signatures(library.metadata) for library in libraries)
        built = Outputs(
            Library(
                libraries[0].path,
                extras={str(i): library.path for i, library in enumerate(libraries) if i},
                metadata={"kernels": [library.metadata for library in libraries]},
            ),
            commands=[command for part in parts for command in part.commands],
            log="".join(part.log for part in parts),
        )
        for part in parts:
            built.inputs.update(part.inputs)
        return built

    def _load(self, library: Library, functions: Sequence[str]) -> Loaded:
        parts = []
        for index, kernels in enumerate(library.metadata["kernels"]):
            path = library.extras[str(index)] if index else library.path
            if fault := file_fault(path):
                raise Unloadable(f"{path} is not a whole metallib: {fault}")
            parts.append(LoadedPart(self.open(path), _signatures(kernels)))
        return assemble(parts, functions)

    @cached_property
    def _xcrun(self) -> Tool:
        return find_xcrun(self.context)


class Metallib(_Stored):
    def open(self, path: Path) -> Shaders:
        return torch_runtime.load_library(path)

    def describe(self) -> str:
        return f"{super().describe()}; {_describe_torch('load_metallib')}"


class Direct(_Stored):
    def open(self, path: Path) -> Shaders:
        return self._queue.load_library(path)

    def describe(self) -> str:
        compiler = super().describe()
        if not all(name in sys.modules or find_spec(name) for name in device.MODULES):
            raise ToolchainError(f"PyObjC is not installed; {device.INSTALL}")
        return f"{compiler}; PyObjC"

    @cached_property
    def _queue(self) -> Queue:
        return Queue()


def _checked_options(request: Request) -> Options:
    for unit in request.units:
        check_unit(unit)
    return read_options(request)


def _numbered(units: Sequence[Unit]) -> Iterator[tuple[Unit, int]]:
    """Each part with the number of its source."""
    source = -1
    for unit in units:
        source += starts_source(unit)
        yield unit, source


def _whole_sources(request: Request) -> Request:
    """The request with one unit for each source, so that adding a kernel renumbers no root."""
    return replace(request, units=list(filter(starts_source, request.units)))


def _parts(request: Request, options: Options) -> dict[str, str]:
    # A hook's binary is keyed in place of the text, but the signatures still come from the text.
    texts = {str(i): u.text for i, u in enumerate(request.units) if u.payload is not None}
    return request.parts(
        flags=shlex.join(options.flags.compile),
        link_flags=shlex.join(options.flags.link),
        source_dirs=" ".join(
            f"{i}:{n}" for i, (u, n) in enumerate(_numbered(request.units)) if u.folder
        ),
        declarations=digest(texts) if texts else "",
    )


def _step_parts(unit: Unit, source: int) -> dict[str, str]:
    root = Root.SOURCE.at(source) if unit.folder else ""
    text = digest({"text": unit.text})
    return {"metallib": f"{unit.name}:{unit.digest}:{text}:{root}:{unit.on_disk}"}


def _signatures(stored: Mapping[str, Any]) -> dict[str, Signature]:
    return {name: Signature.from_json(data) for name, data in stored.items()}


def _describe_torch(function: str) -> str:
    """From torch's files, since importing it takes seconds."""
    from importlib.metadata import PackageNotFoundError, version

    from packaging.version import Version

    try:
        installed = version("torch")
    except PackageNotFoundError:
        raise ToolchainError(f"torch is not installed; on a Mac, {torch_runtime.INSTALL}") from None
    if Version(installed).release < torch_runtime.FIRST_VERSION[function]:
        raise torch_runtime.too_old(function, installed)
    # Only torch knows for sure. Until it is imported, every build for macOS is taken to have MPS.
    torch = sys.modules.get("torch")
    if not (torch.backends.mps.is_available() if torch else sys.platform == "darwin"):
        raise ToolchainError(f"torch {installed} has no MPS here; Metal kernels need a Mac")
    return f"torch {installed}"
