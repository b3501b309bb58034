"""Loading an extension from torch's build folder, where programs expect to find it.

A program may go on to import the extension by name, or pass its path to `torch.ops.load_library`.
Both must meet the library that is loaded already: torch ends a process that defines one
TORCH_LIBRARY twice, and pybind11 refuses to register a class twice.
"""

import ctypes
import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from kernelcache.adapters.backends.torch_extension import NAME, load_library
from kernelcache.base.forks import KeyedLocks
from kernelcache.compat import shared
from kernelcache.errors import Unloadable
from kernelcache.spec import KernelSpec

# What this process has loaded, by the stored library's name, which is a hash of its content.
_loaded: dict[str, Any] = {}
_loading = KeyedLocks()


def default_folder(name: str) -> str | None:
    """None if it cannot be made, as under a read-only home folder."""
    with suppress(OSError, AttributeError, TypeError):  # The last two: torch has changed it.
        return str(import_module("torch.utils.cpp_extension")._get_build_directory(name, False))  # noqa: SLF001
    return None


def leave(spec: KernelSpec, library: Path, folder: str | None, *, chosen: bool) -> Path | None:
    """Copy the library to the folder. Only a folder that the caller chose has to take it."""
    with _locked(folder):
        return _copy(spec, library, folder, chosen)


def load(spec: KernelSpec, folder: str | None, library: Path, *, chosen: bool) -> Any:
    """The Python module, or `torch.ops` if the library has none."""
    name = spec.defines[NAME]
    with _loading.hold(name), _locked(folder):
        if library.name not in _loaded:
            copy = _copy(spec, library, folder, chosen)
            if copy is not None and not _is_loaded(copy) and _reserve(name, library.name):
                # The folder may be mounted noexec. A fault of the binary's shows in the next try.
                with suppress(Unloadable):
                    _loaded[library.name] = load_library(str(copy), name, under_own_name=True)
        if library.name not in _loaded:  # The loader answers a path with what it held at first.
            _loaded[library.name] = load_library(str(library), name)
        return _loaded[library.name]


def _copy(spec: KernelSpec, library: Path, folder: str | None, chosen: bool) -> Path | None:
    if folder is None:
        return None
    try:
        return Path(shared.copy_out(spec, library, Path(folder, f"{spec.defines[NAME]}.so")))
    except OSError:
        if chosen:
            raise
        return None


@contextmanager
def _locked(folder: str | None) -> Iterator[None]:
    """Another process may want other code under the same name. torch's lock file must not stay."""
    with ExitStack() as stack:
        with suppress(OSError):
            if folder is not None:
                os.makedirs(folder, exist_ok=True)
                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A fork may share it.
        yield


def _is_loaded(path: Path) -> bool:
    with suppress(OSError):
        return bool(ctypes.CDLL(str(path), os.RTLD_NOLOAD))
    return False


def _reserve(name: str, content: str) -> bool:
    """Take the plain name, unless it is taken. The original then calls its next build NAME_v1."""
    with suppress(AttributeError, ImportError, TypeError):
        taken = import_module("torch.utils.cpp_extension").JIT_EXTENSION_VERSIONER.entries
        ours = import_module("torch.utils._cpp_extension_versioner").Entry(0, content)
        return taken.setdefault(name, ours) is ours
    return False
