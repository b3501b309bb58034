"""Ed25519 keys, each written as one line of text so that it fits a variable or a CI secret.

    ed25519-BASE64          a public key
    ed25519.secret-BASE64   a secret key

BASE64 is the key's 32 bytes in the URL-safe alphabet, without padding. No message here quotes a
setting, which might be a secret key gone astray.
"""

import os
import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernelcache.base.text import from_utf8
from kernelcache.errors import KernelCacheError, SpecError, StoreError, ToolchainError
from kernelcache.settings import Settings
from kernelcache.store import files

_MAX_KEY_FILE_BYTES = 1024**2

PUBLIC_KEY = re.compile(r"ed25519-([\w-]{43})", re.ASCII)
SECRET_KEY = re.compile(r"ed25519\.secret-([\w-]{43})", re.ASCII)


@dataclass(frozen=True)
class SecretKey:
    text: str = field(repr=False)

    @classmethod
    def generate(cls) -> "SecretKey":
        return cls(f"ed25519.secret-{_encode(os.urandom(32))}")

    @property
    def public(self) -> str:
        return f"ed25519-{_encode(self._key().public_key().public_bytes_raw())}"

    def sign(self, message: bytes) -> str:
        return _encode(self._key().sign(message))

    def _key(self) -> Any:
        return ed25519().Ed25519PrivateKey.from_private_bytes(_decode(self.text[-43:]))


def is_signed_by(public_key: str, signature: str, message: bytes) -> bool:
    key = ed25519().Ed25519PublicKey.from_public_bytes(_decode(public_key[-43:]))
    from cryptography.exceptions import InvalidSignature

    try:
        key.verify(_decode(signature), message)
    except (InvalidSignature, ValueError):
        return False
    return True


def signing_key(settings: Settings) -> SecretKey | None:
    if why := settings.doubt("signing_key"):
        raise SpecError(why)
    if (given := settings.signing_key) is None:
        return None
    lines = _lines(given, "signing_key") if isinstance(given, Path) else [given]
    if len(lines) != 1 or not SECRET_KEY.fullmatch(lines[0]):
        raise SpecError(
            "signing_key is not a secret key; give the file that `kernelcache keygen` wrote "
            "(not the .pub), or its content"
        )
    return SecretKey(lines[0])


def trusted_keys(settings: Settings) -> tuple[str, ...]:
    keys: list[str] = []
    for given in settings.trusted_keys:
        lines = _lines(given, f"trusted_keys: {given}") if isinstance(given, Path) else [given]
        if not lines or not all(map(PUBLIC_KEY.fullmatch, lines)):
            where = given if isinstance(given, Path) else "an item"
            raise SpecError(
                f"trusted_keys: {where} is not a public key; give the .pub file that "
                "`kernelcache keygen` wrote, or its content"
            )
        keys += lines
    return tuple(keys)


def objection(settings: Settings, signers: Sequence[str] | None) -> str | None:
    """Why a stored entry, which arrived with these keys' signatures, may no longer be used."""
    if signers is None:
        return None
    if "trusted_keys" in settings.empty_keys:
        return f"it came from elsewhere, and {settings.doubt('trusted_keys')}"
    try:
        if not settings.trusted_keys or {*trusted_keys(settings)}.intersection(signers):
            return None
        if settings.signing_key and (own := signing_key(settings)) and own.public in signers:
            return None
    except KernelCacheError as error:
        return f"it came from elsewhere, and {error}"
    if signers:
        return f"it arrived signed by {signers[0]}, which is not in trusted_keys"
    return "it arrived unsigned, and trusted_keys is set"


def generate(path: Path) -> str:
    """Write a secret key to `path` and its public key to `path`.pub, and return the latter."""
    key, public_path = SecretKey.generate(), Path(f"{path}.pub")
    public = key.public
    for taken in filter(os.path.lexists, (path, public_path)):
        raise StoreError(f"{taken} exists, and a key is never overwritten; choose another name")
    created = []
    try:
        for name, text, mode in ((path, key.text, 0o600), (public_path, public, 0o644)):
            with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w") as file:
                created.append(name)
                file.write(text + "\n")
    except OSError as error:
        for unfinished in created:
            files.discard(str(unfinished))
        raise StoreError(f"cannot write {name}: {error.strerror}") from None
    return public


def _lines(path: Path, setting: str) -> list[str]:
    try:
        text = from_utf8(files.read(str(path), _MAX_KEY_FILE_BYTES))
    except (OSError, ValueError, files.Damaged) as error:
        cause = getattr(error, "strerror", error)
        raise SpecError(f"{setting} is neither a key nor a readable file: {cause}") from None
    return list(filter(None, (line.partition("#")[0].strip() for line in text.splitlines())))


def ed25519() -> Any:
    """cryptography's module for these keys. Raises ToolchainError."""
    try:
        from cryptography.hazmat.primitives.asymmetric import ed25519 as module
    except ImportError as error:
        raise ToolchainError(
            "signatures need the package cryptography; install kernelcache's `remote` extra"
        ) from error
    return module


def _encode(data: bytes) -> str:
    return urlsafe_b64encode(data).decode().rstrip("=")


def _decode(text: str) -> bytes:
    return urlsafe_b64decode(text + "==")
