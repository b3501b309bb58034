"""JAX's persistent compilation cache: one entry for each executable, however quick its compile."""

import copy
import functools
import hashlib
import os
import re
import sys
from contextlib import ExitStack
from contextvars import ContextVar
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

from kernelcache.integrations import Cache, FileGroup, compiled_outside, phase, this_machine
from kernelcache.integrations.patches import (
    Scope,
    arguments,
    parameters_of,
    replace_function,
    require,
    require_named,
    require_version,
)

TRIGGER = ("jax._src.compiler", "jax._src.dispatch")

_FILE = "executable.bin"
_WRITTEN = "cache_key compile_time_secs module_name backend executable"
_CACHE_OFF = "JAX did not look in its cache; see that jax_enable_compilation_cache is on"
# They say where XLA keeps side caches, below JAX's own cache folder. JAX keys them all the same.
_PATH_OPTIONS = ("xla_gpu_per_fusion_autotune_cache_dir", "xla_gpu_kernel_cache_file")
_SETTINGS = ("enable_pgle", "compilation_cache_expect_pgle", "share_binary_between_hosts")
_TUNING_ALONE = re.compile(r"--xla_gpu_shard_autotuning=(false|0)\b", re.IGNORECASE)
# The settings that shape a computation or its compile, for the reason of a miss.
_TOLD = re.compile(
    r"jax_(enable_x64|default_(matmul_precision|prng_impl|dtype_bits)|threefry_.*|use_shardy_.*"
    r"|.*optimization.*|.*_effort|memory_fitting_.*|compilation_cache_include_metadata_in_key)"
)
# The parts of JAX's key, by the names that it logs them under.
_PARTS = {
    "computation": "the function, or a constant that it reads",
    "backend version": "the release of the backend or of CUDA",
    "XLA flags": "XLA's flags in LIBTPU_INIT_ARGS or the command line",
    "compile_options": "the compiler's options or the sharding",
    "accelerator_config": "the model or the topology of the devices",
    "compression": "whether zstandard is installed",
}

_is_tracing: ContextVar[bool] = ContextVar("kernelcache_tracing", default=False)
_hashers: ContextVar[dict[str, Any]] = ContextVar("kernelcache_jax")
"""For the key that JAX last made: the function that hashes each part."""


def attach(module: ModuleType, cache: Cache) -> None:
    if module.__name__ == "jax._src.dispatch":
        _time_tracing(module)
    else:
        _attach_compiler(module, cache)
        _note_parts(import_module("jax._src.cache_key"))


def _attach_compiler(compiler: ModuleType, cache: Cache) -> None:
    release = require(import_module("jax.version"), "__version__")
    require_version("JAX", release, "0.10")
    theirs = require(compiler, "compilation_cache")
    require(require(require(compiler, "distributed"), "global_state"), "num_processes")
    require(compiler, "config")
    build = require_named(compiler, "compile_or_get_cached", "backend computation host_callbacks")
    read = require_named(compiler, "_cache_read", "module_name cache_key backend")
    write = require_named(compiler, "_cache_write", _WRITTEN)
    put = require(
        theirs, "put_executable_and_time", "cache_key module_name executable backend compile_time"
    )
    own_cache = require(theirs, "_get_cache", "backend")
    own_key = require_named(theirs, "get_cache_key", "compile_options")
    scope = Scope()

    @functools.wraps(build)
    def build_or_report(*args: Any, **kwargs: Any) -> Any:
        """With its cache off, JAX compiles without a look-up."""
        executable, call = build(*args, **kwargs), scope.current
        if call and not (call.group or _why_together(compiler, call.arguments["backend"])):
            name = call.arguments["computation"].operation.attributes["sym_name"].value
            compiled_outside("jax", f"XLA compiled {name}", _CACHE_OFF, cache)
        return executable

    def get_cache(backend: Any) -> Any:
        """During a compile, JAX takes that compile's group for its cache."""
        if (call := scope.current) is None or (group := call.group) is None:
            return own_cache(backend)
        return SimpleNamespace(
            get=lambda key: call.files[_FILE].read_bytes() if call.files else None,
            put=lambda key, value: group.try_put({_FILE: value}),
        )

    def get_cache_key(*args: Any, **kwargs: Any) -> Any:
        given = arguments(own_key, *args, **kwargs)
        _hashers.set({})
        if scope.current and not _why_together(compiler, given["backend"]):
            given["compile_options"] = _without_paths(given["compile_options"])
        return own_key(**given)

    def cache_read(*args: Any, **kwargs: Any) -> Any:
        """The claim is made here, since JAX turns what its cache raises into a warning."""
        given = arguments(read, *args, **kwargs)
        if (call := scope.current) and not _why_together(compiler, backend := given["backend"]):
            computation, on_cpu = call.arguments["computation"], backend.platform == "cpu"
            hashers, options = _hashers.get({}), call.arguments.get("compile_options")

            def code(files: Any) -> dict[str, str]:
                call.files = files  # It has compiled, so only this reads them.
                return {"optimised HLO": _optimised(read(*args, **kwargs)[0])}

            group = FileGroup(
                "jax",
                given["cache_key"],
                name=given["module_name"],
                target=backend.platform,
                native=on_cpu,
                machine=this_machine("cores") if on_cpu else {},  # XLA splits loops among them.
                about=lambda: _describe(computation, backend, options, hashers),
                keyed=["jaxlib", "$XLA_FLAGS", *([] if on_cpu else ["gpu"])],
                code=code,
                cache=cache,
            )
            if not on_cpu:
                group.may_vary("XLA may have chosen its code by timing")
            if call.arguments["host_callbacks"] and "host_callbacks" not in parameters_of(read):
                group.refuse("this release of JAX cannot save host callbacks")
            if _partitions_itself(computation):
                group.refuse("JAX's key does not cover the functions of a custom_partitioning")
            scope.claim(group)
        with phase("loading", "jax", given["module_name"]):
            return read(*args, **kwargs)

    def cache_write(*args: Any, **kwargs: Any) -> None:
        """JAX would pass over quick compiles, and those of every process but the first."""
        given = arguments(write, *args, **kwargs)
        key, seconds, name, backend, executable = map(given.__getitem__, _WRITTEN.split())
        if not (scope.current and (group := scope.current.group)):
            advice = _why_together(compiler, backend) or _CACHE_OFF
            compiled_outside("jax", f"XLA compiled {name}", advice, cache)
            write(*args, **kwargs)
            return
        try:
            put(key, name, executable, backend, int(seconds))  # It asks `get_cache` where to.
        except RuntimeError as error:
            group.refuse(f"XLA cannot save it: {error}")
            group.put({})

    replace_function("jax", own_cache, get_cache)
    replace_function("jax", own_key, get_cache_key)
    replace_function("jax", read, cache_read)
    replace_function("jax", write, cache_write)
    replace_function("jax", build, scope.wrap(build_or_report))


