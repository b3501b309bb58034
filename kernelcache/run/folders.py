"""`run --folder`: a framework's cache folder, restored from a snapshot and saved when at rest.

A folder is *at rest* when two looks in a row find the same files, none of them open for writing.
A command that ends with 0 has left it at rest too. After any other end a file may be half written,
as may one whose writer was killed while the command went on.
"""

import fcntl
import glob
import itertools
import logging
import os
import re
import shutil
import stat
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path

from kernelcache.base.hashes import digest
from kernelcache.cache.events import Event
from kernelcache.errors import SpecError
from kernelcache.integrations import working_folder
from kernelcache.integrations.known_folders import KNOWN, CacheFolder
from kernelcache.manager import KernelCache
from kernelcache.run.archives import STAGING, digest_of
from kernelcache.run.cut_files import CutFiles
from kernelcache.run.helpers import Helper
from kernelcache.run.program import Program
from kernelcache.run.snapshots import Snapshot, Snapshots

log = logging.getLogger("kernelcache")

State = dict[str, tuple[int, int, int]]
"""Each file's inode, size and time of modification, by name."""

# How long a running command's folder must be at rest to be saved. Each save stores all of it, so
# the wait doubles, up to the second figure.
_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 1, 120


class KeptFolder(ExitStack):
    """Raises SpecError for a folder that cannot be kept. `variables` are for the command."""

    def __init__(self, variable: str, program: Program, cache: KernelCache, marks: Path) -> None:
        super().__init__()
        if not re.fullmatch(r"[A-Za-z_]\w*", variable, re.ASCII):
            raise SpecError(f"--folder takes a variable such as WARP_CACHE_PATH, not {variable!r}")
        self._kind = kind = KNOWN.get(variable) or CacheFolder(variable, variable)
        if kind.advice:
            raise SpecError(f"cannot keep {variable}: {kind.advice}")
        self._program, self._cache = program, cache
        self._work = working_folder("folders", {}, cache, lasting=False)
        is_named = bool(os.environ.get(variable)) or not kind.movable
        self.path = (is_named and self._named_folder()) or self._own_folder()
        program.generated.append(str(self.path))
        self._cut = CutFiles(self.path, marks)
        switches = {name: os.environ.get(name, value) for name, value in kind.switches.items()}
        self.variables = {variable: str(self.path), **switches}
        self._saving: Helper | None = None
        self._wait = _FIRST_WAIT_SECONDS

    def restore(self) -> None:
        shutil.rmtree(self.path / STAGING, ignore_errors=True)
        empty = not any(
            names or any(os.path.islink(f"{parent}/{child}") for child in children)
            for parent, children, names in os.walk(self.path)
        )
        restored = self._start("restore", lambda snapshots: snapshots.restore(empty=empty)).result()
        self._first = self._last = Snapshot(**restored or {"reason": "it could not be restored"})
        if not (empty or self._first.key):
            self._first.reason = f"{self.path} was not empty"
            log.warning(
                "%s is not empty, so no snapshot is restored to it, and its files stay out of the "
                "cache; empty that folder, or unset %s",
                *(self.path, self._kind.variable),
            )
        self._before = self._state(with_foreign=True)
        self._foreign: set[str] = self._before.keys() - self._first.files.keys()
        self._seen = self._whole = self._state()
        self._saved, self._rests, self._since, self._was_open = self._seen, 2, 0.0, False

    def look(self) -> None:
        """Call it often while the command runs."""
        if (state := self._state()) != self._seen:
            self._seen, self._rests, self._since = state, 0, time.monotonic()
        self._cut.note_kills(state, self._whole)
        if not self._rests:
            self._was_open = self._is_being_written(state)
        self._rests += not self._was_open
        if self._cut.among(state):
            self._rests = 0
        elif self._rests >= 2:
            self._whole = state
        if self._saving and self._saving.is_done():
            self._end_saving()
        is_due = self._rests >= 2 and time.monotonic() > self._since + self._wait
        if is_due and state != self._saved and not self._saving:
            self._begin_saving(state)
            self._wait = min(2 * self._wait, _LONGEST_WAIT_SECONDS)

    def finish(self, *, succeeded: bool, told_to_end: bool) -> None:
        """Tell of what the command compiled, and save it if it is whole."""
        self._end_saving()
        if not (gained := self._gained()):
            return
        kind, state = self._kind, self._state()
        reason = self._first.reason or f"its snapshot lacks {min(gained)}"
        self._cache.builds.emit_late(
            Event("miss", kind.framework, kind.variable, target="cpu", cause="new", reason=reason)
        )
        if state == self._saved:
            return
        cut_short = (told_to_end and self._was_open) or not succeeded
        self._cut.note_kills(state, self._whole)
        if cut := self._cut.among(state):
            log.warning(
                "the last changes to %s are not stored: %s may be half written", self.path, cut[0]
            )
        elif (state == self._seen and self._rests >= 2) or not (
            cut_short or self._is_being_written(state, where_unknown=False)
        ):
            self._begin_saving(state)
            self._end_saving()
        else:
            log.warning(
                "the last changes to %s are not stored: they may be half written", self.path
            )

    def _named_folder(self) -> Path | None:
        path, variable = self._kind.place(os.environ), self._kind.variable
        if Path(self._cache.builds.store.base).resolve().is_relative_to(path.resolve()):
            raise SpecError(f"{variable} names {path}, which holds the cache itself")
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            why = f"which cannot be made a folder: {error.strerror}"
            raise SpecError(f"{variable} names {path}, {why}") from None
        if self._take(digest({"folder": str(path.resolve())})):
            return path
        log.warning("another run is using %s, so %s names a new folder", path, variable)
        return None

    def _own_folder(self) -> Path:
        """The first that no other run uses, so that most runs have the same path."""
        names = (f"{self._kind.variable}-{number}" for number in itertools.count())
        path = self._work / next(filter(self._take, names))
        shutil.rmtree(path, ignore_errors=True)  # A killed run has left it.
        path.mkdir()
        self.callback(shutil.rmtree, path, ignore_errors=True)
        return path

    def _take(self, name: str) -> bool:
        """One run has a folder at a time, or neither could tell which files its command wrote."""
        lock = self.enter_context(open(self._work / f"{name}.lock", "w"))  # noqa: SIM115
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # Or this filesystem has no locks.
            return not isinstance(error, BlockingIOError)
        return True

    def _state(self, *, with_foreign: bool = False) -> State:
        return {
            name: (status.st_ino, status.st_size, status.st_mtime_ns)
            for name, status in self._kind.files(self.path)
            if with_foreign or name not in self._foreign
        }

    def _gained(self) -> list[str]:
        """The new and changed files. Some frameworks write a file again each time they load it."""

        def is_as_restored(name: str) -> bool:
            with suppress(OSError, KeyError):
                return self._first.files[name] == digest_of(self.path / name)
            return False

        now = self._state(with_foreign=True)
        return [n for n in now if now[n] != self._before.get(n) and not is_as_restored(n)]

    def _is_being_written(self, state: State, *, where_unknown: bool = True) -> bool:
        """Whether a process has one of the files open for writing. Only Linux can tell."""
        top = os.path.join(self.path.resolve(), "")
        for link in (links := glob.glob("/proc/[0-9]*/fd/*")):
            with suppress(OSError):
                is_ours = os.readlink(link).removeprefix(top) in state
                if is_ours and os.lstat(link).st_mode & stat.S_IWUSR:
                    return True
        return where_unknown and not links

    def _begin_saving(self, state: State) -> None:
        self._saved = state
        # After a restore that failed or was refused, a part must not replace the whole.
        if self._first.environment and not self._first.refused:
            self._saving = self._start(
                "save", lambda each: each.save(state, self._last, lambda: self._state() == state)
            )

    def _end_saving(self) -> None:
        if self._saving and (saved := self._saving.result()):
            self._last = Snapshot(**saved)
        self._saving = None

    def _start(self, verb: str, work: Callable[[Snapshots], Snapshot]) -> Helper:
        place = (self._kind, self.path, self._program, self._cache)
        return Helper(f"{verb} {self.path}", lambda: asdict(work(Snapshots(*place))))
