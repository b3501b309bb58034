"""Running a graph uncompiled after a miss, for `on_miss=eager`.

A forward graph gives way to the graph that Dynamo captured, which autograd then differentiates as
usual. A backward graph can miss by itself, after its forward has hit. It runs operator by operator.
"""

from contextvars import ContextVar
from importlib import import_module
from typing import Any

import torch

from kernelcache.integrations.patches import Original

_has_fallback: ContextVar[bool] = ContextVar("kernelcache_eager", default=False)
"""Whether Dynamo is the caller. Others, such as vLLM and AOTInductor, need compiled files."""


class Uncompiled(BaseException):
    """Ends a compile. torch would turn an `Exception` into an error of its own."""


def is_possible(gm: Any, *, backward: bool) -> bool:
    if torch._functorch.config.bundled_autograd_cache:  # The program means to save compiled code.
        return False
    if not backward:
        return _has_fallback.get()
    # Only compiled code draws the same numbers from a seed as the forward graph did.
    graphs = (each.graph for each in gm.modules() if isinstance(each, torch.fx.GraphModule))
    return not any("inductor_rand" in str(node.target) for graph in graphs for node in graph.nodes)


def forward(original: Original, /, backend: Any, gm: Any, *args: Any, **kwargs: Any) -> Any:
    token = _has_fallback.set(type(backend) is torch._TorchCompileInductorWrapper)
    try:
        return original(backend, gm, *args, **kwargs)
    except Uncompiled:
        gm.recompile()  # Inductor's first passes have edited it.
        return gm.forward
    finally:
        _has_fallback.reset(token)


def backward(original: Original, /, gm: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(gm, *args, **kwargs)
    except Uncompiled:
        if not kwargs.get("is_backward"):
            raise
    # The compiled forward graph has chosen the strides of what it saved, so a view may not fit.
    import_module("torch._inductor.fx_passes.post_grad").view_to_reshape(gm)
    gm.recompile()
    torch.fx._lazy_graph_module._LazyGraphModule.force_recompile(gm)
    return torch._functorch.aot_autograd.make_boxed_func(gm.forward)
