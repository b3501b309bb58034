"""Loading a library with ctypes, and giving its functions the types that the compiler deduced."""

import ctypes
import operator
from functools import partial
from types import SimpleNamespace
from typing import Any

from kernelcache.adapters.calls import codes, dlpack, tensors
from kernelcache.adapters.calls.codes import POINTER, SCALAR, VOID, Code, is_numpy_bool
from kernelcache.adapters.calls.kernel import Portable, Traits, dynamo_is_tracing
from kernelcache.adapters.calls.pointers import bare_address, ptr
from kernelcache.adapters.calls.symbols import symbol_of, unloadable
from kernelcache.adapters.interface import Loaded

_INTEGERS = [f"{family}{bits}" for family in ("int", "uint") for bits in (8, 16, 32, 64)]
_NUMBERS = {name: getattr(ctypes, f"c_{name}") for name in ("bool", *_INTEGERS)}
_NUMBERS |= {"float32": ctypes.c_float, "float64": ctypes.c_double}


class _Function(Portable, ctypes._CFuncPtr):  # type: ignore[name-defined,misc]  # noqa: SLF001
    _flags_ = ctypes._FUNCFLAG_CDECL  # type: ignore[attr-defined]  # noqa: SLF001
    _restype_ = ctypes.c_int


class _Typed(_Function):
    _flags_ = 0  # Outside Windows, all that CDECL does is to let extra arguments pass.


class _Traceable(_Typed):
    """A function with pointer parameters. Converting a tensor takes far longer than this detour."""

    _flags_ = _Typed._flags_

    def __call__(self, *args: Any) -> Any:
        if dynamo_is_tracing():
            from kernelcache.adapters.calls import torch_op

            return torch_op.call(self.traits.token, self.traits.name, *args)
        return self.call(*args)


def load_library(path: str) -> Loaded:
    try:
        library = ctypes.CDLL(path)
    except OSError as error:
        raise unloadable(path, error) from error

    def kernel(name: str) -> Any:
        try:
            describe = library[f"kernelcache_describe_{symbol_of(name)}"]
        except AttributeError:
            untyped = _Function((name, library))
            untyped.__name__ = name
            untyped.traits = Traits(name, lambda: "it is not named in functions")
            return untyped
        describe.restype = ctypes.c_void_p
        table = ctypes.POINTER(ctypes.c_uint)()
        address = describe(ctypes.byref(table))
        return _function(name, address, table[1 : 2 + table[0]] if table else [0])

    return Loaded(library, kernel)


def _function(name: str, address: int, table: list[int]) -> Any:
    """A real ctypes function. Where a type is not plain, the caller sets the types as usual."""
    result, *params = map(Code, table)
    kind = result.kind
    restype = None if kind == VOID else ctypes.c_void_p if kind == POINTER else _number(result)
    has_pointers = any(code.kind == POINTER for code in params)
    function = (_Traceable if has_pointers else _Typed)(address)
    function.__name__, function.restype = name, restype
    converters = [_converter(name, code) for code in params]
    function.argtypes = converters if result and None not in converters else None
    function.traits = Traits(
        name, lambda: codes.effects(result, params) if function.argtypes else "it has no types"
    )
    function.call = function.traits.traceable(partial(_Function.__call__, function))
    return function


def _number(code: Code) -> Any:
    return _NUMBERS.get(code.dtype, ctypes.c_int)


def _converter(name: str, code: Code) -> object:
    """An item of `argtypes`. ctypes reports its errors with the argument's number."""
    if code.kind == POINTER:
        return SimpleNamespace(from_param=partial(_pointer, name, code))
    if code.kind == SCALAR and code.dtype in _NUMBERS:
        return SimpleNamespace(from_param=partial(_scalar, name, code, _number(code)))
    return None


def _scalar(name: str, code: Code, wanted: Any, value: Any) -> object:
    if isinstance(value, ctypes._SimpleCData):  # noqa: SLF001 - documented, despite its name.
        value = value.value
    if code.is_float:
        return wanted(value)
    converted = wanted(operator.index(bool(value) if is_numpy_bool(value) else value))
    if converted.value != value:
        raise OverflowError(f"{name}: {value} is out of range for {code.dtype}")
    return converted


def _pointer(name: str, code: Code, value: Any) -> object:
    if any_strides := type(value) is ptr:
        if not hasattr(value := value.value, "__dlpack__"):
            return ctypes.c_void_p(bare_address(value, name))
    elif not hasattr(value, "__dlpack__"):
        if isinstance(value, str) and code.is_char:
            value = value.encode()
        if isinstance(value, str) or (isinstance(value, bytes) and code.writable):
            raise TypeError(f"{name} needs a tensor or a pointer, got {type(value).__name__}")
        return ctypes.c_void_p.from_param(value)
    tensors.check(value, f"{name}: the tensor")
    tensor = dlpack.read(value)
    if tensor.lacks_data:
        raise ValueError(f"{name}: the tensor has no data")
    if not code.accepts(tensor.dtype):
        raise TypeError(f"{name} needs dtype {code.dtype}, got {tensor.dtype}")
    if tensor.device_type not in dlpack.HOST_MEMORY:
        raise ValueError(f"{name} needs a tensor on the CPU, got one on another device")
    if not (any_strides or tensor.contiguous):
        raise ValueError(f"{name} needs a contiguous tensor; copy it, or pass kc.ptr(x)")
    if tensor.read_only and code.writable:
        raise ValueError(f"{name} needs a writable tensor, got a read-only one")
    return ctypes.c_void_p(tensor.data + tensor.byte_offset)
