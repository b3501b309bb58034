"""TileLang's kernel cache, for C and CUDA kernels under its `cython` and `tvm_ffi` backends."""

import functools
import os
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

from kernelcache.errors import StoreError
from kernelcache.integrations import (
    Cache,
    FileGroup,
    Files,
    Headers,
    Tools,
    find_tools,
    fingerprint,
    flags_in,
)
from kernelcache.integrations.patches import (
    Scope,
    arguments,
    parameters_of,
    require,
    require_named,
    require_version,
)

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
# TileLang's variables, but for those that say where things are, or what to print or to tune.
_KEYED_VARIABLE = re.compile(
    r"(TILELANG|TL)_(?!.*(CACHE|PRINT|VERBOSE|TUNING|TE?MP|TIME|DIAG|PROFILE|TRACE|DIFF|PATH)).+"
)
# A function under one of these names rewrites the generated source.
_CALLBACKS = ("tilelang_callback_cuda_postproc", "tilelang_callback_c_host_postproc")

_scope = Scope()


def attach(package: ModuleType, cache: Cache) -> None:
    require_version("TileLang", require(import_module("tilelang"), "__version__"), "0.1.12")
    theirs = import_module("tilelang.cache.kernel_cache")
    dispatch = require(package, "_dispatch_map")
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
    def tools(kind: str) -> Tools | None:
        try:
            command = finders[kind]()
        except RuntimeError:  # There is no CUDA toolkit.
            return None
        return find_tools(command, cache) if command else None

    members = {"_theirs": theirs, "_kernelcache": cache, "_tools": staticmethod(tools)}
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
    return staticmethod(
        lambda *args: None if _scope.current and _scope.current.group else method(*args)
    )


