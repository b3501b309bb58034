"""Listing and pruning a remote, which needs a server that can list and delete.

A prune removes records, then rewrites their indexes, and removes blobs last. So a reader meets at
worst a miss. A writer puts its blobs anew and checks them afterwards, and a prune spares a blob
that is newer than the records that it removes. See also `prune_notices`.
"""

import logging
import os
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from kernelcache.base.hashes import RequestId
from kernelcache.base.quantities import format_size
from kernelcache.errors import StoreError
from kernelcache.remote import layout, prune_notices, tags
from kernelcache.remote.causes import Unreachable
from kernelcache.remote.layout import Remote, at_once
from kernelcache.remote.transport import Stat
from kernelcache.store.disk import REQUEST_NAME
from kernelcache.store.eviction import ABANDONED_SECONDS, Removed
from kernelcache.store.files import Damaged
from kernelcache.store.records import BLOB_NAME, Record

log = logging.getLogger("kernelcache")


class RemoteFile(NamedTuple):
    request: RequestId
    name: str
    stat: Stat
    record: Record | None
    """None if it is damaged."""

    @property
    def tag(self) -> str | None:
        """Its name, if it is a variant of a tag."""
        return self.record.name if self.record and self.record.backend == layout.TAG else None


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


def tagged(remote: Remote, files: Iterable[RemoteFile]) -> dict[str, tags.Members]:
    """For each tag among `files`: its entries, and the variants that list them.

    Each signer's variants count by themselves, since a reader may trust only that signer.
    """
    by_signer: dict[tuple[str, str], list[Record]] = {}
    for file in files:
        if file.tag and file.record:
            by_signer.setdefault((file.tag, file.name[64:]), []).append(file.record)
    found: dict[str, tags.Members] = {tag: set() for tag, _ in by_signer}
    for (tag, ending), records in by_signer.items():
        for record in tags.latest(records):
            found[tag].add((record.request, record.key + ending))
            with suppress(Damaged):
                found[tag] |= tags.members(remote, [record])
    return found


def prune(
    remote: Remote, tag: str | None, pushed_by: float, max_size: float, dry_run: bool
) -> Removed:
    """Remove what is damaged or was last pushed before `pushed_by`, then the oldest, down to
    `max_size`. What a tag lists stays, but for `tag`; if that is given, the age is only for it.
    """
    dry_run = dry_run or not _list(remote, "v1")  # A notice would create a misspelt remote.
    with nullcontext() if dry_run else prune_notices.announced(remote) as delete:
        files = scan(remote)
        by_tag = tagged(remote, files)
        if tag is not None and tag not in by_tag:
            raise StoreError(f"the remote has no tag {tag}; see `kernelcache tags --remote`")
        own = by_tag.pop(tag) if tag else set()
        spared = set().union(*by_tag.values())

        gone: list[RemoteFile] = []
        used: set[str] = set()
        size = left = 0
        for file in sorted(files, key=lambda file: (file.request, file.name) not in spared):
            stays = (file.request, file.name) in spared
            aged = tag in (None, file.tag) or (file.request, file.name) in own
            if file.record and (stays or not aged or file.stat.modified >= pushed_by):
                size += file.stat.size
                size += sum(blob.size for blob in file.record.blobs if blob.name not in used)
                if stays or size <= max_size:
                    used.update(blob.name for blob in file.record.blobs)
                    left = size
                    continue
            gone.append(file)
        if left > max_size:
            log.warning(
                "the remote's tags list %s, which stays; `prune --remote --tag NAME` removes a tag",
                format_size(left),
            )
        return _remove(remote, gone, used, delete)


def _remove(
    remote: Remote, gone: list[RemoteFile], used: set[str], delete: Callable[[str], None] | None
) -> Removed:
    """Remove these records, and the blobs besides `used`. Without `delete`, only count them."""
    if delete:
        at_once(delete, [layout.record_path(file.request, file.name) for file in gone])
        at_once(remote.write_index, {file.request for file in gone})
        at_once(remote.forget_sample, [file.record for file in gone if file.record])
        _remove_empty_folders(remote)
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
        stat = remote.transport.stat(path := f"{layout.BLOBS}/{name}")
        if stat is None or stat.modified > max(written_by.get(name, 0), abandoned):
            return 0
        if delete:
            delete(path)
        return stat.size

    unused = [n for n in _list(remote, layout.BLOBS) if BLOB_NAME.fullmatch(n) and n not in used]
    entries = sum(file.tag is None for file in gone)
    return Removed(entries, sum(at_once(remove, unused)) + sum(file.stat.size for file in gone))


def _remove_empty_folders(remote: Remote) -> None:
    """Buckets have none, and WebDAV would delete a folder that a writer has just filled."""
    if remote.url.startswith("file://"):
        for folder in Path(unquote(remote.url.removeprefix("file://")), layout.RECORDS).glob("*"):
            with suppress(OSError):
                os.rmdir(folder)


def _list(remote: Remote, folder: str) -> dict[str, Stat]:
    if (listed := remote.transport.listing(folder)) is None:
        raise Unreachable("it does not list its objects; allow listing, or PROPFIND for WebDAV")
    return listed
