"""Collecting the inputs of one build, and noticing when one changed while it ran."""

import os
import stat
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeAlias

from kernelcache.adapters.toolchain.texts import read_text
from kernelcache.base.stamps import ABSENT, SETTLE_NS, Stamps, visible_children
from kernelcache.cache.action import Inputs
from kernelcache.errors import SpecError

Place: TypeAlias = tuple[str, str]
"""A root (a name, or an absolute folder) and a path below it."""

FileId: TypeAlias = tuple[int, int]

_CLOCK_REALTIME_COARSE = 5  # Linux stamps files from this clock, which lags by up to a tick.


def below(folder: Place, name: str) -> Place:
    if name.startswith("/"):
        return ("/", name.lstrip("/"))
    parts = [part for part in f"{folder[1]}/{name}".split("/") if part not in ("", ".")]
    return (folder[0], "/".join(parts))


def parent(place: Place) -> Place:
    return (place[0], os.path.dirname(place[1]))


def listings(folders: Iterable[str]) -> dict[str, list[str]]:
    """What each folder holds now. A build may keep writing to one, so its time says too little."""
    found = {}
    for folder in map(os.path.realpath, folders):
        with suppress(OSError):
            above = _nearest_folder(folder)[0]
            found[above] = os.listdir(above)
    return found


