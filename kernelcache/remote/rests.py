"""Leaving a remote alone for a while after it has failed.

A failure that took long is noted in the root, so that the machine's other processes, such as the
compiles of a build, do not each wait for it too. Any other is quicker to meet again than to trust.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from typing import NamedTuple

from kernelcache.base.hashes import digest
from kernelcache.remote.backoff import LONGEST_QUIET, jittered
from kernelcache.remote.causes import Unreachable
from kernelcache.remote.credentials import PREFIXES
from kernelcache.store.notes import LocalNotes

_ACTIVITIES = ("reading", "offering", "pushing")
# A rest doubles with each failure in a row. Jitter makes each up to half as long again.
_AFTER_QUICK_FAILURE, _AFTER_SLOW_FAILURE, _LONGEST = 2, 8, 40


class _Rest(NamedTuple):
    until: float = 0
    seconds: float = 0
    """Its length, without jitter."""
    cause: str = ""


class Rests:
    def __init__(self, notes: LocalNotes, remote: str, timeout: float) -> None:
        self.heeds_others = True
        """A command that the user aims at the remote turns this off, and finds out for itself."""
        self._notes = notes
        self._timeout = timeout
        self._own: dict[str, _Rest] = {}
        # A process with another endpoint, login, proxy or timeout may fare better.
        clouds = tuple(PREFIXES.values())
        route = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(clouds) or name.lower().endswith("_proxy")
        }
        self._name = digest({"": f"{os.uname().nodename} {remote} {timeout}", **route})

    @contextmanager
    def attempt(self, activity: str) -> Iterator[None]:
        """Raises Unreachable at once during a rest. A refusal to write says nothing of reading.

        `activity` is `reading`, `offering` for a program's upload, or `pushing`.
        """
        shared, started = self._shared(activity), time.time()
        last = max(self._own.get(activity, _Rest()), shared if self.heeds_others else _Rest())
        if started < last.until < started + 2 * LONGEST_QUIET:  # Or the clock has been set back.
            raise Unreachable(last.cause)
        try:
            yield
        except Unreachable as error:
            # The object may only be absent, from a bucket that cannot be listed.
            if (error.status, activity) != (HTTPStatus.FORBIDDEN, "reading"):
                self._begin(activity, error, started, last)
            raise
        self._own.pop(activity, None)
        if shared.until:
            self._notes.take(activity, self._name)

    def _begin(self, activity: str, error: Unreachable, started: float, last: _Rest) -> None:
        now = time.time()
        slow = now - started > self._timeout / 2 or error.wait > 0
        seconds: float = _AFTER_SLOW_FAILURE if slow else _AFTER_QUICK_FAILURE
        if started - last.until < _LONGEST:
            seconds = min(max(seconds, 2 * last.seconds), _LONGEST)
        rest = _Rest(now + jittered(max(seconds, error.wait)), seconds, str(error))
        silent = activity == "reading" and error.status is None
        for affected in _ACTIVITIES if silent else (activity,):
            self._own[affected] = rest
            if slow and affected != "pushing":
                self._notes.write(affected, self._name, list(rest))

    def _shared(self, activity: str) -> _Rest:
        with suppress(TypeError, ValueError):
            until, seconds, cause = self._notes.read(activity, self._name)
            return _Rest(float(until), float(seconds), str(cause))
        return _Rest()
