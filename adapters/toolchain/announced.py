"""The folders that an environment announces to build tools, as conda, Spack and Homebrew do.

A compiler does not read CPPFLAGS and its like by itself. Only their folders are taken: the rest,
such as conda's `-O2 -march=nocona`, would make kernels slower. A machine with no compiler does not
need the folders. Where it has one that is the user's own, its files are checked at every load.
"""

import os
import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress

from kernelcache.adapters.toolchain.arguments import FOLDERS, Role, parse, values
from kernelcache.adapters.toolchain.roots import Root
from kernelcache.errors import ToolchainError

_NAMING_FOLDERS = "CPPFLAGS CXXFLAGS CFLAGS LDFLAGS CXX NVCC_PREPEND_FLAGS NVCC_APPEND_FLAGS"
# An image with no compiler often has these folders, without their headers.
_INSTALLED = ("/usr/include", "/usr/lib", "/usr/local/include", "/usr/local/lib", "/usr/local/cuda")


def own_roots(environ: Mapping[str, str]) -> dict[str, str]:
    """The folders that variables name, but for those of installed packages.

    Each is named by its place in its variable, which needs no compiler to work out.
    """
    installed, roots = list(_INSTALLED), {}
    if conda := environ.get("CONDA_PREFIX"):
        installed.append(os.path.join(os.path.realpath(conda), ""))
    for name in filter(environ.get, _NAMING_FOLDERS.split()):
        with suppress(ToolchainError):  # A build says so.
            for index, folder in enumerate(values(parse(_words(environ, name)), *FOLDERS)):
                real = _real_path(environ, folder)
                if os.path.isdir(real) and not real.startswith(tuple(installed)):
                    roots[f"{name.lower()}{index}"] = real
    return roots


def announced_roots(environ: Mapping[str, str], searched: Iterable[str]) -> dict[str, str]:
    """The folders to search, but for those in `searched`: naming one again would reorder it."""

    def named(variables: str, *roles: Role) -> list[str]:
        arguments = parse(word for name in variables.split() for word in _words(environ, name))
        return [folder for role in roles for folder in values(arguments, role)]

    conda = [os.path.join(prefix, "include")] if (prefix := environ.get("CONDA_PREFIX")) else []
    kinds = {
        Root.ANNOUNCED_HEADERS: named(
            "CPPFLAGS CXXFLAGS CFLAGS", Role.HEADER_FOLDER, Role.SYSTEM_HEADER_FOLDER
        ),
        Root.LAST_HEADERS: conda,
        Root.ANNOUNCED_LIBRARIES: named("LDFLAGS", Role.LIBRARY_FOLDER),
    }
    roots: dict[str, str] = {}
    seen = set(searched)
    for kind, listed in kinds.items():
        real = dict.fromkeys(_real_path(environ, name) for name in listed)
        new = [folder for folder in real if os.path.isdir(folder) and folder not in seen]
        roots |= {kind.at(index): folder for index, folder in enumerate(new)}
        seen.update(new)
    return roots


def _real_path(environ: Mapping[str, str], name: str) -> str:
    return os.path.realpath(os.path.join(environ.get("PWD", ""), name))


def _words(environ: Mapping[str, str], name: str) -> list[str]:
    try:
        return shlex.split(environ[name]) if name in environ else []
    except ValueError as error:
        raise ToolchainError(f"cannot split {name}={environ[name]!r}: {error}") from None
