"""A record as it travels, in a bundle or a remote.

An envelope is sealed JSON (see `files.seal`): `{"record": {...}, "signatures": {KEY: SIGNATURE}}`.
A signature covers the whole record, and through the record's hashes every file of the entry.
"""

import json
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kernelcache.base.hashes import request_id
from kernelcache.remote.signing import SecretKey, is_signed_by
from kernelcache.store.disk import Store
from kernelcache.store.files import Damaged, seal, unseal
from kernelcache.store.records import EXTRA, LIBRARY, MAX_RECORD_BYTES, Blob, Record, key_of

MAX_ENVELOPE_BYTES = MAX_RECORD_BYTES + 4096
# A list of inputs is parsed in memory. All of torch's and CUDA's headers come to about 1 MiB.
_MAX_LISTING_BYTES = 32 * 1024**2
# So that a signature that the same key made for another purpose is worth nothing here.
_PURPOSE = b"kernelcache record 1\0"

_Blob = tuple[str, Annotated[int, Field(strict=True, ge=0)]]
_Seconds = Annotated[float, Field(strict=True, ge=0, lt=1e11)]


class _Record(BaseModel):
    model_config = ConfigDict(hide_input_in_errors=True)

    key: str
    request: str
    parts: dict[str, str]
    toolchain: dict[str, str]
    abi: dict[str, str]
    inputs: dict[Literal["user", "system"], _Blob]
    files: dict[str, _Blob]
    details: _Blob
    metadata: dict[str, Any]
    name: str
    target: str
    backend: str
    kind: Literal["kernel", "support"]
    seconds: _Seconds
    created: _Seconds


class _Envelope(BaseModel):
    record: _Record
    signatures: dict[str, str]


@dataclass(frozen=True)
class Envelope:
    record: Record
    signatures: dict[str, str]
    signed: bytes
    """The record with any fields of a later release, as the signer saw it."""
    data: bytes
    """The whole envelope."""

    def signed_by(self, public_key: str) -> bool:
        signature = self.signatures.get(public_key)
        return signature is not None and is_signed_by(public_key, signature, _PURPOSE + self.signed)


def without_sources(store: Store, record: Record) -> tuple[Record, bytes]:
    """The record with other details, and those. A log can quote a source. Raises Damaged."""
    commands = json.loads(store.read_blob(record.details)).get("commands", [])
    data = json.dumps({"sources": [], "commands": commands, "log": ""}).encode()
    return replace(record, details=Blob(f"{sha256(data).hexdigest()}.json", len(data))), data


def wrap(record: Record, key: SecretKey | None) -> bytes:
    record = replace(record, signers=None)
    signatures = {key.public: key.sign(_PURPOSE + record.encode())} if key else {}
    return seal({"record": unseal(record.encode()), "signatures": signatures})


def unwrap(data: bytes) -> Envelope:
    """Raises Damaged unless the record is well formed and its hashes follow from its fields."""
    body = unseal(data)
    try:
        _Envelope.model_validate(body)
        signed = seal(body["record"])
    except ValidationError as error:
        first = error.errors()[0]
        raise Damaged(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except (ValueError, RecursionError) as error:
        raise Damaged(f"it is not a record: {error}") from None
    record = replace(Record.decode(signed), signers=None)  # Only `TrustPolicy.admit` can say.
    key = key_of(request_id(record.parts), record.toolchain, record.abi, record.inputs)
    if (record.request, record.key) != (request_id(record.parts), key):
        raise Damaged("its key does not follow from its fields")
    if len(signed) > MAX_RECORD_BYTES:
        raise Damaged(f"it is over the limit of {MAX_RECORD_BYTES:,} bytes")
    if any(blob.size > _MAX_LISTING_BYTES for blob in record.inputs.values()):
        raise Damaged(f"its list of inputs is over the limit of {_MAX_LISTING_BYTES:,} bytes")
    for name in record.files.keys() - {LIBRARY}:
        # An adapter may well make a path of an extra's name.
        if not name.startswith(EXTRA) or "\0" in name or {"", ".."} & set(name.split("/")):
            raise Damaged(f"the file name {name!r} could lead out of the store")
    return Envelope(record, body["signatures"], signed, data)
