"""Reading a tensor by DLPack from Python, for backends that do without tvm-ffi."""

import ctypes
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

CPU, CUDA, CUDA_HOST, METAL, CUDA_MANAGED = 1, 2, 3, 8, 13
HOST_MEMORY = (CPU, CUDA_HOST, CUDA_MANAGED)
INT, UINT, FLOAT, BFLOAT, COMPLEX, BOOL = 0, 1, 2, 4, 5, 6
FLOAT8 = dict(
    enumerate(
        ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"), 7
    )
)

KINDS = {"i": INT, "u": UINT, "f": FLOAT, "c": COMPLEX, "b": BOOL}  # Of NumPy's dtypes.
_FAMILIES = {INT: "int", UINT: "uint", FLOAT: "float", BFLOAT: "bfloat", COMPLEX: "complex"}
_READ_ONLY = 1


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Managed(ctypes.Structure):
    _fields_ = (("tensor", _DLTensor), ("context", ctypes.c_void_p), ("deleter", ctypes.c_void_p))


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))
_allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(
    ("PyMem_RawCalloc", ctypes.pythonapi)
)
_FREE = ctypes.cast(ctypes.pythonapi.PyMem_RawFree, ctypes.c_void_p).value
_CAPSULE_NAME = b"dltensor"  # A capsule keeps only the address of its name.


@dataclass(slots=True)
class Export:
    data: int
    """An address; on Metal, a buffer handle that must never be added to."""
    byte_offset: int
    device_type: int
    device_id: int
    code: int
    bits: int
    lanes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None
    """In elements. None if they are compact."""
    read_only: bool = False
    capsule: object = None
    """Never consumed, so it keeps the memory alive and frees the export by itself."""

    @property
    def contiguous(self) -> bool:
        if self.strides is None or 0 in self.shape:
            return True
        compact = 1
        for axis in reversed(range(len(self.shape))):
            if self.shape[axis] != 1 and self.strides[axis] != compact:
                return False
            compact *= self.shape[axis]
        return True

    @property
    def size(self) -> int:
        """Of its elements, in bytes."""
        return math.prod(self.shape) * self.bits * self.lanes // 8

    @property
    def lacks_data(self) -> bool:
        """Whether it has elements and no memory for them."""
        return not self.data and 0 not in self.shape

    @property
    def dtype(self) -> str:
        return dtype_name(self.code, self.bits) + (f"x{self.lanes}" if self.lanes != 1 else "")


def dtype_name(code: int, bits: int) -> str:
    if code in FLOAT8:
        return f"float8_{FLOAT8[code]}"
    return "bool" if code == BOOL else f"{_FAMILIES.get(code, 'narrow float')}{bits}"


def read(owner: Any, **options: object) -> Export:
    """Export `owner`, passing `options` to its `__dlpack__`. Raises what that raises."""
    if getattr(owner, "requires_grad", False):  # torch refuses these; a kernel sees data only.
        owner = owner.detach()
    try:
        capsule = owner.__dlpack__(max_version=(1, 0), **options)
    except TypeError:
        described = getattr(owner, "__array_interface__", None)
        if described and described["data"][1]:  # Before 2.1, NumPy exports no read-only array.
            return from_interface(described, CPU, 0)
        capsule = owner.__dlpack__(**options)
    name = _capsule_name(capsule)
    address, read_only = _capsule_pointer(capsule, name), False
    if name == b"dltensor_versioned":
        managed = _Versioned.from_address(address)
        raw, read_only = managed.tensor, bool(managed.flags & _READ_ONLY)
    else:
        raw = _DLTensor.from_address(address)
    shape = tuple(raw.shape[: raw.ndim]) if raw.ndim else ()
    strides = tuple(raw.strides[: raw.ndim]) if raw.ndim and raw.strides else None
    return Export(
        raw.data or 0, raw.byte_offset, raw.device_type, raw.device_id, raw.code, raw.bits,
        raw.lanes, shape, strides, read_only, capsule,
    )  # fmt: skip


def from_interface(described: Mapping[str, Any], device_type: int, device: int) -> Export:
    """Read an `__array_interface__` or a `__cuda_array_interface__`. Raises BufferError."""
    typestr, steps = described["typestr"], described.get("strides")
    order = "<" if sys.byteorder == "little" else ">"
    if typestr[1] not in KINDS or typestr[0] not in ("|", "=", order):
        raise BufferError(f"its elements are {typestr}, which are not plain numbers")
    size = int(typestr[2:])
    if described.get("mask") is not None or any(step % size for step in steps or ()):
        raise BufferError("it has a mask, or strides that are not whole elements")
    address, read_only = described["data"]
    return Export(
        address or 0, 0, device_type, device, KINDS[typestr[1]], size * 8, 1,
        tuple(described["shape"]), steps and tuple(step // size for step in steps), read_only,
    )  # fmt: skip


def borrowed(export: Export) -> object:
    """A DLPack capsule that owns none of the memory. Consume it, or its description leaks."""
    ndim, head = len(export.shape), ctypes.sizeof(_Managed)
    block = _allocate(1, head + 16 * ndim)
    if not block:
        raise MemoryError
    sizes = (ctypes.c_int64 * ndim * 2).from_address(block + head)
    sizes[0][:], sizes[1][:] = list(export.shape), list(export.strides or _compact(export.shape))
    managed = _Managed.from_address(block)
    managed.deleter = _FREE
    managed.tensor = _DLTensor(
        export.data, export.device_type, export.device_id, ndim, export.code, export.bits,
        export.lanes, sizes[0], sizes[1], export.byte_offset,
    )  # fmt: skip
    return _new_capsule(block, _CAPSULE_NAME, None)


def _compact(shape: Sequence[int]) -> list[int]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return strides
