"""One cache root on disk.

    ROOT/CACHEDIR.TAG
    ROOT/v1/records/RE/REQUEST/KEY.json   one file per variant; its mtime is the last use
    ROOT/v1/blobs/SH/SHA256.suffix        named by content, never modified
    ROOT/v1/usage                         see `eviction`
    ROOT/v1/tags/NAME.tag                 see `tags`
    ROOT/v1/work/                         see `work_folders`
    ROOT/v1/tmp/ locks/ local/            staging, lock files, disposable notes

Every file appears by rename, blobs before the record that names them, and none is rewritten. So
readers take no lock, two writers cannot lose each other's variant, and a crash leaves only litter.
"""

import errno
import os
import re
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from hashlib import sha256
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from kernelcache.base.forks import cached_property
from kernelcache.base.hashes import Key, RequestId
from kernelcache.base.host import is_noexec, mount_of
from kernelcache.base.stamps import hash_file, stamp
from kernelcache.errors import StoreError
from kernelcache.store import access, files
from kernelcache.store.files import Damaged
from kernelcache.store.records import MAX_RECORD_BYTES, MAX_VARIANTS, SUFFIX, Blob, Record

FORMAT = "v1"
PUBLISHING_SECONDS = 60
"""A writer takes less than this from storing a blob to storing the record that names it."""
SHARD_NAME = re.compile(r"[0-9a-f]{2}")
REQUEST_NAME = re.compile(r"[0-9a-f]{64}")
RECORD_NAME = re.compile(r"[0-9a-f]{64}\.json")
NOTE_NAME = re.compile(r"[a-z]+-[0-9a-f]{32}\.json")

# Hashing this much costs about as much as reading the stamp that would excuse it.
_ALWAYS_HASHED_BYTES = 128 * 1024
_NOT_A_FILE = (None, errno.EISDIR, errno.ELOOP)
# The signature is fixed by https://bford.info/cachedir/
_TAG = b"Signature: 8a477f597d28d172789f06886806bc55\n# A kernelcache store; safe to delete.\n"


class RecordFile(NamedTuple):
    path: str
    size: int
    last_used: float
    record: Record | None
    problem: str = ""
    """Why `record` is None."""
    unreadable: bool = False
    """Set if reading failed, as for want of permission. The record itself may be good."""


