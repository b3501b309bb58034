"""Tags: named sets of entries. `tags/NAME.tag` has a line `REQUEST KEY` for each entry of the set.

Processes append to it with no lock. A line stays when its entry is evicted, so that shipping the
set can tell that it is no longer whole. Beside it may be:

    NAME.used       the same lines, for what the runs since the last push have used
    NAME.pushed     empty; the next run starts NAME.used afresh
    HASH.KEY.lost   empty; a full disk had no room for this entry's line
"""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote, unquote

from kernelcache.base.hashes import Key, RequestId, digest
from kernelcache.base.stamps import stamp
from kernelcache.store import files
from kernelcache.store.disk import Store
from kernelcache.store.records import Record

_FILE_NAME = re.compile(r"[\w.~%-]+\.tag")
_LINE = re.compile(rb"([0-9a-f]{64}) ([0-9a-f]{64})\n")
_MAX_BYTES = 64 * 1024**2


class Member(NamedTuple):
    request: RequestId
    key: Key

    @classmethod
    def of(cls, record: Record) -> "Member":
        return cls(record.request, record.key)


class Summary(NamedTuple):
    name: str
    entries: int
    missing: int
    """How many of its entries are not there."""
    size: int
    changed: float
    """When it was last added to; in a remote, last pushed."""

    @classmethod
    def of(cls, name: str, records: Sequence[Record | None], changed: float) -> "Summary":
        blobs = {blob for record in records if record for blob in record.blobs}
        return cls(name, len(records), records.count(None), sum(b.size for b in blobs), changed)


def summaries(stores: Sequence[Store]) -> list[Summary]:
    """The tags of a root and its layers, any of which may hold a tag's entry."""
    found = []
    for tag in sorted({name for store in stores for name in names(store)}):
        listed = set().union(*(members(store, tag) for store in stores))
        records = [next(filter(None, (s.find(*each) for s in stores)), None) for each in listed]
        records += [None] * sum(len(unlisted(store, tag)) for store in stores)
        changed = max((stamp(path_of(store, tag)) or (0, 0, 0))[2] for store in stores)
        found.append(Summary.of(tag, records, changed / 1e9))
    return found


def names(store: Store) -> list[str]:
    return sorted(unquote(file.name[:-4]) for file in files.children(store.tags, _FILE_NAME))


def members(store: Store, tag: str) -> set[Member]:
    return _read(path_of(store, tag)) or set()


def used(store: Store, tag: str) -> set[Member] | None:
    """The members that the runs since the last push have used; None if there was never a run."""
    found = _read(path_of(store, tag, "used"))
    return found and found & members(store, tag)


def add(store: Store, tag: str, new: Iterable[Member]) -> None:
    """For entries that have arrived."""
    Adder(store, tag, by_run=False).add(set(new))


class Adder:
    """Adds to a tag, whose lists it reads only once. Raises OSError."""

    def __init__(self, store: Store, tag: str, *, by_run: bool) -> None:
        self._store, self._tag = store, tag
        paths = [path_of(store, tag)]
        if by_run or os.path.exists(path_of(store, tag, "used")):
            paths.append(path_of(store, tag, "used"))
        self._listed = {path: _read(path) for path in paths}
        self._unlisted = unlisted(store, tag)

    def add(self, new: set[Member]) -> None:
        for path, listed in self._listed.items():
            if listed is None or not new <= listed:
                self._store.prepare()
                files.make_folders(self._store.tags)
                files.append(path, lines(new.difference(listed or ())))
                self._listed[path] = listed = listed or set()
                listed |= new
        for key in self._unlisted.intersection(member.key for member in new):
            files.discard(_lost_path(self._store, self._tag, key))


def lines(listed: Iterable[Member]) -> bytes:
    return "".join(f"{request} {key}\n" for request, key in listed).encode()


def begin_run(store: Store, tag: str) -> None:
    """From here on the tag exists, even if the run uses no entry."""
    if os.path.exists(pushed := path_of(store, tag, "pushed")):
        files.discard(path_of(store, tag, "used"))
        files.discard(pushed)
    Adder(store, tag, by_run=True).add(set())


def note_pushed(store: Store, tag: str) -> None:
    with suppress(OSError):
        files.append(path_of(store, tag, "pushed"), b"")


def note_unlisted(store: Store, tag: str, member: Member) -> None:
    """For when adding has failed. An empty file takes no room."""
    with suppress(OSError):
        files.append(_lost_path(store, tag, member.key), b"")


def unlisted(store: Store, tag: str) -> set[str]:
    """The keys of entries that were used under the tag, and could not be added to it."""
    name = re.compile(rf"{digest({'tag': tag})}\.\w+\.lost")
    return {file.name.split(".")[1] for file in files.children(store.tags, name)}


def forget(store: Store, tag: str, gone: Iterable[Member]) -> None:
    """Blank their lines. A new file would lose what another process appends meanwhile."""
    texts = {" ".join(member).encode() for member in gone}
    with suppress(OSError), open(path_of(store, tag), "r+b", 0) as file:
        for line in _LINE.finditer(file.readall()):
            if (text := b" ".join(line.groups())) in texts:
                file.seek(line.start())
                file.write(b" " * len(text))


def remove(store: Store, tag: str) -> None:
    for ending in ("tag", "used", "pushed"):
        files.discard(path_of(store, tag, ending))
    for key in unlisted(store, tag):
        files.discard(_lost_path(store, tag, key))


def _read(path: str) -> set[Member] | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        found = _LINE.findall(files.read(path, _MAX_BYTES))
        return {Member(request.decode(), key.decode()) for request, key in found}
    return None


def path_of(store: Store, tag: str, ending: str = "tag") -> str:
    return f"{store.tags}/{quote(tag, safe='')}.{ending}"


def _lost_path(store: Store, tag: str, key: str) -> str:
    return f"{store.tags}/{digest({'tag': tag})}.{key}.lost"
