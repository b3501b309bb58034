"""Running builds in threads, and stopping the compilers that they started.

`ThreadPoolExecutor` would not do: it refuses work once the main thread has returned, and it makes
a program that was told to end wait for every queued build.
"""

import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from kernelcache.base.capacity import Capacity, process_capacity

T = TypeVar("T")

POLL_SECONDS = 0.1
"""How soon a waiting thread notices that it should stop."""


def interrupted() -> bool:
    """Whether Ctrl-C has ended the main thread, so that Python only waits for the others."""
    return _main_has_ended() and isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)


def _main_has_ended() -> bool:
    return getattr(threading, "_SHUTTING_DOWN", False) or not threading.main_thread().is_alive()


def _may_have_been_stopped() -> bool:
    """Whether the main thread ended by an error, or perhaps by a signal that it handles."""
    standard = (signal.SIG_DFL, signal.SIG_IGN, signal.default_int_handler, None)
    handles = any(
        signal.getsignal(each) not in standard for each in (signal.SIGTERM, signal.SIGINT)
    )
    return _main_has_ended() and (handles or hasattr(sys, "last_value"))


class Scope:
    """The compilers started for one caller, in any thread: their limit, and a way to stop them."""

    def __init__(self, capacity: Capacity | None = None) -> None:
        self._parent = _scope.get()
        self._capacity = capacity
        self._cancelled = False

    @staticmethod
    def current() -> "Scope":
        return _scope.get() or Scope()

    @property
    def capacity(self) -> Capacity:
        return self._capacity or (self._parent.capacity if self._parent else process_capacity)

    @property
    def cancelled(self) -> bool:
        return self._cancelled or (self._parent.cancelled if self._parent else interrupted())

    def call(self, function: Callable[[], T]) -> T:
        token = _scope.set(self)
        try:
            return function()
        finally:
            _scope.reset(token)

    def cancel(self) -> None:
        self._cancelled = True


_scope: ContextVar[Scope | None] = ContextVar("kernelcache_scope", default=None)


class _Future(Future[T]):
    def result(self, timeout: float | None = None) -> T:
        # In steps, since a thread that starts a compiler can take a signal that is meant for ours.
        while timeout is None and not self.done():
            wait([self], POLL_SECONDS)
        return super().result(timeout)


class Pool:
    """Up to `width()` daemon threads, which start on demand and end when the queue is empty.

    With `finish_at_exit`, a program that runs to its end waits for the queue first.
    """

    def __init__(self, width: Callable[[], int], *, finish_at_exit: bool = False) -> None:
        self._width = width
        self._finish_at_exit = finish_at_exit
        self._reset()

    def _reset(self) -> None:
        self._queue: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._changed = threading.Condition()
        self._workers = 0
        self._pid = os.getpid()

    def submit(self, function: Callable[[], T]) -> "Future[T]":
        if self._pid != os.getpid():  # A forked child has its parent's queue, but no threads.
            self._reset()
        future: Future[T] = _Future()
        width = self._width() if self._workers else 1  # The first job starts before it is known.
        with self._changed:
            self._queue.append((future, function))
            if self._workers >= width:
                return future
            self._workers += 1
            first = self._workers == 1
        try:
            threading.Thread(target=self._work, name="kernelcache", daemon=True).start()
        except RuntimeError:  # Python starts no thread while it exits, nor past the system's limit.
            self._work()
        if first and self._finish_at_exit:
            with suppress(RuntimeError):
                threading.Thread(target=self._outlast, name="kernelcache", daemon=False).start()
        return future

    def _work(self) -> None:
        while True:
            with self._changed:
                if not self._queue:
                    self._workers -= 1
                    self._changed.notify_all()
                    return
                future, function = self._queue.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except BaseException as error:  # noqa: BLE001 - the future raises it.
                    future.set_exception(error)

    def _outlast(self) -> None:
        with self._changed:
            while self._workers and not _may_have_been_stopped():
                self._changed.wait(POLL_SECONDS)


def in_parallel(jobs: Sequence[Callable[[], T]]) -> list[T]:
    """Run jobs at once. The first failure, or Ctrl-C, stops the compilers of the rest."""
    if len(jobs) == 1:
        return [jobs[0]()]
    scope, futures = Scope(), []
    pool = Pool(scope.capacity.width)
    try:
        for job in jobs:
            futures.append(pool.submit(partial(scope.call, job)))
        # In steps, since an endless wait would miss a Ctrl-C that reached another thread.
        while not all(future.done() for future in futures):
            for future in wait(futures, POLL_SECONDS, FIRST_EXCEPTION).done:
                future.result()
        return [future.result() for future in futures]
    finally:
        scope.cancel()
        wait([future for future in futures if not future.cancel()])
