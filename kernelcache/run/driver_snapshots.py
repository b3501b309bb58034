"""The files of the CUDA driver's cache, or of torch's jiterator, as entries: one for each tag.

The files are named by hashes of all that they were compiled from. `contents.json` holds `replaces`,
the keys of the earlier snapshots that this one has taken in.

Each file stands alone, so snapshots can be merged. Use these classes in a helper.
"""

import json
import os
import shutil
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from kernelcache.base.hashes import Key, digest
from kernelcache.base.stamps import hash_file
from kernelcache.cache.events import Event
from kernelcache.cache.hit import Hit, Miss
from kernelcache.cache.tiers import Tiers
from kernelcache.integrations import this_machine
from kernelcache.integrations.named_files import named
from kernelcache.integrations.registry import CUDA_DRIVER as NAME
from kernelcache.manager import KernelCache
from kernelcache.run.archives import pack, unpack
from kernelcache.run.snapshot_groups import ARCHIVE, CONTENTS, SnapshotGroup
from kernelcache.store import tags
from kernelcache.store.records import MAX_VARIANTS

# The most that a snapshot keeps, or that a run is lent, of files that the run may never use.
_SPARE_BYTES = 256 * 1024**2


@dataclass
class Restored:
    """What the tag's snapshots hold. With no `keys` there is none, and `reason` says why."""

    keys: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    reason: str = ""
    origin: str = ""


class DriverSnapshots:
    def __init__(self, variable: str, path: Path, staging: Path, cache: KernelCache) -> None:
        self._variable, self._path, self._staging, self._cache = variable, path, staging, cache
        self._builds, self._tag = cache.builds, cache.settings.tag
        # The jiterator's names hold NVRTC's release, and its files outlast a driver.
        self._machine = this_machine(*["driver"] * (variable == "CUDA_CACHE_PATH"))

    def restore(self, *, borrows: bool) -> Restored:
        """Add the tag's files to the folder. If it has none, it `borrows` those of other tags."""
        builds, restored = self._builds, Restored()
        # With no tag, a look-up asks the remote for this entry alone, not for the whole tag.
        tiers = Tiers(replace(builds.settings, tag=None), builds.warnings, builds.emit)
        passed_over: set[Key] = set()
        for hit in self._group(self._tag).search(partial(tiers.find, download=True), passed_over):
            if isinstance(hit, Miss):
                restored.reason = "" if restored.keys else hit.reason
                break
            names, replaced = self._add(hit)
            passed_over.update(map(Key, replaced))
            restored.files += names
            restored.keys += [*replaced, hit.record.key]
            fetched = builds.tiers.was_prefetched(hit)
            restored.origin = "remote" if fetched else hit.origin
            if hit.store.root == builds.store.root:
                builds.store.touch(builds.store.record_path(hit.record))
            entry = (hit.record.request, hit.record.key)
            builds.emit(Event("hit", NAME, self._variable, kind="note", entry=entry))
        if borrows and not restored.keys:
            self._borrow(tiers)
        return restored

    def save(self, used: Iterable[str], last: Restored) -> Restored:
        """Store the `used` files in place of `last`, and those of its own that have room."""
        paths, spare = dict(self._whole(sorted(used))), _SPARE_BYTES
        for name, path in self._whole(n for n in dict.fromkeys(last.files) if n not in paths):
            if (spare := spare - path.stat().st_size) >= 0:
                paths[name] = path
        if not paths:
            return last
        pack(paths, archive := self._staging / ARCHIVE)
        contents = json.dumps({"replaces": last.keys[-MAX_VARIANTS:]})
        variant = digest({ARCHIVE: hash_file(str(archive)), CONTENTS: contents})[:16]
        events: list[Event] = []
        readers, self._builds.readers = self._builds.readers, [events.append]
        group = self._group(self._tag)
        group.put({ARCHIVE: archive, CONTENTS: contents.encode()}, variant=variant)
        self._builds.readers = readers
        for event in events:  # It is no compile: the files may have been found in another folder.
            self._builds.emit(replace(event, kind="note"))
        shutil.rmtree(self._staging)
        key = next(event.entry[1] for event in events if event.what == "build" and event.entry)
        group.retire(last.keys, key)
        return replace(last, keys=[*last.keys, key], files=list(paths))

    def _group(self, tag: str | None) -> SnapshotGroup:
        return SnapshotGroup(
            NAME,
            {"folder": self._variable, "tag": tag},
            name=self._variable,
            target="cuda",
            device=True,
            machine=self._machine,
            cache=self._cache,
        )

    def _borrow(self, tiers: Tiers) -> None:
        hits: list[Hit] = []
        for tag in {None, *(name for store in tiers.local() for name in tags.names(store))}:
            found = self._group(tag).search(tiers.find_locally, set())
            hits += [hit for hit in found if isinstance(hit, Hit)]
        spare = _SPARE_BYTES
        for hit in sorted(hits, key=lambda hit: -hit.record.created):
            if spare > 0:
                spare -= sum(blob.size for blob in hit.record.blobs)
                self._add(hit)

    def _add(self, hit: Hit) -> tuple[list[str], list[str]]:
        """Returns the names of its files, and the keys that it replaces."""
        files = named(hit, self._builds.paths(hit, held=False))
        unpack(files[ARCHIVE], self._staging)
        paths = [path for path in self._staging.rglob("*") if path.is_file()]
        names = [str(path.relative_to(self._staging)) for path in paths if not path.is_symlink()]
        for name in names:
            if not (place := self._path / name).exists():
                place.parent.mkdir(parents=True, exist_ok=True)
                passing = shutil.move(self._staging / name, f"{place}_tmp_{os.getpid()}")
                os.utime(passing, (0, 0))  # Which tells it from a file that was compiled, or read.
                os.replace(passing, place)
        shutil.rmtree(self._staging)
        return names, json.loads(files[CONTENTS].read_bytes())["replaces"]

    def _whole(self, names: Iterable[str]) -> Iterator[tuple[str, Path]]:
        """Copies, since the driver writes its files in place."""
        for name in names:
            with suppress(FileNotFoundError):
                if is_whole(content := (self._path / name).read_bytes()):
                    copy = self._staging / "files" / name
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    copy.write_bytes(content)
                    os.utime(copy, (0, 0))
                    yield name, copy


def is_whole(content: bytes) -> bool:
    """False for the start of a jiterator's file, which torch would load unchecked.

    The driver checks its own files, and compiles again for one that is cut short or damaged.
    """
    if b"\x7fELF".startswith(content[:4]):
        if len(content) < 64:
            return False
        programs, sections, *sizes = struct.unpack_from("<QQ6xHHHH", content, 32)
        ends = (programs + sizes[0] * sizes[1], sections + sizes[2] * sizes[3])
        return bool(max(ends) <= len(content))
    return content.endswith(b"\0") or not b"//".startswith(content[:2])  # PTX
