"""The one stream of what happened. Counters, tags, the log and `run`'s journal only read it."""

import logging
import os
import threading
import time
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field

log = logging.getLogger("kernelcache")


@dataclass(eq=False, repr=False)
class Event:
    """One thing that happened."""

    what: str
    """`hit`, `miss`, `build`, `outside` for a compile that did not go through the cache, `eager`
    for a miss that then runs uncompiled, `remote_error` for a look-up or an upload that failed,
    `verify` for a verdict of `run --verify`, or `phase` for a span of time."""
    framework: str
    name: str
    _: KW_ONLY
    target: str = ""
    kind: str = "kernel"
    """`kernel`; `support` for what kernels need; `step` for a part of a build; `note` for what
    saves time and is no compile."""
    cause: str = ""
    """One word: where a hit came from, the category of a miss, or the name of a phase."""
    reason: str = ""
    """Why it was not cached. For a compile outside, what to do about it."""
    seconds: float = 0
    """How long it took. For a hit or a miss, that is the look-up."""
    saved: float = 0
    """How long a hit's entry took to build."""
    entry: tuple[str, str] | None = None
    """The request and the key of the entry that was hit or built."""
    ended: float = field(default_factory=time.time)
    process: int = field(default_factory=os.getpid)
    thread: int = field(default_factory=threading.get_native_id)


PHASES = ("imports", "tracing", "compiling", "tuning", "fetching", "loading")

Reader = Callable[[Event], None]


def unwatched(framework: str, what: str, why: str, advice: str) -> Event:
    """What could not be watched may have compiled, so it counts as a compile outside."""
    name = f"could not watch {what}, because {why}"
    return Event("outside", framework, name, cause="unwatched", reason=advice)


def level_of(what: str, kind: str, on_miss: str) -> int:
    """The level at which an event is logged."""
    if kind != "kernel":
        return logging.DEBUG
    # With `error`, a miss is raised instead.
    unwanted = on_miss != "build" if what == "outside" else on_miss in ("warn", "eager")
    return logging.WARNING if unwanted else logging.INFO


def write_to_log(on_miss: str, event: Event) -> None:
    level = level_of(event.what, event.kind, on_miss)
    if event.what == "miss" and on_miss != "error":
        log.log(level, "%s (%s) is not cached: %s", event.name, event.target, event.reason)
    elif event.what == "eager":
        log.log(level, "%s runs uncompiled, since on_miss is eager", event.name)
    elif event.what == "outside":
        message = "%s compiled outside kernelcache: %s; %s"
        log.log(level, message, event.framework, event.name, event.reason)
    elif event.what == "hit" and event.cause == "remote":
        log.info("%s (%s) came from the remote", event.name, event.target)
    elif event.what in ("hit", "build"):
        done = "was found" if event.what == "hit" else "was built"
        log.debug("%s (%s) %s in %.3f s", event.name, event.target, done, event.seconds)
