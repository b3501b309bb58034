"""Restoring and saving the snapshot of a folder that `run --folder` keeps.

Its `contents.json` holds `files`, each one's digest by name, and `code`, the program's own files.
"""

import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path

from kernelcache.base.hashes import digest
from kernelcache.base.scratch import Scratch
from kernelcache.cache.events import Event
from kernelcache.errors import StoreError
from kernelcache.integrations import Files, this_machine
from kernelcache.integrations.known_folders import CacheFolder
from kernelcache.manager import KernelCache
from kernelcache.run.archives import digest_of, pack, unpack
from kernelcache.run.program import Program
from kernelcache.run.secrets import Secrets
from kernelcache.run.snapshot_groups import ARCHIVE, CONTENTS, SnapshotGroup

log = logging.getLogger("kernelcache")

_PICKLE_SUFFIXES = (".pkl", ".pickle", ".pt", ".pth", ".joblib", ".nbi", ".nbc")
# Pickle's protocols from 2 on, and the archive that torch.save writes.
_PICKLE_START = re.compile(rb"\x80[\x02-\x05]|PK\x03\x04.*\.pkl", re.DOTALL)


@dataclass
class Snapshot:
    """What is stored of a folder. With no `key`, nothing is, and `reason` says why."""

    key: str = ""
    environment: str = ""
    files: dict[str, str] = field(default_factory=dict)
    code: list[str] = field(default_factory=list)
    reason: str = ""
    refused: bool = False
    """Whether one fits, but the folder holds other files in its place."""


class Snapshots:
    """The snapshots of one program's folder. Make it in a helper, since it changes `cache`."""

    def __init__(self, kind: CacheFolder, path: Path, program: Program, cache: KernelCache) -> None:
        self._kind, self._path, self._program, self._cache = kind, path, program, cache
        builds = cache.builds
        # Whether a miss costs a compile shows only when the command has run. So none is told yet.
        builds.settings = replace(builds.settings, on_miss="build")
        self._readers, builds.readers = builds.readers, [self._read]
        self._found = Snapshot(environment=digest(program.environment))

    def restore(self, *, empty: bool) -> Snapshot:
        """Fills an empty folder. Any other has a snapshot only if it holds all of its files."""
        found = self._found

        def accept(files: Files) -> bool:
            contents = json.loads(files[CONTENTS].read_bytes())
            if empty:
                try:
                    unpack(files[ARCHIVE], self._path)
                except StoreError as error:  # The command can still compile, and store its own.
                    log.warning("cannot restore %s: %s", self._path, error)
                    return False
            found.refused = not (empty or all(map(self._holds, contents["files"].items())))
            if not found.refused:
                found.files, found.code = contents["files"], contents["code"]
            return not found.refused

        group = self._group()
        group.prefer_newest()
        if group.get(accept) is not None:
            group.retire([], found.key, alone=True)
        return found

    def save(self, names: Iterable[str], last: Snapshot, is_same: Callable[[], bool]) -> Snapshot:
        """Store these files in place of `last`, if the folder `is_same` after reading them."""
        paths = dict(self._storable(names))
        files = {name: digest_of(path) for name, path in paths.items()}
        if files.items() <= last.files.items():
            return last
        if last.environment != self._found.environment:
            raise StoreError("packages were installed or removed while the command ran")
        code = self._program.own_files(last.code)
        pickles = any(
            _is_pickle(path, self._kind) for path in paths.values() if not path.is_symlink()
        )
        with Scratch() as scratch:
            pack(paths, archive := scratch.path / ARCHIVE)
            if not is_same():
                return last
            contents = json.dumps({"files": files, "code": code}).encode()
            group = self._group(pickles=pickles)
            group.put(
                {ARCHIVE: archive, CONTENTS: contents},
                [os.path.join(self._program.root, name) for name in code],
                variant=sha256(contents).hexdigest()[:16],
            )
        group.retire([last.key], self._found.key, alone=True)
        return replace(self._found, files=files, code=code)

    def _group(self, *, pickles: bool = False) -> SnapshotGroup:
        kind, program, tag = self._kind, self._program, self._cache.settings.tag
        # What the toolchain holds must be equal, but a command that names no script fits any.
        return SnapshotGroup(
            kind.framework,
            {"snapshot": kind.variable, "tag": tag, "environment": self._found.environment},
            name=kind.variable,
            toolchain={"program": program.name} if program.name else None,
            native=True,
            device=True,
            machine=this_machine("driver") | ({} if kind.movable else {"folder": str(self._path)}),
            roots={"program": program.root},
            pickles=pickles,
            about=program.environment,
            cache=self._cache,
        )

    def _read(self, event: Event) -> None:
        if event.what == "miss":
            self._found.reason = event.reason
            return
        self._found.key = event.entry[1] if event.entry else ""
        for read in self._readers:
            read(event)

    def _holds(self, file: tuple[str, str]) -> bool:
        with suppress(OSError):
            return digest_of(self._path / file[0]) == file[1]
        return False

    def _storable(self, names: Iterable[str]) -> Iterator[tuple[str, Path]]:
        secrets = Secrets(os.environ, [*self._program.command, *self._program.settings_lines()])
        top = self._path.resolve()
        for name in sorted(names):
            path = top / name
            if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(top):
                log.warning("%s is not stored, since it is a link that leaves the folder", path)
            elif secret := secrets.held_by(path, name):
                log.warning("%s is not stored, since it holds the value of %s", path, secret)
            else:
                yield name, path


def _is_pickle(path: Path, kind: CacheFolder) -> bool:
    if path.suffix in _PICKLE_SUFFIXES or (kind.pickles and path.suffix not in (".py", ".json")):
        return True
    with open(path, "rb") as file:
        return bool(_PICKLE_START.match(file.read(512)))
