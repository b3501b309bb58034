"""The native launcher, include/kernelcache/launcher.h, which is built through the cache once."""

import ctypes
import logging
from typing import Any

from kernelcache.adapters.calls.kernel import SEES_TRACERS, Kernel, Traits, may_be_tracing
from kernelcache.adapters.calls.pointers import ptr
from kernelcache.adapters.cuda.driver import Driver
from kernelcache.adapters.cuda.images import Images
from kernelcache.adapters.cuda.kernels import DeviceKernel
from kernelcache.adapters.interface import Context
from kernelcache.base.forks import cached_property
from kernelcache.errors import KernelCacheError
from kernelcache.migrations.older_kernels import seeing_tracers
from kernelcache.spec import KernelSpec, Source

log = logging.getLogger("kernelcache")

SPEC = KernelSpec(
    Source("launcher.cpp", "#include <kernelcache/launcher.h>\n"),
    backend="ctypes",
    flags=["-O2"],
    name="nvrtc launcher",
)
# In the order of `Driver` in launcher.h.
_CALLS = (
    *("cuLaunchKernel", "cuCtxGetCurrent", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2"),
    *("cuCtxGetDevice", "cuLaunchKernelEx"),
)
_WRAP = "kernelcache_wrap2"
_PROTOTYPE = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, *[ctypes.py_object] * 5)


class Launcher:
    def __init__(self, context: Context, driver: Driver) -> None:
        self._context = context
        self._calls = tuple(map(driver.address, _CALLS))

    def kernel(self, images: Images, name: str) -> Kernel:
        kernel = DeviceKernel(images, name)
        traits = Traits(name, kernel.effects)
        call = python = traits.traceable(kernel)
        if hasattr(self._library, _WRAP):
            wrap = _PROTOTYPE((_WRAP, self._library))
            call = wrap(name.encode(), kernel, python, ptr, self._calls, tuple(kernel.codes))
            if not hasattr(self._library, SEES_TRACERS):
                call = seeing_tracers(call, python, may_be_tracing)
        return Kernel(call, traits, kernel)

    @cached_property
    def _library(self) -> Any:
        try:
            return self._context.load_support(SPEC).unwrap()
        except KernelCacheError as error:
            log.info("launching from Python, which is slower: %s", error)
            return None