class _Stored:
    """Goes before one of TileLang's cache classes, whose memory tier and key it keeps."""

    _theirs: Any
    _kernelcache: Cache
    _tools: Callable[[str], Tools | None]

    def cached(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _scope.wrap(self._base().cached)(*args, **kwargs)

    def compile_to_disk(self: Any, func: Any, *, key: str, **options: Any) -> Any:
        """Runs in a worker of `par_compile`. The result goes to `_load_kernel_from_path`."""
        context = options["backend_context"]
        if (group := self._group(options | {"key": key, "func": func})) is None:
            return self._base().compile_to_disk(func, key=key, **options)

        def build() -> Any:
            backend, host = context.execution_backend.name, context.target_host
            return self._theirs.JITKernel(
                func, execution_backend=backend, target=context.target, target_host=host, **options
            )

        files = _scope.wrap(lambda: _scope.claim(group) or self._put(group, build()))()
        return {name: path.read_bytes() for name, path in files.items()}  # The worker may end.

    def _load_kernel_from_disk(self: Any, *args: Any, **kwargs: Any) -> Any:
        own = self._base()._load_kernel_from_disk
        options = arguments(own, *args, **kwargs)
        if (group := self._group(options)) is None:
            return own(*args, **kwargs)
        files = _scope.claim(group)
        return files and self._kernel(files, options)

    def _load_kernel_from_path(self: Any, *args: Any, **kwargs: Any) -> Any:
        own = self._base()._load_kernel_from_path
        options = arguments(own, *args, **kwargs)
        if not isinstance(contents := options["cache_path"], dict):
            return own(*args, **kwargs)
        folder = TemporaryDirectory()
        for name, content in contents.items():
            Path(folder.name, name).write_bytes(content)
        kernel = self._kernel({name: Path(folder.name, name) for name in contents}, options)
        kernel.kernelcache_folder = folder  # It is removed with the kernel.
        return kernel

    def _kernel(self: Any, files: dict[str, Path], options: dict[str, Any]) -> Any:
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
        if not (_scope.current and (group := _scope.current.group)):
            own(*args, **kwargs)
            return
        try:
            with suppress(StoreError):
                self._put(group, arguments(own, *args, **kwargs)["kernel"])
        except (OSError, RuntimeError) as error:  # Saving may run the linker.
            group.refuse(f"TileLang cannot save it: {error}")
            group.put({})

    def _base(self) -> Any:
        return super()

    def _put(self: Any, group: FileGroup, kernel: Any) -> Files:
        # Early releases write in this folder and then rename, which cannot cross file systems.
        if beside := getattr(self._theirs.env, "TILELANG_TMP_DIR", None):
            os.makedirs(beside, exist_ok=True)
        with TemporaryDirectory(dir=beside or None) as name:
            for saver in _SAVERS:
                getattr(self, saver)(kernel, name, False)
            folder, dump = Path(name), getattr(self._theirs, "dump_kernel_params", _dump_params)
            (folder / _PARAMS).write_text(dump(kernel.params))
            texts = (folder / self.device_kernel_path, folder / self.host_kernel_path)
            source = "\n".join(path.read_text() for path in texts if path.exists())
            assert group.headers
            files = {path.name: path for path in folder.iterdir()}
            return group.put(files, group.headers.read_by(source))

    def _group(self, options: dict[str, Any]) -> FileGroup | None:
        target = options["target"] if "target" in options else options["backend_context"].target
        kind = getattr(getattr(target, "kind", None), "name", None)
        if kind not in _TARGETS:
            return None
        name = (getattr(options["func"], "attrs", None) or {}).get("global_symbol")
        tools, headers = self._tools(kind), _headers(kind, options)
        headers.system = tools.headers if tools else {}
        variables = {  # A longer value may be another program's secret, as in TL_API_KEY.
            variable: value if len(value) < 6 else fingerprint(value)
            for variable, value in os.environ.items()
            if _KEYED_VARIABLE.fullmatch(variable)
        }
        group = FileGroup(
            "tilelang",
            {"key": options["key"], "flags": headers.compile, **variables},
            name=name and str(name),
            target=f"cuda:{target.attrs.get('arch', '')}" if kind == "cuda" else "cpu",
            toolchain=tools.identity if tools else None,
            headers=headers,
            keyed=["tilelang", "compiler"],
            about=lambda: _about(options),
            cache=self._kernelcache,
        )
        for callback in _CALLBACKS:
            if import_module("tvm_ffi").get_global_func(callback, allow_missing=True):
                group.refuse(f"no key covers the function that is registered as {callback}")
        return group


def _about(options: dict[str, Any]) -> dict[str, object]:
    function = options["func"]
    buffers = list(getattr(function, "buffer_map", {}).values())
    return {
        "TileLang": import_module("tilelang").__version__,
        "input shapes": ", ".join(f"[{', '.join(map(str, each.shape))}]" for each in buffers),
        "input dtypes": ", ".join(dict.fromkeys(str(each.dtype) for each in buffers)),
        "out_idx": options.get("out_idx"),
        **{f"setting {name}": value for name, value in (options.get("pass_configs") or {}).items()},
        "else the kernel's code, its target, or a value that it reads": options["key"],
    }


def _headers(kind: str, options: dict[str, Any]) -> Headers:
    env = import_module("tilelang.env")
    folders = [env.TILELANG_TEMPLATE_PATH, env.CUTLASS_INCLUDE_DIR if kind == "cuda" else None]
    flags = [f"-I{folder}" for folder in folders if folder]
    configured = (options.get("pass_configs") or {}).get("tl.device_compile_flags")
    for given in filter(None, [configured, options["compile_flags"]]):
        flags += shlex.split(given if isinstance(given, str) else " ".join(map(str, given)))
    variables = ["NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"] if kind == "cuda" else []
    return Headers([*flags, *flags_in(*variables)])


def _dump_params(params: list[Any]) -> str:
    """For the releases that pickle them, since a pickle could not be shared without trust."""
    tvm = import_module("tvm")
    rows = [[str(param.dtype), *param.shape] for param in params]
    return str(tvm.ir.save_json(tvm.runtime.convert(rows)))


def _load_params(text: str) -> list[Any]:
    tvm, param = import_module("tvm"), import_module("tilelang.engine.param").KernelParam
    return [param(tvm.DataType(str(dtype)), shape) for dtype, *shape in tvm.ir.load_json(text)]
