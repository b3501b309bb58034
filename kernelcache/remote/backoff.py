"""When to try a failed request again."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from random import SystemRandom

from kernelcache.base.forks import KeyedLocks

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_TRIES_IF_DROPPED = 3
# A server that throttles or has answered is alive, and waiting for it is quicker than compiling.
_TIMEOUTS_IF_ALIVE = 4
_SECONDS_BETWEEN_QUESTIONS = 1
LONGEST_QUIET = 300
"""The most seconds of a `Retry-After` that are heeded."""


def jittered(seconds: float) -> float:
    """Up to half as long again. The system's numbers differ between pods that seed alike."""
    return seconds * SystemRandom().uniform(1, 1.5)


class Backoff:
    """What all requests to one server know of it."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.last_answer: float | None = None
        self._quiet_until = 0.0
        self._asked = -math.inf
        self._turns = KeyedLocks()

    @property
    def quiet_seconds(self) -> float:
        """What is left of the server's `Retry-After`."""
        return max(0.0, self._quiet_until - time.monotonic())

    def note_answer(self) -> None:
        self.last_answer = time.monotonic()

    def heed(self, ask: Callable[[], float]) -> None:
        """Learn the server's `Retry-After`. Threads that are refused together ask once."""
        with self._turns.hold(None):
            if time.monotonic() > max(self._asked + _SECONDS_BETWEEN_QUESTIONS, self._quiet_until):
                seconds, self._asked = min(ask(), LONGEST_QUIET), time.monotonic()
                self._quiet_until = self._asked + seconds


class Tries:
    """Those of one request."""

    def __init__(self, server: Backoff) -> None:
        self._server = server
        self._started = time.monotonic()
        self._failures = 0

    def wait(self, passing: str) -> bool:
        """Sleep until the next try, or return False. `passing` is that of the last try's cause."""
        server, quiet, pause = self._server, self._server.quiet_seconds, 0.0
        if not (passing or quiet):
            return True
        if passing:
            pause = jittered(min(_FIRST_PAUSE * 2 ** min(self._failures, 10), _LONGEST_PAUSE))
            self._failures += 1
        answered = server.last_answer
        if passing == "dropped" and answered is None and self._failures >= _TRIES_IF_DROPPED:
            return False
        # One request may stall while others get through. If all do, one timeout is enough.
        if passing == "stalled" and (answered or -math.inf) < time.monotonic() - server.timeout / 2:
            return False
        alive = passing == "throttled" or quiet or (passing != "dropped" and answered)
        limit = server.timeout * (_TIMEOUTS_IF_ALIVE if alive else 1)
        if (left := self._started + limit - time.monotonic()) < max(pause, quiet):
            return False
        time.sleep(min(max(pause, jittered(quiet)), left))
        return True


def asked_to_wait(url: str, login: Mapping[str, str], proxy: str | None, timeout: float) -> float:
    """The seconds of `Retry-After` with which the server refuses `url`, or 0.

    obstore does not pass on the headers of a refusal, so this takes a request of its own.
    """
    from email.utils import parsedate_to_datetime
    from http.client import HTTPException
    from urllib.error import HTTPError
    from urllib.request import ProxyHandler, Request, build_opener

    request = Request(url, headers={"Range": "bytes=0-0"})
    for header in login.items():
        request.add_unredirected_header(*header)
    opener = build_opener(ProxyHandler({"http": proxy, "https": proxy} if proxy else None))
    with suppress(OSError, HTTPException, ValueError):
        try:
            opener.open(request, timeout=timeout).close()
        except HTTPError as refusal:
            with refusal:
                value = refusal.headers.get("Retry-After", "0").strip()
            if value.isdigit():
                return int(value)
            return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return 0
