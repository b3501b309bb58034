"""A framework's files in one entry, with the names and modes that they are to get back.

One file is the entry's library, and the others are its extras. The entry's metadata holds:

    library      the name of that one file
    executable   the names of the files that may be run, if there are any
    pickles      true if reading a file runs code that it holds
    keyed        see `surroundings`
"""

import os
import stat
from collections.abc import Collection, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import TypeAlias

from kernelcache.cache.action import Library
from kernelcache.cache.hit import Hit
from kernelcache.errors import SpecError, StoreError
from kernelcache.store.files import Damaged, chunks_of, write_atomically
from kernelcache.store.records import EXTRA, LIBRARY

Content: TypeAlias = bytes | os.PathLike[str]

# The file that `ls` shows as a group's library, where it has one of these.
_BINARIES = (".so", ".dylib", ".cubin", ".hsaco", ".metallib")


class Files(dict[str, Path]):
    """Each file's path, by the name that it was stored with."""

    machine: Mapping[str, str] = MappingProxyType({})
    """What the files assume of a machine."""
    executable: Collection[str] = ()

    def copy_to(self, folder: str | os.PathLike[str]) -> None:
        """Write each file below `folder`, unless it is there and whole. Raises StoreError."""
        for name in sorted(self, reverse=True):  # Markers such as .done come last.
            place = Path(folder, name)
            try:
                if not (place.is_file() and place.read_bytes() == self[name].read_bytes()):
                    write_atomically(place, chunks_of(self[name]))
                if name in self.executable:
                    mode = place.stat().st_mode
                    place.chmod(mode | (mode & 0o444) >> 2)  # Whoever may read it may run it.
            except OSError as error:
                raise StoreError(f"cannot write {name} to {folder}: {error}") from error

    def copy_as(self, path: str | os.PathLike[str]) -> None:
        """Write a group's only file to `path`, whatever its stored name. Raises StoreError."""
        (file,) = self.values()
        Files({Path(path).name: file}).copy_to(Path(path).parent)


def as_library(files: Mapping[str, Content], folder: Path, **more: object) -> Library:
    """`folder` gets a file or a link for each. Raises SpecError or StoreError."""
    if not files:
        raise SpecError("a FileGroup needs at least one file")
    paths = {}
    for index, (name, content) in enumerate(files.items()):
        _check(name, content, files)
        path = paths[name] = folder / f"{index}{Path(name).suffix}"
        try:
            if isinstance(content, os.PathLike):
                path.symlink_to(os.path.abspath(content))
            else:
                path.write_bytes(content)
        except OSError as error:
            raise StoreError(f"cannot copy {name}: {error}; set TMPDIR to one with space") from None
    main = min(paths, key=lambda name: (not name.endswith(_BINARIES), name))
    executable = [name for name, path in paths.items() if path.stat().st_mode & stat.S_IXUSR]
    metadata = {"library": main, "executable": executable, **more}
    return Library(
        paths.pop(main),
        extras=paths,
        metadata={field: value for field, value in metadata.items() if value},
    )


def named(hit: Hit, paths: Mapping[str, Path]) -> Files:
    """`paths` go by the record's names. Raises Damaged."""
    main = hit.record.metadata.get("library", LIBRARY)
    files = Files({main if n == LIBRARY else n.removeprefix(EXTRA): p for n, p in paths.items()})
    for name in files:
        if not _is_plain(name):
            raise Damaged(f"it holds {name!r}, which leads out of the folder")
    files.machine, files.executable = hit.record.abi, hit.record.metadata.get("executable", ())
    return files


def _is_plain(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and not {"", ".", ".."} & {*name.split("/")}


def _check(name: str, content: object, others: Collection[str]) -> None:
    if not _is_plain(name):
        raise SpecError(
            f"a file in a FileGroup needs a plain file name, or one below a folder, not {name!r}"
        )
    for parent in map(str, Path(name).parents):
        if parent in others:
            raise SpecError(f"{parent} cannot be both a file and the folder of {name}")
    if not isinstance(content, bytes | bytearray | os.PathLike):
        raise SpecError(f"{name} must be given as bytes or a Path, not {type(content).__name__}")
    if isinstance(content, os.PathLike) and not os.path.isfile(content):
        raise SpecError(f"{name} was given as {os.fspath(content)}, which is not a file")
