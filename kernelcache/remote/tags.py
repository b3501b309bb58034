"""Tags in a remote. Each push of a tag is an entry of its own, so it is signed like any other.

Its request is `{"tag": NAME}`, and its one file is a JSON list of `[REQUEST, RECORD NAME]`. A push
merges the earlier variants into its own list, and names them under `includes`. The tag is the
union of the lists that no other includes: one, or several after pushes at the same moment.

Readers know only the variants in the index, which has room for the newest. A writer lists them all,
and merges again if it has pushed one out of the index that no other includes.
"""

import json
import time
from collections.abc import Iterable
from contextlib import suppress
from http import HTTPStatus
from itertools import compress

from kernelcache.base.hashes import RequestId, digest, request_id
from kernelcache.base.scratch import Scratch
from kernelcache.remote.causes import Unreachable
from kernelcache.remote.envelope import Envelope
from kernelcache.remote.layout import RECORD_NAME, TAG, Remote, at_once, record_path, records_folder
from kernelcache.remote.signing import SecretKey
from kernelcache.remote.trust import Refused, TrustPolicy
from kernelcache.store.disk import REQUEST_NAME, Store
from kernelcache.store.files import Damaged
from kernelcache.store.records import LIBRARY, MAX_VARIANTS, Record, key_of

Members = set[tuple[RequestId, str]]

_MAX_LIST_BYTES = 64 * 1024**2


def read(remote: Remote, policy: TrustPolicy, tag: str) -> Members:
    """Raises Refused if the tag is there, but only from signers that are not trusted."""
    records, refusal = _variants(remote, policy, tag)
    if refusal is not None and not records:
        raise Refused(f"the tag {tag} is refused: {refusal}")
    return members(remote, records)


def holds(remote: Remote, policy: TrustPolicy, tag: str, wanted: Members) -> bool:
    """Whether a reader finds `wanted` in the tag, and all that anyone else has pushed to it."""
    everything = _variants(remote, policy, tag, unindexed=True)[0]
    indexed = _variants(remote, policy, tag)[0]
    known = {key for record in indexed for key in (record.key, *_included(record))}
    with suppress(Damaged):
        return {r.key for r in latest(everything)} <= known and wanted <= members(remote, indexed)
    return False


def write(
    remote: Remote,
    policy: TrustPolicy,
    key: SecretKey | None,
    tag: str,
    new: Members,
    *,
    replace: bool,
) -> Members:
    """Add `new` to the tag, or make it the tag. Returns those dropped for want of their records."""
    earlier = _variants(remote, TrustPolicy() if replace else policy, tag, unindexed=True)[0]
    others = set() if replace else _salvaged(remote, earlier) - new
    kept = surviving(remote, others)
    listed, newest = json.dumps(sorted(new | kept)).encode(), latest(earlier)
    with Scratch() as scratch:
        (store := Store(scratch.path)).prepare()
        blob, parts = store.put_bytes(listed, ".json"), {TAG: tag}
        request = request_id(parts)
        includes = sorted({str(record.key) for record in (*earlier[:MAX_VARIANTS], *newest)})
        if len(newest) == 1 and newest[0].files[LIBRARY] == blob:  # Unchanged, so only renewed.
            includes = _included(newest[0])
        # A tag can return to an earlier list. Under the earlier key, two would include each other.
        abi = {"members": blob.digest, "includes": digest({"keys": " ".join(includes)})}
        record = Record(
            key=key_of(request, {}, abi, {}),
            request=request,
            parts=parts,
            toolchain={},
            abi=abi,
            inputs={},
            files={LIBRARY: blob},
            details=store.put_bytes(b"{}", ".json"),
            metadata={"includes": includes},
            name=tag,
            target="",
            backend=TAG,
            kind="support",
            seconds=0.0,
            created=round(time.time(), 3),
        )
        remote.put(store, record, key)
    return others - kept


def _variants(
    remote: Remote, policy: TrustPolicy, tag: str, *, unindexed: bool = False
) -> tuple[list[Record], Refused | None]:
    request, records, refusal = request_id({TAG: tag}), [], None
    listed = remote.transport.listing(records_folder(request)) if unindexed else None
    names = None if listed is None else list(filter(RECORD_NAME.fullmatch, listed))
    for opened in remote.envelopes(request, names)[0].values():
        try:
            if isinstance(opened, Envelope):
                policy.check(opened)
                records.append(opened.record)
        except Refused as error:
            refusal = error
    return records, refusal


def members(remote: Remote, records: list[Record]) -> Members:
    """The entries that these variants of one tag list. Raises Damaged."""

    def fetch(record: Record) -> Members:
        blob = record.files[LIBRARY]
        try:
            if blob.size > _MAX_LIST_BYTES:
                raise ValueError
            listed = json.loads(b"".join(blob.checked(remote.blob(blob))))
            if all(REQUEST_NAME.fullmatch(a) and RECORD_NAME.fullmatch(b) for a, b in listed):
                return set(map(tuple, listed))
        except (ValueError, TypeError, RecursionError):
            pass
        raise Damaged(f"the tag {record.name} is not a list of entries")

    return set().union(*at_once(fetch, latest(records)))


def latest(records: list[Record]) -> list[Record]:
    """The variants that no other includes, each once however many have signed it."""
    included = {key for record in records for key in _included(record)}
    return list({record.key: record for record in records if record.key not in included}.values())


def _included(record: Record) -> list[str]:
    return list(map(str, record.metadata.get("includes", ())))


def _salvaged(remote: Remote, records: list[Record]) -> Members:
    with suppress(Damaged):
        return members(remote, records)
    found: Members = set()
    for record in records:  # The latest list is lost, and earlier ones may not be.
        with suppress(Damaged):
            found |= members(remote, [record])
    return found


def surviving(remote: Remote, among: Iterable[tuple[RequestId, str]]) -> Members:
    """Those whose records are in the remote."""

    def survives(member: tuple[RequestId, str]) -> bool:
        try:
            return remote.transport.stat(record_path(*member)) is not None
        except Unreachable as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            return True  # A bucket that may not be listed does not say what is missing.

    asked = list(among)
    return set(compress(asked, at_once(survives, asked)))
