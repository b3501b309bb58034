"""Listing the entries that a program uses under its tag."""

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
        self._listed: set[Member] | None = None

    def read(self, event: Event) -> None:
        root = self._tiers.root
        if event.entry is None or event.kind == "step" or self._tiers.distrust(root):
            return
        member = Member(RequestId(event.entry[0]), Key(event.entry[1]))
        try:
            if self._listed is None:
                self._listed = tags.members(root, self._tag)
            if member not in self._listed:
                self._listed.add(member)
                tags.add(root, self._tag, [member])
        except OSError as error:
            self._warnings.once(root.root, f"tag {self._tag}: {root.unwritable(error)}")
