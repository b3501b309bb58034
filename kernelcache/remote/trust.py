"""The rules for letting in an entry from a bundle or a remote."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from ipaddress import ip_address
from urllib.parse import urlsplit

from kernelcache.errors import ToolchainError
from kernelcache.remote import signing
from kernelcache.remote.envelope import Envelope
from kernelcache.remote.signing import PUBLIC_KEY
from kernelcache.settings import Settings
from kernelcache.store.records import Record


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
    """Our own public key, which is trusted. A cache that signs takes in nothing unsigned, since it
    would then sign that."""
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
        accepted = {*self.trusted_keys, *filter(None, [self.own_key])}
        if any(map(envelope.signed_by, accepted)):
            return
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
        if not accepted:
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
