"""The `torch_extension` backend: pybind11 modules and TORCH_LIBRARY operators.

Only a load imports torch, so `KernelCache.build` does not.
"""

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader, ModuleSpec
from importlib.util import module_from_spec
from types import BuiltinFunctionType
from typing import Any

from kernelcache.adapters import DEFAULT_KIND
from kernelcache.adapters.calls.kernel import Kernel, Traits, Writes
from kernelcache.adapters.interface import Loaded, Plan, Request
from kernelcache.adapters.packages import find_package, run_file
from kernelcache.adapters.platforms import Target
from kernelcache.adapters.shared_library.backend import NativeBackend
from kernelcache.adapters.shared_library.recipe import Glue, Sdk
from kernelcache.adapters.sources import Unit
from kernelcache.adapters.targets import kind_of_file
from kernelcache.adapters.toolchain.lexer import mentioned
from kernelcache.base.capacity import GIB
from kernelcache.base.forks import cached_property
from kernelcache.base.hashes import digest
from kernelcache.cache.action import Library, Needs
from kernelcache.errors import LoadError, SpecError, ToolchainError, Unloadable

NAME = "TORCH_EXTENSION_NAME"
"""The define that names the module."""

_ADVICE = "run `pip install torch`"
_HEADER = "#include <torch/extension.h>\n"
_NAMESPACE = re.compile(r"\b(?:STABLE_)?TORCH_LIBRARY(?:_FRAGMENT|_IMPL)?\s*\(\s*(\w+)")
_SYMBOL_BYTES = 8 << 20  # A library ends with the names of its symbols.
_definers: dict[str, str] = {}
"""The path of the library that has defined each TORCH_LIBRARY namespace."""


@dataclass(eq=False)
class _Torch:
    folder: str
    version: str
    commit: str
    cuda: str
    standard: str


class TorchExtension(NativeBackend):
    memory = 3 * GIB

    def describe(self) -> str:
        return f"{super().describe()}, torch {self.torch.version}"

    def needs(self, target: Target) -> Needs:
        needs = super().needs(target)
        if needs.toolchain and _hiding():  # So that an entry built without it is built again.
            needs.toolchain = {**needs.toolchain, "visibility": "hidden"}
        return needs

    def plan(self, request: Request) -> Plan:
        defines = {NAME: "extension", **request.spec.defines}
        if not (defines[NAME].isascii() and defines[NAME].isidentifier()):
            raise SpecError(f"{NAME} must be a C identifier, not {defines[NAME]!r}")
        if NAME not in request.spec.defines:
            request = replace(request, spec=request.spec.replace(defines=defines))
        return super().plan(request)

    def glue(self, request: Request) -> Sequence[Glue]:
        glue = [Glue() for _ in request.units]
        if names := sorted(set(request.spec.functions)):
            lines = (f'  m.def("{n}", torch::wrap_pybind_function({n}));\n' for n in names)
            module = f"{_HEADER}PYBIND11_MODULE({NAME}, m) {{\n{''.join(lines)}}}\n"
            glue[_binding_unit(request.units, names)] = Glue(after=module)
        return glue

    def load(self, request: Request, library: Library) -> Loaded:
        defines = request.spec.defines
        native = load_library(str(library.path), defines[NAME])

        @cache
        def namespaces() -> list[str]:
            found = (space for unit in request.units for space in _NAMESPACE.findall(unit.text))
            return [defines.get(space, space) for space in dict.fromkeys(found)]

        def kernel(wanted: str) -> Any:
            if native is not sys.modules["torch"].ops and hasattr(native, wanted):
                return _kernel(wanted, getattr(native, wanted))
            return _operator(wanted, namespaces())

        return Loaded(native, kernel)

    @cached_property
    def torch(self) -> _Torch:
        return _find_torch()

    def find_sdk(self) -> Sdk:
        import sysconfig

        torch = self.torch
        return Sdk(
            include={
                "torch": f"{torch.folder}/include",
                "torch_api": f"{torch.folder}/include/torch/csrc/api/include",
                "python": sysconfig.get_path("include", scheme="posix_prefix"),
            },
            library_dirs={"torch_lib": f"{torch.folder}/lib"},
            flags=[f"-std={torch.standard}", "-DTORCH_API_INCLUDE_EXTENSION_H", *_hiding()],
            libraries=["-lc10", "-ltorch_cpu", "-ltorch", "-ltorch_python"],
            allow_undefined=True,  # Python's own functions come from the interpreter.
            abi={
                "torch": f"torch {torch.version} ({torch.commit[:12]})",
                "python": EXTENSION_SUFFIXES[0].split(".")[1],
            },
        )


