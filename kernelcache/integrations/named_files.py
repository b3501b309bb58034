"""A framework's files in one entry, with the names and modes that they are to get back.

One file is the entry's library, and the others are its extras. The entry's metadata holds:

    library      the name of that one file
    executable   the names of the files that may be run, if there are any
    pickles      true if reading a file runs code that it holds
"""

import stat
from collections.abc import Mapping
from pathlib import Path

from kernelcache.cache.action import Library
from kernelcache.cache.hit import Hit
from kernelcache.store.files import Damaged
from kernelcache.store.records import EXTRA, LIBRARY


def as_library(files: Mapping[str, Path], main: str, *, pickles: bool) -> Library:
    executable = [name for name, path in files.items() if path.stat().st_mode & stat.S_IXUSR]
    metadata = {"library": main, "executable": executable, "pickles": pickles}
    return Library(
        files[main],
        extras={name: path for name, path in files.items() if name != main},
        metadata={field: value for field, value in metadata.items() if value},
    )


def stored_names(hit: Hit) -> dict[str, str]:
    """Each file's real name, and its name in the record."""
    main = hit.record.metadata.get("library", LIBRARY)
    return {
        main if name == LIBRARY else name.removeprefix(EXTRA): name for name in hit.record.files
    }


def copy_out(hit: Hit, name: str, stored_as: str, folder: Path) -> None:
    """Write one file below `folder`. Raises Damaged or OSError."""
    place = hit.copy(stored_as, below(folder, name))
    if name in hit.record.metadata.get("executable", ()):
        mode = place.stat().st_mode
        place.chmod(mode | (mode & 0o444) >> 2)  # Whoever may read it may run it.


def below(folder: Path, name: str) -> Path:
    """The place of a file whose name came with an entry. Raises Damaged."""
    if not isinstance(name, str) or "\0" in name or {"", ".", ".."} & {*name.split("/")}:
        raise Damaged(f"it holds {name!r}, which leads out of the folder")
    return folder / name
