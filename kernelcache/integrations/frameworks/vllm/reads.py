"""The values that Dynamo read while it traced a model, such as `L['self'].norm.eps`.

Dynamo would guard each of them. vLLM drops those guards, and trusts its hash of the configuration.
Here they are read again, once, before a stored model is loaded.
"""

import builtins
import enum
import functools
import numbers
import re
from collections.abc import Iterable, Iterator
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from kernelcache.integrations import fingerprint
from kernelcache.integrations.frameworks.vllm.code import content

_PRINTED = (
    *(type(None), numbers.Number, str, bytes, slice, range, enum.Enum),
    *(torch.dtype, torch.device, torch._ops.OperatorBase, torch._ops.OpOverloadPacket),
)
_OF_SIZE = re.compile("LENGTH|KEYS|EMPTY")
# The guards on what an object lacks, and the question that each asks.
_OF_PRESENCE = {
    re.compile("(DICT|SET)_(NOT_)?CONTAINS"): "{1!r} in {0}",
    re.compile("HASATTR"): "hasattr({0}, {1!r})",
    re.compile("NOT_PRESENT_IN_GENERIC_DICT"): "{1!r} in vars({0})",
}


def expressions(guards: Iterable[Any]) -> Iterator[str]:
    for guard in guards:
        if name := guard.name:
            kind, given = guard.create_fn_name(), getattr(guard.create_fn, "keywords", {})
            yield name
            if _OF_SIZE.search(kind):
                yield f"[each if type(each) is str else 0 for each in {name}]"
            for pattern, question in _OF_PRESENCE.items():
                if pattern.fullmatch(kind):
                    yield question.format(name, given.get("key", given.get("attr")))


def evaluate(wanted: Iterable[str], model: Any) -> dict[str, str]:
    """A digest of each expression's value, since a value may be a secret. Raises `Unkeyable`."""
    scope = {"L": {"self": model}, "G": _Globals(model.forward.__globals__)}
    scope |= {"source_of": _source_of, **torch._dynamo.guards._get_closure_vars()}
    found = {}
    for expression in wanted:
        try:
            value = eval(expression, scope)
        except Exception:  # noqa: BLE001 - such as for an argument, which any call may change.
            value = NotImplemented
        found[expression] = sha256(ascii(_describe(value)).encode()).hexdigest()[:16]
    return found


def _source_of(module: str) -> str:
    return content(Path(str(import_module(module).__file__)))


class _Globals:
    """With those that Dynamo adds as it traces."""

    def __init__(self, scope: dict[str, Any]) -> None:
        self._scope = scope

    def __getitem__(self, name: str) -> Any:
        if name.startswith("__import_"):
            return import_module(name.removeprefix("__import_").replace("_dot_", "."))
        if name.startswith("__builtins_dict__"):
            return vars(builtins)
        if name.startswith("___unnamed_scope"):
            raise KeyError(name)
        return self._scope[name]


def _describe(value: Any) -> object:
    """What an object holds is left out: each thing that was read from it has its own expression."""
    kind = type(value)
    if issubclass(kind, _PRINTED):
        return kind.__name__, str(value)
    if issubclass(kind, torch.Tensor):
        strides = value.stride() if value.layout is torch.strided else ()
        return kind.__name__, value.dtype, value.device, value.shape, strides
    if issubclass(kind, tuple | list):
        return kind.__name__, [_describe(each) for each in value]
    if issubclass(kind, set | frozenset):
        return sorted(ascii(_describe(each)) for each in value)
    if kind is MethodType:
        return _describe(value.__func__)
    if kind is FunctionType:
        return value.__globals__.get("__name__"), _describe(value.__code__)
    if kind is CodeType:
        return value.co_qualname, value.co_code, value.co_names, _describe(value.co_consts)
    if kind is functools.partial:
        return _describe([value.func, value.args, *value.keywords.items()])
    if issubclass(kind, type | ModuleType) or kind is type(len):
        return getattr(value, "__module__", ""), value.__name__
    if kind.__module__.startswith("triton.runtime."):  # A kernel, whose reads Dynamo does not see.
        return fingerprint(value, keyed=["torch"])
    return kind.__module__, kind.__qualname__