def _hiding() -> list[str]:
    """macOS binds a template or inline function to its first visible copy, from before an edit."""
    return ["-fvisibility=hidden"] if sys.platform == "darwin" else []


def _find_torch() -> _Torch:
    if (folder := find_package("torch")) is None:
        raise ToolchainError(f"the torch_extension backend needs torch; {_ADVICE}")
    try:
        built = run_file(f"{folder}/version.py")  # Its metadata has no commit or CUDA release.
        with open(f"{folder}/utils/cpp_extension.py", "rb") as builder:
            standard = re.search(rb"""-fPIC['"], ['"]-std=(c\+\+\d+)""", builder.read())
        return _Torch(
            folder,
            built.__version__,
            getattr(built, "git_version", ""),
            getattr(built, "cuda", None) or "",
            standard[1].decode() if standard else "c++20",
        )
    except (OSError, AttributeError) as error:
        raise ToolchainError(f"the torch in {folder} is incomplete ({error}); {_ADVICE}") from None


def _binding_unit(units: Sequence[Unit], names: Sequence[str]) -> int:
    """The source that mentions most of the functions; among equals, one for the host compiler."""
    ranks = []
    for unit in units:
        for_host = kind_of_file(unit.name, headers=True) in (None, DEFAULT_KIND)
        ranks.append((not unit.is_c, len(mentioned(names, unit.text)), for_host))
    return ranks.index(max(ranks))


def load_library(path: str, name: str, *, under_own_name: bool = False) -> Any:
    """The Python module `name` if the library holds it, or else `torch.ops`.

    pybind11 answers a name that it has seen with the module that it made then. So the module is
    loaded under a name made from its path, unless `under_own_name` says that `name` is free.
    """
    import ctypes

    import torch

    try:
        defined, real = _namespaces_defined(path, name), os.path.realpath(path)
        for space in defined:
            if _definers.get(space, real) != real and _has_operators(space):
                raise LoadError(
                    f"cannot load the extension {name}: another build has defined "
                    f"TORCH_LIBRARY({space}), which torch allows once in a process; restart Python"
                )
        opened = ctypes.CDLL(path)
        _definers.update(dict.fromkeys(defined, real))
    except OSError as error:
        raise Unloadable(f"cannot load the extension {name}: {error}") from error
    # Python finds the init function by the last part alone.
    known_as = name if under_own_name else f"kernelcache_{digest({'path': path})[:16]}.{name}"
    try:
        if not hasattr(opened, f"PyInit_{name}"):
            torch.ops.load_library(path)
            return torch.ops
        loader = ExtensionFileLoader(known_as, path)
        (spec := ModuleSpec(known_as, loader, origin=path)).has_location = True
        module = module_from_spec(spec)
        module.__name__ = name
        loader.exec_module(module)
    except (ImportError, OSError) as error:
        raise LoadError(f"cannot load the extension {name}: {error}") from error
    return module


def _namespaces_defined(path: str, name: str) -> set[str]:
    """Those of the library's TORCH_LIBRARY blocks. A second block for one would end the process."""
    with open(path, "rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - _SYMBOL_BYTES, 0))
        found = re.findall(rb"TORCH_LIBRARY_static_init_(\w+)", file.read())
    return {name if space == NAME else space for space in map(os.fsdecode, found)}


def _has_operators(namespace: str) -> bool:
    """False for a macro that stood for a namespace: a block's symbol has the macro's own name."""
    names = sys.modules["torch._C"]._dispatch_get_all_op_names()  # noqa: SLF001
    return any(name.startswith(f"{namespace}::") for name in names)


def _kernel(name: str, found: Any) -> Any:
    """A pybind11 function's docstring gives its result. Any `at::Tensor` can be written."""
    if not isinstance(found, BuiltinFunctionType):
        return found

    def effects() -> Writes | str:
        results = re.findall(r"(?m)\) -> (.*)$", found.__doc__ or "")
        return (lambda key: True) if set(results) == {"None"} else "it returns a value"

    traits = Traits(name, effects)
    kernel = Kernel(traits.traceable(found), traits)
    kernel.__doc__ = found.__doc__
    return kernel


def _operator(wanted: str, namespaces: Sequence[str]) -> Any:
    """`wanted` is `namespace::operator`, or an operator in one of the source's namespaces."""
    given, _, name = wanted.rpartition("::")
    for namespace in [given] if given else namespaces:
        if found := getattr(getattr(sys.modules["torch"].ops, namespace), name, None):
            return found
    raise AttributeError(wanted)
