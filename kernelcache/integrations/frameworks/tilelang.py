"""TileLang's kernel cache, for C and CUDA kernels under its `cython` and `tvm_ffi` backends."""

import functools
import os
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

from kernelcache.base.scratch import Scratch
from kernelcache.default import default_cache
from kernelcache.errors import StoreError
from kernelcache.integrations import claim_scope
from kernelcache.integrations.compilers import identify_compiler
from kernelcache.integrations.groups import FileGroup, Files
from kernelcache.integrations.patches import (
    arguments,
    parameters_of,
    require,
    require_named,
    require_version,
)
from kernelcache.manager import KernelCache

TRIGGER = "tilelang.cache"

_BACKENDS = ("cython", "tvm_ffi")
_TARGETS = ("c", "cuda")
_PARAMS = "params.json"
_SAVERS = (
    "_save_kernel_source_code_to_disk",
    "_save_wrapper_kernel_code_to_disk",
    "_save_so_cubin_to_disk",
)
_METHODS = {
    "cached": None,
    **dict.fromkeys(_SAVERS, "kernel cache_path verbose"),
    **dict.fromkeys(["device_kernel_path", "host_kernel_path", "kernel_lib_path"]),
}
# What `_build_kernel` takes from an entry. The rest is what `_load_kernel_from_disk` was given.
_FROM_ENTRY = "host_kernel_source device_kernel_source kernel_lib_path kernel_params"

# The entry that the compile in progress will fill.
_missed: ContextVar[FileGroup | None] = ContextVar("kernelcache_tilelang_miss", default=None)


def attach(cache: ModuleType, store: KernelCache | None) -> None:
    require_version("TileLang", require(import_module("tilelang"), "__version__"), "0.1.12")
    theirs = import_module("tilelang.cache.kernel_cache")
    dispatch = require(cache, "_dispatch_map")
    for name in ("JITKernel", "CachedTextSource", "env"):
        require(theirs, name)
    for backend in _BACKENDS:
        _check(dispatch.get(backend))
    cubins = require(import_module("tilelang.cache.cuda_binary_cache"), "CUDABinaryCache")
    load = require(cubins, "load", "key compile_format")
    save = require(cubins, "save", "key compile_format data")
    finders = {
        "c": require(import_module("tilelang.contrib.cc"), "get_cplus_compiler", ""),
        "cuda": require(import_module("tilelang.contrib.nvcc"), "get_nvcc_compiler", ""),
    }

    @functools.cache
    def toolchain(kind: str) -> dict[str, str] | None:
        try:
            command = finders[kind]()
        except RuntimeError:  # There is no CUDA toolkit.
            return None
        return identify_compiler(command, cache=store) if command else None

    members = {"_theirs": theirs, "_store": store, "_toolchain": staticmethod(toolchain)}
    for backend in _BACKENDS:
        base = type(dispatch[backend])
        # Early releases make each class a singleton, through an attribute that we would inherit.
        stored = type(f"Stored{base.__name__}", (_Stored, base), members | {"_instance": None})
        dispatch[backend] = stored()
    # Our entry holds the cubin. A second copy would escape the size limit, repair and the key.
    cubins.load, cubins.save = _unless_stored(load), _unless_stored(save)


def _check(own: Any) -> None:
    for name, parameters in _METHODS.items():
        require(own, name, parameters)
    require_named(own, "_save_kernel_to_disk", "key kernel")
    build = require_named(own, "_build_kernel", _FROM_ENTRY)
    options = [name for name in parameters_of(build).split() if name not in _FROM_ENTRY.split()]
    target = "backend_context" if "backend_context" in options else "target"
    needed = " ".join(dict.fromkeys([*options, target, "func", "compile_flags"]))
    require_named(own, "_load_kernel_from_disk", f"key {needed}")
    if hasattr(own, "compile_to_disk"):  # It came with `par_compile`'s worker processes.
        taken = "func key out_idx backend_context pass_configs compile_flags verbose"
        require(own, "compile_to_disk", taken)
        require_named(own, "_load_kernel_from_path", f"cache_path {needed}")


def _unless_stored(method: Callable[..., Any]) -> Any:
    return staticmethod(lambda *args: None if _missed.get() else method(*args))


