"""A path of its own for each kernel's library, so that no two share their static variables.

Identical binaries are one file in the store, and the loader maps a file only once.
"""

from pathlib import Path

from kernelcache.adapters.calls.symbols import unloadable
from kernelcache.base.hashes import digest
from kernelcache.cache.build_cache import BuildCache
from kernelcache.errors import NoBuildFolder
from kernelcache.store.files import chunks_of, write_atomically

_owners: dict[Path, dict[str, str]] = {}


def own_path(library: Path, owner: dict[str, str], builds: BuildCache) -> str:
    """The library's path, or a copy's if another owner has loaded it. Raises Unloadable."""
    if _owners.setdefault(library, owner) == owner:
        return str(library)
    try:
        temporary = builds.tiers.temporary
    except NoBuildFolder:
        temporary = None
    if temporary is None or temporary.noexec:
        why = "kernels with identical binaries share their static variables"
        builds.warnings.once(
            why, f"{why}; set TMPDIR to a folder where code may be written and run"
        )
        return str(library)
    if not (copy := Path(temporary.root, f"{digest(owner)[:16]}-{library.name}")).exists():
        try:
            write_atomically(copy, chunks_of(library))
        except OSError as error:
            raise unloadable(str(library), error) from error
    return str(copy)
