"""torch.compile: each graph and each C++ binary is an entry.

keys       what a graph depends on that torch's key leaves out; `operators` and `wrappers` help
labels     a graph's name and description
graphs     looking graphs up, and storing them; `quoted_lines` and `compared` help
binaries   the same for C++
session    what those two share
eager      running a graph uncompiled after a miss
sources    mending Inductor's folder, in which it goes on working
"""

import functools
import os
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from kernelcache.integrations import Cache, identify_compiler, phase
from kernelcache.integrations.patches import (
    Original,
    around,
    replace_function,
    require,
    require_named,
)

TRIGGER = (
    "torch",  # Before the program defines an operator,
    "torch._inductor.decomposition",  # or changes this table.
    "torch._dynamo.convert_frame",
    "torch._inductor.codecache",  # Inductor's worker processes import this, but not the next.
    "torch._inductor.compile_fx",
)


def attach(module: ModuleType, cache: Cache) -> None:
    from kernelcache.integrations.frameworks.inductor import operators

    if module.__name__ == "torch":
        _wrap([(require(module, "library").Library, "impl", operators.record_kernel)])
    elif module.__name__ == "torch._dynamo.convert_frame":
        from kernelcache.integrations.frameworks.inductor import eager

        backend = require(import_module("torch"), "_TorchCompileInductorWrapper")
        _wrap([(backend, "__call__", eager.forward), (module, "_compile", _trace)])
    elif module.__name__ == "torch._inductor.decomposition":
        operators.usual_decompositions.update(require(module, "decompositions"))
    elif module.__name__ == "torch._inductor.codecache":
        from kernelcache.integrations.frameworks.inductor import sources

        graph = require(module, "CompiledFxGraph")
        _wrap([(module, "write", sources.write), (graph, "write_to_disk", sources.write_graph)])
    else:
        _attach_compiler(module, cache)


def prepare(cache: Cache) -> None:
    """Inductor's folder goes by its C++ compiler, even where all graphs are for a GPU."""
    identify_compiler(os.environ.get("CXX", "g++"), cache=cache)


def _trace(original: Original, /, code: Any, *args: Any, **kwargs: Any) -> Any:
    # A method's code may be a decorator's, so its object's class says more.
    owner = args[1].get("self") if len(args) > 1 else None
    name = code.co_qualname if owner is None else type(owner).__name__
    with phase("tracing", "inductor", name):
        return original(code, *args, **kwargs)


def _attach_compiler(compile_fx: ModuleType, cache: Cache) -> None:
    from kernelcache.integrations.frameworks.inductor import eager
    from kernelcache.integrations.frameworks.inductor.binaries import QUESTIONS, Binaries
    from kernelcache.integrations.frameworks.inductor.graphs import Graphs
    from kernelcache.integrations.frameworks.inductor.session import Session

    codecache, builders, autograd_cache = (
        import_module(f"torch.{name}")
        for name in (
            "_inductor.codecache",
            "_inductor.cpp_builder",
            "_functorch._aot_autograd.autograd_cache",
        )
    )
    fx, autograd = codecache.FxGraphCache, autograd_cache.AOTAutogradCache
    builder = require(builders, "CppBuilder")
    lookups = {fx: "_lookup_graph", autograd: "find_guarded_entry"}
    for owner, name in lookups.items():
        require(owner, "_write_to_local_cache", "key content")
        require_named(owner, name, "key local remote_cache")
    session = Session(cache)
    graphs, binaries = Graphs(session), Binaries(session, builder)
    _wrap(
        [
            (compile_fx, "compile_fx", graphs.run),
            (compile_fx, "_compile_fx_inner", graphs.run),
            (compile_fx, "fx_codegen_and_compile", graphs.compile),
            (codecache, "compiled_fx_graph_hash", functools.partial(graphs.key, fx)),
            (autograd_cache, "autograd_cache_key", functools.partial(graphs.key, autograd)),
            (fx, "prepare_key", graphs.prepare_key),
            (autograd, "save", graphs.save),
            *((o, name, functools.partial(graphs.find, o)) for o, name in lookups.items()),
            *((owner, "_write_to_local_cache", graphs.write) for owner in lookups),
            (codecache, "write", binaries.write),
            (codecache, "_precompile_header", binaries.precompile),
            (builder, "build", binaries.build),
            (builder, "get_target_file_path", binaries.target),
            *((builders, name, binaries.ask) for name in QUESTIONS if hasattr(builders, name)),
        ]
    )
    _wrap([(compile_fx, "_compile_fx_inner", eager.backward)])


def _wrap(seams: list[tuple[Any, str, Callable[..., Any]]]) -> None:
    """All or none. Each wrapper takes the original as its first argument."""
    originals = [require(owner, name) for owner, name, _ in seams]
    for original, (owner, name, wrapper) in zip(originals, seams, strict=True):
        wrapped = around(original, wrapper)
        if isinstance(owner, ModuleType):
            replace_function("torch", original, wrapped)
        else:
            is_method = vars(owner).get(name) is original
            setattr(owner, name, wrapped if is_method else staticmethod(wrapped))
