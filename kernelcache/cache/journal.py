"""The journal of one `kernelcache run`: the events of all its processes, a JSON line each.

A process appends each line as the event happens, so a signal that kills it loses nothing.
"""

import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kernelcache.cache.events import Event

VARIABLE = "KERNELCACHE_JOURNAL"
"""The journals' paths, joined as in PATH. A `run` inside another has two."""
VERIFYING = ".verify"


def paths() -> list[str]:
    """Those in the environment, or else those that were there when the process started."""
    named = list(filter(None, os.environ.get(VARIABLE, "").split(os.pathsep)))
    return named or getattr(sys, "kernelcache_journals", [])


def verifying_in() -> Path | None:
    """The folder that `run --verify` makes beside its journal."""
    return next(filter(Path.is_dir, (Path(path + VERIFYING) for path in paths())), None)


def write(event: Event) -> None:
    for path in paths():
        line = json.dumps(vars(event)).encode() + b"\n"
        with suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb", 0) as file:
            with suppress(OSError):
                if file.write(line) == len(line):
                    continue
            os.unlink(path)  # This needs no space, and tells `run` that events are missing.


@contextmanager
def phase(phase: str, framework: str, name: str) -> Iterator[None]:
    """Say how this thread spends the time of a block, for `run --report` and `run --trace`."""
    started = time.monotonic()
    try:
        yield
    finally:
        if paths():
            seconds = time.monotonic() - started
            write(Event("phase", framework, name, kind="note", cause=phase, seconds=seconds))


def read(path: Path) -> Iterator[Event]:
    with open(path, "rb") as lines:
        for line in lines:
            try:
                yield Event(**json.loads(line))
            except (ValueError, TypeError):  # As after a full disk. It may have told of a compile.
                what, advice = "a line of the journal is damaged", "free some space in TMPDIR"
                yield Event("outside", "unknown", what, reason=advice)
