"""Telling which files of a kept folder were left half written by a process that has gone."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

# A container's own count, or else the machine's.
_OOM_COUNTS = ("/sys/fs/cgroup/memory.events", "/proc/vmstat")


class CutFiles:
    """Python's writes are marked by `write_watch.py`. Of others, only a kill for memory shows."""

    def __init__(self, folder: Path, marks: Path) -> None:
        top = os.path.join(folder.resolve(), "")
        marks.mkdir(exist_ok=True)
        with open(marks / "folders", "ab") as listing:
            listing.write(os.fsencode(top) + b"\0")
        self._marks = f"{marks}{top}"
        self._kills = _oom_kills()
        self._doubted: set[tuple[str, object]] = set()

    def note_kills(self, state: Mapping[str, object], whole: Mapping[str, object]) -> None:
        """After a kill, each file is in doubt that has changed since the folder was `whole`."""
        if (kills := _oom_kills()) != self._kills:
            self._kills = kills
            self._doubted |= state.items() - whole.items()

    def among(self, state: Mapping[str, object]) -> list[str]:
        marked = (os.path.relpath(parent, self._marks) for parent, _, _ in os.walk(self._marks))
        doubted = (name for name, stamp in self._doubted if state.get(name) == stamp)
        return sorted(state.keys() & {*marked, *doubted})


def _oom_kills() -> list[str]:
    for path in _OOM_COUNTS:
        with suppress(OSError):
            return re.findall(r"(?m)^oom_kill (\d+)", Path(path).read_text())
    return []
