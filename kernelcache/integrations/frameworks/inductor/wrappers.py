"""Telling torch's own code from *foreign* code: the program's, or another package's.

torch keeps a foreign function inside wrappers of its own, beside much that decides nothing.
"""

import enum
import functools
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch

_NOT_FOREIGN = {"torch", "functorch", "sympy", "typing_extensions", *sys.stdlib_module_names}
# The classes of torch's whose attributes are what a program registered.
_HOLDERS = {
    *("Info", "CustomOpConfig", "DeviceCodegen", "InplaceableOp", "autocast"),
    *("GraphPatternEntry", "LoweringPatternEntry", "ReplacementPatternEntry"),
}
_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size)


def is_foreign(value: Any) -> bool:
    kind = type(value)
    if kind is MethodType:  # torch makes some of its methods with `exec`, in no module.
        in_module = "__name__" in getattr(value.__func__, "__globals__", ())
        return is_foreign(value.__self__) or (in_module and is_foreign(value.__func__))
    if kind is FunctionType:  # A decorator copies `__module__` from what it wraps.
        module = value.__globals__.get("__name__", "")
    elif kind is BuiltinFunctionType or issubclass(kind, type):
        module = value.__module__ or "builtins"
    else:
        module = kind.__module__
    return str(module).partition(".")[0] not in _NOT_FOREIGN


def holds_foreign(value: Any, seen: set[int] | None = None) -> bool:
    seen = set() if seen is None else seen
    if type(value) in _PLAIN or id(value) in seen:
        return False
    seen.add(id(value))
    return is_foreign(value) or any(holds_foreign(each, seen) for each in _inside(value) or ())


def unwrapped(value: Any) -> Any:
    """What to key in place of one of torch's wrappers, or `NotImplemented` for anything else."""
    inside = None if is_foreign(value) or type(value) is functools.partial else _inside(value)
    if inside is None:
        return NotImplemented
    name = getattr(getattr(value, "__code__", None), "co_qualname", type(value).__name__)
    # A pattern keeps the uninitialized tensors that it was traced with.
    left_out = torch.Tensor if name.startswith("register_replacement") else ()
    return name, [
        each for each in flat(inside) if _decides(each) and not isinstance(each, left_out)
    ]


def flat(values: Any) -> Iterator[Any]:
    for value in values:
        if type(value) in (list, tuple, dict):
            yield from flat(_inside(value) or ())
        else:
            yield value


def _decides(value: Any) -> bool:
    """Not so torch's own bookkeeping, such as a `Library` or a registry's entry."""
    operators = torch._ops.OperatorBase, torch._ops.OpOverloadPacket, torch.library.CustomOpDef
    code = type, BuiltinFunctionType, torch.nn.Module, torch._inductor.pattern_matcher.PatternExpr
    kinds = (*_PLAIN, *operators, *code, enum.Enum, torch.Tensor)
    return isinstance(value, kinds) or is_foreign(value) or _inside(value) is not None


def _inside(value: Any) -> list[Any] | None:
    kind = type(value)
    if kind is FunctionType:
        found = []
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # Not yet assigned.
                found += [] if name == "checked" else [cell.cell_contents]  # A first call sets it.
        return found
    if kind in (list, tuple):
        return list(value)
    if kind is dict:  # A table by operator is read one operator at a time.
        return [each for item in value.items() if type(item[0]) is str for each in item]
    if kind is functools.partial:
        return [value.func, value.args, value.keywords]
    if kind.__name__ == "_lru_cache_wrapper":
        return [value.__wrapped__]
    if kind.__name__ == "PatternMatcherPass":
        return [entry for entries in value.patterns.values() for entry in entries]
    if kind.__name__ in _HOLDERS:
        return list(vars(value).values())
    if issubclass(kind, type) and issubclass(value, torch.autograd.Function):
        return [value.__name__, value.forward, value.backward]
    return None
