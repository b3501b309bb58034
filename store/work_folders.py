"""The folders in `work/`, which frameworks write with no call of ours.

    NAME.UID.N/         the folder; N counts up while earlier ones are cleared but still in use
    NAME.UID.N.lock     each process that uses it holds a shared lock; the mtime is the last use
    NAME.UID.N.size     its length is the KiB that the store's estimate has for the folder
    NAME.UID.N.cleared  no further process may use it

These files lie beside the folder, so that any user of a shared root can count and clear it.
"""

import fcntl
import os
import re
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256

from kernelcache.base.hashes import to_bytes
from kernelcache.store import files
from kernelcache.store.disk import Store

# The second form is release 0.2's, which has no lock.
_NAME = re.compile(r"([\w-]+\.\d+\.\d+|.+-kernelcache-[0-9a-f]{16})(?:\.lock|\.size|\.cleared)?")
_REMOVED_NAME = re.compile(r"[0-9a-f]{32}\.removed")
# Walking a large folder takes long, so the programs that use it do so only now and then.
_LARGE_BYTES, _MEASURED_EVERY_SECONDS = 64 * 1024**2, 600
# Where a filesystem has no locks, a folder counts as in use for this long.
_LONGEST_RUN_SECONDS = 30 * 86400


def stem_for(name: str) -> str:
    """How the names of this user's folders for `name` begin."""
    if (plain := re.sub(r"(?a)[^\w-]", "_", name)[:80]) != name or not name:
        plain += "-" + sha256(to_bytes(name)).hexdigest()[:16]
    return f"{plain}.{os.geteuid()}."


def folders(store: Store) -> "list[WorkFolder]":
    """The least recently used first. A folder of which only a file beside it is left counts too."""
    if os.path.islink(store.work):
        return []
    listed = files.children(store.work, _NAME) + files.children(store.work, _NAME, folders=True)
    names = {_NAME.sub(r"\1", child.name) for child in listed}
    return sorted((WorkFolder(store, name) for name in names), key=WorkFolder.last_used)


def sweep(store: Store) -> None:
    """Finish the removals that were interrupted, or that another user could only begin."""
    for child in files.children(store.work, _REMOVED_NAME, folders=True):
        _remove_tree(child.path)


class WorkFolder:
    def __init__(self, store: Store, name: str) -> None:
        self.name, self.path = name, f"{store.work}/{name}"
        self._lock, self._size, self._cleared = (
            f"{self.path}.{ending}" for ending in ("lock", "size", "cleared")
        )

    def hold(self) -> bool:
        """Use the folder until this process and its forks end, unless it is not usable."""
        descriptor = files.open_for_writing(self._lock)
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        if not _is_at(descriptor, self._lock):  # It was removed while we waited.
            os.close(descriptor)
            return self.hold()
        try:
            os.mkdir(self.path, 0o700)
            usable = not self.is_cleared()
        except FileExistsError:
            usable = self.is_usable()
        if not usable:
            os.close(descriptor)
            return False
        with suppress(OSError):
            os.utime(self._lock)
            os.chmod(self.path, 0o700)  # Kubernetes opens a volume's folders to the pod's group.
        return True

    def is_usable(self) -> bool:
        with suppress(FileNotFoundError):
            status = os.lstat(self.path)
            ours = stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()
            return ours and not self.is_cleared()
        return False

    def is_cleared(self) -> bool:
        return os.path.lexists(self._cleared)

    def clear(self) -> None:
        """Keep every later process from the folder. Those that use it go on."""
        try:
            files.append(self._cleared, b"")
        except OSError:  # Clearing is how a full disk is mended.
            if not self.remove():
                raise

    def last_used(self) -> float:
        for path in (self._lock, self.path):
            with suppress(OSError):
                return os.lstat(path).st_mtime
        return 0

    def measure(self) -> int:
        """The bytes of its files. For another user's folder, what that user last measured."""
        if os.path.isdir(self.path) and not os.access(self.path, os.R_OK):
            return files.length(self._size) * 1024
        size = 0
        for folder, _, names in () if os.path.islink(self.path) else os.walk(self.path):
            for name in names:
                with suppress(OSError):
                    size += os.lstat(f"{folder}/{name}").st_size
        return size

    def growth(self) -> int:
        """The bytes that the store's estimate lacks, and which the caller must add to it."""
        counted = files.length(self._size) * 1024
        recent = counted and time.time() - os.stat(self._size).st_mtime < _MEASURED_EVERY_SECONDS
        if counted > _LARGE_BYTES and recent:
            return 0
        self.count_as(size := self.measure())
        return max(size // 1024 * 1024 - counted, 0)

    def count_as(self, size: int) -> None:
        files.set_length(self._size, size // 1024)

    def in_use(self) -> bool:
        with self._alone(create=False) as alone:
            return not alone

    def remove(self) -> bool:
        """Remove the folder unless it is in use. It goes whole, by a rename."""
        removed = f"{os.path.dirname(self.path)}/{os.urandom(16).hex()}.removed"
        with self._alone(create=True) as alone:
            if not alone:
                return False
            with suppress(FileNotFoundError):
                os.rename(self.path, removed)
            for path in (self._size, self._cleared, self._lock):
                files.discard(path)
        _remove_tree(removed)
        return True

    @contextmanager
    def _alone(self, *, create: bool) -> Iterator[bool]:
        """Yields whether no process uses the folder. If so, none begins to within the block."""
        try:
            descriptor = files.open_for_writing(self._lock, create=create)
        except OSError:  # Without a lock it has no user. On a full disk none can be made.
            yield not os.path.lexists(self._lock)
            return
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                alone = _is_at(descriptor, self._lock)
            except BlockingIOError:
                alone = False
            except OSError:
                alone = time.time() - self.last_used() > _LONGEST_RUN_SECONDS
            yield alone
        finally:
            with suppress(OSError):  # Closing is not enough: a fork may have a copy.
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


def _is_at(descriptor: int, path: str) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor), os.lstat(path))
    return False


def _remove_tree(path: str) -> None:
    files.discard(path)  # It may be a link.
    shutil.rmtree(path, ignore_errors=True)
