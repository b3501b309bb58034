"""`kernelcache prune`, on the root or on the remote."""

import math
import time
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from kernelcache.base.quantities import parse_age, parse_size
from kernelcache.cache.build_cache import BuildCache
from kernelcache.store import upkeep
from kernelcache.store.eviction import Removed
from kernelcache.store.upkeep import Progress


@dataclass(frozen=True)
class Pruning:
    """A root's `max_size` is by default the setting. A remote has no limit of its own."""

    builds: BuildCache
    max_size: int | str | None
    older_than: float | str | timedelta | None
    unused_since: float | str | timedelta | datetime | None
    tag: str | None = None
    remote: bool = False

    def run(self, dry_run: bool, progress: Progress = None) -> Removed:
        if self.remote:
            return self._in_remote(dry_run)
        limit = self.builds.settings.max_size if self.max_size is None else self.max_size
        with self.builds.whole_root() as store:
            ages = (self.older_than, self.unused_since)
            return upkeep.prune(store, limit, *ages, dry_run, progress, self.tag)

    def if_everything(self, progress: Progress) -> Removed | None:
        """What it would remove, if that is every entry."""
        doomed, everything = self.run(True, progress), replace(self, max_size=0)
        return doomed if 0 < doomed.entries == everything.run(True, progress).entries else None

    def _in_remote(self, dry_run: bool) -> Removed:
        from kernelcache.remote import sets

        pushed_by = math.inf if self.tag else 0.0
        if self.older_than is not None:
            pushed_by = time.time() - parse_age(self.older_than)
        limit = None if self.max_size is None else parse_size(self.max_size)
        client = self.builds.tiers.remote_for_command()
        return sets.prune(client, self.tag, pushed_by, limit, dry_run)
