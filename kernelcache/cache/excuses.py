"""Letting a miss build in spite of `on_miss=error`, where an upgrade alone has caused it."""

from contextlib import suppress

from kernelcache.base.forks import cached_property
from kernelcache.base.messages import Warnings
from kernelcache.cache.action import Action
from kernelcache.cache.hit import Miss
from kernelcache.cache.tiers import Tiers
from kernelcache.errors import KernelCacheError
from kernelcache.migrations import gaps
from kernelcache.settings import Settings
from kernelcache.store import tags
from kernelcache.store.notes import LocalNotes
from kernelcache.store.records import Record


class Excuses:
    def __init__(self, settings: Settings, tiers: Tiers, warnings: Warnings) -> None:
        self._settings, self._tiers, self._warnings = settings, tiers, warnings

    def cover(self, action: Action, miss: Miss, reason: str) -> bool:
        """Whether the miss is excused. If so, this warns."""
        label = action.label
        # `explain --tag` foresees an outdated entry, and the others are no fault of an upgrade.
        if miss.category in ("outdated", "damaged", "untrusted", "remote", "input"):
            return False
        if label.backend not in gaps.FRAMEWORKS:
            return False
        if not gaps.is_gap(label.backend, label.name, action, self._records):
            return False
        self._warnings.once(
            action.request,
            f"{label.name} ({label.target}) is not cached: {reason}; it is built in spite of "
            "on_miss=error, since an older release of kernelcache warmed the cache; warm it again",
        )
        return True

    @cached_property
    def _records(self) -> list[Record]:
        """Those of the remote's tag, since a root may serve other programs; else all local ones."""
        stores, tag = list(self._tiers.local()), self._settings.tag
        if tag and self._settings.remote:
            from kernelcache.remote import sets

            with suppress(KernelCacheError, OSError):
                # The root has them by now, unless it cannot be written.
                (first := self._tiers.temporary).prepare()
                notes = LocalNotes(first, self._settings.max_size, lambda: False)
                sets.pull(self._tiers.client, [first, *stores], tag, notes, keep_tag=True)
                listed = tags.members(first, tag)
                return [r for store in (first, *stores) for m in listed if (r := store.find(*m))]
        return [file.record for store in stores for file in store.scan() if file.record]
