"""What keeps a process and its forked child from waiting on each other."""

import os
import threading
from collections.abc import Hashable

no_fork = threading.RLock()
"""Held over the few steps that a fork must not split, so `os.fork()` waits for them.

A child forked during an import inherits that module's lock for ever; one forked while a tool is
being started keeps a pipe open that the parent is waiting on.
"""


def _reset_in_child() -> None:
    no_fork._at_fork_reinit()  # type: ignore[attr-defined]  # What `logging` does for its locks.


os.register_at_fork(
    before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=_reset_in_child
)


class KeyedLocks:
    """One mutex per key among the threads of a process. A forked child starts with none held."""

    def __init__(self) -> None:
        self._locks: dict[Hashable, threading.Lock] = {}

    def hold(self, key: Hashable) -> "_Hold":
        return _Hold(self._locks, (os.getpid(), key))


class _Hold:
    def __init__(self, locks: "dict[Hashable, threading.Lock]", slot: Hashable) -> None:
        self._locks, self._slot, self._mine = locks, slot, threading.Lock()

    def __enter__(self) -> None:
        self._mine.acquire()
        while (holder := self._locks.setdefault(self._slot, self._mine)) is not self._mine:
            with holder:
                pass

    def __exit__(self, *exception: object) -> None:
        del self._locks[self._slot]
        self._mine.release()
