"""Which headers a compile depended on, including those that it looked for and did not find.

The compiler says which files it read, but not where it looked first. So each `#include` in each of
those files is looked up again here, along the compiler's own search path.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from kernelcache.adapters.toolchain import assembler, directives
from kernelcache.adapters.toolchain.directives import Directives, Lookup, as_lookup, scan
from kernelcache.adapters.toolchain.input_recorder import (
    FileId,
    InputRecorder,
    Place,
    below,
    parent,
)

# Limits one build's work on macros that name headers. Every use tries every definition, so that
# work can be quadratic. A step is one definition tried, or 64 characters of its value.
_MAX_STEPS = 1_000_000


@dataclass(frozen=True)
class SearchPath:
    angle: Sequence[Place]
    quote: Sequence[Place] = ()
    """Tried for `"name"` only, after the including file's folder and before `angle`."""
    missing: Sequence[Place] = ()
    """Folders that do not exist. One that appears may come before any other."""
    ordered: bool = True
    """False if the compiler's order is unknown, so that any folder's file may be the one."""

    @property
    def folders(self) -> list[Place]:
        return [*self.quote, *self.missing, *self.angle]

    def places(
        self, lookup: Lookup, beside: Place | None, after: int | None = None
    ) -> list[tuple[int | None, Place]]:
        """Where a compiler tries `lookup`, in order, each with its folder's index on this path.

        `beside` is the including file's folder, whose index is None. For `#include_next`, `after`
        is the index at which the including file was found.
        """
        if os.path.isabs(lookup.name):
            return [(-1, below(("/", ""), lookup.name))]
        folders = list[tuple[int | None, Place]](enumerate(self.folders))
        if after is not None:
            folders = folders[after + 1 :]
        elif not lookup.quoted:
            folders = folders[len(self.quote) :]
        elif beside:
            folders.insert(0, (None, beside))
        return [(index, below(folder, lookup.name)) for index, folder in folders]


@dataclass(frozen=True)
class Text:
    """Source text that is part of the key, so that only the headers it includes are inputs."""

    name: str
    text: str
    folder: Place | None = None


def trace_headers(
    recorder: InputRecorder,
    texts: Iterable[Text],
    search: SearchPath,
    read: Iterable[str] | None,
    defines: Mapping[str, str],
    preprocessed: Callable[[], Iterable[str]] | None = None,
) -> None:
    """Tell `recorder` about every header of one compile.

    `read` is the compiler's report. Without one, every header that a directive can reach counts,
    and a build with an `#include` of a macro that cannot be resolved is refused.

    `preprocessed` gives the compile's text with its macros expanded. It is called only if those
    may have put together a directive that has the assembler read a file.
    """
    walk = HeaderWalk(recorder, search, read, defines)
    walk.run(texts)
    if preprocessed and walk.may_embed() and any(map(assembler.reads_a_file, preprocessed())):
        recorder.refuse(f"the source or a header {assembler.READS_A_FILE}")
    recorder.forbid_removal(walk.probed)


@dataclass(frozen=True)
class _File:
    name: str
    folder: Place | None
    user: bool
    directives: Directives
    keyed: bool = False
    """Whether it is a `Text` and not a header."""


def scan_file(path: str) -> Directives:
    with open(path, encoding="utf-8", errors="surrogateescape") as header:
        return scan(header.read())


