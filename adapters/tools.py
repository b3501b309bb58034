"""Running a compiler: no shell, a time limit, and nothing left running after Ctrl-C."""

import atexit
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from kernelcache.adapters.symbols import binding_advice
from kernelcache.errors import CompileError, ToolchainError
from kernelcache.forking import no_fork
from kernelcache.host import usable_cores

T = TypeVar("T")


@dataclass(frozen=True)
class Finished:
    command: list[str]
    log: str
    """Standard output and error together. Bytes that are not UTF-8 survive as surrogates."""
    failure: str | None

    @property
    def timed_out(self) -> bool:
        return (self.failure or "").startswith("timed out")

    def check(self, what: str, tidy: Callable[[str], str] = str) -> str:
        """Return the log, or raise CompileError. `tidy` rewrites the log and command for people."""
        if self.failure is not None:
            message = f"{what} failed: {os.path.basename(self.command[0])} {self.failure}"
            message += binding_advice(self.log)
            raise CompileError(message, list(map(tidy, self.command)), readable(tidy(self.log)))
        return self.log


def readable(text: str) -> str:
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "replace")


class Scope:
    """The tools started on behalf of one caller, in any thread, so that it can stop them all."""

    def __init__(self) -> None:
        self._parent = _scope.get()
        self._stoppers: set[Callable[[], None]] = set()
        self._cancelled = False

    def call(self, function: Callable[[], T]) -> T:
        token = _scope.set(self)
        try:
            return function()
        finally:
            _scope.reset(token)

    def cancel(self) -> None:
        self._cancelled = True
        for stop in self._stoppers.copy():
            stop()

    def _join(self, stop: Callable[[], None]) -> None:
        self._stoppers.add(stop)
        if self._cancelled:
            stop()
        if self._parent is not None:
            self._parent._join(stop)

    def _leave(self, stop: Callable[[], None]) -> None:
        self._stoppers.discard(stop)
        if self._parent is not None:
            self._parent._leave(stop)


_scope: ContextVar[Scope | None] = ContextVar("kernelcache_tool_scope", default=None)


def run(
    command: Sequence[str], *, environ: Mapping[str, str], timeout: float, cwd: Path | None = None
) -> Finished:
    """Run a tool to its end, with messages in English and temporary files in `cwd`."""
    environ = {**environ, "LC_ALL": "C", **({"TMPDIR": str(cwd), "PWD": str(cwd)} if cwd else {})}
    # A file, not a pipe: a pipe stays open for as long as any fork or daemon has a copy of it.
    with tempfile.TemporaryFile(dir=cwd) as output:
        try:
            with no_fork:
                process = subprocess.Popen(
                    command,
                    cwd=cwd,
                    env=environ,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    process_group=0,
                )
        except (OSError, UnicodeError) as error:
            raise ToolchainError(f"cannot run {command[0]}: {error}") from error
        failure = _wait(process, timeout)
        output.seek(0)
        return Finished(list(command), output.read().decode("utf-8", "surrogateescape"), failure)


def _wait(process: "subprocess.Popen[bytes]", timeout: float) -> str | None:
    owner, scope, timed_out = os.getpid(), _scope.get(), threading.Event()

    def stop() -> None:
        if os.getpid() == owner:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)

    def expire() -> None:
        timed_out.set()
        stop()

    # A timer, because `wait(timeout)` polls, and adds up to 50 ms to every compile.
    timer = threading.Timer(min(timeout, threading.TIMEOUT_MAX), expire)
    timer.daemon = True
    try:
        atexit.register(stop)
        if scope is not None:
            scope._join(stop)
        timer.start()
        status = process.wait()
    except BaseException:
        stop()
        process.wait()
        raise
    finally:
        timer.cancel()
        atexit.unregister(stop)
        if scope is not None:
            scope._leave(stop)
    if status == 0:
        return None
    if timed_out.is_set():
        return f"timed out after {timeout:g} s (compile_timeout, KERNELCACHE_COMPILE_TIMEOUT)"
    if status < 0:
        stop()
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def in_parallel(jobs: Sequence[Callable[[], T]]) -> list[T]:
    """Run jobs on all cores. The first failure, or Ctrl-C, stops the tools of the rest."""
    if len(jobs) == 1:
        return [jobs[0]()]
    scope = Scope()
    with ThreadPoolExecutor(usable_cores(), "kernelcache-compile") as pool:
        try:
            return list(pool.map(scope.call, jobs))
        except BaseException:
            scope.cancel()
            raise
