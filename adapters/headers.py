"""Which headers a compile depended on, including those that it looked for and did not find.

The compiler says which files it read, but not where it looked first. So each `#include` in each of
those files is looked up again here, along the compiler's own search path.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from kernelcache.adapters.directives import Directives, Lookup, as_lookup, probe_names, scan
from kernelcache.adapters.tracing import FileId, Place, Tracer, below, parent

# Macros that stand for other macros; this only has to stop a cycle.
_MAX_EXPANSIONS = 8


@dataclass(frozen=True)
class SearchPath:
    angle: Sequence[Place]
    quote: Sequence[Place] = ()
    """Tried for `"name"` only, after the including file's folder and before `angle`."""
    missing: Sequence[Place] = ()
    """Folders that do not exist. One that appears may come before any other."""


@dataclass(frozen=True)
class Text:
    """Source that is keyed already, and so is no input itself."""

    name: str
    text: str
    folder: Place | None = None


def trace_headers(
    tracer: Tracer,
    texts: Iterable[Text],
    search: SearchPath,
    read: Iterable[str] | None,
    defines: Mapping[str, str],
    *,
    partial: bool = False,
) -> None:
    """Tell `tracer` about every header of one compile.

    `read` is the compiler's report. Without one, every header that a directive can reach counts,
    and a build with an `#include` of a macro that cannot be resolved is refused. A `partial` report
    leaves out what a precompiled header holds.
    """
    _Walk(tracer, search, read, defines, partial).run(texts)


@dataclass(frozen=True)
class _File:
    name: str
    folder: Place | None
    user: bool
    directives: Directives
    keyed: bool = False


