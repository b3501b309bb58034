"""A layer as an ordinary container image: a manifest, a config and one gzip-compressed tar.

Runtimes mount only such images, and no other kind of artifact.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from kernelcache.base.scratch import Scratch
from kernelcache.bundles import archive, layers, registries
from kernelcache.bundles.registries import Reference, Repository
from kernelcache.errors import SpecError, StoreError
from kernelcache.store.files import Damaged
from kernelcache.store.records import Blob, Record

_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
# A mirror may turn a manifest into Docker's kind. A registry calls a list absent unless we take it.
_ACCEPTED = [
    _MANIFEST,
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
]
_CONFIG = "application/vnd.oci.image.config.v1+json"
_LAYER = "application/vnd.oci.image.layer.v1.tar+gzip"
_LABEL = "kernelcache.layer"
_MAX_JSON_BYTES = 4 * 1024**2
_CHUNK = 1 << 18
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


class _Descriptor(BaseModel):
    digest: str = Field(pattern=r"^sha256:[0-9a-f]{64}$")
    size: int = Field(ge=0)


class _Manifest(BaseModel):
    config: _Descriptor
    layers: tuple[_Descriptor]


def push(address: str, layer: Iterable[archive.File], records: Sequence[Record]) -> tuple[str, int]:
    """Gives the image's digest and size. Its tag moves only once all of it is there."""
    if (reference := Reference.parse(address)).digest:
        raise SpecError(f"{address} names a digest; export to oci://HOST/REPOSITORY:TAG")
    unpacked = sha256()
    with Scratch() as scratch, registries.opened(reference) as repository:

        def upload(media_type: str, chunks: Iterable[bytes]) -> dict[str, Any]:
            hasher, path = sha256(), Path(scratch.path, "blob")
            with open(path, "wb") as file:
                file.writelines(_noting(hasher.update, chunks))
            digest, size = f"sha256:{hasher.hexdigest()}", path.stat().st_size
            descriptor = {"mediaType": media_type, "digest": digest, "size": size}
            repository.upload_blob(str(path), repository.container, descriptor)
            return descriptor

        packed = upload(_LAYER, archive.zipped(_noting(unpacked.update, layers.tar(layer))))
        config = {
            "architecture": _architecture(records),
            "os": "linux",
            "config": {"Labels": {_LABEL: str(archive.FORMAT)}},
            "rootfs": {"type": "layers", "diff_ids": [f"sha256:{unpacked.hexdigest()}"]},
        }
        manifest = {
            "schemaVersion": 2,
            "mediaType": _MANIFEST,
            "config": upload(_CONFIG, [json.dumps(config).encode()]),
            "layers": [packed],
        }
        # Not sooner: some registries refuse every question about a repository that is yet to be.
        with suppress(registries.Absent):
            if _layer_of(repository) is None:
                raise StoreError("it is an image that `export` did not write; name another tag")
        sent = repository.upload_manifest(manifest, repository.container).request.body
    return f"sha256:{sha256(sent).hexdigest()}", packed["size"]


@contextmanager
def pulled(address: str) -> Iterator[tuple[archive.Readable, int]]:
    """The image's compressed tar, and its size. Reading its end raises Damaged if it is wrong."""
    with registries.opened(Reference.parse(address)) as repository:
        if (layer := _layer_of(repository)) is None:
            raise StoreError("it is not an image that `kernelcache export` wrote")
        yield _Reader(_download(repository, layer)), layer.size


def _layer_of(repository: Repository) -> _Descriptor | None:
    """None for an image that is not ours. oras checks no digest."""
    data = _Reader(repository.manifest(_ACCEPTED).iter_content(_CHUNK)).read(_MAX_JSON_BYTES)
    if repository.container.digest not in (None, f"sha256:{sha256(data).hexdigest()}"):
        raise StoreError("the registry sent a manifest that does not match the digest")
    try:
        manifest = _Manifest.model_validate_json(data)
        config = json.loads(_Reader(_download(repository, manifest.config)).read(_MAX_JSON_BYTES))
        return manifest.layers[0] if _LABEL in config["config"]["Labels"] else None
    except Damaged as error:
        raise StoreError(f"the image's config is damaged: {error}") from None
    except (ValueError, KeyError, TypeError):
        return None


def _download(repository: Repository, descriptor: _Descriptor) -> Iterator[bytes]:
    response = repository.get_blob(repository.container, descriptor.digest, stream=True)
    blob = Blob(descriptor.digest.removeprefix("sha256:"), descriptor.size)
    return blob.checked(response.iter_content(_CHUNK))


def _architecture(records: Sequence[Record]) -> str:
    """Of the entries, not of the machine that exports them."""
    machine = min(record.abi.get("machine", "x86_64") for record in records)
    return _ARCHITECTURES.get(machine, machine)


def _noting(note: Callable[[bytes], None], chunks: Iterable[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        note(chunk)
        yield chunk


class _Reader:
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks, self._waiting = iter(chunks), bytearray()

    def read(self, size: int = _CHUNK, /) -> bytes:
        while len(self._waiting) < size and (chunk := next(self._chunks, None)) is not None:
            self._waiting += chunk
        data = bytes(self._waiting[:size])
        del self._waiting[:size]
        return data
