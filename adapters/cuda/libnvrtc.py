"""Finding and calling NVRTC.

It is opened by path with ctypes, so that the library that is keyed is the one that compiles, and a
hit need not load it at all.
"""

import ctypes
import os
import re
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from kernelcache.adapters.calls.symbols import binding_advice
from kernelcache.adapters.cuda import releases
from kernelcache.adapters.cuda.toolkit import DEFAULT_HOME, pip_folders
from kernelcache.adapters.interface import Context
from kernelcache.adapters.toolchain.compilers import search, set_variables
from kernelcache.base.capacity import GIB
from kernelcache.base.forks import cached_property
from kernelcache.base.threads import POLL_SECONDS, Pool, Scope
from kernelcache.base.versions import parse_version
from kernelcache.errors import CompileError, ToolchainError

_LIBRARY = re.compile(r"libnvrtc\.so\.(\d+)")
_HEADER_FOLDERS = ("include", "include/cccl")
# From here on NVRTC opens the driver for a cache of its own, which would break a later fork.
_HAS_OWN_CACHE = (12, 9)
_HAS_MINIMAL = (12, 4)


@dataclass(frozen=True)
class Job:
    text: str
    name: str
    options: Sequence[str]
    expressions: Sequence[str]
    """Those whose mangled names are wanted."""
    ptx: bool


@dataclass(frozen=True)
class Program:
    image: bytes
    lowered: dict[str, str]
    log: str
    options: Sequence[str]


