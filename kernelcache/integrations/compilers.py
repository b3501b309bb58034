"""A compiler's identity, for a framework whose own key leaves it out."""

import os
from dataclasses import dataclass, replace

from kernelcache.adapters.toolchain import compilers
from kernelcache.adapters.toolchain.host_compiler import find_host_compiler
from kernelcache.base.host import working_folder
from kernelcache.default import default_cache
from kernelcache.errors import ToolchainError
from kernelcache.manager import KernelCache


def identify_compiler(
    command: str | None = None, *, cache: KernelCache | None = None
) -> dict[str, str] | None:
    """A `FileGroup`'s toolchain: a C or C++ compiler (by default ours), or a toolkit's nvcc.

    It goes by content, through wrappers, and holds no path of the compiler's. None means that
    there is no such program. This takes a millisecond or so, once the compiler is known here.
    """
    found = find_tools(command, cache)
    return None if found is None else found.identity


@dataclass
class Tools:
    identity: dict[str, str]
    headers: dict[str, str]
    """The compilers' own header folders by name, in the order of their search."""


def find_tools(command: str | None, cache: KernelCache | None, host: str = "") -> Tools | None:
    """`identify_compiler`, with header folders. `host` is what nvcc is to drive, if not ours."""
    context = (cache or default_cache()).planner.context
    environ = {**os.environ, "PWD": working_folder()} | ({"NVCC_CCBIN": host} if host else {})
    try:
        if command and os.path.basename(command) == "nvcc":
            from kernelcache.adapters.cuda.toolkit import find_compilers

            if not (found := compilers.search(command, environ)):
                return None
            environ = {n: v for n, v in environ.items() if n not in ("CUDA_HOME", "CUDA_PATH")}
            environ["PATH"] = os.pathsep.join([os.path.dirname(found[0]), *os.get_exec_path()])
            tools = list(find_compilers(replace(context, environ=environ)))
        else:
            environ |= {"CXX": command} if command else {}
            tools = [find_host_compiler(replace(context, environ=environ))]
    except ToolchainError:
        return None
    context.stamps.save()
    folders = compilers.set_variables(environ, compilers.FOLDER_VARIABLES)
    return Tools(folders | compilers.identity(tools), compilers.header_roots(tools))
