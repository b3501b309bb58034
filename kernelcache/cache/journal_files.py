"""Appending to the journals of `kernelcache run`, whose lines `journal.py` reads.

Any Python under `run` loads this file by its path, as it does `run/import_hook.py`. So it imports
no kernelcache, and keeps to syntax that old releases read.
"""

import os
import sys
import time

VARIABLE = "KERNELCACHE_JOURNAL"
"""The journals' paths, joined as in PATH. A `run` inside another has two."""


def paths() -> "list[str]":
    """Those in the environment, or else those that were there when the process started."""
    named = list(filter(None, os.environ.get(VARIABLE, "").split(os.pathsep)))
    return named or getattr(sys, "kernelcache_journals", [])


def append(files: "list[str]", data: bytes) -> None:
    """A file that cannot take it all is removed. That needs no space, and `run` notices it."""
    for path in files:
        try:
            with open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb", 0) as file:
                try:
                    is_whole = file.write(data) == len(data)
                except OSError:
                    is_whole = False
                if not is_whole:
                    os.unlink(path)
        except OSError:
            pass


def note(files: "list[str]", what: str, framework: str, name: str, **more: object) -> None:
    """Append an event, as `events.py` defines it. Its kind is `note`, unless `more` has another."""
    import json

    event = {"what": what, "framework": framework, "name": name, "kind": "note"}
    line = json.dumps({**event, "ended": time.time(), "process": os.getpid(), **more})
    append(files, line.encode() + b"\n")
