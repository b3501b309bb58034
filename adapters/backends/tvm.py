"""The `tvm_ffi` backend. calls/tvm_library.py says when it imports tvm-ffi, and with it torch."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from kernelcache.adapters.calls.kernel import Kernel, Traits, Writes
from kernelcache.adapters.calls.pointers import ptr
from kernelcache.adapters.calls.symbols import symbol_of
from kernelcache.adapters.calls.tensors import check_call
from kernelcache.adapters.calls.tvm_library import ADVICE, TvmLibrary, open_core
from kernelcache.adapters.interface import Loaded, Plan, Request
from kernelcache.adapters.packages import find_package, run_file
from kernelcache.adapters.shared_library.backend import BINDING_ABI, NativeBackend
from kernelcache.adapters.shared_library.recipe import Glue, Sdk
from kernelcache.base import host
from kernelcache.base.forks import cached_property
from kernelcache.cache.action import Library
from kernelcache.errors import ToolchainError
from kernelcache.migrations import older_kernels

if TYPE_CHECKING:
    from kernelcache.adapters.calls.tvm_calls import Signature


class TvmFfi(NativeBackend):
    _has_core = False

    def describe(self) -> str:
        return f"{super().describe()}, {self.sdk.abi['tvm_ffi']}"

    def plan(self, request: Request) -> Plan:
        plan = super().plan(request)
        if not plan.missing_tool and self.context.steps.builds.settings.on_miss != "error":
            plan.obstacle = older_kernels.or_first_binding(plan.obstacle)
        return plan

    def glue(self, request: Request) -> Sequence[Glue]:
        from kernelcache.adapters.shared_library.binding import for_tvm_ffi

        return for_tvm_ffi(request)

    def load(self, request: Request, library: Library) -> Loaded:
        if not self._has_core:
            open_core(self.sdk.library_dirs["tvm_ffi_lib"])
            self._has_core = True
        shared = TvmLibrary(self.path_to_load(request, library))
        bound = request.spec.functions  # The library may export more by itself.

        def kernel(name: str) -> Any:
            function = _Function(shared, name)
            traits = Traits(name, function.effects)
            if name in bound:
                checked = traits.traceable(self.checked(name, function.call, function.signature))
                if direct := shared.direct(name, checked, function.call):
                    return Kernel(direct, traits)
            exported = function.exported  # Raises AttributeError.
            call = function.call if name in bound else exported
            return Kernel(traits.traceable(self.checked(name, call, function.signature)), traits)

        return Loaded(None, kernel, lambda: shared.module)

    def checked(
        self, name: str, call: Callable[..., Any], signature: Callable[[], "Signature"]
    ) -> Callable[..., Any]:
        """Wrap `call`, to check its tensors and lower each `ptr` first."""

        def function(*args: Any) -> Any:
            check_call(name, args)
            if ptr in map(type, args):
                from kernelcache.adapters.calls import dlpack, tvm_calls

                return call(*signature().lower(args, tvm_calls.on_host, dlpack.CPU, 0))
            return call(*args)

        return function

    def find_sdk(self) -> Sdk:
        package = package_folder()
        release = f"tvm-ffi {_version(package)}"
        accepts = host.no_newer_than(release)
        series = release.rpartition(".")[0] + "."  # In 0.X.Y, X marks a break of the C ABI.
        return Sdk(
            include={"tvm_ffi": os.path.join(package, "include")},
            library_dirs={"tvm_ffi_lib": os.path.join(package, "lib")},
            libraries=["-ltvm_ffi"],
            abi={"tvm_ffi": release, **BINDING_ABI},
            compatible={
                "tvm_ffi": lambda built: built.startswith(series) and accepts(built),
                **older_kernels.COMPATIBLE,
            },
        )


def package_folder() -> str:
    if (folder := find_package("tvm_ffi")) is None:
        raise ToolchainError(f"the tvm_ffi backend needs tvm-ffi; {ADVICE}")
    return folder


def _version(package: str) -> str:
    """Not from importlib.metadata, which would add 24 ms of CPU time to every program's start."""
    try:
        return ".".join(map(str, run_file(f"{package}/_version.py").version_tuple[:3]))
    except (OSError, AttributeError):
        raise ToolchainError(f"the tvm-ffi in {package} has no version; {ADVICE}") from None


class _Function:
    """One function's calls through the `tvm_ffi` package. The first such call imports it."""

    def __init__(self, library: TvmLibrary, name: str) -> None:
        self._library, self._name = library, name

    @cached_property
    def exported(self) -> Any:
        return self._library.module.get_function(symbol_of(self._name))

    def call(self, *args: Any) -> Any:
        """Call a function of our binding. Retries with stand-ins for what tvm-ffi cannot pass."""
        try:
            return self.exported(*args)
        except (BufferError, OverflowError, TypeError) as error:
            from kernelcache.adapters.calls.tvm_calls import second_try

            return second_try(self.exported, self._name, args, error)

    def signature(self) -> "Signature":
        return self._signature

    def effects(self) -> Writes | str:
        return self._signature.effects()

    @cached_property
    def _signature(self) -> "Signature":
        module = self._library.module
        from kernelcache.adapters.calls.tvm_calls import Signature

        return Signature(module, self._name)