@dataclass(eq=False)
class HeaderWalk:
    """Follows includes from file to file, and notes each place that is searched in `recorder`.

    The first four fields are the arguments of `trace_headers`.
    """

    recorder: InputRecorder
    search: SearchPath
    read: Iterable[str] | None
    defines: Mapping[str, str]
    scan_file: Callable[[str], Directives] = scan_file
    max_aliases: int = 1
    """By how many paths one header is followed. Links in a loop give it endless paths."""

    def __post_init__(self) -> None:
        recorder, read = self.recorder, self.read
        self._definitions = {macro: {("", v.strip()): None} for macro, v in self.defines.items()}
        """Each macro's parameters and values, from the first `_indexed` files."""
        self._indexed = 0
        self._steps = 0
        self._exact = read is not None
        self._report = {path: recorder.file_id(path) for path in map(recorder.absolute, read or ())}
        self._read = set(self._report.values())
        self._sizes = {found.st_size for found in map(recorder.status, self._report) if found}
        self._explained: set[FileId | None] = set()
        """The files that the walk has reached. Others in the report came by a macro or a flag."""
        self._aliases: dict[tuple[FileId | None, str], set[str]] = {}
        """The paths that were followed, for each file in each real folder."""
        self._tried: set[tuple[Lookup, Place | None, bool]] = set()
        self._names: set[str] = set()
        self._files: list[_File] = []
        self._computing: dict[Place | None, list[_File]] = {}
        """By folder, the followed files that include a macro."""
        self._followed = 0
        """How many of `_files` have had their includes looked up."""
        self.macro_folders: set[Place | None] = set()
        """The folder of each file in which a macro names a header."""
        self.probed: set[Place] = set()
        """Each place that `__has_include` asks about."""

    def run(self, texts: Iterable[Text]) -> None:
        for text in texts:
            self._files.append(_File(text.name, text.folder, True, scan(text.text), keyed=True))
            if text.folder is not None:
                path = self.recorder.path(below(text.folder, text.name))
                self._explained.add(self.recorder.file_id(path))
        self._follow()
        if self._exact:
            self._enter_unexplained()
        else:
            self._follow_computed()
        self._note_probes()
        for file in self._files:
            if file.user and (hazard := file.directives.hazard()):
                self.recorder.refuse(f"{file.name} {hazard}")

    def may_embed(self) -> bool:
        return any(assembler.may_read_a_file(f.directives.text, users=f.user) for f in self._files)

    def _follow(self) -> None:
        while self._followed < len(self._files):
            file = self._files[self._followed]
            self._followed += 1
            if file.directives.computed:
                self._computing.setdefault(file.folder, []).append(file)
            for lookup in file.directives.includes:
                self._look_up(lookup, file)

    def _look_up(self, lookup: Lookup, file: _File, *, probe: bool = False) -> None:
        """Note each place up to the one that has the header, and enter it unless only probed."""
        beside = file.folder if lookup.quoted else None
        if (lookup, beside, probe) in self._tried:
            return
        self._tried.add((lookup, beside, probe))
        recorder = self.recorder
        places = [place for _, place in self.search.places(lookup, beside)]
        statuses = map(recorder.status, map(recorder.path, places))
        found = {index: status for index, status in enumerate(statuses) if status}
        if probe or not self._exact:
            live = list(found)
        else:
            # gcc leaves out of its report a twin of a `#pragma once` header that it has read.
            live = [i for i, s in found.items() if (s.st_dev, s.st_ino) in self._read]
            live = live or [i for i, s in found.items() if s.st_size in self._sizes][:1]
            if not live:
                self._check_precompiled(places, file)
                return
        if self.search.ordered and not lookup.everywhere:
            live = live[:1]
        if probe:
            self.probed.update(places)
        self._names.add(lookup.name)
        for place in places[: live[-1] + 1] if live else places:
            recorder.note(place)
        if live and self._exact:
            self._check_precompiled(places[: live[-1] + 1], file)
        for index in () if probe else live:
            self.enter(places[index])

    def _check_precompiled(self, places: Sequence[Place], file: _File) -> None:
        for place in places if file.keyed else ():  # gcc looks for one only at a first include.
            self.recorder.forbid_precompiled(place)

    def enter(self, place: Place) -> None:
        """Add a header to the files whose includes are to be followed."""
        path = self.recorder.path(place)
        identity = self.recorder.file_id(path)
        self._explained.add(identity)
        real_folder = os.path.realpath(os.path.dirname(path))
        aliases = self._aliases.setdefault((identity, real_folder), set())
        if len(aliases) == self.max_aliases or os.path.normpath(path) in aliases:
            return
        aliases.add(os.path.normpath(path))
        try:
            found = self.scan_file(path)
        except OSError as error:
            self.recorder.refuse(f"{path} cannot be read: {error.strerror}")
            return
        self._files.append(_File(path, parent(place), self.recorder.is_user(place), found))

    def _enter_unexplained(self) -> None:
        """Follow the reported files that no plain `#include` reaches.

        A macro may have named one, so its name is also noted beside each `#include MACRO`.
        """
        hidden = set()
        for path, identity in self._report.items():
            if identity is None or identity not in self._explained:
                folders = [*filter(None, self._computing), *self.search.folders]
                hidden |= {name for _, name in self.recorder.spellings(path, folders)}
                for place in self.recorder.reported(path, folders):
                    self.enter(place)
                self._follow()
        for folder, files in self._computing.items():
            if folder:
                for name in hidden | self._names if any(f.user for f in files) else hidden:
                    self.recorder.note(below(folder, name))

    def _follow_computed(self) -> None:
        """Follow each `#include MACRO`, again and again while new headers add definitions."""
        done = 0
        while done < len(self._files):
            done = len(self._files)
            for file in chain.from_iterable(self._computing.values()):
                for macro in dict.fromkeys(file.directives.computed):
                    for lookup in self._resolve(macro, file, "#include"):
                        self._look_up(lookup, file)
                if self._steps > _MAX_STEPS:
                    return
            self._follow()

    def _note_probes(self) -> None:
        wrappers = directives.probe_names([file.directives for file in self._files])
        for file in self._files:
            for probe in dict.fromkeys(file.directives.probes(wrappers)):
                asked = (
                    self._resolve(probe, file, "__has_include")
                    if isinstance(probe, str)
                    else [probe]
                )
                for lookup in asked:
                    self._look_up(lookup, file, probe=True)

    def _resolve(self, use: str, file: _File, directive: str) -> list[Lookup]:
        """The headers that any definition of a macro names. An undefined macro names none."""
        self._index_definitions()
        self.macro_folders.add(file.folder)
        lookups = list(map(as_lookup, self._expansions(use)))
        if (None in lookups and file.user) or self._steps > _MAX_STEPS:
            why = f"{file.name} has {directive} of {use}, whose value cannot be followed"
            self.recorder.refuse(why)
        return [lookup for lookup in lookups if lookup is not None]

    def _index_definitions(self) -> None:
        for file in self._files[self._indexed :]:
            for macro, parameters, value in file.directives.definitions:
                self._definitions.setdefault(macro, {})[parameters[1:-1].strip(), value] = None
        self._indexed = len(self._files)

    def _expansions(self, start: str) -> Iterator[str]:
        """The values that `start` leads to, through any macros that stand for other macros."""
        pending, seen = [start], {start}
        self._steps += 1
        while pending:
            use = pending.pop()
            macro, _, argument = use.rstrip(")").partition("(")
            nested = any(word in self._definitions for word in re.findall(r"\w+", argument))
            for parameter, value in self._definitions.get(macro, ()):
                self._steps += 1 + len(value) * (1 + len(argument)) // 64
                if self._steps > _MAX_STEPS:
                    return
                if parameter or argument:
                    if nested or not (parameter.isidentifier() and argument) or {*'#"'} & {*value}:
                        yield use
                        continue
                    words = re.split(r"(\w+)", value)
                    value = "".join(argument.strip() if w == parameter else w for w in words)
                if not value.isidentifier():
                    yield value
                elif value not in seen:
                    seen.add(value)
                    pending.append(value)
