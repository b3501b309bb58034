"""Files of a framework's own cache folder, as entries under a key of the framework's.

A key can have several variants, told apart by the name `contents` in their ABI. Variants never
replace each other, so they add up in a layer, a bundle or a remote.
"""

import os
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from kernelcache.base import host
from kernelcache.base.hashes import digest
from kernelcache.base.stamps import hash_file
from kernelcache.cache.action import Action, Label, Library, Needs, Outputs
from kernelcache.cache.build_cache import BuildCache
from kernelcache.cache.hit import Hit
from kernelcache.errors import StoreError, ToolchainError
from kernelcache.store.files import Damaged
from kernelcache.store.records import EXTRA, LIBRARY

CONTENTS = "contents"


class KeyedFiles:
    """Counts no hit or build, since only the framework knows whether it can use what it is given.

    A failure to store or restore is a warning, and never an error.
    """

    def __init__(
        self,
        builds: BuildCache,
        label: Label,
        key: str,
        abi: Mapping[str, str] | None = None,
        compatible: Mapping[str, Callable[[str], bool]] | None = None,
    ) -> None:
        machine = Needs.of_machine()
        self.builds = builds
        self.action = Action(
            label=label,
            parts={"framework": label.backend, "key": key},
            abi={**machine.abi, **(abi or {})},
            compatible={**machine.compatible, **(compatible or {})},
            counted=False,
        )

    def find(self, contents: str = "") -> Hit | None:
        return self._find(self._variant(contents))

    def variants(self, seen: set[str]) -> Iterator[Hit]:
        """Each variant that fits here and is not in `seen`, to which the caller may add meanwhile.

        The remote is asked only once the root and the layers have no more.
        """
        unseen = {**self.action.compatible, CONTENTS: lambda contents: contents not in seen}
        action = replace(self.action, compatible=unseen)
        while (hit := self._find(action)) and hit.record.abi.get(CONTENTS, "") not in seen:
            seen.add(hit.record.abi.get(CONTENTS, ""))
            yield hit

    def put(
        self,
        files: Mapping[str, Path],
        contents: str = "",
        *,
        seconds: float = 0,
        pickles: bool = False,
    ) -> Hit | None:
        """Store files by their paths below the folder. Returns None if they were not stored."""
        try:
            library = as_library(files, next(iter(files)), pickles=pickles)
            hit = self.builds.put(self._variant(contents), Outputs(library), seconds)
            problem = hit.problem
        except (OSError, StoreError) as error:
            problem = str(error)
        if problem is None:
            return hit
        message = f"{self.action.label.name} was built but not stored: {problem}"
        self.builds.warnings.once(self.builds.store.root, message)
        return None

    def restore(
        self, hit: Hit, folder: Path, wanted: Callable[[str], bool] = lambda name: True
    ) -> bool:
        """Write each wanted file that is missing or differs. Returns whether all are in place."""
        names = stored_names(hit)
        try:
            for name in sorted(filter(wanted, names), reverse=True):  # Markers such as .done last.
                place, blob = below(folder, name), hit.record.files[names[name]]
                if not (place.is_file() and hash_file(str(place)) == blob.digest):
                    copy_out(hit, name, names[name], folder)
        except (OSError, Damaged) as error:
            message = f"cannot restore {self.action.label.name} to {folder}: {error}"
            self.builds.warnings.once(f"restore {self.action.label.backend}", message)
            return False
        return True

    def _variant(self, contents: str) -> Action:
        abi = {**self.action.abi, CONTENTS: contents}
        return replace(self.action, abi=abi) if contents else self.action

    def _find(self, action: Action) -> Hit | None:
        with suppress(ToolchainError), self.builds.claim(action) as found:
            return found if isinstance(found, Hit) else None
        return None


def own_folder(builds: BuildCache, prefix: str, identity: Mapping[str, str]) -> Path:
    """A folder for a framework to work in, where libraries can be loaded. Raises StoreError.

    It is `PREFIX-kernelcache-HASH`, and processes of one user with the same root and `identity`
    share it. If that place is mounted noexec, it is in the root, or else lasts only until exit.
    """
    everything = {**identity, "root": builds.store.root, "user": str(os.geteuid())}
    folder = Path(f"{prefix}-kernelcache-{digest(everything)[:16]}")
    store = builds.store
    try:
        if host.is_noexec(str(folder.parent)):
            # Others may be able to redirect the path of a root in a shared folder.
            private = store.top == store.root and not builds.tiers.distrust(store)
            with suppress(OSError):
                if private:
                    store.prepare()
            usable = private and os.access(store.base, os.W_OK) and not store.noexec
            folder = Path((store if usable else builds.tiers.temporary).base, "work", folder.name)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if folder.lstat().st_uid != os.geteuid():
            raise StoreError(f"{folder} belongs to another user")
    except OSError as error:
        raise StoreError(f"cannot make {folder}: {error.strerror}") from error
    return folder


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
