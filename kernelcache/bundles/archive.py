"""A bundle: entries as one gzip-compressed tar stream. Its members are plain files, in this order:

    kernelcache-bundle.json   {"format": 1, "entries": COUNT}, and "tag": NAME if it holds a tag
    records/KEY.json          an envelope for each entry, by key
    blobs/NAME                each blob that they name, once, by name

Records come first, so that signatures and sizes are settled before a byte is unpacked. No name in a
bundle is ever used as a path: a blob is staged under a random name and stored under its hash.
"""

import gzip
import io
import json
import os
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Literal, NamedTuple, Protocol

from kernelcache.errors import StoreError
from kernelcache.remote import envelope
from kernelcache.remote.signing import SecretKey
from kernelcache.settings import parse_tag
from kernelcache.store.disk import Store
from kernelcache.store.files import Damaged
from kernelcache.store.records import Blob, Record

FORMAT = 1
# Each entry costs an import under 3 KiB of memory, so this keeps it below 200 MB.
MAX_ENTRIES = 50_000

HEAD = "kernelcache-bundle.json"
END = bytes(2 * tarfile.BLOCKSIZE)

_MAX_HEAD_BYTES = 64 * 1024
_CHUNK = 1 << 18
# tar programs pad their output to a multiple of 10 KiB, or of a little more on request.
_MAX_PADDING = 1 << 20

Progress = Callable[[float], None]


class File(NamedTuple):
    name: str
    size: int
    chunks: Iterable[bytes]

    @classmethod
    def of(cls, name: str, data: bytes) -> "File":
        return cls(name, len(data), [data])

    def in_tar(self, kind: Literal[0, 1, 2] = tarfile.GNU_FORMAT) -> Iterator[bytes]:
        member = tarfile.TarInfo(self.name)
        member.size = self.size
        return chain([member.tobuf(kind)], self.chunks, [bytes(-self.size % tarfile.BLOCKSIZE)])


def pack(
    entries: Iterable[tuple[Store, Record]],
    key: SecretKey | None = None,
    progress: Progress | None = None,
    tag: str | None = None,
    *,
    sources: bool = True,
) -> Iterator[bytes]:
    """The same entries and key give the same bytes. Raises StoreError if an entry is damaged."""
    members = contents(entries, key, progress, tag, sources)
    return zipped(chain(chain.from_iterable(map(File.in_tar, members)), [END]))


def zipped(chunks: Iterable[bytes]) -> Iterator[bytes]:
    buffer = io.BytesIO()
    with gzip.GzipFile("", "wb", 6, buffer, mtime=0) as stream:
        for chunk in chunks:
            stream.write(chunk)
            yield buffer.getvalue()
            buffer.truncate(buffer.seek(0))
    yield buffer.getvalue()


def contents(
    entries: Iterable[tuple[Store, Record]],
    key: SecretKey | None,
    progress: Progress | None,
    tag: str | None,
    sources: bool,
) -> Iterator[File]:
    by_key = {record.key: (store, record) for store, record in entries}
    if len(by_key) > MAX_ENTRIES:
        raise StoreError(f"a bundle holds at most {MAX_ENTRIES:,} entries; export them in parts")
    head = json.dumps(
        {"format": FORMAT, "entries": len(by_key), **({"tag": tag} if tag else {})}
    ).encode()
    yield File.of(HEAD, head)
    owners: dict[Blob, tuple[Store, Record] | bytes] = {}
    for name, (store, record) in sorted(by_key.items()):
        if not sources:
            with _explaining_damage(store, record):
                record, details = envelope.without_sources(store, record)
            owners[record.details] = details
        owners |= {blob: (store, record) for blob in record.blobs if blob not in owners}
        yield File.of(f"records/{name}.json", envelope.wrap(record, key))
    total, done = sum(blob.size for blob in owners), 0
    for blob in sorted(owners):
        owner = owners[blob]
        chunks = [owner] if isinstance(owner, bytes) else exported(*owner, blob)
        yield File(f"blobs/{blob.name}", blob.size, chunks)
        done += blob.size
        if progress is not None:
            progress(done / max(total, 1))


def exported(store: Store, record: Record, blob: Blob) -> Iterator[bytes]:
    """One blob of an entry. Raises StoreError unless it is whole."""
    with _explaining_damage(store, record):
        yield from store.stream_blob(blob)


