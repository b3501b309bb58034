"""The entry points: `kernelcache-cc`, `kernelcache-nvcc`, and the one that `run` puts in."""

import gc
import os
import sys
from contextlib import suppress

from kernelcache.errors import KernelCacheError, ToolchainError
from kernelcache.launcher import routing
from kernelcache.launcher.command import Command, NotUnderstood, is_compile
from kernelcache.launcher.request import Request

_USAGE = """usage: kernelcache-cc COMPILER ARG...

Runs gcc, clang or nvcc, and keeps what it compiles in the kernel cache. For example:
  kernelcache-cc g++ -O2 -c add.cpp -o add.o
  cmake -B build -DCMAKE_CXX_COMPILER_LAUNCHER=kernelcache-cc

Messages pass through a pipe, so they have colour only with -fdiagnostics-color=always. Those of
nvcc's host compiler are in English. A command that also links needs a linker with
--dependency-file, such as GNU ld 2.35.

`kernelcache-nvcc ARG...` does the same for the nvcc that KERNELCACHE_NVCC names. Without that
variable, it looks in CUDA_HOME or CUDA_PATH, or else on PATH and in /usr/local/cuda."""
# Set for all that `kernelcache-nvcc` starts.
_INSIDE = "KC_INSIDE_NVCC"


def cc() -> int:
    compiler, *words = sys.argv[1:] or [""]
    if compiler in ("-h", "--help"):
        print(_USAGE)
        return 0
    if not compiler or compiler.startswith("-"):
        print(_USAGE, file=sys.stderr)
        return 2
    if os.path.basename(compiler) == "kernelcache-nvcc":
        return _hand_over(compiler, words)
    return _launch(compiler, words)


def nvcc() -> int:
    if _INSIDE in os.environ:
        return _fail("nvcc leads back to kernelcache-nvcc; set KERNELCACHE_NVCC to the real one")
    os.environ[_INSIDE] = "1"
    from kernelcache.launcher.deepgemm import find_nvcc

    return _launch(find_nvcc(os.environ), sys.argv[1:], is_nvcc=True)


def automatic() -> int:
    """For a program that believes it has started the compiler."""
    compiler, *words = sys.argv[1:]
    return _launch(compiler, words, unasked=True)


def _launch(
    compiler: str, words: list[str], *, is_nvcc: bool = False, unasked: bool = False
) -> int:
    is_nvcc = is_nvcc or "nvcc" in os.path.basename(compiler)
    gc.disable()  # The process is short, and collecting is a tenth of its imports' time.
    _restore_locale()
    routing.hide_stand_ins()
    os.environ.pop(routing.VARIABLE, None)  # What the compiler starts is part of this compile.
    try:
        return 0 if _serve(compiler, words, is_nvcc, unasked) else _hand_over(compiler, words)
    except KernelCacheError as error:
        return _fail(str(error))
    except KeyboardInterrupt:
        return 130
    finally:
        gc.freeze()  # Python collects once more as it ends.


def _restore_locale() -> None:
    """Under the C locale Python sets LC_CTYPE as it starts, which changes gcc's quotation marks."""
    with suppress(OSError), open("/proc/self/environ", "rb") as file:
        given = dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0"))
        if b"LC_CTYPE" in given:
            os.environb[b"LC_CTYPE"] = given[b"LC_CTYPE"]
        else:
            os.environb.pop(b"LC_CTYPE", None)


def _serve(compiler: str, words: list[str], is_nvcc: bool, unasked: bool) -> bool:
    """Whether the command's work is done. If not, it is for the compiler as it is."""
    try:
        if is_nvcc and words == ["--version"]:
            from kernelcache.launcher.cached import tell_version

            tell_version(compiler)
            return True
        request = Request(Command(compiler, words, os.environ, is_nvcc), may_rename=unasked)
        from kernelcache.launcher.cached import compile_once

        try:
            compile_once(request)
        except ToolchainError as error:  # Such as an nvcc without gcc, which has words of its own.
            raise NotUnderstood(str(error)) if unasked else error from None
    except NotUnderstood as why:
        if is_compile(words):
            from kernelcache.launcher.cached import note_uncached

            note_uncached(compiler, why)
        return False
    return True


def _hand_over(compiler: str, words: list[str]) -> int:
    """Become the compiler, so that its status, signals and terminal need no passing on."""
    import signal

    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(compiler, [compiler, *words])
    except OSError as error:
        status = 127 if isinstance(error, FileNotFoundError) else 126
        return _fail(f"cannot run {compiler}: {error.strerror}", status)


def _fail(message: str, status: int = 1) -> int:
    print(f"kernelcache: error: {message}", file=sys.stderr)
    return status
