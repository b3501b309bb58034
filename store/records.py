"""The record: one entry's description, as sealed JSON (see `files.seal`).

    key, request   the two hashes, which also name the file: records/RE/REQUEST/KEY.json
    parts          the named parts that hash to `request`
    toolchain, abi what built it, and what it assumes of the machine
    inputs         group ("user" or "system") -> the blob that lists those inputs
    files          name -> blob; "library" is the binary, "extra/NAME" one of the adapter's extras
    details        a blob with the sources, commands and compiler output, for `inspect`
    metadata       the adapter's own
    name, target, backend, kind, seconds, created     for people
    warmed         false if it was built under on_miss=error; absent up to release 0.2.0
    signers        only if it came from a bundle or a remote: the public keys that had signed it
    signatures     only in a shipped layer, for `import`

A blob is written as [name, size]. Readers ignore fields that they do not know.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from hashlib import sha256
from typing import Any, NamedTuple

from kernelcache.base.hashes import Key, RequestId, entry_key
from kernelcache.store.files import Damaged, seal, unseal

# A record is about 1 KiB, since lists of inputs live in blobs. Only metadata can grow one.
MAX_RECORD_BYTES = 1024**2
# Enough for every branch, toolchain and GPU that one kernel is built for; each costs a miss a read.
MAX_VARIANTS = 64

LIBRARY = "library"
EXTRA = "extra/"
SUFFIX = re.compile(r"(\.[A-Za-z0-9_]{1,16})?")
BLOB_NAME = re.compile(r"[0-9a-f]{64}" + SUFFIX.pattern)


class Blob(NamedTuple):
    name: str
    """The content's SHA-256, then the original suffix, by which loaders pick a format."""
    size: int

    @property
    def digest(self) -> str:
        return self.name[:64]

    @property
    def suffix(self) -> str:
        return self.name[64:]

    def check(self, digest: str, size: int) -> None:
        if (digest, size) != (self.digest, self.size):
            raise Damaged(f"blob {self.name[:12]} does not match its checksum")

    def checked(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Pass a stream on, and raise Damaged at its end unless it was this blob."""
        hasher, size = sha256(), 0
        for chunk in chunks:
            hasher.update(chunk)
            size += len(chunk)
            yield chunk
        self.check(hasher.hexdigest(), size)

    def unreadable(self, error: OSError) -> Damaged:
        return Damaged(f"blob {self.name[:12]}: {error.strerror}")


@dataclass(frozen=True)
class Record:
    """One stored entry."""

    key: Key
    request: RequestId
    parts: Mapping[str, str]
    toolchain: Mapping[str, str]
    abi: Mapping[str, str]
    inputs: Mapping[str, Blob]
    files: Mapping[str, Blob]
    details: Blob
    metadata: Mapping[str, Any]
    name: str
    target: str
    backend: str
    kind: str
    seconds: float
    created: float
    signers: Sequence[str] | None = None
    warmed: bool | None = None

    @property
    def blobs(self) -> list[Blob]:
        return list(dict.fromkeys([*self.files.values(), *self.inputs.values(), self.details]))

    def encode(self) -> bytes:
        return seal({name: value for name, value in vars(self).items() if value is not None})

    @classmethod
    def decode(cls, data: bytes) -> "Record":
        """Read a record that this cache wrote. One from elsewhere needs validating as well."""
        body = unseal(data)
        try:
            values = {name: body[name] for name in _FIELDS}
            for group in ("inputs", "files"):
                values[group] = {name: _blob(*blob) for name, blob in values[group].items()}
            values["details"] = _blob(*values["details"])
            values["files"][LIBRARY]
        except (KeyError, TypeError, AttributeError) as error:
            raise Damaged(f"it is not a record: {error!r}") from None
        return cls(**values, signers=body.get("signers"), warmed=body.get("warmed"))


_FIELDS = [field.name for field in fields(Record) if field.default is not None]


def _blob(name: str, size: int) -> Blob:
    if not BLOB_NAME.fullmatch(name) or size < 0:
        raise Damaged(f"it names the impossible blob {name!r}")
    return Blob(name, size)


def key_of(
    request: RequestId,
    toolchain: Mapping[str, str],
    abi: Mapping[str, str],
    inputs: Mapping[str, Blob],
) -> Key:
    return entry_key(request, toolchain, abi, {name: blob.digest for name, blob in inputs.items()})
