"""The `ctypes` backend."""

from collections.abc import Sequence

from kernelcache.adapters.interface import Loaded, Request
from kernelcache.adapters.shared_library.backend import BINDING_ABI, NativeBackend
from kernelcache.adapters.shared_library.recipe import Glue, Sdk
from kernelcache.cache.action import Library
from kernelcache.migrations import older_kernels


class Ctypes(NativeBackend):
    def find_sdk(self) -> Sdk:
        return Sdk(abi=BINDING_ABI, compatible=older_kernels.COMPATIBLE)

    def glue(self, request: Request) -> Sequence[Glue]:
        from kernelcache.adapters.shared_library.binding import for_ctypes

        return for_ctypes(request)

    def load(self, request: Request, library: Library) -> Loaded:
        from kernelcache.adapters.calls.ctypes_calls import load_library

        return load_library(self.path_to_load(request, library))
