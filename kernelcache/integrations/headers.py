"""The headers that a framework's compile of C, C++ or CUDA read, as a `FileGroup`'s inputs."""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TypeAlias

from kernelcache.adapters.toolchain.arguments import (
    HEADER_FOLDERS,
    Argument,
    Role,
    macros,
    parse,
    values,
)
from kernelcache.adapters.toolchain.flags import Flags, read_flags
from kernelcache.adapters.toolchain.input_recorder import InputRecorder, Place, below
from kernelcache.base.host import working_folder
from kernelcache.base.stamps import Stamps, Watch
from kernelcache.cache.action import Inputs
from kernelcache.errors import SpecError

Trace: TypeAlias = Callable[[InputRecorder, Stamps], Inputs]

_walks: dict[str, Inputs] = {}
"""Following every `#include` can take longer than the compile, so alike texts share the result."""


class Headers:
    """Where a compile finds headers. An edit to one makes a miss, as does a new one that hides it.

    `compile` and `link` are the flags without their paths, for the key. The folders that the flags
    name and those in `roots` are checked at every look-up. Those in `system` are checked once a
    process, and not at all where there is no compiler.
    """

    def __init__(
        self,
        flags: Sequence[str],
        link_flags: Sequence[str] = (),
        *,
        roots: Mapping[str, str] = MappingProxyType({}),
        system: Mapping[str, str] = MappingProxyType({}),
        folder: str | None = None,
    ) -> None:
        """Relative paths start from `folder`, or else from the current one."""
        try:
            self._flags = read_flags(flags, link_flags, Watch(), folder or working_folder())
        except SpecError as error:
            self._flags = Flags(untracked=str(error))
        self._given = flags
        self.compile, self.link = shlex.join(self._flags.compile), shlex.join(self._flags.link)
        self.untracked = self._flags.untracked
        self.roots, self.system = {**roots, **self._flags.roots}, dict(system)

    @property
    def aliases(self) -> str:
        """Which roots are one folder. That counts, since a header is recorded under one of them."""
        own = [os.path.realpath(path) for n, path in self.roots.items() if n not in self.system]
        return " ".join(str(own.index(folder)) for folder in own)

    def read_by(
        self,
        text: str = "",
        *,
        sources: Iterable[Path] = (),
        flags: Sequence[str] | None = None,
        reported: Iterable[str] | None = None,
    ) -> Trace:
        """The `inputs` of a compile of `text` or `sources`. `flags` are the compiler's, if others.

        `reported` are the files that it said it read. Without them, all that can be reached count.
        """
        from kernelcache.adapters.toolchain.headers import SearchPath, Text, trace_headers

        given = _arguments(self._given if flags is None else flags)
        listed = ":".join(os.environ.get(name, "") for name in ("CPATH", "CPLUS_INCLUDE_PATH"))
        folders = [
            *values(given, Role.HEADER_FOLDER),
            *filter(None, listed.split(":")),
            *values(given, Role.SYSTEM_HEADER_FOLDER),
        ]
        last = map(self._place, values(given, Role.LAST_HEADER_FOLDER))
        quote = list(map(self._place, values(given, Role.QUOTE_FOLDER)))
        search = [*map(self._place, folders), *((name, "") for name in self.system), *last]
        defines = macros(given)
        texts = [Text("the source", text), Text("a define", " ".join(defines.values()))]
        for path in [*map(str, sources), *values(given, Role.FORCED_HEADER, Role.MACRO_FILE)]:
            folder, name = os.path.split(os.path.abspath(path))
            on_disk = os.path.isfile(path)
            directive = f'#include "{name if on_disk else path}"'
            texts.append(Text("a flag", directive, self._place(folder) if on_disk else None))
        search_path, roots = (
            SearchPath(list(dict.fromkeys(search)), quote),
            self.roots | self.system,
        )
        shape = None if reported else _shape(text)
        walk = repr((shape, texts[1:], search_path, defines, roots))

        def trace(recorder: InputRecorder, stamps: Stamps) -> Inputs:
            earlier = _walks.get(walk) if shape else None
            sets = (earlier.user, earlier.system) if earlier else ()
            if earlier and not any(each.first_change(roots, stamps.digest) for each in sets):
                for root, path, _ in earlier.user:
                    recorder.note((root, path))
            else:
                earlier = None
                trace_headers(recorder, texts, search_path, reported, defines)
            for place in [*self._flags.compile_files, *self._flags.link_files, *self._archives()]:
                recorder.note(place)
            inputs = recorder.finish()
            if earlier:
                inputs.system.update(earlier.system)
            elif shape and not inputs.untracked:
                _walks[walk] = inputs
            return inputs

        return trace

    def _archives(self) -> Iterator[Place]:
        """Those that -l may take from the folders that -L names."""
        text = " ".join([*self._flags.compile, *self._flags.link])
        for root in re.findall(r"-L ?kc\.(\w+)", text):
            for name in re.findall(r"(?<!\S)-l ?(\S+)", text):
                if not os.path.exists(f"{self.roots[root]}/lib{name}.so"):
                    yield root, name[1:] if name[0] == ":" else f"lib{name}.a"

    def _place(self, folder: str) -> Place:
        """By the nearest root that holds it."""
        real, named = os.path.join(os.path.realpath(folder), ""), self.roots | self.system
        roots = {name: os.path.join(os.path.realpath(path), "") for name, path in named.items()}
        holding = [name for name, path in roots.items() if real.startswith(path)] or ["/"]
        name = max(holding, key=lambda name: len(roots.get(name, "")))
        return below((name, ""), real.removeprefix(roots.get(name, "/")))


def _shape(text: str) -> str | None:
    """All in a source that decides which headers it reaches; None if that is hard to say."""
    from kernelcache.adapters.toolchain.directives import scan

    found = scan(text)
    if found.hides_names or found.hazard() or "has_include" in found.text.lower():
        return None
    may_name_one = [each for each in found.definitions if re.match(r'[A-Za-z_"<]', each[2])]
    return repr((found.includes, may_name_one))


def flags_in(*variables: str) -> list[str]:
    """The flags that these variables of the environment hold."""
    return [word for name in variables for word in shlex.split(os.environ.get(name, ""))]


def _arguments(words: Sequence[str]) -> list[Argument]:
    """With those that nvcc forwards to the host compiler, and each of its lists of folders."""
    found = []
    for argument in parse(words):
        role, value, written = argument
        if role is Role.FOR_HOST:
            found += parse(re.split(r"[, ]+", value))
        elif role in HEADER_FOLDERS and not os.path.isdir(value):
            found += [Argument(role, part, written) for part in value.lstrip("=").split(",")]
        else:
            found.append(argument)
    return found
