"""The journal of one `kernelcache run`: the events of all its processes, a JSON line each.

A process appends each line as the event happens, so a signal that kills it loses nothing.
"""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kernelcache.cache.events import Event
from kernelcache.cache.journal_files import VARIABLE as VARIABLE
from kernelcache.cache.journal_files import append
from kernelcache.cache.journal_files import paths as paths

VERIFYING = ".verify"


def verifying_in() -> Path | None:
    """The folder that `run --verify` makes beside its journal."""
    return next(filter(Path.is_dir, (Path(path + VERIFYING) for path in paths())), None)


def write(event: Event) -> None:
    if journals := paths():
        append(journals, json.dumps(vars(event)).encode() + b"\n")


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
