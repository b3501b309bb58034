"""Choosing the entries to ship, and writing them as a bundle."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelcache.bundles import archive
from kernelcache.errors import StoreError
from kernelcache.manager import KernelCache
from kernelcache.remote import signing
from kernelcache.store import files
from kernelcache.store.disk import Store
from kernelcache.store.records import Record
from kernelcache.store.upkeep import Selection

log = logging.getLogger("kernelcache")

_GZIP_START = b"\x1f\x8b"


class Chosen(NamedTuple):
    store: Store
    record: Record


def matching(
    cache: KernelCache, selections: Sequence[Selection], tag: str | None = None
) -> list[Chosen]:
    """The kernels of the root, or of a tag, that match any selection; and all of their helpers."""
    if tag is not None:
        found = [
            entry
            for entry in _tagged(cache, tag)
            if entry.record.kind == "support" or any(s.matches(entry.record) for s in selections)
        ]
        return unless_empty(found, f"the tag {tag} has no matching kernels")
    store = cache.builds.store
    if objection := cache.builds.tiers.distrust(store):
        raise StoreError(f"cannot export: {objection}")
    chosen = []
    try:
        for file in store.scan():
            if (record := file.record) is None:
                raise StoreError(
                    f"{store.root} is damaged ({file.problem}); "
                    "run `kernelcache verify --repair`, and warm the cache again"
                )
            wanted = any(selection.matches(record) for selection in selections)
            if record.kind == "support" or (record.kind == "kernel" and wanted):
                chosen.append(Chosen(store, record))
    except OSError as error:
        raise StoreError(f"cannot read {store.root}: {error}") from None
    return unless_empty(chosen, f"{store.root} has no {'matching ' * any(selections)}kernels")


def _tagged(cache: KernelCache, tag: str) -> list[Chosen]:
    """A program under a tag may have used entries of the layers too."""
    stores = list(cache.builds.tiers.local())
    chosen, lost = [], 0
    for member in (members := cache.builds.tiers.tagged(tag)):
        found = (Chosen(store, record) for store in stores if (record := store.find(*member)))
        if entry := next(found, None):
            chosen.append(entry)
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
        raise StoreError(f"nothing to export: {why}; see `kernelcache ls`")
    return chosen


def export_bundle(
    cache: KernelCache,
    chosen: Sequence[Chosen],
    path: Path,
    progress: Callable[[float], None] | None = None,
) -> str | None:
    """`path` is replaced whole or not at all. Returns the public key that it was signed with."""
    key = signing.signing_key(cache.settings)
    try:
        _check_replaceable(path)
        files.write_atomically(
            os.path.realpath(path), archive.pack(chosen, key, progress), durable=True
        )
    except OSError as error:
        raise StoreError(f"cannot write {path}: {error.strerror}") from None
    return key.public if key else None


def _check_replaceable(path: Path) -> None:
    """`export kernels.toml` is an easy slip after `warm kernels.toml`."""
    if str(path) == "-":
        raise StoreError("a bundle cannot go to standard output; name a file for it")
    if not os.path.exists(path):
        return
    if not os.path.isfile(path):
        raise StoreError(f"{path} exists and is not a regular file; name a file for the bundle")
    with open(path, "rb") as file:
        if not _GZIP_START.startswith(file.read(len(_GZIP_START))):
            raise StoreError(
                f"{path} exists and is not a bundle; name another file to write, "
                "and give a manifest with --manifest"
            )
