"""Where a function's names lead, and what stands for an object that wraps another."""

import contextvars
import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from types import FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

ABSENT = ("absent",)


def member(owner: Any, name: str, followed: Callable[[Any], bool]) -> Any:
    """An attribute, or `NotImplemented` if it may depend on all of `owner`.

    A property is not run: its bound getter comes back. Only `followed` functions are bound.
    """
    if isinstance(owner, ModuleType):
        return getattr(owner, name, ABSENT)
    if any(f"{base.__module__}.{base.__qualname__}" in _BY_NAME for base in type(owner).__mro__):
        return NotImplemented
    found = inspect.getattr_static(owner, name, NotImplemented)
    is_class = isinstance(owner, type)
    if isinstance(type(owner).__getattribute__, FunctionType):
        return NotImplemented
    if not hasattr(type(found), "__get__") or (not is_class and name in state(owner)):
        return found
    if isinstance(found, MemberDescriptorType) and not is_class:
        return getattr(owner, name, ABSENT)
    if isinstance(found, staticmethod):
        return found.__func__
    if isinstance(found, classmethod) and followed(found.__func__):
        return MethodType(found.__func__, owner if is_class else type(owner))
    function: Any = found.fget if isinstance(found, property) else found
    if not followed(function):
        return NotImplemented
    if is_class and any(name in vars(base) for base in owner.__mro__):
        return function
    return MethodType(function, owner)


def state(value: object) -> dict[str, Any]:
    """An object's own attributes, read without running its code."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}


def closure(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # Not yet assigned.
            found[name] = ABSENT
    return found


def _attributes(*names: str) -> Callable[[Any], object]:
    return lambda value: [getattr(value, name, None) for name in names]


def _nothing(value: object) -> None:
    """For what changes no result, such as a lock or a logger."""


def _tensor(tensor: Any) -> object:
    torch = sys.modules["torch"]
    layout = tensor.dtype, tuple(tensor.shape), tensor.device.type, tensor.requires_grad
    if tensor.is_meta:
        return layout
    # Compilers trace under modes in which a copy would hold no data.
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():  # noqa: SLF001
        flat = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
        data = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        return layout, tensor.stride(), data.numpy().tobytes(), state(tensor)


def _array(array: Any) -> object:
    data = array.tolist() if array.dtype.hasobject else array.tobytes()
    return array.dtype.descr, array.shape, array.strides, array.flags.writeable, data, state(array)


_BY_CLASS: Sequence[tuple[Any, Callable[[Any], object]]] = (
    (staticmethod | classmethod, _attributes("__func__")),
    (property, _attributes("fget", "fset", "fdel")),
    (functools.cached_property, _attributes("func")),
    (functools.partial | functools.partialmethod, _attributes("func", "args", "keywords")),
    (MappingProxyType, dict),
    (weakref.ref, lambda reference: reference()),
    (contextvars.ContextVar, lambda variable: variable.get(ABSENT)),
    (threading.local, vars),
    (type(threading.Lock()) | type(threading.RLock()) | threading.Condition, _nothing),
)
# By name, so that none of these packages is imported.
_BY_NAME: dict[str, Callable[[Any], object]] = {
    "logging.Logger": _nothing,
    "logging.LoggerAdapter": _nothing,
    "torch.dtype": str,
    "torch.layout": str,
    "torch.memory_format": str,
    "torch._ops.OpOverload": str,
    "torch._ops.OpOverloadPacket": str,
    "torch._ops.HigherOrderOperator": lambda operator: operator.name(),
    "triton.language.core.constexpr": _attributes("value"),
    "triton.runtime.jit.BoundConstexprFunction": _attributes("__func__", "__self__"),
    "triton.runtime.jit.JITCallable": _attributes(
        "src", "fn", "noinline", "debug", "do_not_specialize", "do_not_specialize_on_alignment"
    ),
    "triton.runtime.autotuner.Autotuner": _attributes(
        "fn", "configs", "keys", "reset_to_zero", "restore_value", "early_config_prune"
    ),
}
_BULK = {"torch.Tensor": _tensor, "numpy.ndarray": _array}


def stand_in(value: object, *, bulk: bool) -> object:
    """What to key in place of `value`, or `NotImplemented`. Arrays need `bulk` to count."""
    for base in type(value).__mro__:
        name = f"{base.__module__}.{base.__qualname__}"
        if name in _BY_NAME:
            return _BY_NAME[name](value)
        if name in _BULK:
            return _BULK[name](value) if bulk else None
    return next((get(value) for kind, get in _BY_CLASS if isinstance(value, kind)), NotImplemented)
