"""Listing and pruning a remote, which needs a server that can list and delete.

A prune removes records, then rewrites their indexes, and removes blobs last. So a reader meets at
worst a miss. A writer puts its blobs anew and checks them afterwards, and a prune spares a blob
that is newer than the records that it removes.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

from kernelcache.base.hashes import RequestId
from kernelcache.remote import layout
from kernelcache.remote.layout import Remote, at_once
from kernelcache.remote.transport import Stat, Unreachable
from kernelcache.store.disk import REQUEST_NAME
from kernelcache.store.eviction import ABANDONED_SECONDS, Removed
from kernelcache.store.files import Damaged
from kernelcache.store.records import BLOB_NAME, Record


class RemoteFile(NamedTuple):
    request: RequestId
    name: str
    stat: Stat
    record: Record | None
    """None if it is damaged."""


def scan(remote: Remote) -> list[RemoteFile]:
    """Every record, the most recently pushed first."""

    def read(request: RequestId) -> list[RemoteFile]:
        found = []
        for name, stat in _list(remote, layout.records_folder(request)).items():
            if layout.RECORD_NAME.fullmatch(name):
                try:
                    if opened := remote.envelope(request, name):
                        found.append(RemoteFile(request, name, stat, opened.record))
                except Damaged:
                    found.append(RemoteFile(request, name, stat, None))
        return found

    folders = (name.rstrip("/") for name in _list(remote, layout.RECORDS))
    requests = [RequestId(name) for name in folders if REQUEST_NAME.fullmatch(name)]
    files = [file for listed in at_once(read, requests) for file in listed]
    return sorted(files, key=lambda file: -file.stat.modified)


def prune(
    remote: Remote, doomed: Callable[[RemoteFile], bool], max_size: float, dry_run: bool
) -> Removed:
    """Remove damaged and `doomed` records, then those pushed longest ago, down to `max_size`."""
    gone: list[RemoteFile] = []
    used: set[str] = set()
    size = 0
    for file in scan(remote):
        if file.record is not None and not doomed(file):
            size += file.stat.size + sum(b.size for b in file.record.blobs if b.name not in used)
            if size <= max_size:
                used.update(blob.name for blob in file.record.blobs)
                continue
        gone.append(file)
    transport = remote.transport
    if not dry_run:
        at_once(lambda file: transport.delete(layout.record_path(file.request, file.name)), gone)
        at_once(remote.write_index, {file.request for file in gone})
        at_once(remote.forget_sample, [file.record for file in gone if file.record])
        # Another look finds the records that writers have added meanwhile.
        used = {blob.name for file in scan(remote) if file.record for blob in file.record.blobs}

    # For each blob of a removed record: when the newest such record was pushed.
    written_by: dict[str, float] = {}
    for file in reversed(gone):
        written_by |= {
            b.name: file.stat.modified for b in (file.record.blobs if file.record else ())
        }

    abandoned = time.time() - ABANDONED_SECONDS

    def remove(name: str) -> int:
        stat = transport.stat(path := f"{layout.BLOBS}/{name}")
        if stat is None or stat.modified > max(written_by.get(name, 0), abandoned):
            return 0
        if not dry_run:
            transport.delete(path)
        return stat.size

    unused = [n for n in _list(remote, layout.BLOBS) if BLOB_NAME.fullmatch(n) and n not in used]
    entries = sum(not (file.record and file.record.backend == layout.TAG) for file in gone)
    return Removed(entries, sum(at_once(remove, unused)) + sum(file.stat.size for file in gone))


def _list(remote: Remote, folder: str) -> dict[str, Stat]:
    if (listed := remote.transport.listing(folder)) is None:
        raise Unreachable("it does not list its objects; allow listing, or PROPFIND for WebDAV")
    return listed
