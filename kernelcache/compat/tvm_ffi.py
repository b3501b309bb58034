"""`tvm_ffi.cpp`'s four builders, through the default cache."""

import functools
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from kernelcache.adapters.backends.tvm import package_folder
from kernelcache.adapters.calls.copies import own_path
from kernelcache.adapters.cuda.architectures import from_dotted
from kernelcache.adapters.platforms import Target, find
from kernelcache.base.stamps import Watch
from kernelcache.compat import shared
from kernelcache.compat.shared import NotCached, as_list, drop_in, shell_words
from kernelcache.errors import LoadError
from kernelcache.spec import KernelSpec, Source

__all__ = ["build", "build_inline", "load", "load_inline"]

_Texts = Sequence[str] | str | None
_Words = Sequence[str] | None
_Functions = Mapping[str, str] | Sequence[str] | str | None

_HEADERS = [
    f"tvm/ffi/{name}.h"
    for name in ("container/tensor", "dtype", "error", "extra/c_env_api", "function")
]
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"})
_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".cu")
# The original leaves a missing symbol for the loader to find.
_LINK_FLAGS = ["-Wl,--warn-unresolved-symbols"] if sys.platform == "linux" else []
_names: WeakKeyDictionary[object, str | None] = WeakKeyDictionary()
"""Each module's first name. Another name gets static variables of its own."""


@drop_in("tvm_ffi.cpp")
def load_inline(
    name: str,
    *,
    cpp_sources: _Texts = None,
    cuda_sources: _Texts = None,
    functions: _Functions = None,
    extra_cflags: _Words = None,
    extra_cuda_cflags: _Words = None,
    extra_ldflags: _Words = None,
    extra_include_paths: _Words = None,
    build_directory: str | None = None,
    embed_cubin: Mapping[str, bytes] | None = None,
    keep_module_alive: bool = True,
    backend: str | None = None,
) -> Any:
    """Compile source text and return its `tvm_ffi.Module`."""
    sources = _inline(cpp_sources, cuda_sources, functions, embed_cubin, build_directory)
    flags = (extra_cflags, extra_cuda_cflags, extra_ldflags, extra_include_paths)
    return _load(_spec(name, sources, backend, *flags), build_directory, keep_module_alive)


@drop_in("tvm_ffi.cpp")
def build_inline(
    name: str,
    *,
    cpp_sources: _Texts = None,
    cuda_sources: _Texts = None,
    functions: _Functions = None,
    extra_cflags: _Words = None,
    extra_cuda_cflags: _Words = None,
    extra_ldflags: _Words = None,
    extra_include_paths: _Words = None,
    build_directory: str | None = None,
    embed_cubin: Mapping[str, bytes] | None = None,
    backend: str | None = None,
    output: str | None = None,
) -> str:
    """Compile source text and return the library's path."""
    sources = _inline(cpp_sources, cuda_sources, functions, embed_cubin, build_directory)
    flags = (extra_cflags, extra_cuda_cflags, extra_ldflags, extra_include_paths)
    return _build(_spec(name, sources, backend, *flags), build_directory, output)


@drop_in("tvm_ffi.cpp")
def load(
    name: str,
    *,
    sources: _Texts = None,
    cpp_files: _Texts = None,
    cuda_files: _Texts = None,
    extra_cflags: _Words = None,
    extra_cuda_cflags: _Words = None,
    extra_ldflags: _Words = None,
    extra_include_paths: _Words = None,
    build_directory: str | None = None,
    keep_module_alive: bool = True,
    backend: str | None = None,
) -> Any:
    """Compile source files and return their `tvm_ffi.Module`."""
    flags = (extra_cflags, extra_cuda_cflags, extra_ldflags, extra_include_paths)
    spec = _spec(name, _files(sources, cpp_files, cuda_files), backend, *flags)
    return _load(spec, build_directory, keep_module_alive)


@drop_in("tvm_ffi.cpp")
def build(
    name: str,
    *,
    sources: _Texts = None,
    cpp_files: _Texts = None,
    cuda_files: _Texts = None,
    extra_cflags: _Words = None,
    extra_cuda_cflags: _Words = None,
    extra_ldflags: _Words = None,
    extra_include_paths: _Words = None,
    build_directory: str | None = None,
    backend: str | None = None,
    output: str | None = None,
) -> str:
    """Compile source files and return the library's path."""
    flags = (extra_cflags, extra_cuda_cflags, extra_ldflags, extra_include_paths)
    spec = _spec(name, _files(sources, cpp_files, cuda_files), backend, *flags)
    return _build(spec, build_directory, output)


def _load(spec: KernelSpec, folder: str | None, keep_alive: bool) -> Any:
    native = library = None
    if keep_alive:
        with suppress(LoadError):  # The original has its own errors, so it has the last word.
            module = shared.current_cache().load(spec)
            if _names.setdefault(module, spec.name) == spec.name:
                native, library = module.unwrap(), module.cache_info.library_path
    if library is None:
        library = shared.library_path(spec)
        path = own_path(library, {"name": str(spec.name)}, shared.current_cache().builds)
        native = import_module("tvm_ffi").load_module(path, keep_module_alive=keep_alive)
    if folder is not None:
        shared.copy_out(spec, library, Path(folder, f"{spec.name}.so"))
    return native


