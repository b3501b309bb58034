"""JAX's persistent compilation cache: one entry for each executable, however quick its compile."""

import copy
import functools
import os
import re
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any

from kernelcache.cache import journal
from kernelcache.compat.shared import note_uncached
from kernelcache.default import default_cache
from kernelcache.errors import StoreError
from kernelcache.integrations.groups import FileGroup
from kernelcache.integrations.patches import (
    arguments,
    parameters_of,
    replace_function,
    require,
    require_named,
    require_version,
)
from kernelcache.manager import KernelCache

TRIGGER = "jax._src.compiler"

_FILE = "executable.bin"
# They say where XLA keeps side caches, below JAX's own cache folder. JAX keys them all the same.
_PATH_OPTIONS = ("xla_gpu_per_fusion_autotune_cache_dir", "xla_gpu_kernel_cache_file")
_SETTINGS = ("enable_pgle", "compilation_cache_expect_pgle", "share_binary_between_hosts")
_TUNING_ALONE = re.compile(r"--xla_gpu_shard_autotuning=(false|0)\b", re.IGNORECASE)


@dataclass
class _Compile:
    """One compile. For its duration, JAX takes this for its cache."""

    held: ExitStack
    group: FileGroup | None = None
    content: bytes | None = None

    def get(self, key: str) -> bytes | None:
        return self.content

    def put(self, key: str, value: bytes) -> None:
        if self.group is not None:
            self.group.put({_FILE: value})


_current: ContextVar[_Compile | None] = ContextVar("kernelcache_jax", default=None)


def attach(compiler: ModuleType, cache: KernelCache | None) -> None:
    require_version("JAX", require(import_module("jax.version"), "__version__"), "0.10")
    theirs = require(compiler, "compilation_cache")
    config, distributed = require(compiler, "config"), require(compiler, "distributed")
    require(require(distributed, "global_state"), "num_processes")
    build = require_named(compiler, "compile_or_get_cached", "backend host_callbacks")
    read = require_named(compiler, "_cache_read", "module_name cache_key backend")
    written = "cache_key compile_time_secs module_name backend executable"
    write = require_named(compiler, "_cache_write", written)
    put = require(
        theirs, "put_executable_and_time", "cache_key module_name executable backend compile_time"
    )
    own_cache = require(theirs, "_get_cache", "backend")
    own_key = require_named(theirs, "get_cache_key", "compile_options")
    takes_callbacks = "host_callbacks" in parameters_of(read).split()

    def why_not(given: dict[str, Any]) -> str | None:
        if given["host_callbacks"] and not takes_callbacks:
            return "this release of JAX cannot store one that has host callbacks"
        # With these, processes compile together. If one hit or waited, the rest would hang.
        for name in _SETTINGS:
            if getattr(getattr(config, name, None), "value", False):
                return f"jax_{name} is on"
        together = given["backend"].platform == "gpu" and distributed.global_state.num_processes > 1
        if together and not _TUNING_ALONE.search(os.environ.get("XLA_FLAGS", "")):
            return "the ranks tune together; add --xla_gpu_shard_autotuning=false to XLA_FLAGS"
        return None

    @functools.wraps(build)
    def compile_once(*args: Any, **kwargs: Any) -> Any:
        if why := why_not(arguments(build, *args, **kwargs)):
            note_uncached(cache, "a JAX computation", why)
        with ExitStack() as held:
            held.callback(_current.reset, _current.set(None if why else _Compile(held)))
            return build(*args, **kwargs)

    def get_cache_key(*args: Any, **kwargs: Any) -> Any:
        given = arguments(own_key, *args, **kwargs)
        if _current.get() is not None:
            given["compile_options"] = _without_paths(given["compile_options"])
        return own_key(**given)

    def cache_read(*args: Any, **kwargs: Any) -> Any:
        """The claim is made here, since JAX turns what its cache raises into a warning."""
        if (current := _current.get()) is not None:
            given = arguments(read, *args, **kwargs)
            platform = given["backend"].platform
            current.group = FileGroup(
                "jax",
                given["cache_key"],
                name=given["module_name"],
                target=platform,
                native=platform == "cpu",
                cache=cache,
            )
            if files := current.held.enter_context(current.group.claim()):
                with suppress(FileNotFoundError):  # It was evicted just now.
                    current.content = files[_FILE].read_bytes()
        return read(*args, **kwargs)

    def cache_write(*args: Any, **kwargs: Any) -> None:
        """JAX would pass over quick compiles, and those of every process but the first."""
        key, seconds, name, backend, executable = map(
            arguments(write, *args, **kwargs).__getitem__, written.split()
        )
        if _current.get() is None:
            advice = "set on_miss to warn, which says why JAX keeps its own cache"
            journal.note("uncovered", framework="jax", what=f"XLA compiled {name}", advice=advice)
            write(*args, **kwargs)
            return
        try:
            put(key, name, executable, backend, int(seconds))
        except (RuntimeError, StoreError) as error:  # XLA cannot serialize every executable.
            message = f"{name} was built but not stored: {error}"
            (cache or default_cache()).builds.warnings.once("jax", message)

    replace_function("jax", own_cache, lambda backend: _current.get() or own_cache(backend))
    replace_function("jax", own_key, get_cache_key)
    replace_function("jax", read, cache_read)
    replace_function("jax", write, cache_write)
    replace_function("jax", build, compile_once)


def _without_paths(options: Any) -> Any:
    def debugging() -> Any:
        return options.executable_build_options.debug_options

    if named := [name for name in _PATH_OPTIONS if getattr(debugging(), name, "")]:
        options = copy.deepcopy(options)
        for name in named:
            setattr(debugging(), name, "")
    return options
