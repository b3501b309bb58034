"""Making DeepGEMM compile through the launcher. Its C++ starts the nvcc that a variable names."""

import os
import re
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kernelcache.launcher.command import Command

NAME = "deep_gemm"
"""What `--skip` calls it."""

_PROGRAM = "kernelcache-nvcc"
_DEFAULT_HOME = "/usr/local/cuda"


def variables(environ: Mapping[str, str]) -> dict[str, str]:
    """What to add to `environ`. An nvcc that the user chose for DeepGEMM is still the one used.

    Programs take the variable as a sign that there is an nvcc, so it is set only if there is one,
    or if the cache can answer for one.
    """
    folders = [sysconfig.get_path("scripts"), os.path.dirname(sys.argv[0])]
    program = shutil.which(_PROGRAM, path=os.pathsep.join([*folders, *os.get_exec_path(environ)]))
    # DeepGEMM gives the path to a shell without quotes.
    if program is None or shlex.quote(program := os.path.abspath(program)) != program:
        return {}
    added = {"DG_JIT_NVCC_COMPILER": program}
    chosen = environ.get("DG_JIT_NVCC_COMPILER") or environ.get("DJ_JIT_NVCC_COMPILER")
    if chosen and os.path.basename(chosen) != _PROGRAM:
        added["KERNELCACHE_NVCC"] = os.path.abspath(chosen)
    nvcc = find_nvcc({**environ, **added})
    can_answer = shutil.which(nvcc, path=environ.get("PATH")) or _was_warmed(environ)
    return added if can_answer else {}


def find_nvcc(environ: Mapping[str, str]) -> str:
    """KERNELCACHE_NVCC, or else where DeepGEMM looks. The result may name no file."""
    if chosen := environ.get("KERNELCACHE_NVCC"):
        return chosen
    if home := _cuda_home(environ):
        return os.path.join(home, "bin", "nvcc")
    folders = [*os.get_exec_path(environ), f"{_DEFAULT_HOME}/bin"]
    return shutil.which("nvcc", path=os.pathsep.join(folders)) or "nvcc"


def is_kernel(command: "Command") -> bool:
    """Whether DeepGEMM gave the command. It compiles each kernel in a new temporary folder."""
    return (
        command.suffix == ".cubin"
        and os.path.basename(command.source) == "kernel.cu"
        and any(os.path.isdir(os.path.join(folder, NAME)) for folder in command.folders.values())
    )


def short_file_names(command: "Command") -> list[str]:
    """nvcc's options that make `__FILE__` in a kernel start from the folder that has the file.

    DeepGEMM's assertions would otherwise tie each cubin to where the package is installed.
    """
    if not is_kernel(command) or command.prefix_maps:
        return []
    folders = sorted({os.path.join(path, "") for path in command.absolute_folders().values()})
    safe = (folder for folder in folders if re.fullmatch(r"[\w./+@-]+", folder, re.ASCII))
    return [f"-Xcompiler=-fmacro-prefix-map={folder}=" for folder in safe]


def _cuda_home(environ: Mapping[str, str]) -> str | None:
    return environ.get("CUDA_HOME") or environ.get("CUDA_PATH")


def _was_warmed(environ: Mapping[str, str]) -> bool:
    if not os.path.isdir(_cuda_home(environ) or _DEFAULT_HOME):  # DeepGEMM does not start then.
        return False
    from kernelcache.cache.build_cache import BuildCache
    from kernelcache.cache.hit import Hit
    from kernelcache.errors import ToolchainError
    from kernelcache.launcher.actions import version_action
    from kernelcache.settings import read_settings

    action = version_action([], ToolchainError("nvcc was not found"))
    return isinstance(BuildCache(read_settings({}, environ)).lookup(action, download=False), Hit)
