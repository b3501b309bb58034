"""Listing the entries that a program uses under its tag."""

from kernelcache.base.forks import KeyedLocks
from kernelcache.base.hashes import Key, RequestId
from kernelcache.base.messages import Warnings
from kernelcache.cache.events import Event
from kernelcache.cache.tiers import Tiers
from kernelcache.store import tags
from kernelcache.store.tags import Member


class Tagging:
    """An entry that could not be stored is listed too, so that shipping the tag can tell."""

    def __init__(self, tag: str, tiers: Tiers, warnings: Warnings) -> None:
        self._tag, self._tiers, self._warnings = tag, tiers, warnings
        self._adder: tags.Adder | None = None
        self._waiting: set[Member] = set()
        self._adding = KeyedLocks()

    def read(self, event: Event) -> None:
        root = self._tiers.root
        if event.entry is None or event.kind == "step" or self._tiers.distrust(root):
            return
        member = Member(RequestId(event.entry[0]), Key(event.entry[1]))
        with self._adding.hold(None):
            self._waiting.add(member)  # After a failure, the next entry tries again for all.
            try:
                self._adder = self._adder or tags.Adder(root, self._tag, by_run=True)
                self._adder.add(self._waiting)
                self._waiting.clear()
            except OSError as error:
                self._adder = None
                tags.note_unlisted(root, self._tag, member)
                self._warnings.once(root.root, f"tag {self._tag}: {root.unwritable(error)}")
