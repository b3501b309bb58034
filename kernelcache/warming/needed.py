"""The entries that a list of kernels needs, for `export --manifest`."""

import logging
from collections.abc import Sequence

from kernelcache.adapters.interface import Plan
from kernelcache.bundles.choosing import Chosen, unless_empty
from kernelcache.cache.hit import Hit
from kernelcache.errors import StoreError
from kernelcache.manager import KernelCache
from kernelcache.store.upkeep import Selection
from kernelcache.warming.jobs import Job

log = logging.getLogger("kernelcache")

_MOST_LISTED = 20


def needed(cache: KernelCache, jobs: Sequence[Job], selection: Selection) -> list[Chosen]:
    """The entries that loading `jobs` here would use, from the root, its layers or the remote."""
    chosen, missing = {}, []
    for job in jobs:
        if not isinstance(plan := job.plan(cache), Plan):
            log.warning("%s is left out: %s stores nothing", job.label, plan.label.backend)
            continue
        if not isinstance(found := cache.builds.lookup(plan), Hit):
            missing.append(f"  {job.label} ({plan.label.target}): {found.reason}")
        elif not selection.matches(found.record):
            log.warning("%s is left out: it does not match the filters", job.label)
        else:
            for hit in (found, *cache.store_helpers(plan, cache.builds.lookup)):
                chosen[hit.record.key] = Chosen(hit.store, hit.record)
    if missing:
        heading = f"nothing was exported: {len(missing):,} not cached; run `kernelcache warm` first"
        raise StoreError("\n".join([heading, *missing[:_MOST_LISTED]]))
    return unless_empty(list(chosen.values()), "none of those kernels matches and can be stored")
