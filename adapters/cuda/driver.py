"""The NVIDIA driver, called directly, so that asking about a GPU needs no package."""

import ctypes
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from kernelcache.adapters.cuda.architectures import CudaArch

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CUdevice_attribute
_DEVICE_POINTER, _DEVICE_ORDINAL = 3, 9  # CUpointer_attribute
_NO_TIMING = 2  # CUevent_flags


class DriverError(RuntimeError):
    """The driver is missing, or refused a call."""


class Driver:
    """libcuda, initialized. Every method raises DriverError."""

    def __init__(self) -> None:
        try:
            self.library = ctypes.CDLL("libcuda.so.1")
        except OSError:
            raise DriverError("there is no NVIDIA driver (libcuda.so.1)") from None
        self._contexts: dict[int, int] = {}
        self.call("cuInit", 0)

    def address(self, function: str) -> int:
        """Zero for a function that this driver lacks."""
        return ctypes.cast(getattr(self.library, function, 0), ctypes.c_void_p).value or 0

    def count(self) -> int:
        return self.integer("cuDeviceGetCount")

    def current(self) -> int:
        """The device that an unqualified `cuda` means to this thread."""
        torch = sys.modules.get("torch")
        # torch can have a current device that has no context yet.
        if torch is not None and hasattr(torch, "cuda") and torch.cuda.is_initialized():
            return int(torch.cuda.current_device())
        device = ctypes.c_int()
        return 0 if self.library.cuCtxGetDevice(ctypes.byref(device)) else device.value

    def arch(self, device: int) -> CudaArch:
        major = self.integer("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
        return CudaArch(major, self.integer("cuDeviceGetAttribute", _CAPABILITY_MINOR, device))

    def name(self, device: int) -> str:
        name = ctypes.create_string_buffer(256)
        self.call("cuDeviceGetName", name, len(name), device)
        return name.value.decode(errors="replace")

    def primary(self, device: int) -> int:
        """The device's primary context: the one that torch and CuPy use."""
        if device not in self._contexts:
            self._contexts[device] = self.handle("cuDevicePrimaryCtxRetain", device)
        return self._contexts[device]

    def context(self, device: int) -> int:
        """The caller's context if it is on that device, or else the primary one."""
        current = self.handle("cuCtxGetCurrent")
        is_there = current and self.integer("cuCtxGetDevice") == device
        return current if is_there else self.primary(device)

    def module_space(self, device: int) -> int:
        """Tells apart the contexts of a device that cannot share a module. Zero is the primary.

        A green context, which is a share of the multiprocessors, uses the primary one's modules.
        """
        if (context := self.context(device)) == self.primary(device):
            return 0
        if self.address("cuStreamGetGreenCtx") and self.handle("cuStreamGetGreenCtx", before=[0]):
            return 0
        # A context's address can be used again after it is destroyed; its number cannot.
        return (
            self.handle("cuCtxGetId", before=[context]) if self.address("cuCtxGetId") else context
        )

    @contextmanager
    def on(self, device: int, context: int = 0) -> Iterator[int]:
        """Make current, and yield, `context` or else `self.context(device)`."""
        context = context or self.context(device)
        self.call("cuCtxPushCurrent_v2", ctypes.c_void_p(context))
        try:
            yield context
        finally:
            self.library.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))

    def device_of(self, address: int) -> int:
        return self.integer("cuPointerGetAttribute", _DEVICE_ORDINAL, ctypes.c_void_p(address))

    def mapped(self, address: int, device: int) -> int:
        """The address at which a device sees pinned host memory."""
        with self.on(device):
            return self.handle("cuPointerGetAttribute", _DEVICE_POINTER, ctypes.c_void_p(address))

    def wait(self, stream: int, other: int, device: int) -> None:
        """Make `stream` wait for the work that is queued on `other`."""
        with self.on(device):
            event = ctypes.c_void_p(self.handle("cuEventCreate", _NO_TIMING))
            try:
                self.call("cuEventRecord", event, ctypes.c_void_p(other))
                self.call("cuStreamWaitEvent", ctypes.c_void_p(stream), event, 0)
            finally:
                self.library.cuEventDestroy_v2(event)

    def handle(self, function: str, *arguments: Any, before: Sequence[int] = ()) -> int:
        """A 64-bit result. Its place among the arguments is after the handles in `before`."""
        value = ctypes.c_uint64()
        self.call(function, *map(ctypes.c_void_p, before), ctypes.byref(value), *arguments)
        return value.value

    def integer(self, function: str, *arguments: Any) -> int:
        value = ctypes.c_int()
        self.call(function, ctypes.byref(value), *arguments)
        return value.value

    def call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self.library, function)(*arguments):
            raise DriverError(f"{function} says: {self.error_text(status)}")

    def error_text(self, status: int) -> str:
        text = ctypes.c_char_p()
        self.library.cuGetErrorString(status, ctypes.byref(text))
        return f"{(text.value or b'unknown error').decode()} (CUDA error {status})"
