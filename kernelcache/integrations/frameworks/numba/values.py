"""Keying the values that Numba freezes into machine code."""

import ctypes
import hashlib
import re
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from numba.core import ir, types
from numba.core.ccallback import CFunc
from numba.core.typing.templates import Signature
from numba.experimental.jitclass.base import JitClassType
from numba.np.ufunc.dufunc import DUFunc
from numba.np.ufunc.gufunc import GUFunc
from numba.stencils.stencil import StencilFunc

from kernelcache.integrations import Unkeyable, fingerprint

KEYED = ("numba", "numba_cuda", "llvmlite", "numpy")
"""The toolchain stands for these packages."""
ADDRESS = re.compile(r"#[0-9a-f]{6,}| at 0x[0-9a-f]+")
C_FUNCTION: Any = ctypes._CFuncPtr  # type: ignore[attr-defined]

_NAMED = (type, FunctionType, types.Type, np.ndarray, C_FUNCTION, CFunc, DUFunc, GUFunc)


@dataclass(frozen=True)
class Made:
    """What a compiled library was made from. It is kept as the library's `kernelcache_made`."""

    identity: str | None
    """Equal for libraries that behave alike, in any process. None if it has no key."""
    stored: bool = False
    symbols: frozenset[str] = frozenset()
    """The names of its function and of those that were loaded or compiled for it."""


def made(result: Any) -> Made:
    return getattr(result.library, "kernelcache_made", Made(None))


def package_of(value: Any) -> str:
    own = value.__globals__.get("__name__") if isinstance(value, FunctionType) else None
    return str(own or getattr(value, "__module__", None)).partition(".")[0]


def is_dispatcher(value: object) -> bool:
    return not isinstance(value, type) and _is_a(value, "_DispatcherBase", "UFuncDispatcher")


def loops(ufunc: Any) -> list[str]:
    """A ufunc casts its arguments to a loop that it already has, so its loops decide results."""
    if isinstance(ufunc, DUFunc):
        return _identities(ufunc, ufunc._dispatcher.overloads)
    return _identities(ufunc, ufunc.gufunc_builder._cres)


class Reach:
    """Fingerprints values, and lists the objects in them that machine code can refer to.

    Equal fingerprints give lists that correspond, so an entry names an object by its place.
    """

    def __init__(self) -> None:
        self.objects: list[Any] = []
        self.places: dict[int, int] = {}
        self.seen: dict[int, object] = {}

    def key(self, value: object) -> str:
        return fingerprint(value, keyed=KEYED, reduce=self._reduce)

    def names(self) -> list[str]:
        """Loading imports modules by these names, and messages show them."""
        return [
            f"{value.__module__}.{value.__qualname__}"
            if isinstance(value, type | FunctionType)
            else type(value).__name__
            for value in self.objects
        ]

    def _reduce(self, value: Any) -> object:
        if id(value) not in self.seen:
            self.seen[id(value)] = value
            if isinstance(value, _NAMED) or is_dispatcher(value):
                self.places[id(value)] = len(self.objects)
                self.objects.append(value)
        return _stand_in(value)


def _stand_in(value: Any) -> object:
    kind = type(value)
    if isinstance(value, types.Type):
        return kind, _type(value)
    if isinstance(value, Signature):
        return value.return_type, value.args
    if is_dispatcher(value):
        return kind, _dispatcher(value)
    if isinstance(value, DUFunc):
        return kind, value._dispatcher, value._frozen, value.identity, loops(value)
    if isinstance(value, GUFunc):
        builder = value.gufunc_builder
        options = builder.signature, builder.targetoptions, builder.writable_args
        return kind, builder.nb_func, options, value._frozen, loops(value)
    if isinstance(value, CFunc):
        return kind, value._sig, value._pyfunc
    if isinstance(value, StencilFunc):
        return kind, value.kernel_ir.func_id.func, value.mode, value.options, _captured(value)
    if isinstance(value, JitClassType):
        return kind, value.class_type
    if _is_a(value, "_Intrinsic"):
        return kind, value._name, value._defn, value._prefer_literal, value._ctor_kwargs
    if isinstance(value, C_FUNCTION):  # Its address is filled in when the code is loaded.
        return C_FUNCTION, value.argtypes, value.restype, value._flags_
    if isinstance(value, np.ufunc):
        return kind, value.__name__, value.types
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:  # Even a library's.
        data = hashlib.sha256(value.tobytes()).hexdigest()
        return kind, repr(value.dtype), value.shape, value.strides, value.flags.aligned, data
    if _is_a(value, "_ObjModeContextType"):
        raise Unkeyable("a part of it runs in object mode")
    if hasattr(kind, "__cuda_array_interface__") and not isinstance(value, type):
        raise Unkeyable("it uses a global array on the GPU, whose address is in the code")
    return NotImplemented


def _is_a(value: object, *names: str) -> bool:
    """By name, since numba-cuda has copies of Numba's classes."""
    return any(b.__name__ in names and package_of(b) == "numba" for b in type(value).__mro__)


def _type(kind: Any) -> object:
    """A type's own `key` may be a name that leaves things out, or that holds an address."""
    if isinstance(kind, types.BaseFunction):
        return kind.typing_key
    return {
        name: ADDRESS.sub("", value) if name in ("name", "_key") and type(value) is str else value
        for name, value in sorted(vars(kind).items())
        if name != "_code" and not hasattr(getattr(type(kind), name, None), "attrname")
        if name != "_literal_type_cache"
    }


def _dispatcher(dispatcher: Any) -> object:
    function, compiler = dispatcher.py_func, getattr(dispatcher, "_compiler", None)
    options = dict(getattr(dispatcher, "targetoptions", {}))
    options.pop("extensions", None)  # They act when a CUDA kernel is launched.
    # A compile adds its own names for these variables, such as "x.1".
    declared = {n: t for n, t in getattr(dispatcher, "locals", {}).items() if n.isidentifier()}
    parts = [function, sorted(options.items()), declared]
    parts.append(getattr(compiler, "pipeline_class", None))
    if package_of(function) in KEYED:  # Numba has many functions of one name, and closures.
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        parts += [function.__code__.co_firstlineno, function.__defaults__, cells]
    if not getattr(dispatcher, "_can_compile", True):
        parts.append(list(dispatcher.overloads))
        if not _is_a(dispatcher, "CUDADispatcher"):
            parts.append(_identities(function, dispatcher.overloads))
    return parts


def _identities(function: Any, results: dict[Any, Any]) -> list[str]:
    found = [identity for result in results.values() if (identity := made(result).identity)]
    if len(found) < len(results):
        raise Unkeyable(f"it uses {function.__name__}, which could not be keyed")
    return found


def _captured(stencil: Any) -> list[object]:
    """A stencil reads its globals when it is defined."""
    values = [
        statement.value.value
        for block in stencil.kernel_ir.blocks.values()
        for statement in block.find_insts(ir.Assign)
        if isinstance(statement.value, ir.Global | ir.FreeVar)
    ]
    return [value.__name__ if isinstance(value, ModuleType) else value for value in values]
