"""`run --folder`: a framework's cache folder, restored before the program and saved while it runs.

The files that appear together in one subfolder are a *batch*, which is one entry. An *index*, also
an entry, says which batch has each file. Every writer adds an index as a variant of its own, and a
reader merges them all, so folders add up across machines. An index names the ones that it has
taken in, which a reader then need not fetch.
"""

import fcntl
import json
import logging
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from kernelcache.base.hashes import digest
from kernelcache.base.scratch import Scratch
from kernelcache.base.stamps import hash_file
from kernelcache.cache.action import Label
from kernelcache.cache.build_cache import BuildCache
from kernelcache.errors import SpecError, StoreError
from kernelcache.integrations.keyed_files import CONTENTS, KeyedFiles, own_folder
from kernelcache.integrations.known_folders import KNOWN, CacheFolder
from kernelcache.store import tags
from kernelcache.store.files import Damaged
from kernelcache.store.records import LIBRARY, MAX_VARIANTS
from kernelcache.store.tags import Member

log = logging.getLogger("kernelcache")

_BATCH_FILES = 500  # Keeps a record far below its size limit.
_DOWNLOADS = 16
_PICKLE_SUFFIXES = (".pkl", ".pickle", ".pt", ".pth", ".joblib", ".nbi", ".nbc")
# Pickle's protocols from 2 on, and the archive that torch.save writes.
_PICKLE_START = re.compile(rb"\x80[\x02-\x05]|PK\x03\x04.*\.pkl", re.DOTALL)

Stamp = tuple[int, int, int]


class KeptFolder:
    """Raises SpecError for a folder that cannot be kept. `variables` are for the program."""

    def __init__(self, builds: BuildCache, variable: str, environ: Mapping[str, str]) -> None:
        if not re.fullmatch(r"[A-Za-z_]\w*", variable, re.ASCII):
            raise SpecError(f"--folder takes a variable such as WARP_CACHE_PATH, not {variable!r}")
        self._kind = kind = KNOWN.get(variable) or CacheFolder(variable, variable)
        if kind.advice:
            raise SpecError(f"cannot keep {variable}: {kind.advice}")
        chosen = bool(environ.get(variable)) or not kind.movable
        prefix = os.path.join(tempfile.gettempdir(), variable.lower())
        self.path = kind.place(environ) if chosen else own_folder(builds, prefix, {})
        if Path(builds.store.base).resolve().is_relative_to(self.path.resolve()):
            raise SpecError(f"{variable} names {self.path}, which holds the cache itself")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            why = f"which cannot be made a folder: {error.strerror}"
            raise SpecError(f"{variable} names {self.path}, {why}") from None
        switches = {name: environ.get(name, value) for name, value in kind.switches.items()}
        self.variables = {variable: str(self.path), **switches}
        self._builds = builds
        self._repairs = bool(kind.module) or not chosen
        """Whether a file that differs is replaced. In a folder of the user's, it may be an edit."""
        self._index = _Index(builds, kind)
        self._found: dict[str, Stamp] = {}
        """The files that were there before the program began."""
        self._stored: dict[str, Stamp] = {}
        self._last_look: dict[str, Stamp] = {}
        self._open: set[str] = set()

    def restore(self) -> None:
        self._index.read()
        batches: dict[str, set[str]] = {}
        for name, (_, batch) in self._index.files.items():
            batches.setdefault(batch, set()).add(name)
        with ThreadPoolExecutor(_DOWNLOADS) as pool:
            restored = set().union(*pool.map(self._restore_batch, batches, batches.values()))
        self._found = self._last_look = self._look()
        self._stored = {name: stamp for name, stamp in self._found.items() if name in restored}

    def save(self, *, ended: bool = False, killed: bool = False) -> None:
        """Store what is new. Until the program has `ended`, a subfolder must first be at rest."""
        before, now = self._last_look, self._look()
        new = sorted(name for name, stamp in now.items() if self._stored.get(name) != stamp)
        busy = {name for name in new if _is_being_written(self.path / name)}
        cut_short = self._open if killed else set()
        self._last_look, self._open = now, busy
        if not ended:
            busy = busy | {name for name in new if before.get(name) != now[name]}
        waiting = {os.path.dirname(name) for name in busy} - {""}
        subfolders: dict[str, list[str]] = {}
        for name in new:
            if name not in busy and name not in cut_short and os.path.dirname(name) not in waiting:
                subfolders.setdefault(os.path.dirname(name), []).append(name)
        added: dict[str, str] = {}
        for names in subfolders.values():
            for start in range(0, len(names), _BATCH_FILES):
                added |= self._save_batch({n: now[n] for n in names[start : start + _BATCH_FILES]})
        if added:
            self._index.add(added)

    def _restore_batch(self, batch: str, names: set[str]) -> set[str]:
        entry = self._entry(batch, min(names))
        if (hit := entry.find()) is None:
            log.info("%s was evicted or is not trusted, so is not restored", min(names))
            return set()

        def wanted(name: str) -> bool:
            return name in names and (self._repairs or not os.path.lexists(self.path / name))

        if not entry.restore(hit, self.path, wanted):
            return set()
        self._builds.counters.hit(replace(entry.action, counted=True), hit.origin, 0)
        return names

    def _save_batch(self, stamps: dict[str, Stamp]) -> dict[str, str]:
        """Returns the batch of each file that was stored."""
        paths = {name: self.path / name for name in stamps}
        try:
            batch = digest({name: hash_file(str(path)) for name, path in paths.items()})
            pickles = self._kind.pickles or any(map(_is_pickle, paths.values()))
            entry = self._entry(batch, min(paths))
            hit = entry.put(paths, pickles=pickles)
            if any(_stamp(path.lstat()) != stamps[name] for name, path in paths.items()):
                return {}
        except FileNotFoundError:  # The next look finds what is left.
            return {}
        except OSError as error:
            self._builds.warnings.once(str(self.path), f"cannot save {self.path}: {error}")
            self._stored |= stamps
            return {}
        self._stored |= stamps
        if any(self._found.get(name) != stamp for name, stamp in stamps.items()):
            self._builds.counters.build(replace(entry.action, counted=True), 0)
            level = logging.INFO if self._builds.settings.on_miss == "build" else logging.WARNING
            name = entry.action.label.name
            log.log(level, "%s was not cached, so %s compiled it", name, self._kind.framework)
        return dict.fromkeys(stamps, batch) if hit else {}

    def _entry(self, batch: str, first_file: str) -> KeyedFiles:
        name = os.path.basename(os.path.dirname(first_file)) or first_file
        label = Label(name, "cpu", self._kind.framework)
        return KeyedFiles(self._builds, label, f"folder {self._kind.variable} batch {batch}")

    def _look(self) -> dict[str, Stamp]:
        return {name: _stamp(status) for name, status in self._kind.files(self.path)}


