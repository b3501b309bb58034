"""A parameter's type, as include/kernelcache/codes.h encodes it."""

import math
import struct
import sys
from collections.abc import Sequence

from kernelcache.adapters.calls import dlpack
from kernelcache.adapters.calls.kernel import Writes

OTHER, VOID, SCALAR, POINTER, STREAM, STRUCT = 0, 1, 2, 3, 5, 7


def is_numpy_bool(value: object) -> bool:
    """Unlike NumPy's other scalars, it is no `Number` and has no `__index__`."""
    return isinstance(value, getattr(sys.modules.get("numpy"), "bool_", ()))


def bfloat16_bits(number: float) -> int:
    """Rounds to nearest even, as types.h does. Raises OverflowError beyond the range of a float."""
    if math.isnan(number):  # Rounding could carry a NaN's payload into its sign.
        return 0x7FC0
    wide = int.from_bytes(struct.pack("<f", number), "little")
    return (wide + 0x7FFF + (wide >> 16 & 1)) >> 16


class Code(int):
    @property
    def kind(self) -> int:
        return self & 15

    @property
    def writable(self) -> bool:
        return bool(self & 16)

    @property
    def may_write(self) -> bool:
        """Also true of a type that says nothing of `const`, such as tvm-ffi's tensors."""
        return self.writable or self.kind == OTHER

    @property
    def is_char(self) -> bool:
        return bool(self & 32)

    @property
    def family(self) -> int:
        return self >> 8 & 255

    @property
    def is_float(self) -> bool:
        return self.family in (dlpack.FLOAT, dlpack.BFLOAT)

    @property
    def bits(self) -> int:
        """Zero for a pointer to elements of any type."""
        return self >> 16

    @property
    def size(self) -> int:
        """Of a struct, in bytes."""
        return self.bits

    @property
    def dtype(self) -> str:
        return dlpack.dtype_name(self.family, self.bits)

    def accepts(self, dtype: str) -> bool:
        """Whether a pointer of this type may be given a tensor of `dtype`."""
        takes_bytes = self.is_char or self.family in dlpack.FLOAT8
        return not self.bits or dtype == self.dtype or (takes_bytes and dtype in ("int8", "uint8"))

    def address_of(self, tensor: dlpack.Export, where: str) -> int:
        """For a pointer of this type. Checks all but the tensor's device and strides."""
        if tensor.lacks_data:
            raise ValueError(f"{where} has no data")
        self.check(tensor.dtype, where, read_only=tensor.read_only)
        return tensor.data + tensor.byte_offset

    def check(self, dtype: str, where: str, *, read_only: bool = False) -> None:
        if not self.accepts(dtype):
            raise TypeError(f"{where} must have dtype {self.dtype}, got {dtype}")
        if read_only and self.writable:
            raise ValueError(f"{where} is read-only, but the parameter is not const")


def effects(result: Code, params: Sequence[Code]) -> Writes | str:
    """A kernel's `Traits.effects`."""
    if result.kind != VOID:
        return "it returns a value"
    written = {i for i, code in enumerate(params) if code.may_write}
    return written.__contains__