class _Stored:
    """Goes before one of TileLang's cache classes, whose memory tier and key it keeps."""

    _theirs: Any
    _store: KernelCache | None
    _toolchain: Callable[[str], dict[str, str] | None]

    def cached(self: Any, *args: Any, **kwargs: Any) -> Any:
        token = _missed.set(None)
        try:
            with claim_scope.compiling():
                return self._base().cached(*args, **kwargs)
        finally:
            _missed.reset(token)

    def compile_to_disk(self: Any, func: Any, *, key: str, **options: Any) -> Any:
        """Runs in a worker of `par_compile`. The result goes to `_load_kernel_from_path`."""
        context = options["backend_context"]
        if (group := self._group(options | {"key": key, "func": func})) is None:
            return self._base().compile_to_disk(func, key=key, **options)
        token = _missed.set(group)
        try:
            with group.claim() as files:
                return files or self._put(
                    group,
                    self._theirs.JITKernel(
                        func,
                        execution_backend=context.execution_backend.name,
                        target=context.target,
                        target_host=context.target_host,
                        **options,
                    ),
                )
        finally:
            _missed.reset(token)

    def _load_kernel_from_disk(self: Any, *args: Any, **kwargs: Any) -> Any:
        own = self._base()._load_kernel_from_disk
        options = arguments(own, *args, **kwargs)
        if (group := self._group(options)) is None:
            return own(*args, **kwargs)
        if files := claim_scope.claim(group):
            try:
                return self._kernel(files, options)
            except (OSError, RuntimeError, ValueError):
                if all(path.exists() for path in files.values()):  # Or else it was just evicted.
                    raise
        if claim_scope.current.get() is not None:
            _missed.set(group)
        return None

    def _load_kernel_from_path(self: Any, *args: Any, **kwargs: Any) -> Any:
        own = self._base()._load_kernel_from_path
        options = arguments(own, *args, **kwargs)
        if isinstance(files := options["cache_path"], dict):
            return self._kernel(files, options)
        return own(*args, **kwargs)

    def _kernel(self: Any, files: Files, options: dict[str, Any]) -> Any:
        text = self._theirs.CachedTextSource
        load = getattr(self._theirs, "load_kernel_params", _load_params)
        known = options | {
            "host_kernel_source": text(text=files[self.host_kernel_path].read_text()),
            "device_kernel_source": text(text=files[self.device_kernel_path].read_text()),
            "kernel_lib_path": str(files[self.kernel_lib_path]),
            "kernel_params": load(files[_PARAMS].read_text()),
        }
        return self._build_kernel(
            **{n: known[n] for n in parameters_of(self._build_kernel).split()}
        )

    def _save_kernel_to_disk(self: Any, *args: Any, **kwargs: Any) -> None:
        own = self._base()._save_kernel_to_disk
        if (group := _missed.get()) is None:
            own(*args, **kwargs)
            return
        kernel = arguments(own, *args, **kwargs)["kernel"]
        try:
            self._put(group, kernel)
        except (OSError, RuntimeError, StoreError) as error:  # Saving may run the linker.
            message = f"{group.name} was built but not stored: {error}"
            (self._store or default_cache()).builds.warnings.once("tilelang", message)

    def _base(self) -> Any:
        return super()

    def _put(self: Any, group: FileGroup, kernel: Any) -> Files:
        # Early releases write in this folder and then rename, which cannot cross file systems.
        if beside := getattr(self._theirs.env, "TILELANG_TMP_DIR", None):
            os.makedirs(beside, exist_ok=True)
        with ExitStack() as stack:
            folder = (
                Path(stack.enter_context(TemporaryDirectory(dir=beside)))
                if beside
                else stack.enter_context(Scratch()).path
            )
            for saver in _SAVERS:
                getattr(self, saver)(kernel, str(folder), False)
            dump = getattr(self._theirs, "dump_kernel_params", _dump_params)
            (folder / _PARAMS).write_text(dump(kernel.params))
            return group.put({path.name: path for path in folder.iterdir()})

    def _group(self, options: dict[str, Any]) -> FileGroup | None:
        target = options["target"] if "target" in options else options["backend_context"].target
        kind = getattr(getattr(target, "kind", None), "name", None)
        if kind not in _TARGETS:
            return None
        name = (getattr(options["func"], "attrs", None) or {}).get("global_symbol")
        return FileGroup(
            "tilelang",
            options["key"],
            name=name and str(name),
            target=f"cuda:{target.attrs.get('arch', '')}" if kind == "cuda" else "cpu",
            toolchain=self._toolchain(kind),
            native="=native" in str(options["compile_flags"]),
            cache=self._store,
        )


def _dump_params(params: list[Any]) -> str:
    """For the releases that pickle them, since a pickle could not be shared without trust."""
    tvm = import_module("tvm")
    rows = [[str(param.dtype), *param.shape] for param in params]
    return str(tvm.ir.save_json(tvm.runtime.convert(rows)))


def _load_params(text: str) -> list[Any]:
    tvm, param = import_module("tvm"), import_module("tilelang.engine.param").KernelParam
    return [param(tvm.DataType(str(dtype)), shape) for dtype, *shape in tvm.ir.load_json(text)]
