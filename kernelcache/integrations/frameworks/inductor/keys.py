"""What a graph depends on and torch's keys leave out, as named parts of a key.

torch keys an operator by its name, and a pass by what its `uuid()` says. Most graphs involve no
foreign code, and have no parts.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch._inductor import config, decomposition
from torch._inductor.codegen import common
from torch._inductor.pattern_matcher import PatternExpr, PatternMatcherPass
from torch._inductor.virtualized import V

from kernelcache.integrations import Unkeyable, fingerprint, is_installed
from kernelcache.integrations.frameworks.inductor import operators
from kernelcache.integrations.frameworks.inductor.operators import Table, name_of
from kernelcache.integrations.frameworks.inductor.wrappers import (
    flat,
    holds_foreign,
    is_foreign,
    unwrapped,
)
from kernelcache.integrations.frameworks.triton.values import compiler_variables

Named = Iterator[tuple[str, Any]]

KEYS_THREADS = torch.__version__ >= (2, 13)


class Print(NamedTuple):
    value: Any
    digest: str
    operators: list[Any]
    """Those that the value's code can call."""


Prints = dict[int, Print]
"""By the value's id: each as one compile first found it."""


class Keys:
    def __init__(self) -> None:
        self._foreign: dict[int, tuple[bool, Any]] = {}
        self._before: dict[str, str] = {}

    def parts(self, gm: Any, inputs: Any, table: Table | None, prints: Prints) -> dict[str, str]:
        """`table` has the decompositions, if the graph is yet to be traced. Raises `Unkeyable`."""
        tables = [*operators.registries(), table or {}]
        tensors = list(_tensors([inputs, [_example(node) for node in _nodes(gm)]]))
        queue = [*_in_graph(gm, tensors), *self._in_process(tables)]
        queue += _other_decompositions(table)
        digests: dict[str, list[str]] = defaultdict(list)
        followed = set()
        for name, value in queue:  # It grows.
            try:
                if (reached := operators.overloads(value)) is None:
                    if id(value) not in prints:
                        prints[id(value)] = self._print(value)
                    digests[name].append(prints[id(value)].digest)
                    reached = prints[id(value)].operators
                for operator in reached:
                    if operator not in followed and not operators.is_own(operator):
                        followed.add(operator)
                        name = f"operator {name_of(operator)}"
                        queue += [(name, r) for r in operators.registrations(operator, tables)]
            except Unkeyable as error:
                raise Unkeyable(f"{name} cannot be keyed: {error}") from error
        parts = {name: fingerprint(each) for name, each in digests.items()}
        by_machine = config.cpp.threads < 1 and not config.cpp.dynamic_threads
        if by_machine and not KEYS_THREADS and any(t.device.type == "cpu" for t in tensors):
            parts["threads"] = str(torch.get_num_threads())
        if any(tensor.device.type != "cpu" for tensor in tensors):
            parts |= compiler_variables()  # The graph's pickle holds the kernels' binaries.
        return parts

    def settle(self, prints: Prints) -> None:
        """After a compile: what it did to a pass, such as counting a match, is no edit.

        A process that hits never runs the pass, and must find the next graph under the same key.
        """
        for before in prints.values():
            with suppress(Unkeyable):
                if (after := self._print(before.value).digest) != before.digest:
                    self._before[after] = before.digest

    def _print(self, value: Any) -> Print:
        reached: list[Any] = []

        def reduce(each: Any) -> Any:
            if (found := operators.overloads(each)) is not None:
                reached.extend(found)
                return [name_of(operator) for operator in found]
            return _stand_in(each)

        found = fingerprint(value, keyed=("torch", "functorch"), reduce=reduce)
        return Print(value, self._before.get(found, found), reached)

    def _in_process(self, tables: list[Table]) -> Named:
        """These count for every graph, since only a compile shows which of them it uses."""
        for name, function in operators.overrides(tables, self._holds_foreign):
            yield f"override of {name}", function
        for module in (config, torch._functorch.config):
            for name, value in changed_settings(module).items():
                if not name.startswith(("trace.", "cudagraph_policy")) and holds_foreign(value):
                    yield f"pass {name}", value
        for name, entry in _patterns():
            if self._holds_foreign(entry):
                yield f"patterns in {name}", entry
        for table in (common.device_codegens, getattr(common, "custom_backend_passes", {})):
            yield from ((f"backend {d}", each) for d, each in table.items() if holds_foreign(each))
        if is_foreign(V.choices):
            yield "Inductor's choices", type(V.choices)

    def _holds_foreign(self, value: Any) -> bool:
        """Remembered, since torch has some ten thousand functions in its tables."""
        if id(value) not in self._foreign:
            self._foreign[id(value)] = holds_foreign(value), value
        return self._foreign[id(value)][0]


