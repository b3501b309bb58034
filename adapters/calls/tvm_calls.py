"""Calls that tvm-ffi cannot make alone: with `kc.ptr`, a read-only array, a NumPy bool or a uint64.

The binding's half of this is in arguments.h.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import lru_cache
from numbers import Integral
from typing import Any

import tvm_ffi

from kernelcache.adapters.calls import codes, dlpack
from kernelcache.adapters.calls.codes import POINTER, STREAM, Code, is_numpy_bool
from kernelcache.adapters.calls.kernel import Writes
from kernelcache.adapters.calls.pointers import bare_address, is_array, ptr
from kernelcache.adapters.calls.symbols import symbol_of
from kernelcache.adapters.calls.tensors import torch_type
from kernelcache.adapters.calls.tvm_library import unsigned_result
from kernelcache.base.forks import cached_property

_NOTES_FOLLOW = 0x6B636E6F746573
_NO_NOTE = "\0"
_UNKNOWN = (
    "its parameters are unknown, since the source exports it by itself, or an earlier release of "
    "kernelcache built it"
)


Locate = Callable[[Code, Any, str], int]
"""Checks an array for a pointer parameter, and gives its address. The text names the argument."""


class Signature:
    """The types of a function's result and arguments, read from its library on first need."""

    def __init__(self, module: Any, name: str) -> None:
        self._module, self._name = module, name

    @cached_property
    def _codes(self) -> list[Code]:
        try:
            address = self._module.get_function(f"kernelcache_signature_{symbol_of(self._name)}")()
        except AttributeError:
            address = 0
        if not address:
            return []
        table = ctypes.cast(address, ctypes.POINTER(ctypes.c_uint))
        return [Code(code) for code in table[1 : 2 + table[0]] if code != STREAM]

    def effects(self) -> Writes | str:
        return codes.effects(self._codes[0], self._codes[1:]) if self._codes else _UNKNOWN

    def writes(self, index: int) -> bool:
        """Whether the argument at `index` may be written, as far as the types say."""
        known = self._codes[1 + index : 2 + index]
        return not known or known[0].may_write

    def lower(self, args: Sequence[Any], locate: Locate, kind: int, device: int) -> list[Any]:
        """Replace each `ptr` by a tensor with no elements, at its address and on that device."""
        lowered = list(args)
        for place, arg in enumerate(args, 1):
            if type(arg) is not ptr:
                continue
            where, value = f"{self._name}: argument {place}", arg.value
            if not self._codes:
                raise TypeError(f"{where} cannot be kc.ptr: {_UNKNOWN}")
            if place >= len(self._codes):  # The binding words this error.
                break
            if (code := self._codes[place]).kind != POINTER:
                raise TypeError(f"{where} is not a pointer to data, so it cannot be kc.ptr")
            if isinstance(value, torch_type()) and _is_on(value, kind, device):  # Spares an export.
                code.check(str(value.dtype).removeprefix("torch."), where)
                address = value.data_ptr()
            elif is_array(value):
                address = locate(code, value, where)
            else:
                address = bare_address(value, where)
            lowered[place - 1] = _marker(address, code, kind, device)
        return lowered


def _is_on(tensor: Any, kind: int, device: int) -> bool:
    return bool(
        tensor.is_cpu if kind == dlpack.CPU else tensor.is_cuda and tensor.get_device() == device
    )


@lru_cache(maxsize=1024)  # It owns nothing, and an allocator gives out the same addresses again.
def _marker(address: int, code: Code, kind: int, device: int) -> object:
    return borrow(dlpack.Export(address, 0, kind, device, code.family, code.bits or 8, 1, (0,)))


def borrow(export: dlpack.Export) -> object:
    return tvm_ffi.from_dlpack(dlpack.borrowed(export))


def on_host(code: Code, value: Any, where: str) -> int:
    tensor = dlpack.read(value) if hasattr(value, "__dlpack__") else None
    if tensor is None or tensor.device_type not in dlpack.HOST_MEMORY:
        raise ValueError(f"{where} must be on the CPU, and is on another device")
    return code.address_of(tensor, where)


def second_try(function: Any, name: str, args: Sequence[object], error: Exception) -> Any:
    """Finish a call that raised `error`. The kernel runs at most once in all."""
    refused = str(error).startswith(f"{name}: argument")  # By the binding, before the kernel ran.
    has_bool = refused and any(map(is_numpy_bool, args))
    if isinstance(error, TypeError) and not has_bool:
        raise error
    pairs = [_stand_in(arg, f"{name}: argument {place}") for place, arg in enumerate(args, 1)]
    if (notes := "".join(note for _, note in pairs)).strip(_NO_NOTE) or has_bool:
        kept = ctypes.create_string_buffer(notes.encode())
        try:
            return function(
                *(arg for arg, _ in pairs), _NOTES_FOLLOW, ctypes.cast(kept, ctypes.c_void_p)
            )
        except Exception as second:  # noqa: BLE001 - raised below, without the first as its context.
            error = second
    return unsigned_result(error)


def _stand_in(arg: Any, where: str) -> tuple[object, str]:
    if is_numpy_bool(arg):
        return bool(arg), _NO_NOTE
    if isinstance(arg, Integral) and not -(2**63) <= (number := int(arg)) < 2**63:
        return (number - 2**64, "u") if 0 < number < 2**64 else (float(number), "h")
    if not hasattr(arg, "__dlpack__"):
        return arg, _NO_NOTE
    try:
        tvm_ffi.from_dlpack(arg)
    except BufferError:
        return _read_only(arg, where), "r"
    return arg, _NO_NOTE


def _read_only(array: Any, where: str) -> object:
    """Only DLPack 1.0 can say "read-only", and tvm-ffi asks for the older kind."""
    try:
        try:
            return tvm_ffi.from_dlpack(array.__dlpack__(max_version=(1, 0)))
        except TypeError:  # A producer from before DLPack 1.0.
            return borrow(dlpack.read(array))
    except (BufferError, TypeError) as error:
        raise TypeError(f"{where} cannot be passed by DLPack: {error}") from None
