"""Triton: its kernels, the C libraries that launch them, and its autotuning results.

manager   looking kernels and libraries up, and storing them
values    what a kernel reads and Triton's key leaves out; `source` helps
tuning    the autotuner's timings
release   Triton's hash of its own files

A library's key holds no compiler, so one that any C compiler built will do.
"""

import functools
import hashlib
import os
import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from kernelcache.integrations import Cache
from kernelcache.integrations.frameworks.triton import manager, release, tuning
from kernelcache.integrations.patches import (
    Unsupported,
    arguments,
    replace_function,
    require,
    require_named,
    require_version,
)

TRIGGER = "triton"
prepare = release.prepare

# With any of these, the files are there to be looked at, or are not what the key describes.
_DEBUGGING = ("override", "always_compile", "use_ir_loc")


def attach(triton: ModuleType, cache: Cache) -> None:
    require_version("Triton", require(triton, "__version__"), "3.6")
    knobs = require(triton, "knobs")
    # The variable first: reading the knob imports its module, which may be importing Triton now.
    chosen = os.environ.get("TRITON_CACHE_MANAGER")
    if chosen := chosen or require(require(knobs, "cache"), "manager_class"):
        name = getattr(chosen, "__name__", chosen)
        raise Unsupported(f"TRITON_CACHE_MANAGER already names {name}", "unset it")
    for knob in _DEBUGGING:
        require(require(knobs, "compilation"), knob)
    own = require(import_module("triton.runtime.cache"), "FileCacheManager", "key override dump")
    for method in ("get_file", "get_group"):
        require(own, method, "filename")
    require(own, "put", "data filename binary")
    require(own, "put_group", "filename group")
    for name in ("src", "cache_key", "get_capture_scope"):
        require(require(import_module("triton.runtime.jit"), "JITCallable"), name)
    compiler, build = map(import_module, ("triton.compiler.compiler", "triton.runtime.build"))
    require(compiler, "get_cache_invalidating_env_vars")
    compile_kernel = require_named(compiler, "compile", "src options")
    compile_c = getattr(build, "_compile_so", None) or require(build, "compile_module_from_src")

    def is_debugging() -> bool:
        return any(getattr(knobs.compilation, knob) for knob in _DEBUGGING)

    def manager_class(key: str, override: bool = False, dump: bool = False) -> Any:
        if override or dump or is_debugging():
            return own(key, override=override, dump=dump)
        return manager.Manager(key, cache)

    release.attach(triton, cache)
    tuning.attach(triton, cache, is_debugging)
    knobs.cache.manager_class = manager_class
    # Each of these two asks the manager, compiles, and puts. A claim lasts until it returns.
    scoped = manager.scope.wrap(compile_kernel)
    replace_function("triton", compile_kernel, _serving_inductor(scoped))
    replace_function("triton", compile_c, manager.scope.wrap(compile_c))
    if launcher_manager := getattr(build, "_get_cache_manager", None):
        replace_function("triton", launcher_manager, manager.without_folders(launcher_manager))


def _serving_inductor(compile_kernel: Any) -> Any:
    """Inductor's fast launcher and its graph cache read binaries from Triton's own folder."""

    @functools.wraps(compile_kernel)
    def compile_and_copy(*args: Any, **kwargs: Any) -> Any:
        kernel = compile_kernel(*args, **kwargs)
        utilities = sys.modules.get("torch._inductor.runtime.runtime_utils")
        folder = getattr(utilities, "triton_hash_to_path_key", None)
        if folder and sys._getframe(1).f_globals.get("__name__", "").startswith("torch._inductor"):
            values = manager.values_of(arguments(compile_kernel, *args, **kwargs))
            if values.parts or values.refusal:  # Triton's hash would name two binaries.
                kernel.hash = hashlib.sha256(kernel.hash.encode() + kernel.kernel).hexdigest()
            own = import_module("triton.runtime.cache").FileCacheManager(folder(kernel.hash))
            for name in kernel.metadata_group:
                if kernel.asm.get(name.rpartition(".")[2]) is kernel.kernel:
                    own.put(kernel.kernel, name)
        return kernel

    return compile_and_copy
