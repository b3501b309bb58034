"""Taking a bundle's stream, from an import or from a worker, into the root."""

import fcntl
import os
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import IO, NamedTuple

from kernelcache.base.quantities import format_size
from kernelcache.bundles.archive import Members, Readable, unzipped
from kernelcache.errors import StoreError
from kernelcache.manager import KernelCache
from kernelcache.remote import envelope
from kernelcache.remote.trust import HoldsPickles, Refused, TrustPolicy
from kernelcache.store import eviction, files, tags
from kernelcache.store.disk import Store
from kernelcache.store.files import Damaged
from kernelcache.store.records import Blob, Record


class _Evicted(Exception):
    """Another process removed entries that had just been imported."""


class Arrival(NamedTuple):
    record: Record
    action: str
    """`added`, `present` (the store had it, and keeps its own) or `skipped`."""
    note: str = ""


def merge_into(
    cache: KernelCache,
    source: Readable,
    policy: TrustPolicy,
    name: str,
    report: Callable[[Arrival], None],
    reader: type[Members] = Members,
) -> None:
    """Add a bundle's entries to the root, once all of it has been read and found good."""
    builds = cache.builds
    if objection := builds.tiers.distrust(builds.store):
        raise StoreError(f"cannot import {name}: {objection}")
    builds.flush()
    try:
        _merge(source, builds.store, policy, cache.settings.max_size, report, reader)
    except Damaged as error:
        raise StoreError(
            f"{name} is damaged: {error}; nothing was imported, so copy or export it again"
        ) from None
    except _Evicted as error:
        raise StoreError(
            f"{name}: {error}; import it again, or raise max_size (KERNELCACHE_MAX_SIZE)"
        ) from None
    except (Refused, StoreError) as error:
        raise StoreError(f"nothing was imported from {name}: {error}") from None
    except OSError as error:
        raise StoreError(builds.store.unwritable(error)) from None


def _merge(
    source: Readable,
    store: Store,
    policy: TrustPolicy,
    max_size: int,
    report: Callable[[Arrival], None],
    reader: type[Members],
) -> None:
    """Raises Damaged, Refused or StoreError for the bundle; OSError or _Evicted for the store."""
    store.prepare()
    with ExitStack() as cleanup:
        members = reader(cleanup.enter_context(unzipped(source)))
        count, tag = members.head()
        # Parsed records would outgrow the bundle's other costs, so they wait in a file.
        name = cleanup.enter_context(files.staged(store.staging, [], durable=False))
        waiting = cleanup.enter_context(open(name, "r+b"))
        with suppress(OSError):  # While it is locked, no eviction takes the blobs staged below.
            fcntl.flock(waiting, fcntl.LOCK_EX)
        needed, size = _read_records(members, count, policy, max_size, waiting)
        staged: dict[Blob, str] = {}
        cleanup.callback(lambda: list(map(files.discard, staged.values())))
        for blob in sorted(needed):
            chunks = blob.checked(members.take(f"blobs/{blob.name}", blob.size))
            if needed[blob]:  # Even one that the store has, since an eviction may yet take it.
                with files.staged(store.staging, chunks) as path:
                    staged[blob] = f"{name}.{len(staged)}"
                    os.replace(path, staged[blob])
            else:
                deque(chunks, 0)
        members.finish()

        waiting.seek(0)
        kept, listed = [], set()
        for line in waiting:
            note, _, data = line.rstrip(b"\n").partition(b"\t")
            record = Record.decode(data)
            listed.add(tags.Member.of(record))
            if note:
                report(Arrival(record, "skipped", note.decode()))
                continue
            kept.append(path := store.record_path(record))
            store.touch(path)
            if not (present := _holds(store, path)) or _gains_signers(store, record):
                for blob in record.blobs:
                    if not store.claim_blob(blob) and os.path.exists(staged[blob]):
                        os.utime(staged[blob])
                        files.move_into_place(staged[blob], store.blob_path(blob))
                store.put_record(_with_earlier_signers(store, record))
            report(Arrival(record, "present" if present else "added"))
    if tag is not None:
        tags.add(store, tag, listed)
    eviction.account(store, size, max_size, keep=kept)
    if lost := sum(not _holds(store, path, _exists_in(store)) for path in kept):
        raise _Evicted(f"{lost:,} of its {len(kept):,} entries were evicted while it was imported")


def _read_records(
    members: Members, count: int, policy: TrustPolicy, max_size: int, waiting: IO[bytes]
) -> tuple[dict[Blob, bool], int]:
    """Each blob that must follow, and whether it is wanted; and the unpacked size of it all."""
    needed: dict[Blob, bool] = {}
    size, previous = 0, ""
    for _ in range(count):
        name, data = members.small("records/", envelope.MAX_ENVELOPE_BYTES)
        try:
            opened = envelope.unwrap(data)
        except Damaged as error:
            raise Damaged(f"{name[:20]!r}: {error}") from None
        record, note = opened.record, ""
        if name != f"records/{record.key}.json" or record.key <= previous:
            raise Damaged(f"the member {name!r} is out of place")
        previous = record.key
        try:
            record = policy.admit(opened)
        except HoldsPickles as error:
            note = str(error)
        except Refused as error:
            raise Refused(f"{record.name} ({record.key[:12]}): {error}") from None
        size += len(data) + sum(blob.size for blob in record.blobs if blob not in needed)
        if size > max_size:
            raise StoreError(
                f"it unpacks to more than the cache's limit of {format_size(max_size)}; "
                "raise max_size (KERNELCACHE_MAX_SIZE), or export less"
            )
        for blob in record.blobs:
            needed[blob] = needed.get(blob, False) or not note
        waiting.write(b"%b\t%b\n" % (note.encode(), record.encode()))
    return needed, size


def _gains_signers(store: Store, arrival: Record) -> bool:
    """Whether the store's own copy arrived too, under other keys, which may cease to be trusted."""
    own = store.find(arrival.request, arrival.key)
    return bool(own and own.signers is not None and {*(arrival.signers or ())} - {*own.signers})


def _with_earlier_signers(store: Store, arrival: Record) -> Record:
    own = store.find(arrival.request, arrival.key)
    if own and arrival.signers and (own.files, own.metadata) == (arrival.files, arrival.metadata):
        return replace(arrival, signers=sorted({*arrival.signers, *(own.signers or ())}))
    return arrival


def _holds(store: Store, path: str, has: Callable[[Blob], bool] | None = None) -> bool:
    """Two builds under one key can differ in their bytes, so this asks for any whole one."""
    own = store.read(path)
    return bool(own and own.record and all(map(has or store.has_blob, own.record.blobs)))


def _exists_in(store: Store) -> Callable[[Blob], bool]:
    return lambda blob: os.path.exists(store.blob_path(blob))
