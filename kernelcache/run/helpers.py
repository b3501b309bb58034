"""Forks that download, restore and save, so that the supervisor stays small and never waits."""

import ctypes
import functools
import json
import logging
import os
import select
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from kernelcache.errors import KernelCacheError

log = logging.getLogger("kernelcache")

_PR_SET_PDEATHSIG = 1

own: set[int] = set()
"""The children of this process that are no part of the command."""


class Helper:
    """Runs `work` in a fork, which no signal interrupts, and which ends when this process does."""

    def __init__(self, what: str, work: Callable[[], object]) -> None:
        (self._pipe, output), parent = os.pipe(), os.getpid()
        with all_signals_blocked():
            self._process = os.fork()
            if not self._process:
                try:
                    end_with(parent)
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # A shell below waits for it.
                    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
                    result = json.dumps(work())
                    with open(output, "w") as file:
                        file.write(result)
                except Exception as error:
                    expected = isinstance(error, KernelCacheError | OSError)
                    log.warning("cannot %s: %s", what, error, exc_info=not expected)
                finally:
                    os._exit(0)
        own.add(self._process)
        os.close(output)

    def is_done(self) -> bool:
        return bool(select.select([self._pipe], [], [], 0)[0])

    def result(self) -> Any:
        """Waits for what `work` returned, as JSON gives it back. None if it failed."""
        with open(self._pipe, "rb") as file:
            text = file.read()
        with suppress(ChildProcessError):  # The supervisor has taken it.
            os.waitpid(self._process, 0)
        return json.loads(text or "null")

    def cancel(self) -> None:
        if not self.is_done():
            os.kill(self._process, signal.SIGKILL)
        self.result()


@contextmanager
def all_signals_blocked() -> Iterator[set[int | signal.Signals]]:
    """Yields the mask that it will restore."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        yield mask
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def end_with(parent: int) -> None:
    """In a fork: SIGKILL cannot be passed on, so have Linux do it."""
    if sys.platform == "linux":
        libc("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)


def libc(function: str, *numbers: int) -> int:
    """Call a function of the C library with up to five numbers. `ctypes.get_errno` has errno."""
    call = getattr(_library(), function)
    return int(call(*map(ctypes.c_ulong, [*numbers, 0, 0, 0, 0][:5])))


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def state_and_parent(process: int) -> tuple[bytes, int]:
    """As Linux's /proc has them. The state is a letter, such as Z. Raises OSError or ValueError."""
    with open(f"/proc/{process}/stat", "rb") as file:
        state, parent, *_ = file.read().rpartition(b")")[2].split()
    return state, int(parent)
