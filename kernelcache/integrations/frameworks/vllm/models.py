"""A compiled model: Dynamo's result, and the pieces that Inductor made of it. Each rank has one.

Loading it skips the tracing, and so the keys of the `inductor` integration. Its own key is
therefore wide. Where even that would not do, the model is traced, and its graphs are served by
that integration. What lies in vLLM's `torch_compile_cache` is never loaded.
"""

import copy
import functools
import json
import linecache
import logging
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch

from kernelcache.integrations import Cache, FileGroup, Files, Unkeyable, digest, this_machine
from kernelcache.integrations.frameworks.triton.values import compiler_variables
from kernelcache.integrations.frameworks.vllm import code, reads
from kernelcache.integrations.patches import replace_function, require, require_named

log = logging.getLogger("kernelcache")

_MODEL, _READS, _INDEX = "model", "reads.json", "vllm_compile_cache.py"
_FOLDER = b"<folder>"
"""In a stored index, in place of the folder that holds the pieces."""
# How source shows that it may take part in a compile in ways that Dynamo does not record.
_EXTENDS_THE_COMPILER = re.compile(
    rb"torch\.library|import library|custom_op\b|register_(fake|impl)|load_library|cpp_extension|"
    rb"_inductor|_decomp\b|allow_in_graph|assume_constant_result|__torch_dispatch__|"
    rb"(import|from) triton|triton\.jit|vllm\.ir\b|vllm\.compilation(?!\.decorators|\.counter)"
)


@dataclass
class _Work:
    """A model that is being compiled or loaded, in a folder of its own."""

    folder: Path
    traced: Any = None
    """What Dynamo has captured."""


_current: ContextVar[_Work | None] = ContextVar("kernelcache_model", default=None)