class _Walk:
    def __init__(
        self,
        tracer: Tracer,
        search: SearchPath,
        read: Iterable[str] | None,
        defines: Mapping[str, str],
        partial: bool,
    ) -> None:
        self._tracer = tracer
        self._search = SearchPath([*search.missing, *search.angle], search.quote)
        self._partial = partial
        self._defines = defines
        self._exact = read is not None
        self._report = {path: tracer.file_id(path) for path in map(tracer.absolute, read or ())}
        self._read = set(self._report.values())
        self._sizes = {found.st_size for found in map(tracer.status, self._report) if found}
        self._explained: set[FileId | None] = set()
        self._entered: set[tuple[FileId | None, str]] = set()
        self._tried: set[tuple[Lookup, Place | None, bool]] = set()
        self._names: set[str] = set()
        self._files: list[_File] = []
        self._followed = 0

    def run(self, texts: Iterable[Text]) -> None:
        for text in texts:
            self._files.append(_File(text.name, text.folder, True, scan(text.text), keyed=True))
            if text.folder is not None:
                self._explained.add(
                    self._tracer.file_id(self._tracer.path(below(text.folder, text.name)))
                )
        self._follow()
        if self._exact:
            self._enter_unexplained()
        else:
            self._follow_computed()
        self._note_probes()
        for file in self._files:
            if file.user and (hazard := file.directives.hazard()):
                self._tracer.refuse(f"{file.name} {hazard}")

    def _follow(self) -> None:
        while self._followed < len(self._files):
            file = self._files[self._followed]
            self._followed += 1
            for lookup in file.directives.includes:
                self._look_up(lookup, file)

    def _look_up(self, lookup: Lookup, file: _File, *, probe: bool = False) -> None:
        beside = file.folder if lookup.quoted else None
        if (lookup, beside, probe) in self._tried:
            return
        self._tried.add((lookup, beside, probe))
        tracer = self._tracer
        folders = [*([beside] if beside else []), *(self._search.quote if lookup.quoted else [])]
        places = [below(folder, lookup.name) for folder in [*folders, *self._search.angle]]
        found = {i: s for i, place in enumerate(places) if (s := tracer.status(tracer.path(place)))}
        if probe or not self._exact:
            live = list(found)
        else:
            # gcc leaves out of its report a twin of a `#pragma once` header that it has read.
            live = [i for i, s in found.items() if (s.st_dev, s.st_ino) in self._read]
            live = live or [i for i, s in found.items() if s.st_size in self._sizes][:1]
            if not live:
                self._check_precompiled(places, file)
                if not (self._partial and found):
                    return
                live, probe = list(found), True
        if not lookup.everywhere:
            live = live[:1]
        self._names.add(lookup.name)
        for place in places[: live[-1] + 1] if live else places:
            tracer.note(place)
        if live and self._exact:
            self._check_precompiled(places[: live[-1] + 1], file)
        for index in () if probe else live:
            self._enter(places[index])

    def _check_precompiled(self, places: Sequence[Place], file: _File) -> None:
        for place in places if file.keyed else ():  # gcc looks for one only at a first include.
            self._tracer.forbid_precompiled(place)

    def _enter(self, place: Place) -> None:
        path = self._tracer.path(place)
        identity = self._tracer.file_id(path)
        self._explained.add(identity)
        if (visit := (identity, os.path.realpath(os.path.dirname(path)))) in self._entered:
            return
        self._entered.add(visit)
        try:
            with open(path, encoding="utf-8", errors="surrogateescape") as header:
                directives = scan(header.read())
        except OSError as error:
            self._tracer.refuse(f"{path} cannot be read: {error.strerror}")
            return
        self._files.append(_File(path, parent(place), self._tracer.is_user(place), directives))

    def _enter_unexplained(self) -> None:
        """Files that came in by a macro or a flag, and the names that a macro could have held."""
        search = [*self._search.quote, *self._search.angle]
        hidden = set()
        for path, identity in self._report.items():
            if identity is None or identity not in self._explained:
                computing = [f.folder for f in self._files if f.directives.computed and f.folder]
                folders = [*dict.fromkeys(computing), *search]
                hidden |= {name for _, name in self._tracer.spellings(path, folders)}
                for place in self._tracer.reported(path, folders):
                    self._enter(place)
                self._follow()
        for file in self._files:
            if file.directives.computed and file.folder:
                for name in hidden | self._names if file.user else hidden:
                    self._tracer.note(below(file.folder, name))

    def _follow_computed(self) -> None:
        done = 0
        while done < len(self._files):
            done = len(self._files)
            for file in self._files[:done]:
                for macro in file.directives.computed:
                    for lookup in self._resolve(macro, file, "#include"):
                        self._look_up(lookup, file)
            self._follow()

    def _note_probes(self) -> None:
        wrappers = probe_names([file.directives for file in self._files])
        for file in self._files:
            for probe in file.directives.probes(wrappers):
                asked = (
                    self._resolve(probe, file, "__has_include")
                    if isinstance(probe, str)
                    else [probe]
                )
                for lookup in asked:
                    self._look_up(lookup, file, probe=True)

    def _resolve(self, use: str, file: _File, directive: str) -> list[Lookup]:
        """Every header that a macro is defined to be anywhere. One never defined names none."""
        lookups = list(map(as_lookup, self._expansions(use, _MAX_EXPANSIONS)))
        if None in lookups and file.user:
            why = f"{file.name} has {directive} of {use}, whose value cannot be followed"
            self._tracer.refuse(why)
        return [lookup for lookup in lookups if lookup is not None]

    def _expansions(self, use: str, depth: int) -> Iterator[str]:
        macro, _, argument = use.rstrip(")").partition("(")
        for parameter, value in self._definitions(macro):
            if parameter or argument:
                plain = parameter.isidentifier() and argument and not re.search(r'[#"]', value)
                if not plain or any(map(self._definitions, re.findall(r"\w+", argument))):
                    yield use
                    continue
                value = argument.strip().join(re.split(rf"\b{parameter}\b", value))
            if value.isidentifier() and depth:
                yield from self._expansions(value, depth - 1)
            else:
                yield value

    def _definitions(self, macro: str) -> list[tuple[str, str]]:
        """Each one's parameters and value."""
        pattern = re.compile(rf"#[ \t]*define[ \t]+{macro}\b(?:\(([^)]*)\))?([^\n]*)")
        found = [("", self._defines[macro])] if macro in self._defines else []
        for file in self._files:
            if macro in file.directives.text:
                found += pattern.findall(file.directives.text)
        return [(parameters.strip(), value.strip()) for parameters, value in found]