def _build(spec: KernelSpec, folder: str | None, output: str | None) -> str:
    if output is not None and output.lower().endswith((".o", ".obj")):
        raise NotCached("output names an object file")
    library = shared.library_path(spec)
    name = Path(output).name if output else f"{spec.name}.so"
    if folder is not None:
        return shared.copy_out(spec, library, Path(folder).resolve() / name)
    own = os.path.expanduser(os.environ.get("TVM_FFI_CACHE_DIR", "~/.cache/tvm-ffi"))
    try:
        folder = os.path.join(own, f"{spec.name}_{library.stem[:16]}")
        return shared.copy_out(spec, library, Path(folder).resolve() / name)
    except OSError:  # As under a read-only home folder.
        if output is not None:
            raise
        return str(library)


def _inline(
    cpp: _Texts,
    cuda: _Texts,
    functions: _Functions,
    cubins: Mapping[str, bytes] | None,
    folder: str | None,
) -> list[Source]:
    docs = functions if isinstance(functions, Mapping) else dict.fromkeys(as_list(functions), "")
    exports = []
    for name, doc in docs.items():
        exports.append(f"TVM_FFI_DLL_EXPORT_TYPED_FUNC({name}, {name});")
        if doc:
            exports.append(
                f'TVM_FFI_DLL_EXPORT_TYPED_FUNC_DOC({name}, "{doc.translate(_ESCAPES)}");'
            )
    sources = []
    for name, texts in (("main.cpp", as_list(cpp)), ("cuda.cu", as_list(cuda))):
        if texts:
            sources.append(shared.inline_source(name, _HEADERS, [*texts, *exports], folder))
            exports = []
    return sources + [_embedded(*pair) for pair in sorted((cubins or {}).items()) if sources]


def _embedded(name: str, cubin: bytes) -> Source:
    """The two symbols that TVM_FFI_EMBED_CUBIN declares, around the bytes."""
    if sys.platform != "linux" or not (cubin and name.isascii() and name.isidentifier()):
        raise NotCached(f"it cannot embed the cubin {name!r} here")
    start = f"__tvm_ffi__cubin_{name}"
    lines = [
        ".pushsection .rodata",
        ".balign 64",
        *(f".{kind} {start}{end}" for kind in ("globl", "hidden") for end in ("", "_end")),
        f"{start}:",
        f".byte 0x{cubin.hex(',').replace(',', ',0x')}",
        f"{start}_end:",
        ".byte 0",  # PTX is read up to a NUL.
        ".popsection",
    ]
    return Source(f"{name}.cubin.c", "".join(f'__asm__("{line}");\n' for line in lines))


def _files(*groups: _Texts) -> list[Path]:
    paths = sorted(Path(path).resolve() for group in groups for path in as_list(group))
    if odd := [path for path in paths if path.suffix not in (*_SOURCE_SUFFIXES, ".o")]:
        raise NotCached(f"{odd[0].name} is not C, C++, CUDA or an object")
    return paths


def _spec(
    name: str,
    items: Sequence[Source | Path],
    backend: str | None,
    cflags: _Words,
    cuda_cflags: _Words,
    ldflags: _Words,
    include_paths: _Words,
) -> KernelSpec:
    sources = [item for item in items if not item.name.endswith(".o")]
    if not sources:
        raise NotCached("there is no source to compile")
    if backend not in (None, "cuda"):
        raise NotCached(f"the backend is {backend}")
    in_c = any(isinstance(source, Path) and source.suffix == ".c" for source in sources)
    if in_c and (os.environ.get("CC") or os.environ.get("CXX")):
        shared.require_same_compiler(os.environ.get("CC", "cc"), "the C compiler")
    target, flags = "cpu", [_standard(), "-O2", "--for=host", *shell_words(cflags)]
    if any(source.name.endswith(".cu") for source in sources):
        target, for_nvcc = _cuda_target(backend, shell_words(cuda_cflags))
        flags += ["--for=cuda", *for_nvcc]
    objects = [str(item) for item in items if item.name.endswith(".o")]
    return KernelSpec(
        sources,
        target=target,
        backend="tvm_ffi",
        flags=flags,
        link_flags=[*_LINK_FLAGS, *objects, *shell_words(ldflags)],
        include_dirs=as_list(include_paths),
        name=name,
    )


def _cuda_target(backend: str | None, words: Sequence[str]) -> tuple[str, list[str]]:
    resolve = getattr(import_module("tvm_ffi.cpp.extension"), "_resolve_gpu_backend", None)
    if resolve and (backend := resolve(backend)) != "cuda":
        raise NotCached(f"the backend is {backend}")
    archs, rest = shared.take_architectures(words)
    listed = os.environ.get("TVM_FFI_CUDA_ARCH_LIST", "").split()
    if not all(len(from_dotted(item)) == 1 for item in listed):
        raise NotCached("TVM_FFI_CUDA_ARCH_LIST is not a list such as '8.0 9.0a'")
    if not listed:  # The original adds this GPU's to those in the flags.
        listed = _first_gpu(os.environ.get("PATH", ""))
    if archs and not listed:
        archs += find("cuda").resolve(Target("cuda"), Watch()).archs
    archs += [from_dotted(item)[0] for item in listed]
    return (f"cuda:{','.join(archs)}" if archs else "cuda"), rest


@functools.cache
def _first_gpu(path: str) -> list[str]:
    """From nvidia-smi, as the original asks: a process that has opened the driver cannot fork."""
    import subprocess

    command = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    with suppress(OSError):
        listed = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        return [item for item in listed.split()[:1] if from_dotted(item)]
    return []


@functools.cache
def _standard() -> str:
    """The installed release's default, which moved from C++17 to C++20."""
    with open(os.path.join(package_folder(), "cpp", "extension.py"), "rb") as file:
        after = file.read().partition(b'default_cxxflags = ["-std=')[2]
    return "-std=" + (after.partition(b'"')[0].decode() or "c++20")