class InputRecorder:
    """Make one just before the compiler starts, tell it what was read, then call `finish`.

    Inputs under `user_roots` are checked at every load, and so are those under no root at all.
    Files in `folder`, the build's own, are no inputs. To make one later, give it the time and the
    `listings` of `user_roots` from before the compiler started.
    """

    def __init__(
        self,
        stamps: Stamps,
        user_roots: Mapping[str, str],
        system_roots: Mapping[str, str],
        folder: Path | None = None,
        started_ns: int | None = None,
        listed: Mapping[str, list[str]] | None = None,
    ) -> None:
        self._stamps = stamps
        self._user_roots = user_roots
        self._roots = {**user_roots, **system_roots}
        self._folder = folder
        self.aliases: Mapping[str, str] = {}
        """System roots whose files are the user's too, each with its root among those."""
        self._inputs = Inputs()
        self._noted: dict[Place, str] = {}
        self._statuses: dict[str, os.stat_result | None] = {}
        self._real_path = cache(os.path.realpath)
        self._started = started_ns or time.time_ns()
        self._listed = listings(user_roots.values()) if listed is None else listed
        # From here on, a file's ctime says which side of the start it was changed on.
        while (
            sys.platform == "linux"
            and time.clock_gettime_ns(_CLOCK_REALTIME_COARSE) < self._started
        ):
            time.sleep(0.0005)

    def path(self, place: Place) -> str:
        return f"{self._roots.get(place[0], place[0]).rstrip('/')}/{place[1]}"

    def is_user(self, place: Place) -> bool:
        return place[0] in self._user_roots or place[0] == "/" or place[0] in self.aliases

    def status(self, path: str) -> os.stat_result | None:
        """The status of a regular file, or None for anything else."""
        if path not in self._statuses:
            try:
                found = os.stat(path)
            except (OSError, ValueError):
                found = None
            self._statuses[path] = found if found and stat.S_ISREG(found.st_mode) else None
        return self._statuses[path]

    def file_id(self, path: str) -> FileId | None:
        found = self.status(path)
        return (found.st_dev, found.st_ino) if found else None

    def absolute(self, spelled: str) -> str:
        """A path as a tool that ran in the build folder printed it."""
        return os.path.join(self._folder or "", spelled)

    def is_own(self, path: str) -> bool:
        return self._folder is not None and self._real_path(path).startswith(f"{self._folder}/")

    def note(self, place: Place, *, system: bool = False) -> None:
        """Make the build depend on what is at `place` now, be it a file or nothing."""
        if place not in self._noted:
            path = self.path(place)
            digest = self._noted[place] = self._stamps.digest(path) if self.status(path) else ABSENT
            user = self.is_user(place) and not system
            if user:
                self._inputs.user.add(self.aliases.get(place[0], place[0]), place[1], digest)
            if not user or place[0] in self.aliases:
                self._inputs.system.add(*place, digest)

    def note_folder(self, folder: Place) -> None:
        """Make the build depend on every file below `folder`, and on no other appearing there."""
        pending, seen = [folder], set()
        while pending:
            place = pending.pop()
            path = os.path.join(self.path(place), "")
            if (real := os.path.realpath(path)) in seen or self.is_own(path + "."):
                continue
            seen.add(real)
            digest = self._stamps.digest(path)
            self._inputs.user.add(place[0], os.path.join(place[1], ""), digest)
            for child in visible_children(path) if digest != ABSENT else ():
                if child.is_dir():
                    pending.append(below(place, child.name))
                else:
                    self.note(below(place, child.name))

    def forbid_precompiled(self, header: Place) -> None:
        """gcc takes NAME.gch in a header's place, and reports nothing of what went into it."""
        if self.is_user(header):
            self.note(place := (header[0], f"{header[1]}.gch"))
            if os.path.exists(path := self.path(place)):
                self.refuse(f"{path} is a precompiled header whose inputs are unknown")

    def forbid_removal(self, probed: Iterable[Place]) -> None:
        """gcc does not report a header that `__has_include` found and that it did not read."""
        for path in map(self.path, filter(self.is_user, probed)):
            folder, name = _nearest_folder(path)
            was_there = name and name in self._listed.get(self._real_path(folder), [name])
            with suppress(OSError):
                if not was_there or os.stat(folder).st_ctime_ns < self._started:
                    continue
            self.refuse(f"{path} may have been removed during the build")

    def spellings(self, path: str, folders: Iterable[Place]) -> list[tuple[int, str]]:
        """Each of `folders` that holds `path`: its index, and the name of the file from there."""
        found, real = [], self._real_path(path)
        for index, folder in enumerate(folders):
            base = self.path(folder)
            for prefix, whole in ((base, path), (self._real_path(base), real)):
                if whole.startswith(prefix := os.path.join(prefix, "")):
                    found.append((index, whole[len(prefix) :]))
                    break
        return found

    def reported(self, path: str, search: Sequence[Place]) -> list[Place]:
        """Note a file that a tool says it read, though not through which of the `search` folders.

        It is noted under each folder that holds it, as is its absence from those searched before.
        """
        if self.is_own(path):
            return []
        if self.status(path) is None:
            self.refuse(f"{path} was read by the build, but is gone or is not a regular file")
            return []
        places = []
        for index, name in self.spellings(path, search):
            for folder in search[:index]:
                self.note(below(folder, name))
            places.append(below(search[index], name))
        if not places:
            roots = [(root, "") for root in self._roots]
            places = [below(roots[index], name) for index, name in self.spellings(path, roots)]
        places = places or [("/", path.lstrip("/"))]
        for place in places:
            self.note(place)
        return places

    def paths(self) -> list[str]:
        """The files noted so far."""
        return [self.path(place) for place, digest in self._noted.items() if digest != ABSENT]

    def size(self) -> int:
        return sum(found.st_size for found in map(self.status, self.paths()) if found)

    def refuse(self, reason: str) -> None:
        """Keep this build out of every cache."""
        self._inputs.untracked = self._inputs.untracked or reason

    def finish(self, sources: Mapping[str, str] | None = None) -> Inputs:
        """The inputs. Each was hashed after the build, so it counts only if it is older than that.

        `sources` has the keyed text of each source that the compiler read from its own file.
        """
        checked: set[str] = set()
        for place, digest in self._noted.items():
            path = self.path(place)
            if digest != ABSENT:
                self._check_age(path, self.is_user(place), checked)
            elif self.is_user(place) and not self.status(path) and os.path.isfile(path):
                self.refuse(f"{path} appeared during the build")
        for path, text in (sources or {}).items():
            if not _still_holds(path, text):
                self.refuse(f"{path} changed during the build")
            self._check_age(path, True, checked)
        return self._inputs

    def _check_age(self, path: str, with_parents: bool, checked: set[str]) -> None:
        try:
            young = self._is_young(os.stat(path))
            # A link that was retargeted, or a folder renamed into place, swaps in an old file.
            step = path
            while with_parents and step not in checked and step != "/":
                checked.add(step)
                found = os.lstat(step)
                swappable = stat.S_ISLNK(found.st_mode) or found.st_ctime_ns > found.st_mtime_ns
                young |= swappable and self._is_young(found)
                step = os.path.dirname(step)
        except OSError:
            young = True
        if young:
            self.refuse(f"{path} changed during the build")

    def _is_young(self, found: os.stat_result) -> bool:
        whole_seconds = found.st_ctime_ns % 1_000_000_000 == 0
        return found.st_ctime_ns >= self._started - (SETTLE_NS if whole_seconds else 0)


def _nearest_folder(path: str) -> tuple[str, str]:
    """The longest start of `path` that exists, and the name after it."""
    name = ""
    while path and not os.path.exists(path):
        path, name = os.path.split(path)
    return path, name


def _still_holds(path: str, text: str) -> bool:
    try:
        return read_text(path) == text
    except SpecError:
        return False
