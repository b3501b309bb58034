"""Tags in a remote. Each push of a tag is an entry of its own, so it is signed like any other.

Its request is `{"tag": NAME}`, and its one file is a JSON list of `[REQUEST, RECORD NAME]`. A push
merges the earlier variants into its own list, and names them under `includes`. The tag is the
union of the lists that no other includes: one, or several after pushes at the same moment.
"""

import json
import time
from contextlib import suppress
from http import HTTPStatus
from itertools import compress

from kernelcache.base.hashes import RequestId, digest, request_id
from kernelcache.base.scratch import Scratch
from kernelcache.remote.envelope import Envelope, Refused, TrustPolicy
from kernelcache.remote.layout import RECORD_NAME, TAG, Remote, at_once, record_path
from kernelcache.remote.signing import SecretKey
from kernelcache.remote.transport import Unreachable
from kernelcache.store.disk import REQUEST_NAME, Store
from kernelcache.store.files import Damaged
from kernelcache.store.records import LIBRARY, Record, key_of

Members = set[tuple[RequestId, str]]

_MAX_LIST_BYTES = 64 * 1024**2


def read(remote: Remote, policy: TrustPolicy, tag: str) -> Members:
    """Raises Refused if the tag is there, but only from signers that are not trusted."""
    records, refusal = _variants(remote, policy, tag)
    if refusal is not None and not records:
        raise Refused(f"the tag {tag} is refused: {refusal}")
    return _members(remote, records)


def write(
    remote: Remote, policy: TrustPolicy, key: SecretKey | None, tag: str, new: Members
) -> None:
    """Add `new` to the tag, and drop the entries that the remote no longer has."""
    earlier = _variants(remote, policy, tag)[0]
    listed = json.dumps(sorted(new | _surviving(remote, earlier, new))).encode()
    with Scratch() as scratch:
        (store := Store(scratch.path)).prepare()
        blob, parts = store.put_bytes(listed, ".json"), {TAG: tag}
        request, includes = request_id(parts), sorted({record.key for record in earlier})
        # A tag can return to an earlier list. Under the earlier key, two would include each other.
        abi = {"members": blob.digest, "includes": digest({"keys": " ".join(includes)})}
        metadata = {"includes": includes}
        latest = _latest(earlier)
        if len(latest) == 1 and latest[0].files[LIBRARY] == blob:  # Unchanged, so only renewed.
            abi, metadata = dict(latest[0].abi), dict(latest[0].metadata)
        record = Record(
            key=key_of(request, {}, abi, {}),
            request=request,
            parts=parts,
            toolchain={},
            abi=abi,
            inputs={},
            files={LIBRARY: blob},
            details=store.put_bytes(b"{}", ".json"),
            metadata=metadata,
            name=tag,
            target="",
            backend=TAG,
            kind="support",
            seconds=0.0,
            created=round(time.time(), 3),
        )
        remote.put(store, record, key)


def _variants(remote: Remote, policy: TrustPolicy, tag: str) -> tuple[list[Record], Refused | None]:
    request, records, refusal = request_id({TAG: tag}), [], None
    for opened in remote.envelopes(request)[0].values():
        try:
            if isinstance(opened, Envelope):
                policy.check(opened)
                records.append(opened.record)
        except Refused as error:
            refusal = error
    return records, refusal


def _members(remote: Remote, records: list[Record]) -> Members:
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

    return set().union(*at_once(fetch, _latest(records)))


def _latest(records: list[Record]) -> list[Record]:
    """The variants that no other includes, each once however many have signed it."""
    included = {str(key) for record in records for key in record.metadata.get("includes", ())}
    return list({record.key: record for record in records if record.key not in included}.values())


def _surviving(remote: Remote, records: list[Record], known: Members) -> Members:
    """The tag's entries besides `known` whose records are still in the remote."""
    members: Members = set()
    try:
        members = _members(remote, records)
    except Damaged:  # The latest list is lost, and earlier ones may not be.
        for record in records:
            with suppress(Damaged):
                members |= _members(remote, [record])

    def survives(member: tuple[RequestId, str]) -> bool:
        try:
            return remote.transport.stat(record_path(*member)) is not None
        except Unreachable as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            return True  # A bucket that may not be listed does not say what is missing.

    others = list(members - known)
    return set(compress(others, at_once(survives, others)))
