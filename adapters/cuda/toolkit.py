"""Finding nvcc and the host compiler that it drives."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain

from kernelcache.adapters.toolchain import compilers
from kernelcache.adapters.toolchain.compilers import Evidence, Tool, ToolContext
from kernelcache.adapters.toolchain.host_compiler import find_host_compiler
from kernelcache.base.host import working_folder
from kernelcache.errors import ToolchainError

_FLAG_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
# nvcc's own, and those that nvcc.profile adds to rather than sets.
NVCC_VARIABLES = (
    *(*_FLAG_VARIABLES, "INCLUDES", "SYSTEM_INCLUDES", "LIBRARIES"),
    *("CUDAFE_FLAGS", "PTXAS_FLAGS", "OCG_FLAGS", "NVVM_FLAGS"),
)
DEFAULT_HOME = "/usr/local/cuda"
_HOST_OPTIONS = ("-ccbin", "--compiler-bindir")
_C_DRIVER = re.compile(r"(?<![^-])(gcc|cc|clang)(?=(-[\d.]+)?$)")
_CXX_DRIVERS = {"gcc": "g++", "cc": "c++", "clang": "clang++"}


def find_compilers(context: ToolContext) -> list[Tool]:
    """nvcc, and the host compiler: the one that its variables name, or that of CPU kernels."""
    environ = context.environ
    nvcc = _find_nvcc(environ)
    words = (environ.get(name, "").split() for name in _FLAG_VARIABLES)
    chosen = take_host_compiler(chain(*words))[0] or environ.get("NVCC_CCBIN", "")
    compiler = find_host_compiler(
        context, chosen and _for_cxx(chosen, environ), "-ccbin or NVCC_CCBIN"
    )
    return [describe_nvcc(nvcc, compiler, context), compiler]


def describe_nvcc(path: str, host: Tool, context: ToolContext) -> Tool:
    """The nvcc at `path`, with the variables that it reads. Raises ToolchainError."""

    def probe() -> tuple[Tool, Evidence]:
        from kernelcache.adapters.cuda.nvcc_probe import probe_nvcc

        return probe_nvcc([path], host, context, NVCC_VARIABLES)

    nvcc = compilers.remembered([path], context, probe)
    variables = compilers.set_variables(context.environ, NVCC_VARIABLES)
    native = nvcc.native or any("=native" in value for value in variables.values())
    return replace(nvcc, identity=nvcc.identity | variables, native=native)


def take_host_compiler(words: Iterable[str]) -> tuple[str, list[str]]:
    """The value of the last -ccbin among nvcc's flags, and the other flags."""
    chosen, rest, remaining = "", [], iter(words)
    for word in remaining:
        name, equals, value = word.partition("=")
        if name in _HOST_OPTIONS:
            chosen = value if equals else next(remaining, "")
        else:
            rest.append(word)
    return chosen, rest


def with_host_compiler(environ: Mapping[str, str], chosen: str) -> dict[str, str]:
    """The variables under which nvcc acts as if its command had `-ccbin chosen`."""
    named, earlier = take_host_compiler(environ.get("NVCC_PREPEND_FLAGS", "").split())
    return {**environ, "NVCC_CCBIN": chosen} | (
        {"NVCC_PREPEND_FLAGS": " ".join(earlier)} if named else {}
    )


def _for_cxx(chosen: str, environ: Mapping[str, str]) -> str:
    """nvcc takes a folder or a C compiler too, but our link needs the C++ one."""
    if os.path.isdir(os.path.join(environ.get("PWD", ""), chosen)):
        return os.path.join(chosen, "g++")
    folder, name = os.path.split(chosen)
    beside = os.path.join(folder, _C_DRIVER.sub(lambda match: _CXX_DRIVERS[match[1]], name))
    return beside if compilers.search(beside, environ) else chosen


def _find_nvcc(environ: Mapping[str, str]) -> str:
    for name in ("CUDA_HOME", "CUDA_PATH"):
        if home := environ.get(name):
            if found := compilers.search(os.path.join(home, "bin", "nvcc"), environ):
                return found[0]
            raise ToolchainError(f"{name} is {home}, which has no bin/nvcc; correct or unset it")
    homes = filter(None, [*pip_folders(), environ.get("CONDA_PREFIX"), DEFAULT_HOME])
    for name in ("nvcc", *(os.path.join(folder, "bin", "nvcc") for folder in homes)):
        if found := compilers.search(name, environ):
            return found[0]
    raise ToolchainError(
        "nvcc was not found; put it on PATH, set CUDA_HOME, or run `pip install "
        "'cuda-toolkit[nvcc,cccl]'`. For device code alone, backend='nvrtc' needs no nvcc"
    )


def pip_folders() -> Iterator[str]:
    """Where NVIDIA's pip packages are: nvidia/cu13, or one folder each before CUDA 13."""
    for entry in dict.fromkeys(sys.path):
        base = os.path.normpath(os.path.join(working_folder(), entry, "nvidia"))
        if os.path.isdir(base):
            names = [name for name in os.listdir(base) if name.startswith("cu")]
            names = [name for name in names if name[2:].isdecimal() or name.startswith("cuda_")]
            yield from (os.path.join(base, name) for name in sorted(names))
