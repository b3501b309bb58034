"""Choosing the entries to ship, and pushing them or writing them as a bundle, layer or image."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kernelcache.adapters.cuda import launcher
from kernelcache.bundles import archive, layers
from kernelcache.errors import StoreError
from kernelcache.manager import KernelCache
from kernelcache.remote import signing
from kernelcache.settings import Settings
from kernelcache.store import files, tags
from kernelcache.store.disk import Store
from kernelcache.store.records import Record
from kernelcache.store.tags import Member
from kernelcache.store.upkeep import Selection

if TYPE_CHECKING:
    from kernelcache.remote.sets import Transfer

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
        raise StoreError(f"cannot export: {objection}")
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
    harmless = backends & _IMPERSONAL
    chosen, held_back = [], set()
    for entry in entries:
        is_helper, backend = entry.record.kind == "support", entry.record.backend
        if (entry.record.key in matched and backend in backends) or (
            is_helper and (backend in whole or entry.record.name in common or backend in harmless)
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
        raise StoreError(f"nothing to export: {why}; see `kernelcache ls`")
    return chosen


def push(
    cache: KernelCache, selection: Selection, tag: str | None, *, check: bool, replace: bool
) -> "list[Transfer]":
    """With `replace`, the tag becomes what its recent runs have used, in the remote and here."""
    from kernelcache.remote import sets

    tiers, chosen = cache.builds.tiers, matching(cache, [selection], tag, recent=replace)
    outdated: set[Member] = set()
    if tag and replace:
        outdated = tags.members(tiers.root, tag) - {Member.of(record) for _, record in chosen}
        outdated -= tags.used(tiers.root, tag) or set()
    if not check:
        _signer(cache.settings)
        if why := _unsigned_pickles(cache.settings, chosen):  # Pods would only compile, and go on.
            raise StoreError(f"nothing was pushed: {why}")
    done = sets.push(tiers.client, chosen, tag, check=check, replace_tag=replace)
    if tag and not (check or selection or any(row.action == "failed" for row in done)):
        tags.forget(tiers.root, tag, outdated)
        tags.note_pushed(tiers.root, tag)
    return done


def _unsigned_pickles(settings: Settings, chosen: Sequence[Chosen]) -> str | None:
    """Why receivers with these same settings would skip entries, if they would."""
    pickled = [record.name for _, record in chosen if record.metadata.get("pickles")]
    if not pickled or settings.signing_key or settings.trust_pickles:
        return None
    return (
        f"{len(pickled):,} of the entries, such as {pickled[0]}, hold pickles, which receivers "
        "skip unless they are signed; set signing_key (KERNELCACHE_SIGNING_KEY), or "
        "trust_pickles (KERNELCACHE_TRUST_PICKLES) on both sides"
    )


def _signer(settings: Settings) -> signing.SecretKey | None:
    if (key := signing.signing_key(settings)) is None and settings.trusted_keys:
        log.warning("signing_key is not set, so machines with trusted_keys will refuse these")
    return key


class Exported(NamedTuple):
    size: int
    signed_by: str | None
    digest: str | None = None
    """Of an image."""


def export_bundle(
    cache: KernelCache,
    chosen: Sequence[Chosen],
    path: Path,
    progress: Callable[[float], None] | None = None,
    tag: str | None = None,
) -> Exported:
    """`path` is replaced whole or not at all."""
    key = _signer_for_import(cache.settings, chosen)
    chunks = archive.pack(chosen, key, progress, tag, sources=cache.settings.ship_sources)
    try:
        _check_replaceable(path)
        files.write_atomically(os.path.realpath(path), chunks, durable=True)
    except OSError as error:
        raise StoreError(f"cannot write {path}: {error.strerror}") from None
    return Exported(path.stat().st_size, key.public if key else None)


def export_layer(
    cache: KernelCache,
    chosen: Sequence[Chosen],
    folder: Path,
    progress: Callable[[float], None] | None = None,
    tag: str | None = None,
) -> Exported:
    key = _signer(cache.settings)
    try:
        size = layers.write(_layer(cache, chosen, key, progress, tag), folder)
    except OSError as error:
        raise StoreError(f"cannot write {folder}: {error.strerror}") from None
    return Exported(size, key.public if key else None)


def export_image(
    cache: KernelCache,
    chosen: Sequence[Chosen],
    address: str,
    progress: Callable[[float], None] | None = None,
    tag: str | None = None,
) -> Exported:
    from kernelcache.bundles import images

    key = _signer_for_import(cache.settings, chosen)
    layer = _layer(cache, chosen, key, progress, tag)
    try:
        digest, size = images.push(address, layer, [record for _, record in chosen])
    except (StoreError, OSError) as error:
        raise StoreError(f"cannot export to {address}: {error}") from None
    return Exported(size, key.public if key else None, digest)


def _layer(
    cache: KernelCache,
    chosen: Sequence[Chosen],
    key: signing.SecretKey | None,
    progress: Callable[[float], None] | None,
    tag: str | None,
) -> Iterator[archive.File]:
    members = archive.contents(chosen, key, progress, tag, cache.settings.ship_sources)
    return layers.of_bundle(members, tag)


def _signer_for_import(settings: Settings, chosen: Sequence[Chosen]) -> signing.SecretKey | None:
    key = _signer(settings)
    if why := _unsigned_pickles(settings, chosen):  # An import that skips them fails.
        log.warning("%s", why)
    return key


def _check_replaceable(path: Path) -> None:
    """`export kernels.toml` is an easy slip after `warm kernels.toml`."""
    if str(path) == "-":
        raise StoreError("a bundle cannot go to standard output; name a file for it")
    if not os.path.exists(path):
        return
    if not os.path.isfile(path):
        raise StoreError(f"{path} exists and is not a regular file; name a file for the bundle")
    with open(path, "rb") as file:
        if file.peek(1) and not archive.is_bundle(file):
            raise StoreError(
                f"{path} exists and is not a bundle; name another file to write, "
                "and give a manifest with --manifest"
            )
