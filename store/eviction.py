"""Keeping a store under its size limit.

The *length* of the file `usage` is a running estimate of the store's size, one byte per KiB.
Publishers append to it, which needs no lock and no scan. Only when the estimate passes the limit
does one of them scan, evict down to a low-water mark, and write the true size back.
"""

import math
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from kernelcache.store import files, work_folders
from kernelcache.store.disk import NOTE_NAME, PUBLISHING_SECONDS, SHARD_NAME, RecordFile, Store
from kernelcache.store.locks import LOCK_NAME
from kernelcache.store.records import BLOB_NAME, Record
from kernelcache.store.work_folders import WorkFolder

_ANY_NAME = re.compile(".+")
_UNIT = 1024
# A tenth of the limit is written between two scans, which spreads their cost thin.
_LOW_WATER = 0.9
# Notes save time, but kernels save more.
_SHARE_OF_NOTES = 0.1
# A working folder that is in use cannot be removed, and must not push out every entry instead.
_SHARE_OF_BUSY_FOLDERS = 0.5
# Precompiled headers can take a gigabyte each, and must not push out every kernel either.
_SHARE_OF_STEPS = 0.4
# While the store is within its limit, a blob that no record names is left for this long.
ABANDONED_SECONDS = 3600
# A lock can be held through a very long build, and a stamp is useful for as long as its file lives.
_STALE_LOCK_SECONDS = 2 * 86400
_STALE_NOTE_SECONDS = 30 * 86400


@dataclass(frozen=True)
class Removed:
    """What a `prune` or `clear` took, or would take."""

    entries: int
    size: int


class _Candidate(NamedTuple):
    """Sorts in the order of removal."""

    wanted: bool
    within_share: bool
    last_used: float
    path: str
    size: int
    blobs: tuple[str, ...]


def commit(store: Store, record: Record, max_size: int) -> None:
    """Make an entry visible once its blobs are in the store, and keep the store within bounds."""
    size = store.put_record(record) + sum(blob.size for blob in record.blobs)
    account(store, size, max_size, keep=[store.record_path(record)])


