"""CuPy's kernel cache, with the headers, flags and compiler that its own key leaves out."""

import os
import re
from contextvars import ContextVar
from hashlib import sha256
from importlib import import_module
from types import ModuleType
from typing import Any

from kernelcache.integrations import Cache, FileGroup, Headers, Tools, find_tools, flags_in
from kernelcache.integrations.patches import (
    Scope,
    replace_function,
    require,
    require_named,
    require_version,
)

TRIGGER = "cupy.cuda.compiler"

_KERNEL = re.compile(r"__global__\s+void\s+(?:__launch_bounds__\s*\([^)]*\)\s*)?(\w+)")
_SPACED = re.compile(r"(-I|-include|--include-path|--pre-include)\s+(.*)")
# Programs that may stand before nvcc, and change nothing of what it makes.
_CACHES = {"ccache", "sccache", "kernelcache-cc"}

_keyed: ContextVar[bytes] = ContextVar("kernelcache_cupy", default=b"")
"""What CuPy last hashed. At a look-up, that is all that its key is made of."""


def attach(compiler: ModuleType, cache: Cache) -> None:
    require_version("CuPy", require(import_module("cupy._version"), "__version__"), "14.1")
    own = require(compiler, "_kernel_cache_backend")
    require(own, "load", "name")
    require(own, "save", "name cubin source")
    require(compiler, "_get_arch")
    set_backend = require(compiler, "_set_kernel_cache_backend", "backend")
    hash_key = require(compiler, "_hash_hexdigest", "value")
    build = require_named(compiler, "_compile_with_cache_cuda", "source options arch backend")

    def remember(value: bytes) -> Any:
        _keyed.set(value)
        return hash_key(value)

    scope = Scope()
    set_backend(_Backend(compiler, own, scope, cache))
    setattr(compiler, "_hash_hexdigest", remember)  # noqa: B010 - mypy knows no such attribute.
    replace_function("cupy", build, scope.wrap(build))


class _Backend:
    """CuPy's own backend keeps what does not come through the wrapped compile, such as HIP."""

    def __init__(self, compiler: Any, own: Any, scope: Scope, cache: Cache) -> None:
        self._compiler, self._own, self._scope, self._cache = compiler, own, scope, cache

    def load(self, name: str) -> Any:
        if (call := self._scope.current) is None:
            return self._own.load(name)
        files = self._scope.claim(self._group(call.arguments))
        return files and next(iter(files.values())).read_bytes()

    def save(self, name: str, cubin: bytes, source: str) -> None:
        call = self._scope.current
        if call and (group := call.group) and group.headers:
            # Jitify alone looks for headers in the current folder.
            flags = [*(["-I."] if _jitified(call.arguments) else []), *_flags(call.arguments)]
            group.try_put({name: cubin}, group.headers.read_by(source, flags=flags))
        if call is None or os.environ.get("CUPY_CACHE_SAVE_CUDA_SOURCE"):
            self._own.save(name, cubin, source)

    def _group(self, given: dict[str, Any]) -> FileGroup:
        # CuPy keys the options as they are, with the paths of its own and the toolkit's headers.
        keyed = _keyed.get()
        for option in given["options"]:
            keyed = keyed.replace(repr(option).encode(), b"", 1)
        headers = Headers(_flags(given), roots={"cwd": os.getcwd()} if _jitified(given) else {})
        installed = os.path.join(import_module("cupy").__path__[0], "")
        headers.system = {
            name: path
            for name, path in headers.roots.items()
            if os.path.join(path, "").startswith(installed) or os.path.isfile(f"{path}/cuda_fp16.h")
        }
        key = {
            "key": sha256(keyed).hexdigest(),
            "flags": headers.compile,
            "installed": " ".join(headers.system),
        }
        tools = self._tools(given)
        headers.system |= tools.headers if tools else {}
        kernels = _KERNEL.findall(given["source"])
        group = FileGroup(
            "cupy",
            key,
            name=kernels[-1] if kernels else "module",
            target=f"cuda:sm_{given['arch'] or self._compiler._get_arch()}",
            toolchain=tools.identity if tools else {},
            headers=headers,
            keyed=["cupy"],
            about=lambda: {
                "CuPy": import_module("cupy._version").__version__,
                "the kernel's code": sha256(given["source"].encode()).hexdigest(),
                "the compiler": given["backend"],
                "else NVRTC's release, or CuPy's headers": key["key"],
            },
            cache=self._cache,
        )
        if tools is None:
            group.refuse(f"the compiler {' '.join(_nvcc()[0])} cannot be identified")
        return group

    def _tools(self, given: dict[str, Any]) -> Tools | None:
        if given["backend"] != "nvcc":
            return Tools({}, {})  # CuPy's key holds NVRTC's build number.
        *wrappers, nvcc = _nvcc()[0]
        if os.path.basename(nvcc) != "nvcc" or not {*map(os.path.basename, wrappers)} <= _CACHES:
            return None
        return find_tools(nvcc, self._cache, os.environ.get("NVCC_CCBIN") or "g++")


def _nvcc() -> tuple[list[str], list[str]]:
    """The programs and the flags in CuPy's command for nvcc, which the variable NVCC can set."""
    words = (import_module("cupy.cuda").get_nvcc_path() or "").split() or ["nvcc"]
    end = next((i for i, word in enumerate(words) if i and word.startswith("-")), len(words))
    return words[:end], words[end:]


def _flags(given: dict[str, Any]) -> list[str]:
    """NVRTC takes a flag and its value as one option too, with a space between them."""
    words: list[str] = []
    for option in given["options"]:
        words += match.groups() if (match := _SPACED.fullmatch(option)) else [option]
    if given["backend"] == "nvcc":
        return [*_nvcc()[1], *words, *flags_in("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")]
    return [*words, *flags_in("NVRTC_APPEND_FLAGS")]


def _jitified(given: dict[str, Any]) -> bool:
    return bool(given.get("jitify")) or "-DCUPY_USE_JITIFY" in given["options"]
