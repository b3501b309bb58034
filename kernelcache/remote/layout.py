"""The layout of a remote.

    v1/blobs/NAME                        named by content
    v1/records/REQUEST/KEY[-SIGNER].json an envelope; SIGNER keeps one writer's from replacing
                                         another's
    v1/index/REQUEST.json                a JSON list of those file names, newest first
    v1/prunes/ID                         see `prune_notices`

Two more kinds of object only speed up a hit or explain a miss, so they may be missing or stale:

    v1/summaries/REQUEST.json            for several variants: copies of their envelopes, and of
                                         their lists of inputs
    v1/samples/HASH.json                 one envelope for each kernel name, to explain a miss

Readers only get objects, so any web server will do for them. A writer puts the blobs, the record
and then the index. It needs no conditional put, which WebDAV lacks: see `write_index`.
"""

import json
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import TypeVar

from kernelcache.base.capacity import Capacity
from kernelcache.base.forks import KeyedLocks
from kernelcache.base.hashes import RequestId, digest
from kernelcache.base.threads import Scope, in_parallel
from kernelcache.remote import envelope
from kernelcache.remote.causes import Unreachable
from kernelcache.remote.envelope import Envelope
from kernelcache.remote.relay import Relay
from kernelcache.remote.signing import SecretKey
from kernelcache.store.disk import Store
from kernelcache.store.files import Damaged
from kernelcache.store.records import MAX_VARIANTS, Blob, Record

T = TypeVar("T")
U = TypeVar("U")

BLOBS, RECORDS = "v1/blobs", "v1/records"
RECORD_NAME = re.compile(r"[0-9a-f]{64}(-[0-9a-f]{16})?\.json")
TAG = "tag"
"""The backend of a record that holds a tag."""

_REQUESTS_AT_ONCE = 32
_MAX_INDEX_BYTES = 64 * 1024
_MAX_SUMMARY_BYTES = 1024**2
_INDEX_ATTEMPTS = 20
# Longer than another writer takes from reading an index to writing it, unless it is stopped.
_SETTLE_SECONDS = 0.5
# Older objects are put again, so that neither a prune nor the store's own expiry takes an entry
# that was just pushed. A record is cheap to put, and a blob is not.
_FRESH_RECORD_SECONDS, _FRESH_BLOB_SECONDS = 3600, 7 * 86400


def at_once(function: Callable[[T], U], items: Iterable[T]) -> list[U]:
    """Overlap the requests of many calls."""
    jobs = [partial(function, item) for item in items]
    return Scope(Capacity(_REQUESTS_AT_ONCE)).call(lambda: in_parallel(jobs))


