"""The values that Dynamo read while it traced a model, such as `L['self'].norm.eps`.

Dynamo would guard each of them. vLLM drops those guards, and trusts its hash of the configuration.
Here they are read again, once, before a stored model is loaded.
"""

import builtins
import enum
import functools
import numbers
import os
import re
import sys
from collections import deque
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
_NAMESPACE = re.compile(r"^[^ ]*(__dict__\)?|__globals__|__builtins_dict__\w*'\])$")
# The guards on what an object lacks, and the question that each asks.
_OF_PRESENCE = {
    re.compile("(DICT|SET)_(NOT_)?CONTAINS"): "{1!r} in {0}",
    re.compile("HASATTR"): "hasattr({0}, {1!r})",
    re.compile("NOT_PRESENT_IN_GENERIC_DICT"): "{1!r} in vars({0})",
}


def expressions(traced: Any, model: Any) -> Iterator[str]:
    """What the trace with this result has read."""
    names = set()
    for guard in traced.output_graph.guards:
        if name := guard.name:
            names.add(name)
            kind, given = guard.create_fn_name(), getattr(guard.create_fn, "keywords", {})
            for pattern, question in _OF_PRESENCE.items():
                if pattern.fullmatch(kind):
                    yield question.format(name, given.get("key", given.get("attr")))
            if "source_b" in given:  # One tensor under two names is one input of the graph.
                yield f"{name} is {given['source_b'].name}"
    yield from names
    values = [value for _, value in _values(names, model)]
    if any(value is os.environ for value in values):  # Dynamo has no guard for an unset variable.
        values += [constant for code in traced.traced_code for constant in code.co_consts]
        texts = {text for text in values if type(text) is str and text.isidentifier()}
        yield from (f"variables({text!r})" for text in texts)


def evaluate(wanted: Iterable[str], model: Any) -> dict[str, str]:
    """A digest of each expression's value, since a value may be a secret. Raises `Unkeyable`."""
    return {
        expression: sha256(ascii(_describe(value)).encode()).hexdigest()[:16]
        for expression, value in _values(wanted, model)
    }


def _values(wanted: Iterable[str], model: Any) -> Iterator[tuple[str, Any]]:
    scope = {"L": {"self": model}, "G": _Globals(model.forward.__globals__)}
    scope |= {"source_of": _source_of, "variables": _variables}
    scope |= torch._dynamo.guards._get_closure_vars()
    for expression in wanted:
        try:
            value = eval(expression, scope)
        except Exception:  # noqa: BLE001 - such as for an argument, which any call may change.
            value = NotImplemented
        # These hold much else, which differs between processes.
        is_shared = value is sys.modules or value is vars(os.environ)["_data"]
        yield expression, None if is_shared or _NAMESPACE.search(expression) else value


def _source_of(module: str) -> str:
    return content(Path(str(import_module(module).__file__)))


def _variables(text: str) -> list[tuple[str, str]]:
    """The one of this name, or those whose names the text may begin."""
    if len(text) > 2 and text.endswith("_"):
        return sorted(item for item in os.environ.items() if item[0].startswith(text))
    return [(text, os.environ[text])] if text in os.environ else []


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
    """An object's attributes are left out: each one that was read has its own expression."""
    kind = type(value)
    if issubclass(kind, _PRINTED):
        return kind.__name__, str(value)
    if issubclass(kind, torch.Tensor):
        strides = value.stride() if value.layout is torch.strided else ()
        return kind.__name__, value.dtype, value.device, value.shape, strides
    if issubclass(kind, tuple | list | deque | dict):  # Of a dictionary, which keys it has.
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