def _note_parts(keys: ModuleType) -> None:
    """Only for reasons, so a release that lacks this name is cached all the same."""
    if log_part := getattr(keys, "_log_cache_key_hash", None):

        def note_part(*args: Any, **kwargs: Any) -> Any:
            given = arguments(log_part, *args, **kwargs)
            _hashers.get({})[given.get("last_serialized", "")] = given.get("hashfn")
            return log_part(*args, **kwargs)

        replace_function("jax", log_part, note_part)


def _time_tracing(dispatch: ModuleType) -> None:
    if timer := getattr(dispatch, "LogElapsedTimeContextManager", None):

        class Timer(timer):  # type: ignore[misc, valid-type]
            def __enter__(self) -> Any:
                self.span = ExitStack()
                # Tracing, or lowering. One trace holds those of thousands of small functions.
                if "jaxpr" in str(getattr(self, "event", "")) and not _is_tracing.get():
                    self.span.callback(_is_tracing.reset, _is_tracing.set(True))
                    self.span.enter_context(phase("tracing", "jax", str(self.fun_name)))
                return super().__enter__()

            def __exit__(self, *error: object) -> Any:
                with self.span:
                    return super().__exit__(*error)

        setattr(dispatch, "log_elapsed_time", Timer)  # noqa: B010 - mypy knows no such attribute.


def _why_together(compiler: ModuleType, backend: Any) -> str | None:
    """Why the processes compile together. If one of them hit or waited, the rest would hang."""
    for name in _SETTINGS:
        if getattr(getattr(compiler.config, name, None), "value", False):
            return f"turn jax_{name} off"
    together = backend.platform == "gpu" and compiler.distributed.global_state.num_processes > 1
    if together and not _TUNING_ALONE.search(os.environ.get("XLA_FLAGS", "")):
        return "the ranks tune together; add --xla_gpu_shard_autotuning=false to XLA_FLAGS"
    return None


def _describe(computation: Any, backend: Any, options: Any, hashers: Any) -> dict[str, object]:
    main = next((part for part in computation.body.operations if hasattr(part, "arguments")), None)
    types = [
        str(argument.type).removeprefix("tensor<") for argument in getattr(main, "arguments", ())
    ]
    inputs = [each.removesuffix(">").split("x") for each in types]
    settings = sys.modules["jax._src.config"].config.values
    about: dict[str, object] = {
        "input shapes": ", ".join(f"[{', '.join(filter(str.isdigit, each))}]" for each in inputs),
        "input dtypes": ", ".join(dict.fromkeys(re.sub(r"^(\d+x)*|>$", "", t) for t in types)),
        "XLA_FLAGS": os.environ.get("XLA_FLAGS", ""),
        "devices": f"{backend.device_count()} of {backend.local_devices()[0].device_kind}",
        "JAX's release": sys.modules["jax.version"].__version__,
        "jaxlib's release": sys.modules["jaxlib.version"].__version__,
        **{f"setting {name}": value for name, value in settings.items() if _TOLD.fullmatch(name)},
        **{f"option {name}": value for name, value in getattr(options, "env_option_overrides", ())},
    }
    for part, feed in hashers.items():
        if feed:
            feed(hashed := hashlib.sha256())
            about[f"else {_PARTS.get(part, part)}"] = hashed.hexdigest()[:16]
    return about


def _optimised(executable: Any) -> str:
    """Without the names and places in the Python source, which JAX's key leaves out too."""
    modules = executable.hlo_modules()
    options = sys.modules[type(modules[0]).__module__].HloPrintOptions.canonical()
    options.print_large_constants = options.print_backend_config = True
    return "".join(module.to_string(options) for module in modules)


def _partitions_itself(computation: Any) -> bool:
    """Printing a computation is slow, so JAX's table of such functions is asked first."""
    module = sys.modules.get("jax._src.custom_partitioning")
    return bool(
        module and getattr(module, "_sharding_callbacks", True)
    ) and "CustomSPMDPartitioning" in str(computation)


def _without_paths(options: Any) -> Any:
    def debugging() -> Any:
        return options.executable_build_options.debug_options

    if named := [name for name in _PATH_OPTIONS if getattr(debugging(), name, "")]:
        options = copy.deepcopy(options)
        for name in named:
            setattr(debugging(), name, "")
    return options
