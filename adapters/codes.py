"""A parameter's type, as include/kernelcache/codes.h encodes it."""

import sys

from kernelcache.adapters import dlpack

OTHER, VOID, SCALAR, POINTER = 0, 1, 2, 3


def is_numpy_bool(value: object) -> bool:
    """Unlike NumPy's other scalars, it is no `Number` and has no `__index__`."""
    return isinstance(value, getattr(sys.modules.get("numpy"), "bool_", ()))


class Code(int):
    @property
    def kind(self) -> int:
        return self & 15

    @property
    def writable(self) -> bool:
        return bool(self & 16)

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
    def dtype(self) -> str:
        return dlpack.dtype_name(self.family, self.bits)

    def accepts(self, dtype: str) -> bool:
        """Whether a pointer of this type may be given a tensor of `dtype`."""
        return not self.bits or dtype in (("int8", "uint8") if self.is_char else (self.dtype,))
