"""A record as it travels, in a bundle or a remote, and the rules for letting one in.

An envelope is sealed JSON (see `files.seal`): `{"record": {...}, "signatures": {KEY: SIGNATURE}}`.
A signature covers the whole record, and through the record's hashes every file of the entry.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from hashlib import sha256
from ipaddress import ip_address
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kernelcache.base.hashes import request_id
from kernelcache.errors import ToolchainError
from kernelcache.remote import signing
from kernelcache.remote.signing import PUBLIC_KEY, SecretKey, is_signed_by
from kernelcache.settings import Settings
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


class Refused(Exception):
    """A well-formed entry that the settings do not trust."""


class HoldsPickles(Refused):
    """An import skips such an entry, whereas any other refusal rejects the whole bundle."""


@dataclass(frozen=True)
class TrustPolicy:
    """Which entries from elsewhere are let in. With no arguments, all but pickles are."""

    trusted_keys: tuple[str, ...] = ()
    trust_pickles: bool = False
    own_key: str | None = None
    """Our own public key. A cache that signs must not take in, and then sign, an unsigned entry."""
    doubt: str | None = None
    """Why nothing is let in."""
    needs_signature: str | None = None
    """Why a trusted signature is needed even where no key is set."""
    notes_signers: bool = False
    """False for what counts as built here, such as a worker's builds."""

    @classmethod
    def of(cls, settings: Settings) -> "TrustPolicy":
        return cls(
            signing.trusted_keys(settings),
            settings.trust_pickles,
            doubt=settings.doubt("trusted_keys"),
            needs_signature=settings.doubt("signing_key"),
            notes_signers=True,
        )

    @classmethod
    def of_remote(cls, settings: Settings, address: str) -> "TrustPolicy":
        """`address` is the URL to which the remote's requests go."""
        if (policy := cls.of(settings)).needs_signature:
            return policy
        key, why = signing.signing_key(settings), None
        if is_open_to_the_network(address) and not settings.trust_http:
            why = (
                "anyone on the network can change what plain http:// brings; use https://, or "
                "signatures and trusted_keys, or set trust_http (KERNELCACHE_TRUST_HTTP)"
            )
        return replace(policy, own_key=key.public if key else None, needs_signature=why)

    def admit(self, envelope: Envelope) -> Record:
        """The record to store, which notes who had signed it. Raises Refused."""
        self.check(envelope)
        if not self.notes_signers:
            return envelope.record
        signers: Iterable[str] = ()
        with suppress(ToolchainError):  # Without cryptography, it counts as unsigned.
            signers = sorted(
                filter(envelope.signed_by, filter(PUBLIC_KEY.fullmatch, envelope.signatures))
            )
        return replace(envelope.record, signers=list(signers))

    def check(self, envelope: Envelope) -> None:
        """Raises Refused."""
        if self.doubt:
            raise Refused(f"its signature cannot be checked: {self.doubt}")
        if any(map(envelope.signed_by, self.trusted_keys)):
            return
        accepted = {*self.trusted_keys, *filter(None, [self.own_key])}
        if self.needs_signature and not accepted:
            raise Refused(f"it has no trusted signature, and {self.needs_signature}")
        if envelope.record.metadata.get("pickles") and not self.trust_pickles:
            if signer := min(envelope.signatures, default="")[:60]:
                raise HoldsPickles(
                    f"it holds pickles, and its signer is not trusted; if you trust the key "
                    f"{signer!r}, add it to trusted_keys (KERNELCACHE_TRUSTED_KEYS)"
                )
            raise HoldsPickles(
                "it holds pickles and no signature of trusted_keys; have it signed, or set "
                "trust_pickles (KERNELCACHE_TRUST_PICKLES) if you trust where it came from"
            )
        if not accepted or (self.own_key and envelope.signed_by(self.own_key)):
            return
        if accepted & envelope.signatures.keys():
            raise Refused("it was altered after it was signed")
        if envelope.signatures:
            signer = min(envelope.signatures)[:60]
            raise Refused(f"it is signed by {signer!r}, which is not in trusted_keys")
        setting = "trusted_keys" if self.trusted_keys else "signing_key"
        raise Refused(f"it is not signed, and {setting} is set; sign it with a signing_key")


def is_open_to_the_network(address: str) -> bool:
    url = urlsplit(address)
    if url.scheme != "http" or url.hostname == "localhost":
        return False
    try:
        return not ip_address(url.hostname or "").is_loopback
    except ValueError:
        return True
