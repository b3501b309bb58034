"""The torch operator `kernelcache::call`, which stands for any kernel's call in a graph.

A call's arguments are sorted into lists by type, and the tensors by whether the kernel writes
them. A short text, the *form*, says how to put the call together again: `k(x, ptr(y), 3, grid=(n,
2))` has the form `r pw i grid=(ii)`. Dynamo traces `call` and what it calls, so those keep to
plain Python.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import statically_known_true

from kernelcache.adapters.calls import tokens
from kernelcache.adapters.calls.pointers import ptr

_LISTS = "rwifs"  # The form's letters for the operator's lists, in the schema's order.
_CONSTANTS = {"N": None, "T": True, "F": False}
_UNKNOWN = "?"
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def call(token: str, name: str, /, *args: Any, **options: Any) -> Any:
    """What Dynamo traces in place of a kernel."""
    if torch.compiler.is_dynamo_compiling():
        why, operands = _operands(token, name, args, options)
        if not why:
            return torch.ops.kernelcache.call.default(*operands)
        torch._dynamo.graph_break(msg=why)  # noqa: SLF001 - documented, despite its name.
    return _eagerly(token, name, args, options)


def record(token: str, name: str, args: Sequence[Any], options: Mapping[str, Any]) -> None:
    """For a tracer that runs the program itself, as torch.export does. It has no graph breaks."""
    if torch.jit.is_tracing():  # It cannot record an operator that takes a list of texts.
        raise RuntimeError(f"torch.jit.trace cannot record the kernel {name}; use torch.export")
    why, operands = _operands(token, name, args, options)
    if why:
        raise RuntimeError(why)
    torch.ops.kernelcache.call.default(*operands)


def is_traced(value: Any) -> bool:
    """Whether an argument is, or holds, a tensor or a number that a tracer is following."""
    if isinstance(value, list | tuple):
        return any(map(is_traced, value))
    value = value.value if isinstance(value, ptr) else value
    if isinstance(value, torch.Tensor):
        return is_fake(value) or torch.jit.is_tracing() or get_proxy_mode() is not None
    return isinstance(value, _SYMBOLS)


def _is_kernel(token: str, name: str) -> bool:
    module = tokens.keep(token)
    traits = getattr(module[name], "traits", None) if name in module else None
    return getattr(traits, "module", None) is module


def _effects(token: str, name: str, *keys: int | str) -> tuple[str, str]:
    """Why no graph can hold the kernel, if so; and `w` or `r` for each position or keyword."""
    writes = tokens.keep(token)[name].traits.effects()
    if isinstance(writes, str):
        return writes, "r" * len(keys)
    return "", "".join("w" if writes(key) else "r" for key in keys)


def _run(token: str, name: str, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    return tokens.keep(token)[name](*args, **options)


# Dynamo runs the first two as it traces, and never looks into the third.
is_kernel = torch.compiler.assume_constant_result(_is_kernel)
_constant_effects = torch.compiler.assume_constant_result(_effects)
_eagerly = torch.compiler.disable(_run)


def _operands(
    token: str, name: str, args: Sequence[Any], options: Mapping[str, Any]
) -> tuple[str, list[Any]]:
    """Why the call cannot go into a graph, if so; and the operator's arguments."""
    keys: list[int | str] = [*range(len(args)), *options]
    why, uses = _constant_effects(token, name, *keys)
    lists: dict[str, list[Any]] = {letter: [] for letter in _LISTS}
    words = []
    for index, value in enumerate([*args, *options.values()]):
        key = keys[index]
        word = _sort(value, uses[index], lists)
        if not why and (_UNKNOWN in word or (key == "stream" and value is not None)):
            label = key if isinstance(key, str) else key + 1
            why = f"argument {label} is of a kind that a graph cannot hold"
        words.append(f"{key}={word}" if isinstance(key, str) else word)
    if not why and not lists["w"]:
        why = "it writes none of its tensors, so torch would drop the call"
    why = why and f"the kernel {name} cannot be traced: {why}"
    return why, [token, name, " ".join(words), *lists.values()]


def _sort(value: Any, use: str, lists: dict[str, list[Any]]) -> str:
    """Put a value into its list, and give its part of the form."""
    if isinstance(value, torch.Tensor):
        # As in an eager call, autograd does not see the kernel.
        lists[use].append(value.detach() if value.requires_grad else value)
        return use
    if value is None:
        return "N"
    if isinstance(value, bool | torch.SymBool):
        return "T" if value else "F"
    if isinstance(value, ptr):  # An address would hide from torch what the kernel touches.
        is_address = isinstance(value.value, int | torch.SymInt)
        return _UNKNOWN if is_address else "p" + _sort(value.value, use, lists)
    if isinstance(value, list | tuple):
        return "(" + "".join([_sort(item, use, lists) for item in value]) + ")"
    if isinstance(value, int | torch.SymInt) and not statically_known_true(value >= 2**63):
        letter = "i"
    elif isinstance(value, float | torch.SymFloat):
        letter = "f"
    elif isinstance(value, str):
        letter = "s"
    else:
        return _UNKNOWN
    lists[letter].append(value)
    return letter


def _unsort(letters: Iterator[str], lists: Mapping[str, Iterator[Any]]) -> Iterator[Any]:
    """The values that `letters` stands for, up to a closing bracket."""
    for letter in letters:
        if letter in lists:
            yield next(lists[letter])
        elif letter == "p":
            yield ptr(next(_unsort(letters, lists)))
        elif letter == "(":
            yield tuple(_unsort(letters, lists))
        elif letter == ")":
            return
        else:
            yield _CONSTANTS[letter]


def _implementation(token: str, name: str, form: str, *operands: Sequence[Any]) -> None:
    lists = dict(zip(_LISTS, map(iter, operands), strict=True))
    args, options = [], {}
    for word in form.split():
        keyword, _, letters = word.rpartition("=")
        value = next(_unsort(iter(letters), lists))
        if keyword:
            options[keyword] = value
        else:
            args.append(value)
    _run(token, name, args, options)


_library = torch.library.Library("kernelcache", "DEF")
_library.define(
    "call(str module, str kernel, str form, Tensor[] reads, Tensor(a!)[] writes, "
    "SymInt[] integers, float[] floats, str[] texts) -> ()",
    # The caller may have passed the strides as numbers. The first tag is torch 2.8's.
    tags=[getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)],
)
_library.impl("call", _implementation, "CompositeExplicitAutograd")
torch.library.register_fake("kernelcache::call", lambda *operands: None, lib=_library)