class Store:
    """Reading creates nothing. Writing methods raise OSError, and need `prepare` first."""

    def __init__(self, root: str | os.PathLike[str], reached_by: str = "") -> None:
        """`reached_by` is a path to the root that nobody else can redirect; see `shared_roots`."""
        self.root = os.fspath(root)
        self.top = reached_by or self.root
        self.base = os.path.join(self.top, FORMAT)
        self.records, self.blobs, self.staging, self.locks, self.local = (
            f"{self.base}/{name}" for name in ("records", "blobs", "tmp", "locks", "local")
        )
        self._blobs_folder = Path(self.blobs)
        self.ledger, self.tags, self.work = (f"{self.base}/{n}" for n in ("usage", "tags", "work"))
        self._private = self._trusts_group = False

    def set_access(self, *, private: bool, trusts_group: bool) -> None:
        """For the root that a cache writes to. It applies to what is there already, too.

        A `private` root is closed to other users. With `trusts_group`, a root that its group may
        write to stays so throughout, whatever the umask.
        """
        self._private, self._trusts_group = private and not trusts_group, trusts_group
        if self._private:
            access.close_to_others(self.top, self.base)
        elif trusts_group:
            access.open_to_group(self.top, self.base, self.work)

    def distrust(self) -> str | None:
        """Why someone else could have planted a binary here, if they could."""
        for folder in (self.top, self.base, self.records, self.blobs, self.local):
            try:
                status = os.stat(folder)
            except OSError:
                continue
            if status.st_mode & stat.S_IWOTH:
                return f"{folder} is world-writable"
            if status.st_uid not in (0, os.geteuid()):
                return f"{folder} belongs to another user (uid {status.st_uid})"
        return None

    def absence(self) -> str | None:
        """Why this is no cache root, if it is none."""
        if os.path.isdir(self.base):
            return None
        return f"{self.root} {'holds no cache' if os.path.isdir(self.root) else 'does not exist'}"

    @cached_property
    def noexec(self) -> bool:
        """Ask only once the store exists."""
        return is_noexec(self.top)

    def noexec_advice(self) -> str:
        return (
            f"{mount_of(self.root)} is mounted noexec, and no other folder allows code; "
            "set KERNELCACHE_DIR or TMPDIR to a writable folder that does"
        )

    def unwritable(self, error: OSError) -> str:
        return (
            f"cannot write to {self.root} ({error.strerror}); "
            "set root (KERNELCACHE_DIR) to a writable folder with free space"
        )

    def prepare(self) -> None:
        if not os.path.isdir(self.base):
            mode = 0o700 if self._private else files.FOLDER_MODE
            files.make_folders(self.top, mode, inherit=False)
            files.make_folders(self.base, inherit=False)
            self.set_access(private=self._private, trusts_group=self._trusts_group)
            # The tag makes backup tools skip a folder, so it stays off one with other files in it.
            shared = set(os.listdir(self.top)) - {FORMAT, "CACHEDIR.TAG"}
            files.make_folders(self.staging)
            tag = f"{self.base if shared else self.top}/CACHEDIR.TAG"
            files.write_atomically(tag, [_TAG], self.staging)
        for folder in (self.staging, self.locks, self.local):
            files.make_folders(folder)

    def blob_path(self, blob: Blob) -> str:
        return f"{self.blobs}/{blob.name[:2]}/{blob.name}"

    def path_for_loading(self, blob: Blob) -> Path:
        """The blob's path in a form that also holds in this process's children."""
        if self.top == self.root:
            return self._blobs_folder.joinpath(blob.name[:2], blob.name)
        return Path(self.blob_path(blob).replace("self", os.readlink("/proc/self"), 1))

    def read_blob(self, blob: Blob) -> bytes:
        try:
            data = files.read(self.blob_path(blob), blob.size)
        except OSError as error:
            raise blob.unreadable(error) from None
        blob.check(sha256(data).hexdigest(), len(data))
        return data

    def stream_blob(self, blob: Blob) -> Iterator[bytes]:
        """Raises Damaged, at the latest after the last chunk."""
        try:
            yield from blob.checked(files.chunks_of(self.blob_path(blob)))
        except OSError as error:
            raise blob.unreadable(error) from None

    def check_blob(self, blob: Blob, digest_of: Callable[[str], str] = hash_file) -> None:
        """Raise Damaged unless the blob is whole. `digest_of` may answer from a stamp."""
        if blob.size <= _ALWAYS_HASHED_BYTES:
            self.read_blob(blob)
            return
        try:
            size = os.stat(path := self.blob_path(blob)).st_size
            blob.check(digest_of(path) if size == blob.size else "", size)
        except OSError as error:
            raise blob.unreadable(error) from None

    def put_bytes(self, data: bytes, suffix: str) -> Blob:
        blob = Blob(sha256(data).hexdigest() + suffix, len(data))
        return blob if self.claim_blob(blob) else self.put_chunks([data], suffix)

    def put_chunks(self, chunks: Iterable[bytes], suffix: str) -> Blob:
        hasher = sha256()

        def hashed() -> Iterator[bytes]:
            for chunk in chunks:
                hasher.update(chunk)
                yield chunk

        with files.staged(self.staging, hashed()) as path:
            name = hasher.hexdigest() + (suffix if SUFFIX.fullmatch(suffix) else "")
            blob = Blob(name, os.stat(path).st_size)
            if not self.claim_blob(blob):
                files.move_into_place(path, self.blob_path(blob))
        return blob

    def claim_blob(self, blob: Blob) -> bool:
        """Whether the blob is there and whole. If so, it is kept as if it had just been written."""
        with suppress(OSError):
            if time.time() - os.stat(self.blob_path(blob)).st_mtime > PUBLISHING_SECONDS / 2:
                os.utime(self.blob_path(blob))
        return self.has_blob(blob)

    def has_blob(self, blob: Blob) -> bool:
        try:
            self.check_blob(blob)
        except Damaged:
            return False
        return True

    def record_path(self, record: Record) -> str:
        return f"{self._request_folder(record.request)}/{record.key}.json"

    def find(self, request: RequestId, key: Key) -> Record | None:
        file = self.read(f"{self._request_folder(request)}/{key}.json")
        return file.record if file else None

    def variants(self, request: RequestId) -> list[RecordFile]:
        """The records of one request, most recently used first."""
        folder = self._request_folder(request)
        try:
            names = os.listdir(folder)
        except OSError:  # Absent, or as good as: the caller builds, and the store then says why.
            return []
        found = [self.read(f"{folder}/{name}") for name in names if RECORD_NAME.fullmatch(name)]
        return sorted(filter(None, found), key=attrgetter("last_used"), reverse=True)

    def scan(self, progress: Callable[[float], None] | None = None) -> Iterator[RecordFile]:
        """Every record, damaged ones included. `progress` gets the fraction done."""
        shards = files.children(self.records, SHARD_NAME, folders=True)
        for done, shard in enumerate(shards, 1):
            for folder in files.children(shard.path, REQUEST_NAME, folders=True):
                yield from self.variants(RequestId(folder.name))
            if progress is not None:
                progress(done / len(shards))

    def put_record(self, record: Record) -> int:
        """Make an entry visible. Returns the size of its record."""
        data = record.encode()
        if len(data) > MAX_RECORD_BYTES:
            raise StoreError(
                f"the record of {record.name} has {len(data):,} bytes, over the limit of "
                f"{MAX_RECORD_BYTES:,}; store large data as an extra file, not as metadata"
            )
        path = self.record_path(record)
        replaced = self.read(path)
        files.write_atomically(path, [data], self.staging, durable=True)
        self.touch(path)
        if replaced:
            self._abandon_blobs(replaced, record)
        others = [file for file in self.variants(record.request) if file.path != path]
        for index, other in enumerate(others, 1):
            if (other.record is None and not other.unreadable) or index >= MAX_VARIANTS:
                self.discard(other, record)
        return len(data)

    def discard(self, file: RecordFile, successor: Record) -> None:
        """Remove a record that `successor` takes the place of."""
        files.discard(file.path)
        self._abandon_blobs(file, successor)

    def _abandon_blobs(self, old: RecordFile, successor: Record) -> None:
        """Backdate them, so that the next eviction takes those that no other record names.

        A damaged one goes at once. A build that is not repeatable would never replace it.
        """
        for blob in set(old.record.blobs if old.record else ()) - set(successor.blobs):
            if not self.has_blob(blob):
                files.discard(self.blob_path(blob))
            with suppress(OSError):
                os.utime(self.blob_path(blob), (0, 0))

    def touch(self, path: str, when_ns: int | None = None) -> None:
        """Mark the record at `path` as used, where that is possible."""
        now = when_ns or time.time_ns()
        try:
            # The filesystem's own "now" is too coarse to order two quick uses.
            os.utime(path, ns=(now, now))
        except OSError:
            with suppress(OSError):
                os.utime(path)  # All that a group member who is not the owner may do.

    def _request_folder(self, request: RequestId) -> str:
        return f"{self.records}/{request[:2]}/{request}"

    def read(self, path: str) -> RecordFile | None:
        """The record at `path`, or None if there is no such file."""
        try:
            data, status = files.read_with_status(path, MAX_RECORD_BYTES)
            record = Record.decode(data)
            if self.record_path(record) != path:
                raise Damaged("it describes another entry")
        except FileNotFoundError:
            return None
        except (OSError, Damaged) as error:
            problem = f"record {os.path.basename(path)[:12]}: {getattr(error, 'strerror', error)}"
            size, _, changed_ns, _ = stamp(path) or (0, 0, 0, 0)
            unreadable = getattr(error, "errno", None) not in _NOT_A_FILE
            return RecordFile(path, size, changed_ns / 1e9, None, problem, unreadable)
        return RecordFile(path, status.st_size, status.st_mtime, record)