def changed_settings(module: Any) -> dict[str, Any]:
    names = [name for name in module._config if not module._is_default(name)]
    values = {name: getattr(module, name) for name in names}
    return {name: each for name, each in values.items() if each is not module._config[name].default}


def _stand_in(value: Any) -> Any:
    if isinstance(value, PatternExpr):
        return re.sub(r" at 0x\w+", "", repr(value))
    if isinstance(value, torch._subclasses.FakeTensor):
        return str(value.dtype), str(value.shape)
    if _is_pass(value) and is_installed(value):
        # A library's pass holds its whole configuration, of which `uuid()` has what counts.
        # vLLM's also note when they last ran, which can be before the graph is keyed.
        held = flat([{n: each for n, each in vars(value).items() if not n.endswith("_time")}])
        kind = type(value).__qualname__, sys.modules[type(value).__module__]
        return kind, [each for each in held if _is_pass(each) or _is_programs(each)]
    return unwrapped(value)


def _is_pass(value: Any) -> bool:
    module = "torch._inductor.custom_graph_pass"
    return any(base.__module__ == module for base in type(value).__mro__)


def _is_programs(value: Any) -> bool:
    plain = type(value) in (bool, int, float, str)
    return plain or (callable(value) and is_foreign(value) and not is_installed(value))


def _nodes(gm: Any) -> list[Any]:
    graphs = [module.graph for module in gm.modules() if isinstance(module, torch.fx.GraphModule)]
    return [node for graph in graphs for node in graph.nodes]


def _example(node: Any) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def _tensors(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for each in value:
            yield from _tensors(each)
    elif isinstance(value, torch.Tensor):
        yield value
        if hasattr(value, "__tensor_flatten__"):
            yield from _tensors([getattr(value, name) for name in value.__tensor_flatten__()[0]])


def _in_graph(gm: Any, tensors: list[Any]) -> Named:
    for kind in filter(is_foreign, dict.fromkeys(map(type, tensors))):
        yield f"tensor class {name_of(kind)}", kind
    for module in gm.modules():
        if context := getattr(module, "__dict__", {}).get("meta", {}).get("_checkpoint_context_fn"):
            yield "checkpoint policy", context
    used: dict[int, Any] = {}
    for node in _nodes(gm):
        target = node.target
        if node.op == "call_module":
            target = type(node.graph.owning_module.get_submodule(target))
        elif node.op == "call_method":  # A program can add one.
            target = getattr(torch.Tensor, target, None)
        used[id(target)] = target
        for value in (*node.args, *node.kwargs.values()):  # As in `with_effects(token, operator)`.
            if isinstance(value, torch._ops.OperatorBase):
                used[id(value)] = value
        if "kernel_idx" in node.kwargs:
            kernels = sys.modules["torch._higher_order_ops.triton_kernel_wrap"].kernel_side_table
            kernel = inner = kernels.get_kernel(node.kwargs["kernel_idx"])
            while hasattr(inner, "fn"):
                inner = inner.fn
            yield f"Triton kernel {name_of(inner)}", kernel
    for value in used.values():
        if operators.overloads(value) is not None:
            yield "operator", value
        elif holds_foreign(value):
            yield f"function {name_of(value)}", value


def _other_decompositions(table: Table | None) -> Named:
    """A program may remove some of torch's decompositions, or put others of them in place."""
    if table is not None:
        usual = operators.usual_decompositions
        known = {*table, *usual} - {*decomposition.extra_random_decomps}
        for operator in sorted((o for o in known if table.get(o) is not usual.get(o)), key=str):
            if all(map(operators.is_own, operators.overloads(operator) or ())):
                yield "decompositions", (str(operator), table.get(operator))


def _patterns() -> Named:
    modules = sys.modules.copy()
    for name in sorted(name for name in modules if name.startswith("torch._inductor.fx_passes.")):
        for each in flat(v for k, v in vars(modules[name]).items() if not k.startswith("__")):
            if type(each) is PatternMatcherPass:
                for entries in list(each.patterns.values()):
                    yield from ((name.rpartition(".")[2], entry) for entry in entries)
