"""Work on many entries of a remote at once: push, pull, list and prune."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from kernelcache.base.hashes import Key, RequestId
from kernelcache.base.stamps import Notes
from kernelcache.errors import StoreError
from kernelcache.remote import prune_notices, signing, tags, upkeep
from kernelcache.remote.causes import Unreachable
from kernelcache.remote.client import RemoteClient
from kernelcache.remote.layout import at_once, record_name
from kernelcache.remote.trust import Refused, TrustPolicy
from kernelcache.store import eviction
from kernelcache.store import tags as local_tags
from kernelcache.store.disk import Store
from kernelcache.store.eviction import Removed
from kernelcache.store.files import Damaged
from kernelcache.store.records import Record
from kernelcache.store.tags import Member

# A push of a tag takes two rounds, and one more for each prune or crowd of pushes that it meets.
_MOST_ROUNDS = 12


class Transfer(NamedTuple):
    key: str
    name: str
    action: str
    """`pushed`, `pulled`, `present`, `missing` or `failed`."""
    detail: str = ""


def push(
    client: RemoteClient,
    entries: Sequence[tuple[Store, Record]],
    tag: str | None,
    *,
    check: bool,
    replace_tag: bool = False,
) -> list[Transfer]:
    """Upload what the remote lacks, and then the tag. With `check`, only say what it lacks."""

    def one(entry: tuple[Store, Record]) -> Transfer:
        store, record = entry
        try:
            if check:
                with _translated(client):
                    action = "present" if client.remote.holds(record, client.key) else "missing"
            else:
                action = "pushed" if client.upload(store, record, fresh=False) else "present"
        except StoreError as error:
            return Transfer(record.key, record.name, "failed", str(error))
        return Transfer(record.key, record.name, action)

    done = at_once(one, entries)
    if tag is None or any(row.action == "failed" for row in done):
        return done
    remote, key = client.patient, client.key
    ours = {(record.request, record_name(record, key)) for _, record in entries}
    with _translated(client):
        # A tag runs no code by itself, so a writer need only keep from signing a stranger's list.
        policy = replace(client.policy, doubt=None) if key else TrustPolicy()
        if check:
            listed = {name[:64] for _, name in tags.read(client.remote, policy, tag)}
            if lacking := {record.key for _, record in entries} - listed:
                done.append(Transfer("", tag, "missing", f"the tag lacks {len(lacking):,} entries"))
            return done
        dropped = tags.write(remote, policy, key, tag, ours, replace=replace_tag)
        for _ in range(_MOST_ROUNDS):
            prune_notices.wait(remote)
            again = at_once(one, entries)
            done = [a if b.action == "present" else b for a, b in zip(done, again, strict=True)]
            if "failed" in (actions := {row.action for row in again}):
                return done
            # What we dropped may have been another push's, which has since put it back.
            wanted = ours | tags.surviving(remote, dropped)
            if actions == {"present"} and tags.holds(remote, policy, tag, wanted):
                return done
            dropped |= tags.write(remote, policy, key, tag, wanted, replace=False)
    return [*done, Transfer("", tag, "failed", "others keep changing the tag; push it again")]


def pull(
    client: RemoteClient,
    stores: Sequence[Store],
    tag: str | None,
    notes: Notes,
    *,
    keep_tag: bool,
) -> dict[Member, Transfer]:
    """Bring a tag's entries, or else all, into the first of `stores`, unless one of them has it.

    With `keep_tag`, the entries that are here afterwards join that store's tag of the same name.
    Without it, each fetched entry gets a note, so that its first use counts as a remote hit.
    """
    root, max_size = stores[0], client.settings.max_size

    def fetch(request: RequestId, name: str) -> Transfer:
        key = Key(name[:64])
        try:
            if (opened := client.remote.envelope(request, name)) is None:
                return Transfer(key, "", "missing", "it is no longer in the remote")
            view = client.view(root, download=True)
            if (record := (file := view.admit(name, opened)).record) is None:
                raise Damaged(file.problem)
            view.fetch(record.blobs)
            for blob in record.blobs:
                view.check_blob(blob)
        except Damaged as error:
            return Transfer(key, "", "failed", str(error))
        if not keep_tag:
            notes.write("pulled", key, True)
        eviction.commit(root, record, max_size)
        return Transfer(key, record.name, "pulled")

    def one(member: Member) -> Transfer:
        for store in stores:
            if (
                (own := store.find(*member))
                and not signing.objection(client.settings, own.signers)
                and all(map(store.has_blob, own.blobs))
            ):
                return Transfer(member.key, own.name, "present")
        for name in copies[member]:
            if (row := fetch(member.request, name)).action == "pulled":
                break
        return row

    with _translated(client):
        if tag is None:
            wanted = {(f.request, f.name) for f in listing(client, None)}
        else:
            # A failure here puts the remote out of use for a while. A slow download below does not.
            with client.rests.attempt("reading"):
                wanted = _members(client, tag)
        copies: dict[Member, list[str]] = {}  # An entry has one record for each signer.
        for request, name in sorted(wanted):
            copies.setdefault(Member(request, Key(name[:64])), []).append(name)
        try:
            done = dict(zip(copies, at_once(one, copies), strict=True))
            here = {member for member, row in done.items() if row.action in ("pulled", "present")}
            if tag is not None and keep_tag:
                local_tags.add(root, tag, here)
        except OSError as error:
            raise StoreError(root.unwritable(error)) from None
    evicted = "it was evicted to make room for the rest; raise max_size (KERNELCACHE_MAX_SIZE)"
    for member in here:
        if not any(store.find(*member) for store in stores):
            done[member] = done[member]._replace(action="failed", detail=evicted)
    return done


def listing(client: RemoteClient, tag: str | None) -> list[upkeep.RemoteFile]:
    """The remote's entries, or those of a tag, the most recently pushed first."""
    with _translated(client):
        wanted = None if tag is None else _members(client, tag)
        return [
            file
            for file in upkeep.scan(client.remote)
            if file.record
            and file.tag is None
            and (wanted is None or (file.request, file.name) in wanted)
        ]


def tag_summaries(client: RemoteClient) -> list[local_tags.Summary]:
    with _translated(client):
        files = upkeep.scan(client.remote)
        by_tag = upkeep.tagged(client.remote, files)
    records = {(file.request, file.name): file.record for file in files}
    pushed = {file.tag: file.stat.modified for file in reversed(files)}
    variants = {(file.request, file.name) for file in files if file.tag}
    summaries = []
    for tag, listed in sorted(by_tag.items()):
        entries: dict[str, Record | None] = {}  # An entry has one record for each signer.
        for request, name in listed - variants:
            entries[name[:64]] = records.get((request, name)) or entries.get(name[:64])
        summaries.append(local_tags.Summary.of(tag, list(entries.values()), pushed[tag]))
    return summaries


def prune(
    client: RemoteClient, tag: str | None, pushed_by: float, max_size: int | None, dry_run: bool
) -> Removed:
    limit = math.inf if max_size is None else max_size
    with _translated(client):
        return upkeep.prune(client.patient, tag, pushed_by, limit, dry_run)


def _members(client: RemoteClient, tag: str) -> tags.Members:
    if members := tags.read(client.remote, client.policy, tag):
        return members
    raise StoreError(f"{client.name} has no tag {tag}; run `kernelcache push --tag {tag}`")


@contextmanager
def _translated(client: RemoteClient) -> Iterator[None]:
    try:
        yield
    except (Unreachable, Damaged, Refused) as error:
        raise StoreError(f"cannot use the remote {client.name}: {error}") from None
