"""The integration `cuda_driver`: the CUDA driver's cache, and the folder of torch's jiterator.

Unless the user names a folder, the command gets a new one. It holds the snapshot's files and links
to those in the usual folder. So a new file shows a compile by this command, and a time of access
shows a file that a fresh machine will need.
"""

import fcntl
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from kernelcache.base.scratch import Scratch
from kernelcache.cache.events import Event, unwatched
from kernelcache.errors import NoBuildFolder
from kernelcache.integrations.registry import CUDA_DRIVER as NAME
from kernelcache.manager import KernelCache
from kernelcache.run.driver_snapshots import DriverSnapshots, Restored
from kernelcache.run.helpers import Helper

LOCK_VARIABLE = "KERNELCACHE_RESTORING"
"""Names a file that is locked until the folders are restored. `driver_hook.py` waits for it."""

# Driver 580 finds its files without its index. No other was tried.
_NO_ENTRY = re.compile(r"index|.*_tmp_\d+|\.nfs\w+")
_LARGEST_DRIVER_CACHE = 4 * 1024**3
# While the command runs. Each save stores the whole snapshot, so the pause doubles after it.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1, 60
# Files get their times from a coarse clock.
_TICK_SECONDS = 0.02


@dataclass(frozen=True)
class _Kind:
    variable: str
    compiler: str
    switch: str
    off: str
    """The value of `switch` that turns the folder off."""
    usual: Callable[[], str]


