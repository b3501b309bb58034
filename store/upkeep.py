"""Listing, pruning and clearing the entries of a store."""

import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import datetime, timedelta
from fnmatch import fnmatchcase
from pathlib import Path

from kernelcache.base.messages import suggest
from kernelcache.base.quantities import parse_age, parse_duration, parse_size
from kernelcache.errors import SpecError
from kernelcache.store import eviction, tags, work_folders
from kernelcache.store.disk import RecordFile, Store
from kernelcache.store.eviction import Removed
from kernelcache.store.records import LIBRARY, Record
from kernelcache.store.tags import Member

Progress = Callable[[float], None] | None


@dataclass(frozen=True, slots=True)
class Entry:
    """A stored kernel, as `build`, `entries` and `ls` show it."""

    key: str
    name: str
    target: str
    backend: str
    kind: str
    """`kernel`; or, listed on request, `support` and `step`, which only serve kernels."""
    size: int
    """Bytes of the record and its files, counting in full those shared with other entries."""
    last_used: float
    """Seconds since the epoch."""
    library: str

    @property
    def library_path(self) -> Path:
        return Path(self.library)  # Made on demand: it is most of the cost of a long listing.

    @classmethod
    def of(cls, store: Store, record: Record, file: RecordFile | None = None) -> "Entry":
        """Without a `file`, the entry has just been used."""
        size, last_used = (
            (file.size, file.last_used) if file else (len(record.encode()), time.time())
        )
        size += sum(blob.size for blob in record.blobs)
        label = (record.name, record.target, record.backend, record.kind)
        library = store.root + store.blob_path(record.files[LIBRARY]).removeprefix(store.top)
        return cls(record.key, *label, size, last_used, library)


@dataclass(frozen=True)
class Selection:
    """Which entries a command applies to. A field that is None selects all."""

    name: str | None = None
    """A name, or a pattern with `*`, `?` and `[]`."""
    target: str | None = None
    """A kind (`cuda`), which takes in all of its architectures, or a whole target."""
    backend: str | None = None
    key: str | None = None
    """The start of a key."""
    among: Collection[Member] | None = None
    """The entries of a tag."""

    def __bool__(self) -> bool:
        return any(value is not None for value in vars(self).values())

    def matches(self, record: Record) -> bool:
        name, target, backend = self.name, self.target, self.backend
        return (
            (name is None or name == record.name or fnmatchcase(record.name, name))
            and (backend is None or backend.lower() == record.backend.lower())
            and (self.key is None or (bool(self.key) and record.key.startswith(self.key.lower())))
            and (self.among is None or Member.of(record) in self.among)
            and target in (None, record.target, record.target.partition(":")[0])
        )


def entries(store: Store, selection: Selection, internal: bool, progress: Progress) -> list[Entry]:
    found = [
        Entry.of(store, file.record, file)
        for file in store.scan(progress)
        if file.record
        and (internal or file.record.kind == "kernel")
        and selection.matches(file.record)
    ]
    return sorted(found, key=lambda entry: -entry.last_used)


def prune(
    store: Store,
    max_size: int | str,
    older_than: float | str | timedelta | None,
    unused_since: float | str | timedelta | datetime | None,
    dry_run: bool,
    progress: Progress,
    tag: str | None = None,
) -> Removed:
    """With a `tag`, the ages apply only to the entries that it has and no other tag has.

    With a tag and no age, all of those go, and the tag too.
    """
    try:
        limit = parse_size(max_size)
        built_by = 0 if older_than is None else time.time() - parse_age(older_than)
        used_by = 0 if unused_since is None else parse_moment(unused_since)
    except ValueError as error:
        raise SpecError(str(error)) from None

    by_tag = {name: tags.members(store, name) for name in tags.names(store)} if tag else {}
    if tag and tag not in by_tag:
        raise SpecError(f"{store.root} has no tag {tag!r}{suggest(tag, by_tag)}")
    own = by_tag.pop(tag).difference(*by_tag.values()) if tag else None
    if tag and older_than is None and unused_since is None:
        used_by = math.inf
        if not dry_run:
            tags.remove(store, tag)

    too_old: list[Member] = []

    def doomed(file: RecordFile) -> bool:
        if own is not None and not (file.record and Member.of(file.record) in own):
            return False
        old = file.last_used < used_by or bool(file.record and file.record.created < built_by)
        if old and file.record:
            too_old.append(Member.of(file.record))
        return old

    removed = eviction.collect(
        store,
        max_size=limit,
        doomed=doomed,
        doomed_folder=lambda folder: not tag and folder.last_used() < max(used_by, built_by),
        dry_run=dry_run,
        progress=progress,
    )
    if tag and not dry_run:
        tags.forget(store, tag, too_old)
    return removed


def clear(store: Store, selection: Selection, dry_run: bool, progress: Progress) -> Removed:
    """Every working folder is cleared too, since any of them may hold a copy of an entry."""
    for folder in () if dry_run else work_folders.folders(store):
        folder.clear()
    for tag in () if selection or dry_run else tags.names(store):
        tags.remove(store, tag)
    return eviction.collect(
        store,
        max_size=None if selection else 0,
        doomed=lambda file: bool(file.record and selection.matches(file.record)),
        doomed_folder=lambda folder: True,
        dry_run=dry_run,
        progress=progress,
    )


def parse_moment(value: float | str | timedelta | datetime) -> float:
    """Seconds since the epoch. A number too large to be a duration is taken to be such a time."""
    if isinstance(value, datetime):
        return value.timestamp()
    try:
        if isinstance(value, str) and "-" in value:
            return datetime.fromisoformat(value).timestamp()
        seconds = parse_duration(value)
    except ValueError:
        raise ValueError(f"{value!r} is neither a duration (30d) nor a date (2026-01-31)") from None
    return seconds if seconds > 1e9 else time.time() - parse_age(value)
