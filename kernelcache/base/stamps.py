"""File hashes, with stamps to save rehashing.

Content decides. A stamp (size, inode, mtime, ctime) only vouches that a file still has the content
it had when it was hashed, and only once the file is older than any filesystem's clock step.
"""

import functools
import hashlib
import marshal
import os
import stat
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain
from operator import attrgetter
from typing import Any, Protocol, TypeAlias

Stamp: TypeAlias = tuple[int, int, int, int]

# FAT and some network filesystems count in whole seconds or in twos, so a younger file can change
# again without its stamp changing.
SETTLE_NS = 2_000_000_000

_STAMP_FIELDS = attrgetter("st_size", "st_ino", "st_mtime_ns", "st_ctime_ns")

ABSENT = ""
"""The digest of a path that holds no readable regular file."""


class Notes(Protocol):
    """Disposable JSON values that outlive the process. Any of them may be lost at any time."""

    def read(self, topic: str, name: str) -> Any: ...
    def write(self, topic: str, name: str, value: Any) -> None: ...


def stamp_of(status: os.stat_result) -> Stamp:
    inode, changed = status.st_ino, status.st_ctime_ns
    # A file of an image, such as a squashfs, has one time in whole seconds. Two releases of the
    # image can agree in every part of a stamp, so there it holds only for one mounted disk.
    if changed == status.st_mtime_ns and not changed % 1_000_000_000:
        inode += _disk_number(status.st_dev) << 64
    return (status.st_size, inode, status.st_mtime_ns, changed)


@functools.cache
def _disk_number(device: int) -> int:
    """Names one attachment of a disk. Where Linux cannot, it is new in each process."""
    disk = f"/sys/dev/block/{os.major(device)}:{os.minor(device)}"
    for sequence in (f"{disk}/diskseq", f"{disk}/../diskseq"):  # The second is for a partition.
        with suppress(OSError):
            return int(
                hash_file("/proc/sys/kernel/random/boot_id")[:12] + hash_file(sequence)[:12], 16
            )
    return int.from_bytes(os.urandom(12))


def _first_absent(path: str) -> str:
    """The highest absent folder above an absent path, or else the path. It stands for all below."""
    while (above := os.path.dirname(path)) != path and above and not os.access(above, os.F_OK):
        path = above
    return path


def _hash_stamps(stamps: Iterable[Stamp]) -> str:
    numbers = list(chain.from_iterable(stamps))  # A list of tuples would set off the collector.
    # In marshal's later formats, the bytes depend on which objects are shared.
    return hashlib.sha256(marshal.dumps(numbers, 2)).hexdigest()


def stamp(path: str) -> Stamp | None:
    try:
        return stamp_of(os.stat(path))
    except OSError:
        return None


def visible_children(folder: str) -> list[os.DirEntry[str]]:
    """What a folder holds, by name, without hidden files and caches."""
    with os.scandir(folder) as listing:
        children = [c for c in listing if not c.name.startswith(".") and c.name != "__pycache__"]
    kept = (child for child in children if not os.access(f"{child.path}/CACHEDIR.TAG", os.F_OK))
    return sorted(kept, key=lambda child: child.name)


def hash_file(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        hasher = hashlib.sha256()
        while chunk := file.read(1 << 16):
            hasher.update(chunk)
        return hasher.hexdigest()


class Stamps:
    """Hashes files, each at most once while it is unchanged; once per machine, given `notes`."""

    def __init__(self, notes: Notes | None = None) -> None:
        self._notes = notes
        self._folders: dict[str, dict[str, list[Any]]] = {}
        self._unsaved: set[str] = set()

    def digest(self, path: str) -> str:
        """The SHA-256 of the file's content, or `ABSENT`. For `FOLDER/`, of the names in it."""
        try:
            if path.endswith("/"):
                names = "/".join(child.name for child in visible_children(path))
                return hashlib.sha256(os.fsencode(names)).hexdigest()
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):
                return ABSENT
            current = stamp_of(status)
            folder, _, name = path.rpartition("/")
            table = self._table(folder)
            if (known := table.get(name)) and tuple(known[:4]) == current:
                return str(known[4])
            settled = time.time_ns() - status.st_ctime_ns > SETTLE_NS
            digest = hash_file(path)
        except OSError:
            return ABSENT
        if settled and stamp(path) == current:
            table[name] = [*current, digest]
            self._unsaved.add(folder)
        return digest

    def save(self) -> None:
        while self._notes is not None and self._unsaved:
            try:
                folder = self._unsaved.pop()
            except KeyError:  # Another thread took the last one.
                return
            self._notes.write("stamps", folder, self._folders[folder].copy())

    def save_watch(self, name: str, watch: "Watch") -> None:
        """Note the stamps behind an answer, for `still_holds` in another process.

        torch has thousands of headers, so their stamps are kept as one hash. Two kinds are listed
        apart: absent files, and one file in each folder of a disk image. The hash leaves out the
        part of a stamp that names the mounted disk, so that file checks it.
        """
        if self._notes is not None and watch.reliable:
            found = {path: known for path, known in watch.stamps.items() if known}
            on_images = (path for path, known in found.items() if known[1] >> 64)
            images = {os.path.dirname(path): path for path in on_images}
            apart = dict.fromkeys(map(_first_absent, watch.stamps.keys() - found.keys()))
            note = {
                "paths": "\0".join(found),
                "hash": _hash_stamps((s, inode % 2**64, m, c) for s, inode, m, c in found.values()),
                "apart": apart | {path: found[path] for path in images.values()},
            }
            self._notes.write("watched", name, note)

    def still_holds(self, name: str) -> bool:
        """Whether a watch was saved under `name`, and none of its stamps has moved."""
        if not (saved := self._notes.read("watched", name) if self._notes else None):
            return False
        watch = Watch()
        watch.stamps = {path: known and tuple(known) for path, known in saved["apart"].items()}
        try:
            statuses = map(os.stat, filter(None, saved["paths"].split("\0")))
            return watch.holds() and _hash_stamps(map(_STAMP_FIELDS, statuses)) == saved["hash"]
        except OSError:
            return False

    def _table(self, folder: str) -> dict[str, list[Any]]:
        if (table := self._folders.get(folder)) is None:
            saved = self._notes.read("stamps", folder) if self._notes else None
            table = self._folders.setdefault(folder, saved or {})
        return table


class Watch:
    """The stamps behind one answer. While none moves, the answer stands without reading a file.

    Add a path before reading it, so that a change in between shows.
    """

    def __init__(self) -> None:
        self.reliable = True
        self.stamps: dict[str, Stamp | None] = {}
        self._conditions: list[Callable[[], bool]] = []

    def add(self, path: str) -> None:
        if not self.add_if_settled(path):
            self.reliable = False

    def add_if_settled(self, path: str) -> bool:
        current = stamp(path)
        if current is not None and time.time_ns() - current[3] <= SETTLE_NS:
            return False
        self.stamps.setdefault(path, current)
        return True

    def require(self, condition: Callable[[], bool]) -> None:
        """Make the answer depend on something that is not a file."""
        self._conditions.append(condition)

    def holds(self) -> bool:
        for path, known in self.stamps.items():
            if known is None:
                if os.access(path, os.F_OK):  # Cheaper than the exception of a failed stat.
                    return False
            elif stamp(path) != known:
                return False
        return not self._conditions or all(condition() for condition in self._conditions)
