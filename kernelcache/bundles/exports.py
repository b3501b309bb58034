"""Pushing entries, or writing them as a bundle, a layer or an image."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kernelcache.bundles import archive, layers
from kernelcache.bundles.choosing import Chosen, matching
from kernelcache.errors import StoreError
from kernelcache.manager import KernelCache
from kernelcache.remote import signing
from kernelcache.settings import Settings
from kernelcache.store import files, tags
from kernelcache.store.tags import Member
from kernelcache.store.upkeep import Selection

if TYPE_CHECKING:
    from kernelcache.remote.sets import Transfer

log = logging.getLogger("kernelcache")


def push(
    cache: KernelCache, selection: Selection, tag: str | None, *, check: bool, replace: bool
) -> "list[Transfer]":
    """With `replace`, the tag becomes what its recent runs have used, in the remote and here."""
    from kernelcache.remote import sets

    tiers = cache.builds.tiers
    client, chosen = tiers.remote_for_command(), matching(cache, [selection], tag, recent=replace)
    outdated: set[Member] = set()
    if tag and replace:
        outdated = tags.members(tiers.root, tag) - {Member.of(record) for _, record in chosen}
        outdated -= tags.used(tiers.root, tag) or set()
    if not check:
        _signer(cache.settings)
        if why := _unsigned_pickles(cache.settings, chosen):  # Pods would only compile, and go on.
            raise StoreError(f"nothing was pushed: {why}")
    done = sets.push(client, chosen, tag, check=check, replace_tag=replace)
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