def attach(decorators: ModuleType, cache: Cache) -> None:
    load = require(decorators, "_try_load_aot_compiled_fn", "model aot_compilation_path")
    require(decorators, "_model_hash_key", "fn")
    wrapper = require(decorators, "TorchCompileWithNoGuardsWrapper")
    construct, aot_compile = wrapper.__init__, require(wrapper, "aot_compile")
    manager = require(import_module("vllm.compilation.backends"), "CompilerManager")
    initialize = require_named(manager, "initialize_cache", "cache_dir")
    require(import_module("vllm.compilation.caching"), "aot_compile_hash_factors", "vllm_config")
    require(import_module("vllm.compilation.compiler_interface"), "get_inductor_factors")
    require(import_module("torch._dynamo.guards"), "_get_closure_vars", "")
    frames: Any = import_module("torch._dynamo.convert_frame")
    capture = require(frames, "fullgraph_capture")

    @functools.wraps(construct)
    def construct_and_hash(*args: Any, **kwargs: Any) -> None:
        construct(*args, **kwargs)
        code.start_hashing()

    @functools.wraps(load)
    def load_stored(model: Any, aot_compilation_path: str) -> Any:
        loaded = []

        def accept(files: Files) -> bool:
            if not _reads_the_same(model, files):
                return False
            with _working() as work:
                files.copy_to(work.folder)
                _replace_in(work.folder / _INDEX, _FOLDER, os.fsencode(work.folder))
                loaded.append(load(model, str(work.folder / _MODEL)))
            return loaded[-1] is not None

        group = None
        code.start_hashing().join()
        if _can_be_keyed(model):
            group = _group(model, decorators, Path(aot_compilation_path).parent.name, cache)
            if group.get(accept):
                return loaded[-1]
        vars(model)["_kernelcache_group"] = group
        vars(model)["save_aot_compiled_function"] = lambda: None  # To vLLM's own folder.
        if code.envs().VLLM_FORCE_AOT_LOAD:
            raise RuntimeError("VLLM_FORCE_AOT_LOAD is set, and kernelcache has no such model")
        return None

    @functools.wraps(aot_compile)
    def compile_and_store(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (group := vars(model).pop("_kernelcache_group", None)) is None:
            return aot_compile(model, *args, **kwargs)
        with _working() as work, _unquoted():
            compiled = aot_compile(model, *args, **kwargs)
            _store(group, model, compiled, work)
        return compiled

    @functools.wraps(capture)
    def capture_and_keep(*args: Any, **kwargs: Any) -> Any:
        captured = capture(*args, **kwargs)
        if work := _current.get():
            work.traced = work.traced or captured.graph_capture_output
        return captured

    @functools.wraps(initialize)
    def initialize_cache(self: Any, cache_dir: str, *args: Any, **kwargs: Any) -> None:
        work = _current.get()
        initialize(self, str(work.folder) if work else cache_dir, *args, **kwargs)
        if not work:
            self.cache.clear()

    replace_function(decorators.__name__, load, load_stored)
    wrapper.__init__, wrapper.aot_compile = construct_and_hash, compile_and_store
    manager.initialize_cache, frames.fullgraph_capture = initialize_cache, capture_and_keep


@contextmanager
def _working() -> Iterator[_Work]:
    with TemporaryDirectory() as folder:
        token = _current.set(work := _Work(Path(folder)))
        try:
            yield work
        finally:
            _current.reset(token)


def _unquoted() -> AbstractContextManager[object]:
    """torch saves the lines of each stack that it notes. The program's may hold a secret."""
    getline, hidden = linecache.getline, {*map(str, code.foreign_files().values())}

    def unquoted(filename: str, *args: Any, **kwargs: Any) -> str:
        return "...\n" if filename in hidden else getline(filename, *args, **kwargs)

    return patch.object(linecache, "getline", unquoted)


def _can_be_keyed(model: Any) -> bool:
    config = model.vllm_config.compilation_config
    # vLLM's other ways to compile go on using their folder, or save nothing.
    way = config.mode.name, config.backend, config.compile_cache_save_format
    is_usual = way == ("VLLM_COMPILE", "inductor", "binary")
    is_off = any(  # A frozen model holds its weights.
        config.inductor_compile_config.get(name, getattr(torch._inductor.config, name))
        for name in ("force_disable_caches", "freezing")
    )
    if is_off or not (is_usual and code.envs().VLLM_USE_STANDALONE_COMPILE):
        return False
    for path in code.foreign_files().values():
        if _EXTENDS_THE_COMPILER.search(path.read_bytes()):
            log.info("vLLM's model is traced at each start, since %s extends the compiler", path)
            return False
    return True


def _group(model: Any, decorators: Any, rank: str, cache: Cache) -> FileGroup:
    parts, about = code.describe()
    inductor = import_module("vllm.compilation.compiler_interface").get_inductor_factors()
    modes = torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()
    precision = torch.backends.cuda.matmul.fp32_precision
    parts |= {
        "the model": decorators._model_hash_key(model.forward),
        "the rank": rank,
        "vLLM's configuration": _configuration(model.vllm_config),
        "torch's settings": digest({"all": f"{inductor} {modes} {precision}"}),
        **{f"the module {name}": code.content(p) for name, p in code.foreign_files().items()},
    }
    platform = import_module("vllm.platforms").current_platform
    on_cpu = platform.is_cpu()
    parts |= {"threads": str(torch.get_num_threads())} if on_cpu else compiler_variables()
    return FileGroup(
        "vllm",
        parts,
        name=f"{type(model).__name__} {rank}",
        target="cpu" if on_cpu else "gpu",
        device=not on_cpu and platform.get_device_name(),
        machine=this_machine("instructions") if on_cpu else {},
        pickles=True,
        keyed=("python", "vllm", "torch", "triton"),
        about=about,
        cache=cache,
    )


def _configuration(config: Any) -> str:
    """vLLM's hash of it, but for where the model's files are: that is often below HOME."""
    config = copy.copy(config)
    if config.model_config:
        config.model_config = copy.copy(config.model_config)
        vars(config.model_config).update(model="", model_weights="")
    caching = import_module("vllm.compilation.caching")
    return str(caching.aot_compile_hash_factors(config)[1])


def _reads_the_same(model: Any, files: Files) -> bool:
    stored = json.loads(files[_READS].read_bytes())
    with suppress(Unkeyable):
        for expression, value in reads.evaluate(stored, model).items():
            if value != stored[expression]:
                log.info("a stored model of vLLM's was traced with another %s", expression)
                return False
        return True
    return False


def _store(group: FileGroup, model: Any, compiled: Any, work: _Work) -> None:
    # vLLM saves each file that it traced, to compare it. For a foreign one, a digest will do.
    foreign, traced = code.foreign_files(), compiled.source_info().inlined_sources
    own = {each for each in traced if each.module.replace("__mp_main__", "__main__") in foreign}
    traced -= own
    wanted = {f"source_of({each.module!r})" for each in own}
    try:
        if not _can_be_keyed(model):
            raise Unkeyable("code that extends the compiler was imported during the compile")
        values = reads.evaluate(sorted({*wanted, *reads.expressions(work.traced, model)}), model)
        compiled.save_compiled_function(str(work.folder / _MODEL))
    except Exception as error:  # noqa: BLE001 - the miss tells it; vLLM too goes on without.
        group.refuse(f"the model cannot be saved: {error}")
        group.put({})
        return
    (work.folder / _READS).write_text(json.dumps(values))
    _replace_in(work.folder / _INDEX, os.fsencode(work.folder), _FOLDER)
    group.try_put({path.name: path for path in work.folder.iterdir()}, variant=digest(values))


def _replace_in(index: Path, old: bytes, new: bytes) -> None:
    if index.exists():
        index.write_bytes(index.read_bytes().replace(old, new))
