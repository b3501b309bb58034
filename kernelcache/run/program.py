"""The program that a snapshot belongs to: its scripts, its packages and its own code."""

import os
import re
import shutil
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from hashlib import sha256
from itertools import islice, pairwise
from pathlib import Path

import platformdirs

from kernelcache.base.installed import package_infos, recorded_files
from kernelcache.errors import StoreError

_MOST_FOLDERS = 200


class Program:
    """Make it before the command starts. Its processes note the code that they run in `notes`."""

    def __init__(self, command: Sequence[str], notes: Path, cache_root: Path) -> None:
        self.command, self._notes = command, notes
        notes.touch()
        self._started = time.time_ns()
        self.generated = [str(cache_root), platformdirs.user_cache_dir(), tempfile.gettempdir()]
        """Folders in which Python files are not the program's own."""
        paths = sysconfig.get_paths()
        self._sites = [
            path for path in sys.path if path.endswith(("/site-packages", "/dist-packages"))
        ]
        installed = [
            *self._sites,
            paths["stdlib"],
            paths["scripts"],
            str(Path(__file__).parents[1]),
        ]
        self._installed = _prefixes(installed)
        words = [part for word in command for part in dict.fromkeys([word, *word.split()])]
        scripts = [word for word in words if word.endswith((".py", ".sh")) and os.path.isfile(word)]
        scripts += filter(os.path.isfile, command[:1] if self._is_own_tool(command[0]) else ())
        real = dict.fromkeys(map(os.path.realpath, scripts))
        self._scripts = [path for path in real if not path.startswith(self._installed)]
        modules = [name for option, name in pairwise(words) if option == "-m" and not self._scripts]
        self.name = " ".join([*map(os.path.basename, self._scripts), *modules[:1]])
        """Empty if the command names no script or module."""
        self.root = os.path.dirname(self._scripts[0]) if self._scripts else os.path.realpath(".")
        """Its files are named from this folder, so that they still match after a move."""

    @cached_property
    def environment(self) -> dict[str, str]:
        """Python, the folders on PYTHONPATH, and each installed package with its files."""
        folders = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        own = [path for path in map(os.path.realpath, folders) if self._is_own(path + os.sep)]
        found = {"Python": sys.version.split()[0]}
        found["PYTHONPATH"] = " ".join(os.path.relpath(path, self.root) for path in own)
        for package in package_infos(self._sites):
            name, _, version = package.stem.partition("-")
            rows = (row for row in recorded_files(package) if not row.startswith(b"__editable__"))
            contents = sha256(b"".join(rows)).hexdigest()[:8]
            if name != "kernelcache":
                found.setdefault(f"package {name}", f"{version} ({contents})")
        return found

    def own_files(self, earlier: Iterable[str]) -> list[str]:
        """The code that has run so far, and `earlier`, as paths from the root.

        Raises StoreError if they are unknown, or if one is no longer what the program ran.
        """
        try:
            notes = [note.split(b" ", 1) for note in self._notes.read_bytes().split(b"\0")[:-1]]
        except FileNotFoundError:
            raise StoreError("TMPDIR was full or was cleaned, so its code is unknown") from None
        ran = [(os.fsdecode(path), int(changed)) for changed, path in notes]
        unseen = [*self._scripts, *(os.path.normpath(f"{self.root}/{name}") for name in earlier)]
        ran += [(path, 0) for path in [*unseen, *(() if notes else self._python_files())]]
        written, names = {path for path, changed in ran if changed < 0}, set()
        for path, changed in ran:
            if changed < 0 or not self._is_own(path):
                continue
            path = real if (real := os.path.realpath(path)) in self._scripts else path
            name, now = os.path.relpath(path, self.root), _changed(path)
            if changed >= self._started and (path in written or name.startswith("../") or not now):
                continue  # The program generated it.
            if now != changed if changed else not 0 < now < self._started:
                raise StoreError(f"{path} changed while the command ran")
            names.add(name)
        return sorted(names)

    def settings_lines(self) -> list[str]:
        """The lines that may give it variables: of its shell scripts, and of `.env` files."""
        paths = [Path(path) for path in self._scripts if not path.endswith(".py")]
        for start in (Path(self.root), Path.cwd()):  # dotenv searches upwards.
            paths += [*start.glob(".env.*"), *(each / ".env" for each in (start, *start.parents))]
        lines = []
        for path in filter(os.path.isfile, dict.fromkeys(paths)):
            with suppress(OSError):
                lines += path.read_text("utf-8-sig", "surrogateescape").splitlines()
        return [re.sub(r"\s*=\s*", "=", line.strip(), count=1) for line in lines]

    def _is_own(self, path: str) -> bool:
        others = [
            each for each in _prefixes(self.generated) if not f"{self.root}/".startswith(each)
        ]
        return not path.startswith((*self._installed, *others))

    @staticmethod
    def _is_own_tool(word: str) -> bool:
        """Whether it is a script that the command names by its path."""
        with suppress(OSError), open(word, "rb") as file:
            return shutil.which(word) == word and file.read(2) == b"#!"
        return False

    def _python_files(self) -> Iterator[str]:
        """Where no Python has noted its code, as under `python -I`, any nearby may be it."""
        for folder, children, names in islice(os.walk(self.root), _MOST_FOLDERS):
            is_environment = "pyvenv.cfg" in names or folder == "/"
            children[:] = sorted(c for c in children if c.isidentifier() and not is_environment)
            paths = (os.path.join(folder, name) for name in names if name.endswith(".py"))
            yield from (path for path in paths if 0 < _changed(path) < self._started)


def _prefixes(folders: Iterable[str]) -> tuple[str, ...]:
    return tuple({os.path.join(f, "") for each in folders for f in (each, os.path.realpath(each))})


def _changed(path: str) -> int:
    with suppress(OSError):
        return os.stat(path).st_ctime_ns
    return 0