@contextmanager
def _explaining_damage(store: Store, record: Record) -> Iterator[None]:
    try:
        yield
    except Damaged as error:
        cause = f"is damaged: {error}; run `kernelcache verify --repair`"
        if not os.path.exists(store.record_path(record)):
            cause = "was evicted during the export; raise max_size (KERNELCACHE_MAX_SIZE)"
        message = f"{record.name} ({record.key[:12]}) {cause}, and warm the cache again"
        raise StoreError(message) from None


class Readable(Protocol):
    def read(self, size: int = ..., /) -> bytes: ...


def is_bundle(source: Readable) -> bool:
    """Judged by its start, so one that is damaged further on is a bundle too."""
    with suppress(Damaged), unzipped(source) as stream:
        return Members(stream).small(HEAD, _MAX_HEAD_BYTES)[0] == HEAD
    return False


def unzipped(source: Readable) -> gzip.GzipFile:
    stream: gzip.GzipFile = gzip.GzipFile(fileobj=source, mode="rb")  # type: ignore[call-overload]  # No seeks.
    return stream


class Members:
    """A tar stream of plain files. `tarfile.open` would read an extended header of any size."""

    def __init__(self, stream: gzip.GzipFile) -> None:
        self._stream = stream

    def head(self) -> tuple[int, str | None]:
        """The number of entries, and the tag."""
        try:
            fields = json.loads(self.small(HEAD, _MAX_HEAD_BYTES)[1])
            version, count = fields["format"], fields.get("entries")
            tag = parse_tag(fields["tag"]) if version == FORMAT and "tag" in fields else None
        except (Damaged, ValueError, KeyError, TypeError, RecursionError) as error:
            raise Damaged(f"it does not begin like a kernelcache bundle ({error})") from None
        if version != FORMAT:
            raise StoreError(
                f"it has format {version!r}, and this release reads format {FORMAT}; "
                "upgrade kernelcache"
            )
        if not isinstance(count, int) or not 0 <= count <= MAX_ENTRIES:
            raise Damaged(f"it claims {count!r} entries, and the limit is {MAX_ENTRIES:,}")
        return count, tag

    def small(self, prefix: str, limit: int) -> tuple[str, bytes]:
        member = self._next(prefix)
        if member.size > limit:
            raise Damaged(f"the member {member.name!r} is over its limit of {limit:,} bytes")
        return member.name, b"".join(self._content(member.size))

    def take(self, name: str, size: int) -> Iterator[bytes]:
        member = self._next(name)
        if (member.name, member.size) != (name, size):
            raise Damaged(f"the member {member.name!r} is not what its record describes")
        return self._content(size)

    def finish(self) -> None:
        """Reading to the very end is what makes gzip compare its checksum."""
        rest = self.read(_MAX_PADDING + 1)
        if len(rest) > _MAX_PADDING or rest.strip(b"\0"):
            name = rest[:100].partition(b"\0")[0].decode(errors="replace")
            raise Damaged(f"it ends with something that no record names: {name!r}")

    def header(self) -> tarfile.TarInfo:
        return tarfile.TarInfo.frombuf(self.read(tarfile.BLOCKSIZE), "utf-8", "replace")

    def _next(self, prefix: str) -> tarfile.TarInfo:
        try:
            member = self.header()
        except tarfile.HeaderError as error:
            raise Damaged(f"{prefix[:24]} is missing: {error}") from None
        if member.type != tarfile.REGTYPE or member.size < 0:
            raise Damaged(f"the member {member.name!r} is a link, or otherwise not a plain file")
        if not member.name.startswith(prefix):
            raise Damaged(f"the member {member.name!r} stands where {prefix[:24]} belongs")
        return member

    def _content(self, size: int) -> Iterator[bytes]:
        left = size
        while left:
            if not (chunk := self.read(min(left, _CHUNK))):
                raise Damaged("it is cut short")
            left -= len(chunk)
            yield chunk
        self.read(-size % tarfile.BLOCKSIZE)

    def read(self, size: int) -> bytes:
        try:
            return self._stream.read(size)
        except EOFError:
            raise Damaged("it is cut short") from None
        except (OSError, zlib.error) as error:
            raise Damaged(f"it cannot be read: {error}") from None