class NvrtcLibrary:
    """One installed libnvrtc, in the toolkit or package whose folder is `home`."""

    def __init__(self, context: Context, home: str, path: str) -> None:
        self._context, self._timeout, self._home, self.path = context, context.timeout, home, path
        folder, major = os.path.dirname(path), path.rpartition(".")[2]
        stem = "libnvrtc-builtins.so."
        builtins = sorted(name for name in os.listdir(folder) if name.startswith(f"{stem}{major}"))
        self._builtins = os.path.join(folder, builtins[0]) if builtins else ""
        self.release = builtins[0].removeprefix(stem) if builtins else major

    @cached_property
    def roots(self) -> dict[str, str]:
        homes = [
            self._home,
            *filter(os.path.isdir, (os.path.join(self._home, t) for t in _targets())),
        ]
        if parse_version(self.release) < (13,):  # Each pip package then has a folder of its own.
            homes += (h for h in pip_folders() if os.path.basename(h).startswith("cuda_"))
        folders = [os.path.join(h, name) for h in dict.fromkeys(homes) for name in _HEADER_FOLDERS]
        return {f"nvrtc{i}": path for i, path in enumerate(folders)}

    @cached_property
    def identity(self) -> dict[str, str]:
        stamps = self._context.stamps
        programs = "".join(map(stamps.digest, (self.path, self._builtins)))
        stamps.save()
        variables = set_variables(self._context.environ, ["NVRTC_APPEND_FLAGS"])
        return {"compiler": f"NVRTC {self.release}", "compiler programs": programs, **variables}

    @cached_property
    def archs(self) -> list[str]:
        """Those that it can build for. They are noted, so that a later hit does not load it."""
        notes, name = self._context.notes, self.identity["compiler programs"]
        if (archs := notes.read("nvrtc", name)) is None:
            library, count = self._open(), ctypes.c_int()
            if not hasattr(library, "nvrtcGetSupportedArchs"):
                raise ToolchainError(f"{self.path} is too old; {_advice()}")
            library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
            library.nvrtcGetSupportedArchs(numbers := (ctypes.c_int * count.value)())
            notes.write("nvrtc", name, archs := [f"sm_{number}" for number in numbers])
        return list(archs)

    def compile(self, job: Job, *, try_minimal: bool) -> Program:
        """Compile in a thread, so that Ctrl-C and the time limit free the caller.

        `try_minimal` first leaves out the declarations of textures and the runtime API, which are a
        fifth of a small compile. It is for text that can notice their absence only by failing.
        """
        from kernelcache.adapters.toolchain import processes

        library = self._open()
        major, minor = ctypes.c_int(), ctypes.c_int()
        library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        version = (major.value, minor.value)
        options = [*job.options, *(["--no-cache"] * (version >= _HAS_OWN_CACHE))]

        def work() -> Program:
            if try_minimal and version >= _HAS_MINIMAL:
                with suppress(CompileError):
                    return _compile(library, job, [*options, "--minimal"])
            return _compile(library, job, options)

        with Scope.current().capacity.slot(GIB // 2):
            future, deadline = Pool(lambda: 1).submit(work), time.monotonic() + self._timeout
            while not wait([future], POLL_SECONDS).done:
                processes.check_cancelled(["nvrtc", *options])
                if time.monotonic() > deadline:
                    why = processes.describe_failure(None, self._timeout)
                    raise CompileError(f"NVRTC {why}", ["nvrtc", *options])
        return future.result()

    def _open(self) -> ctypes.CDLL:
        try:
            if self._builtins:  # NVRTC asks for it by name alone.
                ctypes.CDLL(self._builtins)
            return ctypes.CDLL(self.path)
        except OSError as error:
            raise ToolchainError(f"cannot load NVRTC: {error}; {_advice()}") from error


def _compile(library: Any, job: Job, options: Sequence[str]) -> Program:
    program = ctypes.c_void_p()

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(library, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(library, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw

    def lowered(expression: str) -> str:
        found = ctypes.c_char_p()
        library.nvrtcGetLoweredName(program, expression.encode(), ctypes.byref(found))
        return (found.value or b"").decode()

    source = job.text.encode("utf-8", "surrogateescape")
    library.nvrtcCreateProgram(ctypes.byref(program), source, os.fsencode(job.name), 0, None, None)
    try:
        for expression in job.expressions:
            library.nvrtcAddNameExpression(program, expression.encode())
        words = (ctypes.c_char_p * len(options))(*map(os.fsencode, options))
        status = library.nvrtcCompileProgram(program, len(options), words)
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        image = b"" if status else fetch("PTX" if job.ptx else "CUBIN")
        if not image:
            library.nvrtcGetErrorString.restype = ctypes.c_char_p
            why = library.nvrtcGetErrorString(status).decode() if status else "no output"
            message = f"compiling failed: NVRTC reports {why}{binding_advice(log)}"
            raise CompileError(message, ["nvrtc", *options], log)
        return Program(image, {each: lowered(each) for each in job.expressions}, log, options)
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


def installed(context: Context) -> Iterator[NvrtcLibrary]:
    """Each NVRTC here, the preferred one first. Raises ToolchainError if there is none."""
    seen = set()
    debian = f"lib/{os.uname().machine}-linux-gnu"
    folders = ["lib", "lib64", debian, *(f"{target}/lib" for target in _targets())]
    for home in _homes(context.environ):
        for folder in (os.path.join(home, name) for name in folders):
            names = os.listdir(folder) if os.path.isdir(folder) else ()
            found = [(int(m[1]), m[0]) for m in map(_LIBRARY.fullmatch, names) if m]
            for path in (os.path.join(folder, name) for _, name in sorted(found, reverse=True)):
                if (real := os.path.realpath(path)) not in seen:
                    seen.add(real)
                    yield NvrtcLibrary(context, home, path)
    if not seen:
        raise ToolchainError(f"NVRTC (libnvrtc.so) was not found; {_advice()}")


def _homes(environ: Mapping[str, str]) -> Iterator[str]:
    yield from set_variables(environ, ("CUDA_HOME", "CUDA_PATH")).values()
    yield from pip_folders()
    for nvcc in search("nvcc", environ):
        yield os.path.dirname(os.path.dirname(os.path.realpath(nvcc)))
    yield from filter(None, [environ.get("CONDA_PREFIX"), DEFAULT_HOME, sys.prefix, "/usr"])


def _targets() -> list[str]:
    """Where conda and NVIDIA's installers keep this processor's files. `sbsa` is an Arm server."""
    machine = os.uname().machine
    return [f"targets/{name}-linux" for name in [machine, *["sbsa"] * (machine == "aarch64")]]


def _advice() -> str:
    return f"{releases.extra(releases.of_driver())}, or set CUDA_HOME"
