"""Whether a tag will serve this image on this machine, judged without running the program."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

from kernelcache.base.scratch import Scratch
from kernelcache.bundles.compatibility import Fitter
from kernelcache.errors import SpecError, StoreError
from kernelcache.manager import KernelCache
from kernelcache.store import tags
from kernelcache.store.disk import Store
from kernelcache.store.notes import LocalNotes
from kernelcache.store.tags import Member

log = logging.getLogger("kernelcache")


@dataclass(frozen=True)
class Finding:
    key: str
    name: str
    backend: str
    fits: bool | None
    """None if nothing differs, but only a run can tell whether the program asks for it."""
    reason: str


def judge_tag(cache: KernelCache, tag: str) -> list[Finding]:
    """Of the tag's entries here and in the remote. What it downloads is not kept."""
    tiers, fitter = cache.builds.tiers, Fitter(cache)
    with Scratch() as scratch:
        stores = [Store(scratch.path), *tiers.local()]
        failed = list(_fetch(cache, tag, stores)) if cache.settings.remote else []
        members = tags.members(stores[0], tag)
        if tag in _names(stores[1:]) or not (members or failed):
            members |= tiers.tagged(tag)
        if not (members or failed):
            raise SpecError(f"the tag {tag} has no entries, since its run used no kernel")
        members -= {member for member in members if member.key in {row.key for row in failed}}
        return [*failed, *(_judge(cache, fitter, stores, member) for member in sorted(members))]


def _fetch(cache: KernelCache, tag: str, stores: list[Store]) -> Iterator[Finding]:
    """Into the first store and its tag. Yields the entries that a pod could not have."""
    from kernelcache.remote import sets

    (first := stores[0]).prepare()
    notes = LocalNotes(first, cache.settings.max_size, lambda: False)
    client = cache.builds.tiers.remote_for_command()
    try:
        transfers = sets.pull(client, stores, tag, notes, keep_tag=True)
    except StoreError as error:
        if tag not in _names(stores):
            raise
        log.warning("only the tag on this machine is judged: %s", error)
        return
    for row in transfers.values():
        if row.action in ("missing", "failed"):
            yield Finding(row.key, row.name, "", False, row.detail)


def _judge(cache: KernelCache, fitter: Fitter, stores: list[Store], member: Member) -> Finding:
    lost = Finding(member.key, "", "", False, "it was evicted, or could not be stored")
    for store in stores:
        if record := store.find(*member):
            why = cache.builds.tiers.objection(record)
            if not (why or all(map(store.has_blob, record.blobs))):
                why = "its files are damaged"
            fits, reason = (False, why) if why else fitter.judge(record, store, thorough=True)
            lost = Finding(record.key, record.name, record.backend, fits, reason)
            if not why:
                break
    return lost


def _names(stores: list[Store]) -> set[str]:
    return {name for store in stores for name in tags.names(store)}
