"""Checking a launch's arguments in Python. Every error that a launch can give is worded here."""

import ctypes
import operator
import struct
import sys
from collections.abc import Iterable
from numbers import Real
from typing import Any, NamedTuple

from kernelcache.adapters.calls import dlpack, tensors
from kernelcache.adapters.calls.codes import SCALAR, Code, bfloat16_bits, is_numpy_bool
from kernelcache.adapters.calls.pointers import bare_address, is_array, ptr
from kernelcache.adapters.cuda import streams
from kernelcache.adapters.cuda.driver import Driver, DriverError

_LEGACY_STREAM = 1  # How DLPack and the array interface spell stream 0.
_FLOAT_FORMATS = {16: "e", 32: "f", 64: "d"}
_ON_GPU = (dlpack.CUDA, dlpack.CUDA_MANAGED)
_TENSOR_MAP_BYTES = 128


class Place(NamedTuple):
    """What one pointer argument says of where to launch."""

    device: int | None = None
    stream: int | None = None
    """The current stream of its framework, if that is torch or CuPy."""
    own_stream: int | None = None
    """The stream that its `__cuda_array_interface__` names."""


def has_only_interface(value: object) -> bool:
    return not hasattr(value, "__dlpack__") and is_array(value) and not streams.is_cupy(value)


def is_on_gpu(value: Any) -> bool:
    if hasattr(value, "__dlpack_device__") and not streams.is_cupy(value):
        return value.__dlpack_device__()[0] in _ON_GPU
    return hasattr(value, "__cuda_array_interface__") or streams.is_cupy(value)


def place(value: Any, where: str, driver: Driver) -> Place:
    if is_bare := type(value) is ptr:
        value = value.value
    if streams.is_cupy(value):
        return Place(value.data.device_id, streams.of_cupy(value.data.device_id))
    if has_only_interface(value):
        described = value.__cuda_array_interface__
        return Place(_device_of(described, where, driver), None, described.get("stream"))
    if hasattr(value, "__dlpack__"):
        tensors.check(value, where)
        device_type, device = value.__dlpack_device__()
        if device_type in _ON_GPU:
            is_torch = isinstance(value, tensors.torch_type())
            return Place(device, streams.of_torch(device) if is_torch else None)
        if not is_bare:
            raise ValueError(
                f"{where} must be on a CUDA device, and is not; kc.ptr(x) passes pinned memory"
            )
    elif not is_bare:
        advice = "; kc.ptr(x) passes None or an address" * isinstance(value, int | None)
        raise TypeError(f"{where} must be a tensor, got {type(value).__name__}{advice}")
    return Place()


def stream_for(places: Iterable[Place], device: int) -> int:
    """torch's or CuPy's if an argument is theirs, or else the first that an array names."""
    places = list(places)
    named = [*(each.stream for each in places), *(each.own_stream for each in places)]
    chosen = next((stream for stream in named if stream is not None), None)
    return streams.of_either(device) if chosen is None else chosen


def address(code: Code, value: Any, where: str, stream: int, device: int, driver: Driver) -> int:
    """For an argument that `place` took. An owner other than torch or CuPy readies it."""
    if is_bare := type(value) is ptr:
        value = value.value
    if streams.is_cupy(value):
        code.check(_cupy_dtype(value.dtype), where)
        found, contiguous = int(value.data.ptr), value.flags.c_contiguous
    elif not is_array(value):
        return bare_address(value, where)
    elif is_bare and not is_on_gpu(value):
        return _pinned(code.address_of(dlpack.read(value), where), where, device, driver)
    else:
        tensor = export(value, where, stream, driver)
        found, contiguous = code.address_of(tensor, where), tensor.contiguous
    if not (contiguous or is_bare):
        raise ValueError(f"{where} must be contiguous; copy it, or pass kc.ptr(x)")
    return found


def export(value: Any, where: str, stream: int, driver: Driver) -> dlpack.Export:
    """An array on a GPU, with `stream` made to wait for the work that its owner has queued."""
    if hasattr(value, "__dlpack__"):
        # torch insists on exporting from its current device, unless it is asked not to wait.
        is_torch = isinstance(value, tensors.torch_type())
        return dlpack.read(value, stream=-1 if is_torch else stream or _LEGACY_STREAM)
    described = value.__cuda_array_interface__
    device = _device_of(described, where, driver)
    device = driver.current() if device is None else device
    try:
        tensor = dlpack.from_interface(described, dlpack.CUDA, device)
    except BufferError as error:
        raise TypeError(f"{where} cannot be passed: {error}") from None
    if (own := described.get("stream")) and own != (stream or _LEGACY_STREAM):
        driver.wait(stream, own, device)
    return tensor


def _device_of(described: Any, where: str, driver: Driver) -> int | None:
    """None for an array with no elements, which has no address."""
    try:
        return driver.device_of(first) if (first := described["data"][0]) else None
    except DriverError as error:
        raise ValueError(f"{where} is not in CUDA memory: {error}") from None


def _pinned(first: int, where: str, device: int, driver: Driver) -> int:
    try:
        return first and driver.mapped(first, device)
    except DriverError:
        raise ValueError(
            f"{where} is in host memory that is not pinned; pin it, or move it to the GPU"
        ) from None


def _cupy_dtype(dtype: Any) -> str:
    family = dlpack.KINDS.get(dtype.kind)
    return dtype.name if family is None else dlpack.dtype_name(family, dtype.itemsize * 8)


def by_value(code: Code, value: Any, where: str) -> bytes:
    if code.kind != SCALAR:
        return _structure(code.size, value, where)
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
    return struct.pack("=H", bfloat16_bits(number))


def as_bytes(value: Any) -> bytes | None:
    if type(value).__name__ == "CUtensorMap" and hasattr(value, "getPtr"):  # cuda-bindings' class.
        return ctypes.string_at(value.getPtr(), _TENSOR_MAP_BYTES)
    try:
        return bytes(memoryview(value))
    except TypeError:
        return None


def _structure(size: int, value: Any, where: str) -> bytes:
    if (data := as_bytes(value)) is None or len(data) != size:
        raise TypeError(
            f"{where} is a struct of {size} bytes; pass that many as bytes, a ctypes.Structure, "
            "a NumPy record or a CUtensorMap"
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
