"""Checking a launch's arguments in Python. Every error that a launch can give is worded here."""

import operator
import struct
import sys
from numbers import Real
from typing import Any, NamedTuple

from kernelcache.adapters import dlpack
from kernelcache.adapters.codes import SCALAR, Code, is_numpy_bool

_LEGACY_STREAM = 1  # How DLPack spells stream 0.
_FLOAT_FORMATS = {16: "e", 32: "f", 64: "d"}


class Pointer(NamedTuple):
    address: int
    device: int
    stream: int
    """The current stream of the tensor's framework."""


def is_cupy(value: object) -> bool:
    return type(value).__module__.partition(".")[0] == "cupy" and hasattr(value, "data")


def pointer(code: Code, value: Any, where: str) -> Pointer:
    if is_cupy(value):
        device = value.data.device_id
        found = Pointer(
            value.data.ptr, device, sys.modules["cupy"].cuda.get_current_stream(device).ptr
        )
        dtype, contiguous, read_only = _cupy_dtype(value.dtype), value.flags.c_contiguous, False
    elif hasattr(value, "__dlpack__"):
        device_type, device = value.__dlpack_device__()
        if device_type not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
            raise ValueError(f"{where} must be on a CUDA device, and is not")
        stream = current_stream(device)
        # torch insists on exporting from its current device, unless it is asked not to wait.
        tensor = dlpack.read(value, stream=-1 if _is_torch(value) else stream or _LEGACY_STREAM)
        found = Pointer(tensor.data + tensor.byte_offset, device, stream)
        dtype, contiguous, read_only = tensor.dtype, tensor.contiguous, tensor.read_only
    else:
        raise TypeError(f"{where} must be a tensor, got {type(value).__name__}")
    if not code.accepts(dtype):
        raise TypeError(f"{where} must have dtype {code.dtype}, got {dtype}")
    if not contiguous:
        raise ValueError(f"{where} must be contiguous; copy it")
    if read_only and code.writable:
        raise ValueError(f"{where} is read-only, but the parameter is not const")
    return found


def _cupy_dtype(dtype: Any) -> str:
    family = {"i": dlpack.INT, "u": dlpack.UINT, "f": dlpack.FLOAT}.get(dtype.kind)
    return dtype.name if family is None else dlpack.dtype_name(family, dtype.itemsize * 8)


def _is_torch(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def by_value(code: Code, value: Any, where: str) -> bytes:
    if code.kind != SCALAR:
        return _structure(code.bits // 8, value, where)
    value = bool(value) if is_numpy_bool(value) else value
    is_number = isinstance(value, Real) if code.is_float else hasattr(value, "__index__")
    if not is_number or hasattr(value, "__dlpack__"):
        raise TypeError(
            f"{where} must be a number of type {code.dtype}, got {type(value).__name__}"
        )
    try:
        if code.is_float:
            return _float_bytes(code, float(value))
        whole = operator.index(value)
        if code.family == dlpack.BOOL and whole not in (0, 1):
            raise OverflowError
        return whole.to_bytes(code.bits // 8, sys.byteorder, signed=code.family == dlpack.INT)
    except OverflowError:
        raise OverflowError(f"{where} is out of range for {code.dtype}") from None


def _float_bytes(code: Code, number: float) -> bytes:
    if code.family == dlpack.FLOAT:
        return struct.pack(f"={_FLOAT_FORMATS[code.bits]}", number)
    (wide,) = struct.unpack("=I", struct.pack("=f", number))
    return struct.pack("=H", (wide + 0x7FFF + (wide >> 16 & 1)) >> 16 & 0xFFFF)


def _structure(size: int, value: Any, where: str) -> bytes:
    try:
        data = bytes(memoryview(value))
    except TypeError:
        data = b""
    if len(data) != size:
        raise TypeError(
            f"{where} is a struct of {size} bytes; pass that many as bytes, a ctypes.Structure "
            "or a NumPy record"
        )
    return data


def dimensions(value: Any, where: str) -> tuple[int, int, int]:
    try:
        sizes = [*map(operator.index, value if isinstance(value, tuple | list) else [value])]
    except TypeError:
        sizes = []
    if not 1 <= len(sizes) <= 3 or not all(0 <= size < 2**32 for size in sizes):
        raise ValueError(f"{where} must be one to three positive integers, got {value!r}")
    x, y, z, *_ = *sizes, 1, 1
    return x, y, z


def stream_handle(stream: Any, where: str) -> int:
    if hasattr(stream, "__cuda_stream__"):
        described = stream.__cuda_stream__
        return int((described() if callable(described) else described)[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int) or handle < 0:
        raise TypeError(f"{where} must be a torch or CuPy stream, or a handle; got {stream!r}")
    return handle


def current_stream(device: int) -> int:
    torch = sys.modules.get("torch")
    if torch is not None and hasattr(torch, "cuda") and torch.cuda.is_initialized():
        return int(torch.cuda.current_stream(device).cuda_stream)
    return 0