class _Index:
    def __init__(self, builds: BuildCache, kind: CacheFolder) -> None:
        label = Label(f"{kind.variable} index", "cpu", kind.framework, "support")
        self._entry = KeyedFiles(builds, label, f"folder {kind.variable} index")
        self._taken_in: dict[str, float] = {}
        """The indexes that this one has all of, and when each was written."""
        self.files: dict[str, tuple[float, str]] = {}
        """When each file was saved, and in which batch. The latest save wins."""

    def read(self) -> None:
        seen = set(self._taken_in)
        for hit in self._entry.variants(seen):
            try:
                theirs = json.loads(hit.store.read_blob(hit.record.files[LIBRARY]))
                files = {n: (float(at), str(batch)) for n, (at, batch) in theirs["files"].items()}
                taken_in = {name: float(at) for name, at in theirs["taken_in"].items()}
            except (Damaged, ValueError, TypeError, KeyError, AttributeError) as error:
                log.warning("passing over a damaged %s: %r", hit.record.name, error)
                continue
            self.files |= {n: max(row, self.files.get(n, row)) for n, row in files.items()}
            self._taken_in |= taken_in | {hit.record.abi.get(CONTENTS, ""): hit.record.created}
            seen.update(taken_in)

    def add(self, batches: Mapping[str, str]) -> None:
        builds, action = self._entry.builds, self._entry.action
        with builds.lock(action):
            self.read()  # The new index takes in all others, since old variants are dropped.
            now = max([time.time(), *(at + 0.001 for at, _ in self.files.values())])
            self.files |= {name: (now, batch) for name, batch in batches.items()}
            newest = sorted(self._taken_in.items(), key=lambda item: -item[1])[: 16 * MAX_VARIANTS]
            try:
                with Scratch() as scratch:
                    path = scratch.path / "index.json"
                    path.write_text(json.dumps({"files": self.files, "taken_in": dict(newest)}))
                    hit = self._entry.put({path.name: path}, hash_file(str(path)))
            except (OSError, StoreError) as error:
                builds.warnings.once(action.request, f"cannot store {action.label.name}: {error}")
                return
            if hit is not None:
                for file in builds.store.variants(action.request):
                    if file.record and file.record.abi.get(CONTENTS) in self._taken_in:
                        old, new = Member.of(file.record), Member.of(hit.record)
                        tags.supersede(builds.store, old, new)
                        builds.store.discard(file, hit.record)
                self._taken_in[hit.record.abi[CONTENTS]] = now


def _stamp(status: os.stat_result) -> Stamp:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _is_pickle(path: Path) -> bool:
    with open(path, "rb") as file:
        return path.name.endswith(_PICKLE_SUFFIXES) or bool(_PICKLE_START.match(file.read(512)))


def _is_being_written(path: Path) -> bool:
    """Linux refuses a read lease on a file that any process has open for writing."""
    if sys.platform == "linux":
        with suppress(OSError), open(path, "rb", 0) as file:
            # A writer that comes during the lease raises a signal here. This one is ignored.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            try:
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            except BlockingIOError:
                return True
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False
