"""Borrowing a tensor's Metal buffer from the framework that owns it.

Metal has no global context: each framework queues work of its own, and nothing orders ours with it.
So a tensor is taken only from an owner that we know how to wait for.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from packaging.version import Version

from kernelcache.adapters.calls import dlpack, tensors
from kernelcache.adapters.metal.arguments import TensorArgument
from kernelcache.adapters.metal.buffers import Buffer
from kernelcache.adapters.metal.device import Device
from kernelcache.adapters.metal.torch_runtime import on_mps
from kernelcache.errors import ToolchainError

# In older versions, `__dlpack__` adds a slice's offset to the buffer's handle, which breaks it.
_FIRST_TORCH = (2, 10)


@dataclass(frozen=True)
class Borrowed:
    buffer: Any
    byte_offset: int
    synchronize: Callable[[], object] | None = None
    """Waits for all that the owner has queued."""
    export: dlpack.Export | None = None
    """Keeps the memory alive."""


def borrow(tensor: TensorArgument, device: Device) -> Borrowed:
    value, what = tensor.value, tensor.what
    if isinstance(value, Buffer):
        tensor.check(contiguous=value.contiguous, dtype=str(value.dtype))
        return Borrowed(value.native, value.byte_offset)

    synchronize = _owner(value, what)
    try:
        # Always `__dlpack__`: torch's non-owning export gets slices wrong, at least through 2.14.
        export = dlpack.read(value)
    except (BufferError, RuntimeError, AttributeError) as error:
        raise ValueError(f"{what} cannot be exported by DLPack: {error}") from error
    if export.device_type != dlpack.METAL:
        where = "on the CPU" if export.device_type == dlpack.CPU else "on another device"
        raise ValueError(
            f"{what} is {where}, and a Metal kernel needs it on the GPU; pass a torch tensor on "
            "mps, an array of MLX 0.32 or newer, or kernelcache.metal.Buffer(array)"
        )
    if synchronize is None:
        raise TypeError(
            f"{what} is a {type(value).__module__}.{type(value).__name__}, and there is no known "
            "way to synchronize with its owner, so the kernel could run without effect; pass the "
            "torch tensor or MLX array itself, or a kernelcache.metal.Buffer"
        )
    tensor.check(contiguous=export.contiguous, dtype=export.dtype)
    if export.read_only and tensor.writable:
        raise ValueError(f"{what} is read-only, but the kernel may write to it; declare it const")
    if not export.data:
        raise ValueError(f"{what} has no Metal buffer, as it is empty; skip the launch")
    if on_mps(value) and not export.byte_offset and getattr(value, "storage_offset", int)():
        raise ValueError(
            f"{what} is a slice, and this torch exports it without its offset; "
            "pass a clone, or use backend='metallib'"
        )
    buffer = device.objc.objc_object(c_void_p=export.data)
    return Borrowed(buffer, export.byte_offset, synchronize, export)


def _owner(value: Any, what: str) -> Callable[[], object] | None:
    """The function that waits for the framework that owns `value`, or None if it is unknown.

    No framework is imported: one that made a tensor is in `sys.modules` already.
    """
    synchronize: Callable[[], object] | None = None
    torch, mlx = sys.modules.get("torch"), sys.modules.get("mlx.core")
    if torch and (on_mps(value) or isinstance(value, tensors.torch_type())):
        if on_mps(value) and Version(torch.__version__).release < _FIRST_TORCH:
            raise ToolchainError(
                f"{what}: taking MPS tensors by DLPack needs torch 2.10 or newer, and this is "
                f"torch {torch.__version__}; upgrade it, or use backend='torch'"
            )
        synchronize = getattr(torch.mps, "synchronize", None)
    elif mlx and isinstance(value, getattr(mlx, "array", ())):
        mlx.eval(value)  # A lazy array has no buffer yet.
        synchronize = mlx.synchronize
    return synchronize
