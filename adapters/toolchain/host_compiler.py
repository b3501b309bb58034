"""Finding the C++ compiler of this machine."""

import os
import shlex
from dataclasses import replace

from kernelcache.adapters.toolchain import compilers
from kernelcache.adapters.toolchain.compilers import Evidence, Tool, ToolContext, search
from kernelcache.errors import ToolchainError


def find_host_compiler(context: ToolContext, chosen: str = "", origin: str = "CXX") -> Tool:
    """`chosen`, `$CXX`, or else the first of c++, g++ and clang++. Raises ToolchainError."""
    environ = context.environ
    advice = "install g++ or clang++, or set CXX"
    origin = origin if chosen else "CXX"
    if chosen := (chosen or environ.get("CXX", "")).strip():
        is_path = os.path.isfile(os.path.join(environ.get("PWD", ""), chosen))
        try:
            words = [chosen] if is_path else shlex.split(chosen)
        except ValueError as error:
            raise ToolchainError(f"cannot split {origin}={chosen!r}: {error}") from None
        if not (found := search(words[0], environ)):
            raise ToolchainError(
                f"the compiler {words[0]!r} (from {origin}) was not found; {advice}"
            )
        command = [found[0], *words[1:]]
    else:
        matches = (path for name in ("c++", "g++", "clang++") for path in search(name, environ))
        if not (command := [next(matches, "")])[0]:
            raise ToolchainError(f"no C++ compiler was found on PATH; {advice}")

    def probe() -> tuple[Tool, Evidence]:
        from kernelcache.adapters.toolchain.probe import probe_host

        return probe_host(command, context)

    tool = compilers.remembered(command, context, probe)
    variables = compilers.set_variables(environ, compilers.HOST_VARIABLES)
    return replace(tool, identity=tool.identity | variables)
