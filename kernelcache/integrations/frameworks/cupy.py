"""CuPy's kernel cache, with the headers that its own key leaves out."""

import functools
import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from hashlib import sha256
from importlib import import_module
from types import ModuleType
from typing import Any

from kernelcache.adapters.toolchain.flags import read_flags
from kernelcache.base.hashes import join, to_bytes
from kernelcache.base.host import working_folder
from kernelcache.base.scratch import Scratch
from kernelcache.base.stamps import Watch
from kernelcache.cache.action import Inputs, Label
from kernelcache.compat.shared import note_uncached
from kernelcache.errors import SpecError
from kernelcache.integrations.compilers import Tools, find_tools
from kernelcache.integrations.patches import (
    arguments,
    replace_function,
    require,
    require_named,
    require_version,
)
from kernelcache.integrations.traced import TracedBinary, appended_flags
from kernelcache.manager import KernelCache

TRIGGER = "cupy.cuda.compiler"

_KERNEL = re.compile(r"__global__\s+void\s+(?:__launch_bounds__\s*\([^)]*\)\s*)?(\w+)")
_APPENDED = {"nvrtc": ["NVRTC_APPEND_FLAGS"], "nvcc": ["NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"]}


@dataclass
class _Compile:
    given: dict[str, Any]
    held: ExitStack
    keyed: bytes = b""
    """What CuPy last hashed. At a look-up, that is all that its key is made of."""
    entry: TracedBinary | None = None


_current: ContextVar[_Compile | None] = ContextVar("kernelcache_cupy", default=None)


def attach(compiler: ModuleType, cache: KernelCache | None) -> None:
    require_version("CuPy", require(import_module("cupy._version"), "__version__"), "14.1")
    own = require(compiler, "_kernel_cache_backend")
    require(own, "load", "name")
    require(own, "save", "name cubin source")
    require(compiler, "_get_arch")
    set_backend = require(compiler, "_set_kernel_cache_backend", "backend")
    hash_key = require(compiler, "_hash_hexdigest", "value")
    build = require_named(compiler, "_compile_with_cache_cuda", "source options arch backend")

    def remember(value: bytes) -> Any:
        if (current := _current.get()) is not None:
            current.keyed = value
        return hash_key(value)

    set_backend(_Backend(compiler, own, cache))
    setattr(compiler, "_hash_hexdigest", remember)  # noqa: B010 - mypy knows no such attribute.
    replace_function("cupy", build, _wrapped(build))


def _wrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    """CuPy tells its cache nothing of a failed compile, so this owns the claim."""

    @functools.wraps(function)
    def compile_once(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as held:
            token = _current.set(_Compile(arguments(function, *args, **kwargs), held))
            held.callback(_current.reset, token)
            return function(*args, **kwargs)

    return compile_once


class _Backend:
    """CuPy's own backend keeps what does not come through the wrapped compile, such as HIP."""

    def __init__(self, compiler: Any, own: Any, cache: KernelCache | None) -> None:
        self._compiler, self._own, self._cache = compiler, own, cache
        self._traces: dict[str, Inputs] = {}

    def load(self, name: str) -> Any:
        if (current := _current.get()) is None or not current.keyed:
            return self._own.load(name)
        try:
            current.entry = self._entry(current)
        except SpecError as error:
            note_uncached(self._cache, "a CuPy kernel", str(error))
            return self._own.load(name)
        return current.held.enter_context(current.entry.claim())

    def save(self, name: str, cubin: bytes, source: str) -> None:
        current = _current.get()
        if current and current.entry:
            # Jitify alone looks for headers in the current folder.
            words = [*(["-I."] if _jitified(current.given) else []), *_words(current.given)]
            with Scratch() as scratch:
                (binary := scratch.path / name).write_bytes(cubin)
                current.entry.put(binary, words, text=source, traces=self._traces)
        if not (current and current.entry) or os.environ.get("CUPY_CACHE_SAVE_CUDA_SOURCE"):
            self._own.save(name, cubin, source)

    def _entry(self, current: _Compile) -> TracedBinary:
        given = current.given
        flags = read_flags(_words(given), (), Watch(), working_folder())
        # CuPy keys the options as they are, with the paths of its own and the toolkit's headers.
        keyed = current.keyed
        for option in given["options"]:
            keyed = keyed.replace(to_bytes(repr(option)), b"", 1)
        installed = os.path.join(import_module("cupy").__path__[0], "")
        system = {
            name: path
            for name, path in flags.roots.items()
            if os.path.join(path, "").startswith(installed)
            or os.path.isfile(os.path.join(path, "cuda_fp16.h"))
        }
        tools = Tools({}, {})  # CuPy's key holds NVRTC's build number.
        if given["backend"] == "nvcc":
            command = import_module("cupy.cuda").get_nvcc_path() or "nvcc"
            if (
                found := find_tools(command, self._cache, os.environ.get("NVCC_CCBIN", "g++"))
            ) is None:
                raise SpecError(f"it cannot identify the compiler {command}")
            tools = found
        kernels = _KERNEL.findall(given["source"])
        arch = given["arch"] or self._compiler._get_arch()
        return TracedBinary(
            Label(kernels[-1] if kernels else "module", f"cuda:sm_{arch}", "cupy"),
            {
                "key": sha256(keyed).hexdigest(),
                "flags": join(flags.compile),
                "installed": " ".join(system),
            },
            flags,
            user={"cwd": working_folder()} if _jitified(given) else {},
            system=system | tools.headers,
            toolchain=tools.identity,
            cache=self._cache,
        )


def _words(given: dict[str, Any]) -> list[str]:
    """NVRTC takes a flag and its value as one option too, with a space between them."""
    spaced = re.compile(r"(-I|-include|--include-path|--pre-include)\s+(.*)")
    words: list[str] = []
    for option in given["options"]:
        words += match.groups() if (match := spaced.fullmatch(option)) else [option]
    return [*words, *appended_flags(*_APPENDED.get(given["backend"], ()))]


def _jitified(given: dict[str, Any]) -> bool:
    return bool(given.get("jitify")) or "-DCUPY_USE_JITIFY" in given["options"]
