"""The journal of one `kernelcache run`: what its processes hit and compiled, a JSON line each.

A process appends each line as the event happens, so a signal that kills it loses nothing.
`integrations/compile_watch.py` writes such lines too, and cannot import this file.
"""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

VARIABLE = "KERNELCACHE_JOURNAL"
"""The journals' paths, joined as in PATH. A `run` inside another has two."""

_this_thread = threading.local()
"""Has an attribute for each request that this thread is building."""


def note(event: str, **fields: object) -> None:
    for path in filter(None, os.environ.get(VARIABLE, "").split(os.pathsep)):
        with suppress(OSError):  # The file is gone once its command has ended.
            descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
            try:
                os.write(descriptor, json.dumps({"event": event, **fields}).encode() + b"\n")
            finally:
                os.close(descriptor)


def read(path: Path) -> Iterator[dict[str, Any]]:
    with open(path, "rb") as lines:
        for line in lines:
            try:
                yield json.loads(line)
            except ValueError:  # As after a full disk. It may have told of a compile.
                what, advice = "a line of the journal is damaged", "free some space in TMPDIR"
                yield {"event": "uncovered", "framework": "unknown", "what": what, "advice": advice}


@contextmanager
def building(request: str) -> Iterator[None]:
    """Compilers that this thread starts count as covered, until `built` or an error.

    That can be after the block's end: a framework may ask, compile and store in three calls.
    """
    vars(_this_thread)[request] = True
    try:
        yield
    except BaseException:
        built(request)
        raise


def built(request: str) -> None:
    vars(_this_thread).pop(request, None)


def is_building() -> bool:
    return bool(vars(_this_thread))
