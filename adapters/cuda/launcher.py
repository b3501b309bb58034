"""The native launcher, include/kernelcache/launcher.h, which is built through the cache once."""

import ctypes
import logging
from collections.abc import Callable
from typing import Any

from kernelcache.adapters.calls import tensors
from kernelcache.adapters.calls.kernel import Kernel, Traits
from kernelcache.adapters.calls.pointers import ptr
from kernelcache.adapters.cuda.driver import Driver
from kernelcache.adapters.cuda.images import Images
from kernelcache.adapters.cuda.kernels import DeviceKernel
from kernelcache.adapters.interface import Context
from kernelcache.adapters.sources import KeyedAs
from kernelcache.base.forks import cached_property
from kernelcache.errors import KernelCacheError
from kernelcache.spec import KernelSpec

log = logging.getLogger("kernelcache")

# It keeps the key of binding version 1's launcher, so that a machine with no compiler finds that
# one. The header is an input like any other, so a machine with a compiler rebuilds after an edit.
SPEC = KernelSpec(
    KeyedAs(
        "launcher.cpp",
        "#include <kernelcache/launcher.h>\n",
        "d5553901dd1ecd13b43478ff514ba6b606fbba35269c59ce2748d5c29a5908bd",
    ),
    backend="ctypes",
    flags=["-O2"],
    name="nvrtc launcher",
)
# In the order of `Driver` in launcher.h. Binding version 1 takes the first four.
_CALLS = (
    *("cuLaunchKernel", "cuCtxGetCurrent", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2"),
    *("cuCtxGetDevice", "cuLaunchKernelEx"),
)
_OBJECT = ctypes.py_object


class Launcher:
    def __init__(self, context: Context, driver: Driver) -> None:
        self._context = context
        self._calls = tuple(map(driver.address, _CALLS))

    def kernel(self, images: Images, name: str) -> Kernel:
        kernel, library, calls = DeviceKernel(images, name), self._library, self._calls
        traits = Traits(name, kernel.effects)
        call = traits.traceable(kernel)
        if self._wrap is not None:
            call = self._wrap(name.encode(), kernel, call, ptr, calls, tuple(kernel.codes))
        elif library is not None:
            prototype = ctypes.PYFUNCTYPE(_OBJECT, _OBJECT, ctypes.c_char_p, _OBJECT)
            wrap = prototype(("kernelcache_wrap", library))
            launch = wrap(kernel, name.encode(), (*calls[:4], *kernel.codes))
            call = traits.traceable(_guarded(launch, kernel, images))
        return Kernel(call, traits, kernel)

    @cached_property
    def _wrap(self) -> Any:
        """None if the launcher is absent, or of binding version 1."""
        if not hasattr(self._library, "kernelcache_wrap2"):
            return None
        prototype = ctypes.PYFUNCTYPE(_OBJECT, ctypes.c_char_p, *[_OBJECT] * 5)
        return prototype(("kernelcache_wrap2", self._library))

    @cached_property
    def _library(self) -> Any:
        try:
            return self._context.load_support(SPEC).unwrap()
        except KernelCacheError as error:
            log.info("launching from Python, which is slower: %s", error)
            return None


def _guarded(launch: Any, kernel: DeviceKernel, images: Images) -> Callable[..., None]:
    """Binding version 1's launcher checks no torch tensor, and leaves the caller's context."""

    def call(*args: Any, **options: Any) -> None:
        tensors.check_call(kernel.__name__, args)
        (kernel if images.driver.in_own_context() else launch)(*args, **options)

    return call