class Remote:
    """Every method raises Unreachable, and Damaged for what is there but wrong."""

    def __init__(self, url: str, timeout: float) -> None:
        self.url = url
        self.transport = Relay(url, timeout)
        self._written: set[str] = set()
        self._writing = KeyedLocks()

    def variants(self, request: RequestId) -> list[str]:
        data = self.transport.read(_index_path(request), _MAX_INDEX_BYTES)
        with suppress(ValueError, TypeError, RecursionError):
            names = [] if data is None else json.loads(data)
            if isinstance(names, list) and all(map(RECORD_NAME.fullmatch, names)):
                return names[:MAX_VARIANTS]
        raise Damaged(f"the index of {request[:12]} is not a list of records")

    def envelope(self, request: RequestId, name: str) -> Envelope | None:
        """None for a record that has expired since it was indexed."""
        data = self.transport.read(record_path(request, name), envelope.MAX_ENVELOPE_BYTES)
        return None if data is None else _opened(data, request, name)

    def envelopes(
        self, request: RequestId, names: list[str] | None = None, *, summary: bool = True
    ) -> tuple[dict[str, Envelope | Damaged], dict[str, bytes]]:
        """A request's records by name, newest first; and some lists of inputs, by blob name."""
        names = self.variants(request) if names is None else names
        known, listings = self._summary(request) if summary and len(names) > 1 else ({}, {})

        def fetch(name: str) -> Envelope | Damaged | None:
            try:
                return self.envelope(request, name)
            except Damaged as error:
                return error

        lacking = [name for name in names if name not in known]
        found = {**known, **dict(zip(lacking, at_once(fetch, lacking), strict=True))}
        return {name: each for name in names if (each := found[name]) is not None}, listings

    def blob(self, blob: Blob) -> Iterator[bytes]:
        """At most `blob.size` bytes, which the caller must hash."""
        return self.transport.stream(f"{BLOBS}/{blob.name}", blob.size)

    def has(self, blob: Blob, newer_than: float = 0) -> bool:
        """Judged by its size alone."""
        stat = self.transport.stat(f"{BLOBS}/{blob.name}")
        return stat is not None and stat.size == blob.size and stat.modified >= newer_than

    def sample(self, kind: str, name: str) -> Record | None:
        """Some record of that name. Nothing vouches for it, so it is only good for messages."""
        data = self.transport.read(_sample_path(kind, name), envelope.MAX_ENVELOPE_BYTES)
        return None if data is None else envelope.unwrap(data).record

    def forget_sample(self, record: Record) -> None:
        with suppress(Damaged):
            for name in _sample_names(record):
                if (sample := self.sample(record.kind, name)) and sample.key == record.key:
                    self.transport.delete(_sample_path(record.kind, name))

    def holds(
        self, record: Record, key: SecretKey | None, *, refresh: bool = False, sources: bool = False
    ) -> bool:
        """Whether `put` would add nothing. With `refresh`, it also renews an old entry.

        A check without a `key` is content with anyone's signature.
        """
        name, now = record_name(record, key), time.time()
        try:
            names = self.variants(record.request)
            if not (key or refresh or name in names):
                name = next((other for other in names if other.startswith(record.key)), name)
            there = self.envelope(record.request, name) if name in names else None
        except Damaged:
            return False
        if there is None or (key and not there.signed_by(key.public)):
            return False
        if there.record.files != record.files and there.record.created < record.created:
            return False  # Ours has replaced it, as after a binary stopped loading.
        if sources and there.record.details.size < record.details.size:
            return False  # It went without its sources.
        has = partial(self.has, newer_than=now - _FRESH_BLOB_SECONDS if refresh else 0)
        if not all(at_once(has, there.record.blobs)):
            return False
        path = record_path(record.request, name)
        stat = self.transport.stat(path) if refresh else None
        if stat and stat.modified < now - _FRESH_RECORD_SECONDS:
            self.transport.write(path, there.data)
            self.write_index(record.request, name)
        return True

    def put(
        self, store: Store, record: Record, key: SecretKey | None, *, sources: bool = False
    ) -> None:
        """Replaces whatever is there, which is how a damaged remote is mended."""
        made: dict[Blob, bytes] = {}
        if not sources:
            record, details = envelope.without_sources(store, record)
            made[record.details] = details

        def put_blob(blob: Blob) -> None:
            if blob not in made:
                store.check_blob(blob)
            self._write_once(f"{BLOBS}/{blob.name}", made.get(blob) or Path(store.blob_path(blob)))

        def put_if_lost(blob: Blob) -> None:
            if not self.has(blob):  # A prune took it before our record was there to protect it.
                self._written.discard(f"{BLOBS}/{blob.name}")
                put_blob(blob)

        at_once(put_blob, record.blobs)
        name, data = record_name(record, key), envelope.wrap(record, key)
        self.transport.write(record_path(record.request, name), data)
        self.write_index(record.request, name)
        at_once(put_if_lost, record.blobs)
        if record.backend != TAG:
            with suppress(Unreachable):
                for known_as in _sample_names(record):
                    self._write_once(_sample_path(record.kind, known_as), data)

    def write_index(self, request: RequestId, name: str | None = None) -> None:
        """Write the index with `name` first, then look again, and repeat until it lacks no record.

        The last writer lists the folder after every record was put, so none is lost. Where the
        server cannot list, the index is read back instead, after a pause for other writers. One
        that stalls for longer can then hide another's record, until that is pushed again.
        """
        written: list[str] | None = None
        for _ in range(_INDEX_ATTEMPTS):
            if (listed := self.transport.listing(records_folder(request))) is None:
                time.sleep(_SETTLE_SECONDS if written else 0)
                try:
                    there = self.variants(request)
                except Damaged:
                    there = []
                others = [*there, *(written or ())]
            else:
                there, others = written or [], list(filter(RECORD_NAME.fullmatch, listed))
            wanted = list(dict.fromkeys(filter(None, [name, *others])))[:MAX_VARIANTS]
            if written is not None and set(wanted) == set(there):
                with suppress(Unreachable, Damaged):
                    self._write_summary(request, wanted, name)
                return
            if written := wanted:
                self.transport.write(_index_path(request), json.dumps(wanted).encode())
            else:
                self.transport.delete(_index_path(request))
        raise Unreachable("it does not keep what is written to it")

    def _write_once(self, path: str, content: bytes | Path) -> None:
        """Many entries share a blob, and GCS takes only one write a second to an object."""
        with self._writing.hold(path):
            if path not in self._written:
                self.transport.write(path, content)
                self._written.add(path)

    def _summary(self, request: RequestId) -> tuple[dict[str, Envelope], dict[str, bytes]]:
        with suppress(Damaged, ValueError, TypeError, KeyError, AttributeError, RecursionError):
            body = json.loads(self.transport.read(_summary_path(request), _MAX_SUMMARY_BYTES) or "")
            records = {n: _opened(text.encode(), request, n) for n, text in body["records"].items()}
            return records, {name: text.encode() for name, text in body["inputs"].items()}
        return {}, {}

    def _write_summary(self, request: RequestId, names: list[str], changed: str | None) -> None:
        if len(names) < 2:
            if changed is None:
                self.transport.delete(_summary_path(request))
            return
        found, listings = self.envelopes(request, names)
        if changed is not None and (latest := self.envelope(request, changed)):
            found[changed] = latest
        good = {name: each for name, each in found.items() if isinstance(each, Envelope)}
        body = {"records": {name: each.data.decode() for name, each in good.items()}, "inputs": {}}
        # Escaping can double a list's size.
        room = (_MAX_SUMMARY_BYTES - len(json.dumps(body))) // 2
        for group in ("user", "system"):
            for blob in dict.fromkeys(each.record.inputs.get(group) for each in good.values()):
                if blob is not None and blob.size + 100 <= room:
                    room -= blob.size + 100
                    with suppress(Damaged, ValueError):
                        data = listings.get(blob.name) or b"".join(blob.checked(self.blob(blob)))
                        body["inputs"][blob.name] = data.decode()
        if room >= 0:
            self.transport.write(_summary_path(request), json.dumps(body).encode())


def record_name(record: Record, key: SecretKey | None) -> str:
    signer = f"-{sha256(key.public.encode()).hexdigest()[:16]}" if key else ""
    return f"{record.key}{signer}.json"


def records_folder(request: RequestId) -> str:
    return f"{RECORDS}/{request}"


def record_path(request: RequestId, name: str) -> str:
    return f"{records_folder(request)}/{name}"


def _opened(data: bytes, request: RequestId, name: str) -> Envelope:
    try:
        opened = envelope.unwrap(data)
        if (opened.record.request, opened.record.key) != (request, name[:64]):
            raise Damaged("it describes another entry")
    except Damaged as error:
        raise Damaged(f"record {name[:12]}: {error}") from None
    return opened


def _index_path(request: RequestId) -> str:
    return f"v1/index/{request}.json"


def _summary_path(request: RequestId) -> str:
    return f"v1/summaries/{request}.json"


def _sample_names(record: Record) -> set[str]:
    """A graph's name ends with its arguments' shapes, which may be just what differs."""
    return {record.name, record.name.partition("(")[0]}


def _sample_path(kind: str, name: str) -> str:
    return f"v1/samples/{digest({kind: name})}.json"
