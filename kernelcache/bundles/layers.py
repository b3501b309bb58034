"""A shipped layer, as a folder or as an image's filesystem. Its files, in a tar stream's order:

    kernelcache-layer.json           a bundle's head
    v1/records/RE/REQUEST/KEY.json   a stored record, with its `signers` and their `signatures`
    v1/blobs/SH/NAME
    v1/tags/NAME.tag                 if it holds a tag

That is a bundle under other names. So `import` checks the very files that a mount would load.
"""

import io
import os
import re
import shutil
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from kernelcache.bundles import archive
from kernelcache.bundles.archive import File
from kernelcache.errors import StoreError
from kernelcache.store import tags
from kernelcache.store.disk import FORMAT, Store
from kernelcache.store.files import Damaged, seal, unseal
from kernelcache.store.records import Blob, Record

_HEAD = "kernelcache-layer.json"
# Whatever the umask: every user may read a layer, and only its owner may write it.
_FILE_MODE, _FOLDER_MODE = 0o644, 0o755
# What a package or a repository may keep in the folder before its first export.
_COMPANIONS = {"__init__.py", "__pycache__", ".gitignore", ".gitkeep"}
_STAGING = ".kernelcache-export-"
_PLACES = Store("")
_DEEPEST = 4
_MAX_TAG_BYTES = 8 * 1024**2


def of_bundle(members: Iterable[File], tag: str | None) -> Iterator[File]:
    listed = []
    for name, size, chunks in members:
        if name.startswith("blobs/"):
            yield File(_PLACES.blob_path(Blob(name.removeprefix("blobs/"), size)), size, chunks)
        elif name.startswith("records/"):
            envelope = unseal(b"".join(chunks))
            signed = {"signatures": envelope["signatures"], "signers": [*envelope["signatures"]]}
            record = Record.decode(data := seal(envelope["record"] | signed))
            listed.append(tags.Member.of(record))
            yield File.of(_PLACES.record_path(record), data)
        else:
            yield File(_HEAD, size, chunks)
    if tag is not None:
        yield File.of(tags.path_of(_PLACES, tag), tags.lines(listed))


def tar(layer: Iterable[File]) -> Iterator[bytes]:
    """Everything in it belongs to the superuser, and has no time."""
    made: set[PurePosixPath] = set()
    for file in layer:
        for folder in reversed(PurePosixPath(file.name).parents[:-1]):
            if folder not in made:
                made.add(folder)
                member = tarfile.TarInfo(str(folder))
                member.type, member.mode = tarfile.DIRTYPE, _FOLDER_MODE
                yield member.tobuf(tarfile.USTAR_FORMAT)
        # Only a tag's name can be too long for a header of one block.
        is_tag = file.name.startswith(_PLACES.tags)
        yield from file.in_tar(tarfile.PAX_FORMAT if is_tag else tarfile.USTAR_FORMAT)
    yield archive.END


class Members(archive.Members):
    """Reads a layer's tar stream as a bundle."""

    def small(self, prefix: str, limit: int) -> tuple[str, bytes]:
        name, data = super().small(prefix, limit)
        if name == archive.HEAD:
            return name, data
        if not isinstance(record := unseal(data), dict):
            raise Damaged(f"the member {name!r} is not a record")
        record.pop("signers", None)  # Only the signatures can say.
        try:
            return name, seal({"signatures": record.pop("signatures", {}), "record": record})
        except ValueError as error:
            raise Damaged(f"the member {name!r} is not a record: {error}") from None

    def header(self) -> tarfile.TarInfo:
        for _ in range(_DEEPEST + 1):
            if not (member := super().header()).isdir():
                break
        name = re.sub(rf"^{FORMAT}/(records|blobs)/(\w+/)+", r"\1/", member.name)
        member.name = archive.HEAD if name == _HEAD else name
        return member

    def finish(self) -> None:
        try:
            with tarfile.open(fileobj=io.BytesIO(self.read(_MAX_TAG_BYTES)), mode="r:") as rest:
                for member in rest:
                    is_plain = member.isreg() or member.isdir()
                    if not (is_plain and re.fullmatch(rf"{_PLACES.tags}(/[^/]+)?", member.name)):
                        raise Damaged(f"it holds something that no record names: {member.name!r}")
        except tarfile.TarError as error:
            raise Damaged(f"its end cannot be read: {error}") from None
        super().finish()


def write(layer: Iterable[File], folder: Path) -> int:
    """Replaces the layer in `folder` once the new one is whole. Gives its size. Raises OSError."""
    _check_replaceable(folder)
    if not folder.exists():
        folder.mkdir(parents=True)
        folder.chmod(_FOLDER_MODE)
    for abandoned in folder.glob(f"{_STAGING}*"):
        shutil.rmtree(abandoned)
    total = 0
    with tempfile.TemporaryDirectory(prefix=_STAGING, dir=folder) as staging:
        for name, size, chunks in layer:
            (path := Path(staging, name)).parent.mkdir(parents=True, exist_ok=True)
            with open(path, "wb") as file:
                file.writelines(chunks)
            total += size
        for path in Path(staging).rglob("*"):
            path.chmod(_FOLDER_MODE if path.is_dir() else _FILE_MODE)
        os.replace(Path(staging, _HEAD), folder / _HEAD)
        if os.path.lexists(folder / FORMAT):
            os.rename(folder / FORMAT, Path(staging, "replaced"))
        os.rename(Path(staging, FORMAT), folder / FORMAT)
    return total


def _check_replaceable(folder: Path) -> None:
    if str(folder) == "-" or (folder.exists() and not folder.is_dir()):
        raise StoreError(f"{folder} is not a folder; name a folder for the layer")
    if os.path.exists(Store(folder).ledger):
        raise StoreError(f"{folder} is a cache's root; name another folder for the layer")
    names = {path.name for path in folder.glob("*") if not path.name.startswith(_STAGING)}
    if _HEAD not in names and (others := names - _COMPANIONS):
        raise StoreError(
            f"{folder} is not a layer that `export` wrote, and holds {min(others)}; "
            "name a new or empty folder"
        )
