"""A stored cubin or PTX, loaded into each context on first use there."""

import ctypes
import sys
from typing import Any, NamedTuple

from kernelcache.adapters.cuda.architectures import CudaArch
from kernelcache.adapters.cuda.driver import DriverError
from kernelcache.adapters.cuda.platform import Cuda
from kernelcache.base.forks import KeyedLocks
from kernelcache.cache.action import Library
from kernelcache.errors import LoadError, Unloadable
from kernelcache.store import files

_MAX_DYNAMIC_SHARED, _ALLOW_LARGE_CLUSTERS = 8, 14  # CUfunction_attribute


class Function(NamedTuple):
    handle: int
    shared_limit: int


class Images:
    """What `unwrap()` gives. The bytes are read at once, since a prune may take the files."""

    def __init__(self, platform: Cuda, library: Library) -> None:
        self._gpus = platform.gpus
        self._kernels: dict[str, dict[str, Any]] = library.metadata["kernels"]
        paths = {library.metadata["main"]: library.path, **library.extras}
        try:
            self._images = {arch: files.read(str(at), sys.maxsize) for arch, at in paths.items()}
        except OSError as error:
            raise Unloadable(f"cannot read {error.filename}: {error.strerror}") from error
        self._modules: dict[tuple[int, int], int] = {}
        """By device and `Driver.module_space`."""
        self._loading = KeyedLocks()
        self.driver = platform.driver

    def codes(self, name: str) -> list[int] | None:
        """Empty for no parameters, and None for no such kernel. All architectures agree."""
        found = (kernels[name]["codes"] for kernels in self._kernels.values() if name in kernels)
        return next(found, None)

    def preload(self, device: int | None) -> None:
        """Load where the kernel is likely to run, so that a bad image fails in `load`."""
        likely = self.driver.current() if len(self._gpus) > 1 else 0
        if device is not None and self._gpus[likely] != self._gpus[device]:
            likely = device
        if self._choose(likely):
            self.module(likely)

    def module(self, device: int) -> int:
        """The `CUmodule` on a device, for the caller's context."""
        driver = self.driver
        place = _, space = device, driver.module_space(device)
        with self._loading.hold(device):
            if place not in self._modules:
                if (arch := self._choose(device)) is None:
                    built, gpu = ", ".join(self._images), self._gpus[device]
                    raise LoadError(f"cuda:{device} is {gpu}, but this kernel is for {built}")
                try:
                    with driver.on(device, 0 if space else driver.primary(device)):
                        self._modules[place] = driver.handle("cuModuleLoadData", self._images[arch])
                except DriverError as error:
                    raise Unloadable(f"the driver cannot load the {arch} image: {error}") from None
        return self._modules[place]

    def function(self, name: str, device: int, shared: int) -> Function:
        """A kernel on a device, allowed at least `shared` bytes of dynamic shared memory."""
        module, driver = ctypes.c_void_p(self.module(device)), self.driver
        if (kernel := self._kernels[self._choose(device) or ""].get(name)) is None:
            raise LoadError(f"the source has no kernel {name} for {self._gpus[device]}")
        with self._loading.hold(device), driver.on(device):
            found = driver.handle("cuModuleGetFunction", module, kernel["symbol"].encode())
            handle = ctypes.c_void_p(found)
            if self._gpus[device].major >= 9:  # For over 8 blocks. A launch says if it cannot be.
                driver.library.cuFuncSetAttribute(handle, _ALLOW_LARGE_CLUSTERS, 1)
            limit = driver.integer("cuFuncGetAttribute", _MAX_DYNAMIC_SHARED, handle)
            if shared > limit:
                try:
                    driver.call("cuFuncSetAttribute", handle, _MAX_DYNAMIC_SHARED, shared)
                except DriverError as error:
                    raise ValueError(
                        f"{name}: shared={shared} is more than this GPU has"
                    ) from error
        return Function(found, max(limit, shared))

    def variable(self, symbol: str, device: int) -> tuple[int, int]:
        """A variable's address and size. Raises AttributeError."""
        name, size = symbol.encode(errors="replace"), ctypes.c_size_t()
        if b"\0" in name or not any(name in image for image in self._images.values()):
            raise AttributeError(symbol)
        module = ctypes.c_void_p(self.module(device))
        try:
            with self.driver.on(device):
                address = self.driver.handle(
                    "cuModuleGetGlobal_v2", ctypes.byref(size), module, name
                )
        except DriverError as error:
            raise AttributeError(symbol) from error
        return address, size.value

    def _choose(self, device: int) -> str | None:
        """The newest cubin that runs there, or else the newest PTX; the most specific of those."""

        def rank(arch: CudaArch) -> tuple[int, ...]:
            return not arch.ptx, arch.major, arch.minor, arch.suffix == "a", arch.suffix == "f"

        gpu = self._gpus[device]
        fitting = [arch for arch in map(CudaArch.parse, self._images) if arch.runs_on(gpu)]
        return str(max(fitting, key=rank)) if fitting else None