def account(store: Store, added: int, max_size: int, keep: Iterable[str] = ()) -> None:
    """Note that `added` bytes were written, and evict if need be; never a record in `keep`."""
    _sweep_staging(store, ABANDONED_SECONDS)
    known = os.path.exists(store.ledger)
    if not known or files.append(store.ledger, bytes(-(-added // _UNIT))) * _UNIT > max_size:
        collect(store, max_size=int(max_size * _LOW_WATER), keep=frozenset(keep), automatic=True)


def account_note(store: Store, added: int, max_size: int) -> None:
    """Like `account`, but a store that was already over `max_size` loses only notes.

    Such a store was filled under a higher limit, and commands that merely look write notes too.
    """
    if not os.path.exists(store.ledger):
        collect(store, automatic=True)
    if files.length(store.ledger) * _UNIT <= max_size:
        account(store, added, max_size)
    else:
        _trim_notes(_notes(store), max_size * _SHARE_OF_NOTES)


def collect(
    store: Store,
    *,
    max_size: int | None = None,
    doomed: Callable[[RecordFile], bool] = lambda file: False,
    doomed_folder: Callable[[WorkFolder], bool] = lambda folder: False,
    keep: frozenset[str] = frozenset(),
    automatic: bool = False,
    dry_run: bool = False,
    progress: Callable[[float], None] | None = None,
) -> Removed:
    """Remove damaged and `doomed` records, then litter and old entries down to `max_size`.

    Working folders that are not in use go before any entry, since entries can fill them again.
    A blob goes with its last record. An `automatic` run spares what a writer may be about to use,
    and leaves room for the notes. Only files with the store's own names are removed, and links are
    never followed. This may run at any time: whoever loses a file to it sees a miss.
    """
    started, ledger_before = time.time(), files.length(store.ledger)
    candidates: list[_Candidate] = []
    steps, all_read = [], True
    for file in store.scan(progress):
        blobs = tuple(blob.name for blob in file.record.blobs) if file.record else ()
        goes = doomed(file) or (file.record is None and not file.unreadable)
        if file.record and file.record.kind == "step" and not goes:
            size = sum(blob.size for blob in file.record.blobs)
            steps.append((file.last_used, size, len(candidates)))
        candidates.append(_Candidate(not goes, True, file.last_used, file.path, file.size, blobs))
        all_read &= goes or not file.unreadable
    users = Counter(name for candidate in candidates for name in candidate.blobs)
    sizes, unclaimed = {}, []
    for shard in files.children(store.blobs, SHARD_NAME, folders=True):
        for path, status in files.statuses(shard.path, BLOB_NAME):
            if (name := os.path.basename(path)) in users:
                sizes[name] = status.st_size
            else:
                unclaimed.append((path, status))
    notes = _notes(store)
    staged = _size(files.statuses(store.staging, _ANY_NAME))
    total = sum(candidate.size for candidate in candidates) + sum(sizes.values())
    limit = math.inf if max_size is None else max_size
    for_notes = min(_size(notes), limit * _SHARE_OF_NOTES)
    remove = (lambda path: None) if dry_run else _remove

    room = limit - total - for_notes * automatic
    working, freed = _trim_folders(store, doomed_folder, room, limit, dry_run)
    total += working

    over = total + _size(unclaimed) + staged + _size(notes) > limit or max_size == 0
    # Blobs that no record seems to name may belong to a record that could not be read.
    grace = PUBLISHING_SECONDS * automatic if over else ABANDONED_SECONDS if all_read else math.inf
    entries = spared = 0
    for path, status in unclaimed:
        if status.st_mtime <= started - grace:
            remove(path)
            freed += status.st_size
        else:
            spared += status.st_size

    share = limit * _SHARE_OF_STEPS
    for _, size, index in sorted(steps, reverse=True):
        if (share := share - size) < 0:
            candidates[index] = candidates[index]._replace(within_share=False)

    for candidate in sorted(candidates):
        if candidate.wanted and total + for_notes * automatic <= limit:
            break
        if candidate.path in keep:
            continue
        remove(candidate.path)
        gained = candidate.size
        for name in candidate.blobs:
            users[name] -= 1
            if not users[name] and name in sizes:
                remove(f"{store.blobs}/{name[:2]}/{name}")
                gained += sizes[name]
        total, freed, entries = total - gained, freed + gained, entries + 1

    if not dry_run and os.path.isdir(store.base):
        total += _trim_notes(notes, for_notes if automatic else min(for_notes, limit - total))
        _sweep_staging(store, PUBLISHING_SECONDS if over else ABANDONED_SECONDS)
        for path, status in files.statuses(store.locks, LOCK_NAME):
            if started - status.st_mtime > _STALE_LOCK_SECONDS:
                files.discard(path)
        appended_meanwhile = max(files.length(store.ledger) - ledger_before, 0)
        files.set_length(store.ledger, (total + spared) // _UNIT + appended_meanwhile)
    return Removed(entries, freed)


def _trim_folders(
    store: Store, doomed: Callable[[WorkFolder], bool], room: float, limit: float, dry_run: bool
) -> tuple[int, int]:
    """Returns the bytes that the working folders still count for, and the bytes that went."""
    sizes = {folder: folder.measure() for folder in work_folders.folders(store)}
    kept, freed = sum(sizes.values()), 0
    for folder in list(sizes):
        goes = kept > room or folder.is_cleared() or doomed(folder)
        if goes and (not folder.in_use() if dry_run else folder.remove()):
            kept, freed = kept - sizes[folder], freed + sizes.pop(folder)
    share = min(limit * _SHARE_OF_BUSY_FOLDERS / kept, 1) if kept > max(room, 0) else 1
    if not dry_run:
        work_folders.sweep(store)
        for folder, size in sizes.items():
            folder.count_as(int(size * share))
    return int(kept * share), freed


def _remove(path: str) -> None:
    """Remove a record or blob, and the folders that it leaves empty."""
    with suppress(FileNotFoundError):
        os.unlink(path)
    with suppress(OSError):
        os.rmdir(folder := os.path.dirname(path))
        if path.endswith(".json") and len(os.path.basename(folder)) > 2:
            os.rmdir(os.path.dirname(folder))


def _notes(store: Store) -> list[tuple[str, os.stat_result]]:
    return sorted(files.statuses(store.local, NOTE_NAME), key=lambda note: -note[1].st_mtime)


def _trim_notes(newest_first: list[tuple[str, os.stat_result]], room: float) -> int:
    """Returns the size of the notes that stay."""
    kept = 0
    for path, status in newest_first:
        if kept + status.st_size > room or time.time() - status.st_mtime > _STALE_NOTE_SECONDS:
            files.discard(path)
        else:
            kept += status.st_size
    return kept


def _sweep_staging(store: Store, age: float) -> None:
    """A slow writer names its files `OWNER.*`, and keeps them by locking `OWNER.tmp`."""
    if not os.path.islink(store.staging):
        for path, status in files.statuses(store.staging, _ANY_NAME):
            owner = f"{store.staging}/{os.path.basename(path).partition('.')[0]}.tmp"
            if time.time() - status.st_mtime > age and not files.is_locked(owner):
                files.discard(path)


def _size(listed: Iterable[tuple[str, os.stat_result]]) -> int:
    return sum(status.st_size for _, status in listed)
