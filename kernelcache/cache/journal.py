"""The journal of one `kernelcache run`: the events of all its processes, a JSON line each.

A process appends each line as the event happens, so a signal that kills it loses nothing.
"""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kernelcache.cache.events import Event

VARIABLE = "KERNELCACHE_JOURNAL"
"""The journals' paths, joined as in PATH. A `run` inside another has two."""


def paths() -> list[str]:
    return list(filter(None, os.environ.get(VARIABLE, "").split(os.pathsep)))


def write(event: Event) -> None:
    for path in paths():
        line = json.dumps(vars(event)).encode() + b"\n"
        with suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb", 0) as file:
            with suppress(OSError):
                if file.write(line) == len(line):
                    continue
            os.unlink(path)  # This needs no space, and tells `run` that events are missing.


def read(path: Path) -> Iterator[Event]:
    with open(path, "rb") as lines:
        for line in lines:
            try:
                yield Event(**json.loads(line))
            except (ValueError, TypeError):  # As after a full disk. It may have told of a compile.
                what, advice = "a line of the journal is damaged", "free some space in TMPDIR"
                yield Event("outside", "unknown", what, reason=advice)