_DRIVER = _Kind(
    "CUDA_CACHE_PATH",
    "the CUDA driver",
    *("CUDA_CACHE_DISABLE", "1"),
    lambda: os.path.expanduser("~/.nv/ComputeCache"),
)
_JITERATOR = _Kind(
    "PYTORCH_KERNEL_CACHE_PATH",
    "torch's jiterator",
    *("USE_PYTORCH_KERNEL_CACHE", "0"),
    lambda: os.path.expanduser(f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/torch/kernels"),
)


class DriverFolders(ExitStack):
    """Begins to restore them. `variables` are for the command. `kept` ones are `--folder`'s."""

    def __init__(self, cache: KernelCache, kept: Sequence[str], *, skipped: bool) -> None:
        super().__init__()
        self._cache = cache
        self._folders: list[_Folder] = []
        self._unseen: list[Event] = []
        self._helper: Helper | None = None
        self._pause, self._due = _FIRST_PAUSE_SECONDS, 0.0
        self.variables: dict[str, str] = {}
        if skipped:
            self._unseen.append(unwatched(NAME, "it", "it is skipped", "do not skip it"))
        else:
            with suppress(NoBuildFolder):  # Then there is no journal either.
                self._begin(kept, self.enter_context(Scratch()).path)

    def _begin(self, kept: Sequence[str], scratch: Path) -> None:
        for kind in (kind for kind in (_DRIVER, _JITERATOR) if kind.variable not in kept):
            if os.environ.get(kind.switch) == kind.off:
                why = f"{kind.switch} is {kind.off}"
                self._unseen.append(unwatched(NAME, kind.compiler, why, f"unset {kind.switch}"))
            elif (folder := _Folder(kind, scratch, self._cache)).is_writable():
                self._folders.append(folder)
                self.variables |= folder.variables
            else:
                why = f"{folder.path} cannot be written"
                self._unseen.append(unwatched(NAME, kind.compiler, why, f"unset {kind.variable}"))
        with open(scratch / "lock", "wb", 0) as lock:
            lock.write(os.fsencode("".join(folder.conditions() for folder in self._folders)))
            with suppress(OSError):  # Not every filesystem has locks.
                fcntl.flock(lock, fcntl.LOCK_EX)
                self.variables[LOCK_VARIABLE] = str(lock.name)

            def restore() -> object:
                with lock:
                    return [asdict(folder.restore()) for folder in self._folders]

            self._helper = Helper("restore the CUDA driver's cache", restore)

    def before(self, command: Sequence[str]) -> None:
        """Wait for the restore, unless the command can do so itself, after its imports."""
        if not (LOCK_VARIABLE in self.variables and _starts_with_imports(command)):
            self._collect()

    def look(self) -> None:
        """Call it often while the command runs, so that even SIGKILL loses little."""
        if time.monotonic() < self._due or (self._helper and not self._helper.is_done()):
            return
        self._collect()
        settled = [folder.look() for folder in self._folders]
        if all(settled) and self._save():
            self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        self._due = time.monotonic() + self._pause

    def finish(self, events: Iterable[Event]) -> None:
        """Save, and tell of what the command compiled. `events` are those of its journal."""
        for folder in self._folders:
            folder.look()
        if self._helper and not any(folder.used for folder in self._folders):
            self._helper.cancel()
            self._helper = None
        self._collect()
        self._save()
        self._collect()
        builds = [e for e in events if e.what == "build" and e.kind in ("kernel", "support")]
        seen = [event for folder in self._folders for event in folder.events(builds)]
        for event in [*seen, *self._unseen]:
            self._cache.builds.emit_late(event)

    def _save(self) -> bool:
        if due := [folder for folder in self._folders if folder.take_unsaved()]:
            self._helper = Helper(
                "save the CUDA driver's cache",
                lambda: [asdict(f.save() if f in due else f.stored) for f in self._folders],
            )
        return bool(due)

    def _collect(self) -> None:
        if self._helper and (results := self._helper.result()):
            for folder, result in zip(self._folders, results, strict=True):
                folder.stored = Restored(**result)
        self._helper = None


class _Folder:
    def __init__(self, kind: _Kind, scratch: Path, cache: KernelCache) -> None:
        self._kind, self._scratch, self._cache = kind, scratch, cache
        named = os.environ.get(kind.variable)
        self.path = Path(os.path.abspath(named)) if named else scratch / kind.variable
        self.variables = {} if named else {kind.variable: str(self.path)}
        if kind is _DRIVER and not named and "CUDA_CACHE_MAXSIZE" not in os.environ:
            self.variables["CUDA_CACHE_MAXSIZE"] = str(_LARGEST_DRIVER_CACHE)
        self._before = dict(_files(self.path))
        self._started = time.time()
        self.stored = Restored(reason="it could not be restored")
        self.used: dict[str, int] = {}
        """The files that the command has read or written, with their times of modification."""
        self._compiled: dict[str, int] = {}
        self._offered: dict[str, int] = {}

    def conditions(self) -> str:
        """What `driver_hook.py` checks: that the command neither moves it nor turns it off."""
        kind, given = self._kind, {**os.environ, **self.variables}
        return f"{kind.variable}={given[kind.variable]}\0{kind.switch}!={kind.off}\0"

    def is_writable(self) -> bool:
        with suppress(OSError):
            self.path.mkdir(parents=True, exist_ok=True)
        return self.path.is_dir() and os.access(self.path, os.W_OK)

    def restore(self) -> Restored:
        # A tag must come to hold all that its program uses, and that takes times of access.
        borrows = not self._cache.settings.tag or _notes_access(self._scratch)
        try:
            return self._snapshots().restore(borrows=borrows)
        finally:
            for name, status in self._before.items():
                # Linux notes only the first read after a change of status, and one a day.
                with suppress(OSError):
                    times = (status.st_atime_ns, status.st_mtime_ns)
                    os.utime(self.path / name, ns=times, follow_symlinks=False)
            if borrows and self.variables:
                self._link(Path(self._kind.usual()).absolute())

    def save(self) -> Restored:
        return self._snapshots().save(self.used, self.stored)

    def look(self) -> bool:
        """Whether nothing was used since the last look."""
        last, self.used = self.used, dict(self.used)
        for name, status in _files(self.path):
            old = self._before.get(name)
            read, written = (old.st_atime_ns, old.st_mtime_ns) if old else (0, 0)
            if status.st_mtime_ns not in (0, written):
                self.used[name] = self._compiled[name] = status.st_mtime_ns
            elif status.st_atime_ns > read:
                self.used[name] = 0
                with suppress(OSError):  # The driver mends a damaged file through its link.
                    if not old and (target := (self.path / name).stat()).st_mtime > self._started:
                        self.used[name] = self._compiled[name] = target.st_mtime_ns
        return self.used == last

    def take_unsaved(self) -> bool:
        """Whether the snapshot lacks something that no earlier save was given."""
        stored = set(self.stored.files)
        lacking = {n: at for n, at in self.used.items() if at or n not in stored}
        is_new = not lacking.items() <= self._offered.items()
        self._offered |= lacking
        return is_new

    def events(self, builds: Sequence[Event]) -> Iterator[Event]:
        """NVRTC writes to the driver's cache too, but `builds` have been counted already."""
        spans = [(e.ended - e.seconds - _TICK_SECONDS, e.ended) for e in builds]
        compiled = [
            name
            for name, at in self._compiled.items()
            if self._kind is not _DRIVER or not any(a <= at / 1e9 <= b for a, b in spans)
        ]
        variable, stored = self._kind.variable, self.stored
        if len(self.used) > len(self._compiled):
            yield Event("hit", NAME, variable, target="cuda", cause=stored.origin or "disk")
        if compiled:
            count = f"{len(compiled)} {'file' if len(compiled) == 1 else 'files'}"
            why = stored.reason or f"the snapshot lacks {min(compiled)}"
            reason = f"{self._kind.compiler} wrote {count}; {why}"
            yield Event("miss", NAME, variable, target="cuda", cause="new", reason=reason)
            yield Event("build", NAME, variable, target="cuda", reason=reason)

    def _snapshots(self) -> DriverSnapshots:
        staging = self._scratch / f"{self._kind.variable}.staging"
        shutil.rmtree(staging, ignore_errors=True)
        return DriverSnapshots(self._kind.variable, self.path, staging, self._cache)

    def _link(self, usual: Path) -> None:
        for name, _ in _files(usual):
            with suppress(OSError):  # The snapshot has it.
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                os.symlink(usual / name, passing := self.path / f"{name}_tmp_0")
                os.utime(passing, (0, 0), follow_symlinks=False)
                if not os.path.lexists(self.path / name):
                    passing.rename(self.path / name)


def _files(folder: Path, start: str = "") -> Iterator[tuple[str, os.stat_result]]:
    """It follows no link, since that would count as a use."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                if start.count("/") < 2:  # The driver's are at HEX/HEX/HASH.
                    yield from _files(Path(entry), f"{start}{entry.name}/")
            elif not _NO_ENTRY.fullmatch(entry.name):
                with suppress(OSError):
                    yield start + entry.name, entry.stat(follow_symlinks=False)


def _notes_access(folder: Path) -> bool:
    """Whether reading through a link changes the link's time of access, and the file's."""
    file, link = folder / "read", folder / "link"
    file.write_text(".")
    if not link.is_symlink():
        link.symlink_to(file)
    for path in (file, link):
        os.utime(path, (0, 0), follow_symlinks=False)
    link.read_bytes()
    return all(path.lstat().st_atime for path in (link, file))


def _starts_with_imports(command: Sequence[str]) -> bool:
    """Whether it is a Python that loads `driver_hook.py`, and that has packages to import."""
    words = [shutil.which(command[0]) or command[0], *command[1:]]
    if (line := _text(words[0]).partition("\n")[0]).startswith("#!"):
        words = [word for word in line[2:].split() if not word.endswith("/env")] + words
    if not re.fullmatch(r"python[\d.]*", os.path.basename(words[0])):
        return False
    for word, following in zip(words[1:], [*words[2:], ""], strict=False):
        if word == "-m":
            return True
        if not re.fullmatch(r"-[uPBOs]+", word):
            code = following if word == "-c" else _text(word)
            imported = re.findall(r"(?m)(?:^|;)\s*(?:import|from) +([\w, ]+)", code)
            names = {n for each in imported for n in re.findall(r"(?:^|, *)(\w+)", each)}
            return not names <= sys.stdlib_module_names
    return False


def _text(path: str) -> str:
    if os.path.isfile(path):  # A pipe can be read only once.
        with suppress(OSError), open(path, errors="replace") as file:
            return file.read(1 << 16)
    return ""
