"""`torch.utils.cpp_extension`'s `load_inline` and `load`, through the default cache."""

import os
import shutil
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from kernelcache.adapters.backends.torch_extension import NAME
from kernelcache.adapters.cuda.architectures import from_dotted
from kernelcache.adapters.toolchain.arguments import optimizes
from kernelcache.adapters.toolchain.texts import read_text
from kernelcache.compat import shared, torch_folders, views
from kernelcache.compat.shared import NotCached, as_list, drop_in, shell_words
from kernelcache.errors import LoadError
from kernelcache.spec import KernelSpec, Source

__all__ = ["load", "load_inline"]

_Texts = Sequence[str] | str | None
_Words = Sequence[str] | None

_CUDA_HEADERS = ("torch/types.h", "cuda.h", "cuda_runtime.h")
_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".mm", ".m")
_HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl")

LATER_PARAMETERS = ("gil_not_used",)
"""Those that the oldest torch that is accepted does not have."""


def _toolkit() -> dict[str, str]:
    """torch finds the toolkit at import, and programs assign to the result."""
    home = getattr(import_module("torch.utils.cpp_extension"), "CUDA_HOME", None)
    return {"CUDA_HOME": str(home)} if home and os.path.exists(f"{home}/bin/nvcc") else {}


@drop_in("torch.utils.cpp_extension", _toolkit)
def load_inline(
    name: str,
    cpp_sources: _Texts,
    cuda_sources: _Texts = None,
    sycl_sources: _Texts = None,
    functions: dict[str, str] | list[str] | str | None = None,
    extra_cflags: _Words = None,
    extra_cuda_cflags: _Words = None,
    extra_sycl_cflags: _Words = None,
    extra_ldflags: _Words = None,
    extra_include_paths: _Words = None,
    build_directory: str | None = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    with_pytorch_error_handling: bool = True,
    keep_intermediates: bool = True,
    use_pch: bool = False,
    no_implicit_headers: bool = False,
    gil_not_used: bool = False,
) -> Any:
    """Compile source text. Returns the module, or the library's path if it is no module."""
    if sycl_sources or with_sycl:
        raise NotCached("it has SYCL sources")
    body = [*as_list(cpp_sources), *_module(functions, with_pytorch_error_handling, gil_not_used)]
    beside = build_directory or _if_it_has_headers(torch_folders.default_folder(name))
    headers = () if no_implicit_headers else ("torch/extension.h",)
    sources = [shared.inline_source("main.cpp", headers, body, beside)]
    if cuda_sources:
        implicit, body = () if no_implicit_headers else _CUDA_HEADERS, as_list(cuda_sources)
        sources.append(shared.inline_source("cuda.cu", implicit, body, beside))
    flags = (extra_cflags, extra_cuda_cflags, extra_ldflags, extra_include_paths)
    return _load(_spec(name, sources, with_cuda, *flags), build_directory, is_python_module)


@drop_in("torch.utils.cpp_extension", _toolkit)
def load(
    name: str,
    sources: Sequence[str] | str,
    extra_cflags: _Words = None,
    extra_cuda_cflags: _Words = None,
    extra_sycl_cflags: _Words = None,
    extra_ldflags: _Words = None,
    extra_include_paths: _Words = None,
    build_directory: str | None = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    is_standalone: bool = False,
    keep_intermediates: bool = True,
) -> Any:
    """Compile source files. Returns the module, or the library's path if it is no module."""
    if is_standalone or with_sycl:
        raise NotCached("it is a program" if is_standalone else "it has SYCL sources")
    flags = (extra_cflags, extra_cuda_cflags, extra_ldflags, extra_include_paths)
    spec = _spec(name, [_file(Path(path)) for path in as_list(sources)], with_cuda, *flags)
    return _load(spec, build_directory, is_python_module)


def _if_it_has_headers(folder: str | None) -> str | None:
    """The original writes inline sources there, so they can include what the program put there."""
    names = os.listdir(folder) if folder and os.access(folder, os.R_OK) else []
    return folder if any(name.endswith(_HEADER_SUFFIXES) for name in names) else None


def _load(spec: KernelSpec, chosen: str | None, is_python_module: bool) -> Any:
    name = spec.defines[NAME]
    folder = os.fspath(chosen) if chosen else torch_folders.default_folder(name)
    views.current().open_library = partial(torch_folders.load, spec, folder, chosen=bool(chosen))
    try:
        module = shared.current_cache().load(spec)
    except LoadError as error:
        raise (ImportError if is_python_module else OSError)(str(error)) from error
    native, path = module.unwrap(), module.cache_info.library_path
    assert path is not None
    copy = torch_folders.leave(spec, path, folder, chosen=bool(chosen))
    if not is_python_module:
        return str(copy or shared.library_path(spec, path))
    if native is import_module("torch").ops:
        raise ImportError(
            f"the extension {name} defines no Python module (PyInit_{name}); "
            "name its functions, or pass is_python_module=False"
        )
    return native


