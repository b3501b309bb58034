"""Keeping a store under its size limit.

The *length* of the file `usage` is a running estimate of the store's size, one byte per KiB.
Publishers append to it, which needs no lock and no scan. Only when the estimate passes the limit
does one of them scan, evict down to a low-water mark, and write the true size back.
"""

import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from kernelcache.store import files
from kernelcache.store.disk import SHARD_NAME, RecordFile, Store
from kernelcache.store.locks import LOCK_NAME
from kernelcache.store.notes import NOTE_NAME
from kernelcache.store.records import BLOB_NAME

_ANY_NAME = re.compile(".+")
_UNIT = 1024
# A tenth of the limit is written between two scans, which spreads their cost thin.
_LOW_WATER = 0.9
# A publisher renames its files within seconds. Anything unclaimed for this long is abandoned.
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
    last_used: float
    path: str
    size: int
    blobs: tuple[str, ...]
    doomed: bool


def account(store: Store, added: int, max_size: int, keep: Iterable[str] = ()) -> None:
    """Note that `added` bytes were published, and evict if need be; never a record in `keep`."""
    _sweep_staging(store, time.time())
    ledger = f"{store.base}/usage"
    known = os.path.exists(ledger)
    if known and files.append(ledger, bytes(-(-added // _UNIT))) * _UNIT <= max_size:
        return
    budget = int(max_size * _LOW_WATER)
    collect(store, max_size=max(budget - _overhead(store), budget // 2), keep=frozenset(keep))


def collect(
    store: Store,
    *,
    max_size: int | None = None,
    doomed: Callable[[RecordFile], bool] = lambda file: False,
    keep: frozenset[str] = frozenset(),
    grace: float = ABANDONED_SECONDS,
    dry_run: bool = False,
    progress: Callable[[float], None] | None = None,
    clock: Callable[[], float] = time.time,
) -> Removed:
    """Remove damaged and `doomed` records, then the least recently used, down to `max_size`.

    A blob goes with its last record; one that no record names goes after `grace` seconds. Only
    files with the store's own names are removed, and links are never followed. This may run at any
    time: whoever loses a file to it sees a miss.
    """
    ledger = f"{store.base}/usage"
    ledger_before = _length(ledger)
    candidates = sorted(
        _Candidate(
            file.last_used,
            file.path,
            file.size,
            tuple(blob.name for blob in file.record.blobs) if file.record else (),
            file.record is None or doomed(file),
        )
        for file in store.scan(progress)
    )
    users = Counter(name for candidate in candidates for name in candidate.blobs)
    total = sum(candidate.size for candidate in candidates)
    freed = entries = unclaimed = 0
    remove = (lambda path: None) if dry_run else _remove

    sizes: dict[str, int] = {}
    cutoff = clock() - grace
    for shard in files.children(store.blobs, SHARD_NAME, folders=True):
        for path, status in files.statuses(shard.path, BLOB_NAME):
            if (name := os.path.basename(path)) in users:
                sizes[name] = status.st_size
                total += status.st_size
            elif status.st_mtime <= cutoff:
                remove(path)
                freed += status.st_size
            else:
                unclaimed += status.st_size

    for candidate in sorted(candidates, key=lambda candidate: not candidate.doomed):
        if not candidate.doomed and (max_size is None or total <= max_size):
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
        _sweep_litter(store, clock())
        appended_meanwhile = max(_length(ledger) - ledger_before, 0)
        _set_length(ledger, (total + unclaimed + _overhead(store)) // _UNIT + appended_meanwhile)
    return Removed(entries, freed)


def _remove(path: str) -> None:
    """Remove a record or blob, and the folders that it leaves empty."""
    with suppress(FileNotFoundError):
        os.unlink(path)
    with suppress(OSError):
        os.rmdir(folder := os.path.dirname(path))
        if path.endswith(".json") and len(os.path.basename(folder)) > 2:
            os.rmdir(os.path.dirname(folder))


def _sweep_staging(store: Store, now: float) -> None:
    if not os.path.islink(store.staging):
        for path, status in files.statuses(store.staging, _ANY_NAME):
            if now - status.st_mtime > ABANDONED_SECONDS:
                files.discard(path)


def _sweep_litter(store: Store, now: float) -> None:
    _sweep_staging(store, now)
    for folder, name, age in (
        (store.locks, LOCK_NAME, _STALE_LOCK_SECONDS),
        (store.local, NOTE_NAME, _STALE_NOTE_SECONDS),
    ):
        for path, status in files.statuses(folder, name):
            if now - status.st_mtime > age:
                files.discard(path)


def _overhead(store: Store) -> int:
    return sum(status.st_size for _, status in files.statuses(store.local, NOTE_NAME))


def _length(path: str) -> int:
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        return 0


def _set_length(path: str, length: int) -> None:
    with suppress(OSError):  # Pruning is how a full disk is mended, so it must work on one.
        files.append(path, b"")
        os.truncate(path, length)
