"""The current CUDA streams of torch and CuPy, and CuPy's arrays. Neither is imported here."""

import sys
from typing import Any

from kernelcache.adapters.calls import dlpack

# In the order of cupy.h.
_CUPY_ATTRIBUTES = ("dtype", "data", "ptr", "device_id", "_c_contiguous", "shape", "strides")


def is_cupy(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def cupy_probes(kind: type) -> tuple[object, ...] | None:
    """What cupy.h reads arrays of this type with, or None for a type that is not CuPy's."""
    cupy: Any = sys.modules.get("cupy")
    if not issubclass(kind, getattr(cupy, "ndarray", ())):
        return None
    dtypes = map(cupy.dtype, "?bhilBHILefdFD")
    codes = {each: dlpack.KINDS[each.kind] << 8 | each.itemsize * 8 << 16 for each in dtypes}
    return codes, cupy.cuda.get_current_stream, *_CUPY_ATTRIBUTES


def of_torch(device: int) -> int:
    torch = sys.modules.get("torch")
    if torch is not None and hasattr(torch, "cuda") and torch.cuda.is_initialized():
        return int(torch.cuda.current_stream(device).cuda_stream)
    return 0


def of_cupy(device: int) -> int:
    cuda = getattr(sys.modules.get("cupy"), "cuda", None)
    return int(cuda.get_current_stream(device).ptr) if cuda else 0


def of_either(device: int) -> int:
    """For a call with no tensor of theirs: the stream of whichever has left the default one."""
    return of_torch(device) or of_cupy(device)