def _module(functions: object, translate_errors: bool, gil_not_used: bool) -> list[str]:
    if functions is None:
        return []
    if not isinstance(functions, str | list | dict):
        raise ValueError(f"Expected 'functions' to be a list or dict, but was {type(functions)}")
    docs = functions if isinstance(functions, dict) else {name: name for name in as_list(functions)}
    wrap = "torch::wrap_pybind_function({})" if translate_errors else "{}"
    lines = [f'm.def("{name}", {wrap.format(name)}, "{doc}");' for name, doc in docs.items()]
    options = ", pybind11::mod_gil_not_used()" if gil_not_used else ""
    return [f"PYBIND11_MODULE({NAME}, m{options}) {{", *lines, "}"]


def _file(path: Path) -> Path | Source:
    if path.suffix not in _SOURCE_SUFFIXES:
        raise NotCached(f"{path.name} is not C, C++, Objective-C or CUDA")
    if path.suffix == ".c":  # The original compiles it as C++.
        return Source(f"{path.name}.cpp", read_text(path), folder=str(path.absolute().parent))
    return path


def _spec(
    name: str,
    sources: Sequence[Source | Path],
    with_cuda: bool | None,
    cflags: _Words,
    cuda_cflags: _Words,
    ldflags: _Words,
    include_paths: _Words,
) -> KernelSpec:
    has_cuda = any(source.name.endswith((".cu", ".cuh")) for source in sources)
    if has_cuda and with_cuda is False:
        raise NotCached("it has CUDA sources, but with_cuda is False")
    # The original asks for no optimization of host code.
    target, flags = "cpu", ["--for=host", "-O0", *shell_words(cflags)]
    folders = [os.fspath(path).strip() for path in as_list(include_paths)]
    link_flags = shell_words(ldflags)
    if has_cuda or with_cuda:
        if import_module("torch").version.hip:
            raise NotCached("this torch is built for ROCm")
        if has_cuda and (command := os.environ.get("CC")):
            shared.require_same_compiler(command, "CC, which nvcc is to drive,")
        if has_cuda and shutil.which(os.environ.get("PYTORCH_NVCC", "").partition(" ")[0]):
            raise NotCached("PYTORCH_NVCC is set")
        archs, for_nvcc = shared.take_architectures(shell_words(cuda_cflags))
        archs = archs or _architectures()
        target = f"cuda:{','.join(archs)}" if archs else "cuda"
        # nvcc warns of a second -O, which the host compiler takes in silence.
        flags += ["--for=cuda", *([] if optimizes(for_nvcc) else ["-O0"]), *for_nvcc]
        folders += filter(None, [os.environ.get("CUDA_INC_PATH")])
        if cudnn := os.environ.get("CUDNN_HOME") or os.environ.get("CUDNN_PATH"):
            folders.append(os.path.join(cudnn, "include"))
            link_flags.append(f"-L{os.path.join(cudnn, 'lib64')}")
    return KernelSpec(
        list(sources),
        target=target,
        backend="torch_extension",
        flags=flags,
        link_flags=link_flags,
        defines={NAME: name},
        include_dirs=folders,
        name=name,
    )


def _architectures() -> list[str]:
    """From TORCH_CUDA_ARCH_LIST, or else of the GPUs. Empty if torch sees none."""
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    if not listed or listed == ["native"]:
        cuda = import_module("torch").cuda
        kinds = {cuda.get_device_capability(index) for index in range(cuda.device_count())}
        known = [int(name[3:].rstrip("af")) for name in cuda.get_arch_list() if name[:3] == "sm_"]
        archs = []
        for number in (major * 10 + minor for major, minor in kinds):
            # A GPU that is newer than this torch gets the PTX of the newest that torch knows.
            newest = min(number, max(known, default=number))
            archs += [f"sm_{number}"] if newest == number else [f"sm_{newest}", f"compute_{newest}"]
        return archs
    if odd := [item for item in listed if not from_dotted(item)]:
        raise NotCached(f"TORCH_CUDA_ARCH_LIST has {odd[0]!r}, not a number such as 9.0+PTX")
    return [name for item in listed for name in from_dotted(item)]
