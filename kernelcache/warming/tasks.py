"""Gathering all that a machine with none of our files needs to build one kernel.

The client may have no compiler to ask, so headers are found by reading the includes: every branch
of every `#if`, in every folder of the user's that has the name. An extra header does no harm. A
missing one cannot give a wrong kernel, since the client checks the result like any other entry.
"""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from kernelcache.adapters.interface import Plan
from kernelcache.adapters.sources import Unit
from kernelcache.adapters.spec_paths import split_flags
from kernelcache.adapters.toolchain.arguments import Role, library_files, parse_for_linker, values
from kernelcache.adapters.toolchain.flags import Flags
from kernelcache.adapters.toolchain.headers import HeaderWalk, SearchPath, Text, scan_file
from kernelcache.adapters.toolchain.input_recorder import InputRecorder, Place
from kernelcache.base.host import working_folder
from kernelcache.base.stamps import Stamps
from kernelcache.spec import KernelSpec

# Several times all of CUTLASS's headers.
MAX_TASK_BYTES = 256 * 1024**2

# A worker gets no links, so it needs a copy of a header at each path that leads to it.
_MAX_ALIASES = 16
_HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl", ".ipp", ".def", ".tcc")
_NAMED = re.compile(r"""["<]([\w./+-]+)[">]""")


class Immovable(Exception):
    """Why a kernel can only be built here."""


@dataclass(frozen=True)
class Task:
    spec: KernelSpec
    flags: Flags
    files: dict[str, bytes]
    """By the client's path, as an include spells it: `..` and all."""
    folders: list[str]
    hooked: Sequence[Unit] | None
    """What the client's hook made of each source, since the hook itself stays behind."""
    root: str | None
    """The client's cache, for a worker that is known to be on its machine."""


class Packer:
    """Reads each file once, however many kernels use it."""

    def __init__(self) -> None:
        self._stamps = Stamps()
        self._read = cache(Path.read_bytes)
        self._scan = cache(scan_file)

    def pack(self, spec: KernelSpec, plan: Plan, *, hooked: bool, root: str | None) -> Task:
        """The task that builds `spec` elsewhere. Raises Immovable."""
        flags = split_flags(spec, working_folder())
        arguments = parse_for_linker([*flags.compile, *flags.link])
        sdk_flags = (words[0] for role, _, words in arguments if role is Role.SDK_FOLDER)
        if why := flags.untracked or next(sdk_flags, None):
            raise Immovable(f"its flags depend on this machine: {why}")
        search = [*map(str, spec.include_dirs), *flags.roots.values()]
        beside = [unit.folder for unit in plan.units if unit.folder]
        files: dict[str, bytes] = {}
        size = 0
        try:
            for path in self._needed(spec, plan, flags, search):
                if path not in files:
                    size += os.path.getsize(path)
                    if size > MAX_TASK_BYTES:
                        raise Immovable(f"its files come to over {MAX_TASK_BYTES >> 20} MiB")
                    files[path] = self._read(Path(path).resolve())
        except OSError as error:
            raise Immovable(f"cannot read {error.filename}: {error.strerror}") from None
        spec = spec.replace(target=plan.label.target, backend=plan.label.backend)
        folders = list(filter(os.path.isdir, [*search, *beside]))
        return Task(spec, flags, files, folders, plan.units if hooked else None, root)

    def _needed(
        self, spec: KernelSpec, plan: Plan, flags: Flags, search: Sequence[str]
    ) -> Iterator[str]:
        yield from (os.fspath(item) for item in spec.sources if isinstance(item, os.PathLike))
        yield from (os.path.join(flags.roots[root], name) for root, name in flags.link_files)
        yield from _libraries([*flags.compile, *flags.link], search)

        # A forced include is a file that the flags name, or a name for the search path.
        forced = [os.path.join(flags.roots[root], name) for root, name in flags.compile_files]
        yield from forced
        given = " ".join([*spec.defines.values(), *flags.compile])
        names = [*_NAMED.findall(given), *(w for w in flags.compile if not w.startswith("-"))]
        yield from self._headers(plan.units, forced, names, search)

    def _headers(
        self, units: Sequence[Unit], forced: list[str], names: list[str], search: Sequence[str]
    ) -> Iterator[str]:
        """The headers that the sources, the `forced` files and the `names` in flags can reach."""
        recorder = InputRecorder(self._stamps, {}, {})
        folders = SearchPath([(folder, "") for folder in search], ordered=False)
        walk = HeaderWalk(recorder, folders, None, {}, self._scan, _MAX_ALIASES)
        named = "".join(f'#include "{name}"\n' for name in names)
        for path in forced:
            walk.enter(os.path.split(path))
        texts = [Text(u.name, u.text, (u.folder, "") if u.folder else None) for u in units]
        walk.run([Text("the flags", named), *texts])
        # A macro could spell any name, so take every header in the folders that it may search.
        swept: set[Place] = set()
        while tops := _searched_by_macros(walk) - swept:
            swept |= tops
            for path in (path for top in tops for path in _headers_below(recorder.path(top))):
                yield path
                walk.enter(os.path.split(path))
            walk.run(Text("the flags", named, top) for top in tops)
        # A header that is included by its absolute path would not be read from a copy.
        own = (*search, *map(os.path.dirname, forced), *(u.folder for u in units if u.folder))
        yield from (path for path in recorder.paths() if path.startswith(own))


def _searched_by_macros(walk: HeaderWalk) -> set[Place]:
    """The user's folders in which a macro may name a header. Root `/` is an absolute include."""
    folders = [*walk.macro_folders, *walk.search.angle] if walk.macro_folders else []
    return {folder for folder in folders if folder and folder[0] != "/"}


def _headers_below(top: str) -> Iterator[str]:
    for folder, inner, names in os.walk(top):
        inner[:] = [name for name in inner if not name.startswith(".") and name != "site-packages"]
        paths = (os.path.join(folder, n) for n in names if n.endswith(_HEADER_SUFFIXES))
        yield from filter(os.path.isfile, paths)


def _libraries(words: Sequence[str], folders: Sequence[str]) -> Iterator[str]:
    for name in values(parse_for_linker(words), Role.LIBRARY):
        paths = (os.path.join(folder, file) for folder in folders for file in library_files(name))
        yield from filter(os.path.isfile, paths)
