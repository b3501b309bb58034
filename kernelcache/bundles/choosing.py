"""Choosing the entries to ship."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from kernelcache.adapters.cuda import launcher
from kernelcache.errors import StoreError
from kernelcache.manager import KernelCache
from kernelcache.store import tags
from kernelcache.store.disk import Store
from kernelcache.store.records import Record
from kernelcache.store.upkeep import Selection

log = logging.getLogger("kernelcache")

# The helpers that hold nothing of any program, by the backend whose kernels need them.
_COMMON_HELPERS = {("nvrtc", launcher.SPEC.name), ("launcher", "nvcc --version")}
# The backends of which that is true of every helper.
_IMPERSONAL = {"flashinfer"}


class Chosen(NamedTuple):
    store: Store
    record: Record


def matching(
    cache: KernelCache,
    selections: Sequence[Selection],
    tag: str | None = None,
    *,
    recent: bool = False,
) -> list[Chosen]:
    """The entries of the root, or of a tag, that match any selection; and their helpers.

    With `recent`, a tag's entries are those that its runs have used since its last push.
    """
    if tag is not None:
        if not (entries := _tagged(cache, tag, recent)):
            raise StoreError(
                f"nothing to ship: the runs under the tag {tag} used no kernel that kernelcache "
                "keeps; `kernelcache run --report -` shows what a program compiles"
            )
        return unless_empty(
            _filtered(entries, selections), f"the tag {tag} has no matching kernels"
        )
    store = cache.builds.store
    if objection := cache.builds.tiers.distrust(store):
        raise StoreError(f"cannot ship: {objection}")
    entries = []
    try:
        for file in store.scan():
            if (record := file.record) is None:
                raise StoreError(
                    f"{store.root} is damaged ({file.problem}); "
                    "run `kernelcache verify --repair`, and warm the cache again"
                )
            if record.kind != "step":
                entries.append(Chosen(store, record))
    except OSError as error:
        raise StoreError(f"cannot read {store.root}: {error}") from None
    chosen = []
    for entry in _filtered(entries, selections):
        if why := cache.builds.tiers.objection(entry.record):  # Our signature would revive it.
            log.warning("%s (%s) is left out: %s", entry.record.name, entry.record.key[:12], why)
        else:
            chosen.append(entry)
    return unless_empty(chosen, f"{store.root} has no {'matching ' * any(selections)}kernels")


def _filtered(entries: list[Chosen], selections: Sequence[Selection]) -> list[Chosen]:
    """A framework's helpers hold compiled code and do not say whose, so they go along only if all
    of that framework's kernels do. Raises StoreError if that leaves the kernels without them."""
    if not all(selections):
        return entries
    matched = {r.key for _, r in entries if any(each.matches(r) for each in selections)}
    kernels = [record for _, record in entries if record.kind == "kernel"]
    backends = {record.backend for record in kernels if record.key in matched}
    whole = backends - {record.backend for record in kernels if record.key not in matched}
    common = {name for backend, name in _COMMON_HELPERS if backend in backends}
    whole |= backends & _IMPERSONAL
    chosen, held_back = [], set()
    for entry in entries:
        is_helper, backend = entry.record.kind == "support", entry.record.backend
        if (entry.record.key in matched and backend in backends) or (
            is_helper and (backend in whole or entry.record.name in common)
        ):
            chosen.append(entry)
        elif is_helper and backend in backends and entry.record.name != launcher.SPEC.name:
            held_back.add(backend)
    if held_back:
        raise StoreError(
            f"the matching kernels of {min(held_back)} would not serve without their helpers, "
            "which cannot be told from those of its other kernels; select all of them, or run the "
            "program under a tag of its own and ship that tag"
        )
    return chosen


def _tagged(cache: KernelCache, tag: str, recent: bool) -> list[Chosen]:
    """A program under a tag may have used entries of the layers too."""
    tiers = cache.builds.tiers
    stores, chosen, lost = list(tiers.local()), [], 0
    if any(tags.unlisted(store, tag) for store in stores):
        raise StoreError(
            f"the tag {tag} is short, since its list could not be written during a run; free some "
            f"space and run the program again, after `kernelcache prune --tag {tag}` if it changed"
        )
    members = tiers.tagged(tag)
    if recent and (used := tags.used(tiers.root, tag)) is not None:
        members = used
    for member in members:
        found = [Chosen(store, record) for store in stores if (record := store.find(*member))]
        if trusted := [entry for entry in found if not tiers.objection(entry.record)]:
            chosen.append(trusted[0])
        elif found:
            raise StoreError(
                f"{found[0].record.name} of the tag {tag} cannot be shipped: "
                f"{tiers.objection(found[0].record)}; run the program again to build it"
            )
        elif why := cache.builds.notes.read("untracked", member.request):
            log.warning(
                "a kernel of the tag %s is left out, since it cannot be stored: %s", tag, why
            )
        else:
            lost += 1
    if lost:
        raise StoreError(
            f"{lost:,} of the {len(members):,} entries of the tag {tag} were evicted or could not "
            f"be stored; raise max_size or free some space, then `kernelcache prune --tag {tag}` "
            "and run the program again"
        )
    return chosen


def unless_empty(chosen: list[Chosen], why: str) -> list[Chosen]:
    if not any(entry.record.kind == "kernel" for entry in chosen):
        raise StoreError(f"nothing to ship: {why}; see `kernelcache ls`")
    return chosen
