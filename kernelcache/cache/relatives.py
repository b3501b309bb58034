"""Finding the stored entries that are like a request: of its name, its source or its key.

A process reads each record once for this, however many misses it has.
"""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice

from kernelcache.base.hashes import RequestId
from kernelcache.base.stamps import stamp
from kernelcache.cache.action import Action
from kernelcache.cache.hit import ABOUT
from kernelcache.cache.tiers import Tiers
from kernelcache.store.disk import REQUEST_NAME, SHARD_NAME, Store
from kernelcache.store.files import children
from kernelcache.store.records import Record

Trait = tuple[str, ...]


class Relatives:
    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers
        self._by_trait: dict[Trait, list[tuple[str, Record]]] = defaultdict(list)
        self._stamps: dict[str, object] = {}
        """Of each ledger and each shard, as it was when all that it stands for had been read."""
        self._read: set[str] = set()
        self._samples: dict[tuple[str, str], Record | None] = {}
        self._remote_exists = False

    def local(self, action: Action, limit: int | None) -> list[Record]:
        """Reads up to `limit` requests that are new. The next call goes on from there."""
        stores = list(self._tiers.local())
        unread = ((store, folder) for store in stores for folder in self._unread(store))
        for store, folder in islice(unread, limit):
            for file in store.variants(RequestId(folder.name)):
                self._read.add(folder.path)
                if record := file.record:
                    facts = {**about_of(record), **record.parts}
                    for trait in _traits(record.kind, record.name, record.backend, facts):
                        self._by_trait[trait].append((file.path, record))
        label, facts = action.label, {**action.about(), **action.parts}
        traits = _traits(label.kind, label.name, label.backend, facts)
        found = {path: record for trait in traits for path, record in self._by_trait[trait]}
        # A request gains variants with no change to its shard.
        own = [file.record for store in stores for file in store.variants(action.request)]
        others = [r for path, r in found.items() if r.request != action.request and stamp(path)]
        return [*filter(None, own), *others]

    def remote(self, action: Action) -> list[Record]:
        """The remote's samples: one of this very name, and one with any arguments after it."""
        if (remote := self._tiers.remote(action)) is None:
            return []
        kind, name = action.label.kind, action.label.name
        wanted = {(kind, name), (kind, name.partition("(")[0])}
        for each in wanted - self._samples.keys():
            self._samples[each] = remote.sample(*each)
        return [record for each in sorted(wanted) if (record := self._samples[each])]

    def doubt(self, action: Action) -> str | None:
        """Why the remote's address may be misspelt."""
        remote = self._tiers.remote(action)
        if remote is None or self._remote_exists or any(self._samples.values()):
            return None
        self._remote_exists = (doubt := remote.doubt()) is None
        return doubt

    def _unread(self, store: Store) -> Iterator[os.DirEntry[str]]:
        ledger = [stamp(store.ledger)]
        if self._stamps.get(store.ledger) == ledger:
            return
        for shard in children(store.records, SHARD_NAME, folders=True):
            if self._stamps.get(shard.path) != (state := stamp(shard.path)):
                folders = children(shard.path, REQUEST_NAME, folders=True)
                yield from (folder for folder in folders if folder.path not in self._read)
                if all(folder.path in self._read for folder in folders):  # None is being filled.
                    self._stamps[shard.path] = state
        self._stamps[store.ledger] = ledger


def about_of(record: Record) -> dict[str, str]:
    about = record.metadata.get(ABOUT)
    return {name: str(text) for name, text in about.items()} if isinstance(about, dict) else {}


def _traits(kind: str, name: str, backend: str, facts: Mapping[str, str]) -> list[Trait]:
    traits: list[Trait] = [(kind, "name", name.partition("(")[0])]  # Arguments may follow a name.
    traits += [(kind, part, facts[part]) for part in ("source", "key") if part in facts]
    return traits + ([(backend, facts["source"])] if "source" in facts else [])
