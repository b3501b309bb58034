"""Finding, in C-family text, the places that make a compiler look for a file.

This is no preprocessor: it reads every branch of every `#if`. Callers use the compiler's own report
to tell which directives were live.
"""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from kernelcache.adapters.toolchain import assembler, lexer
from kernelcache.adapters.toolchain.lexer import GAP, HASH, HEADER_NAME, INCLUDE, OPAQUE
from kernelcache.base.forks import cached_property

_QUOTED_INCLUDE_OR_OTHER = re.compile(
    rf'(?P<start>{HASH}{GAP}{INCLUDE}{GAP})"(?P<name>[^"\n]++)"|{OPAQUE}'
)
_OPERAND = rf"({HEADER_NAME}|\w++(?:\([^()\n]*+\))?)"
_INCLUDE = re.compile(rf"\n[\ufeff \t\r\f\v]*+{HASH}[ \t]*+{INCLUDE}(_next)?\b[ \t]*+{_OPERAND}")
_DEFINE = r"#[ \t]*+define[ \t]++"
_DEFINITION = re.compile(_DEFINE + lexer.DEFINITION)
_FUNCTION_MACRO = re.compile(rf"\s*+{_DEFINE}\w++\(")
_CALL = re.compile(rf"\b(\w++)\s*+\(\s*+(?={_OPERAND})")
# Up to this many wrappers, a substring search for each is quicker than reading every line.
_FEW_NAMES = 64
_MAX_REMEMBERED_CHARACTERS = 256 * 1024
_PROBES = ("__has_include", "__has_include_next", "__has_embed")
_CLOCK = re.compile(r"\b__(?:DATE|TIME|TIMESTAMP)__\b")


class Lookup(NamedTuple):
    """A file name that a directive makes the compiler search for."""

    name: str
    quoted: bool
    """`"name"`, which is tried beside the including file first."""
    everywhere: bool = False
    """`include_next`, whose search may start at any folder of the search path."""


@dataclass(frozen=True)
class Directives:
    text: str
    """Without comments and line continuations."""
    includes: list[Lookup]
    computed: list[str]
    """What follows each `#include` that names a macro: `MACRO` or `MACRO(argument)`."""

    @property
    def hides_names(self) -> bool:
        """Whether it may look for a file by anything but a plain `#include`."""
        return bool(self.computed) or "__has_include" in self.text or "__has_embed" in self.text

    @cached_property
    def definitions(self) -> list[tuple[str, str, str]]:
        """Each macro, its parameters in their brackets (if it has any), and its value."""
        found = _DEFINITION.findall(self.text)
        return [(macro, parameters, value.strip()) for macro, parameters, value in found]

    @cached_property
    def uses(self) -> list[tuple[str, str]]:
        """Each macro with each name that it stands for, or may call."""
        return [
            (macro, name)
            for macro, parameters, value in self.definitions
            for name in (set(re.findall(r"\w+", value)) if parameters else [value])
            if name.isidentifier()
        ]

    def probes(self, wrappers: Collection[str]) -> Iterator[Lookup | str]:
        """What `wrappers` (see `probe_names`) ask about: a file, or a macro that names one."""
        if len(wrappers) <= _FEW_NAMES and not any(name in self.text for name in wrappers):
            return
        for line in self.text.split("\n"):
            if "(" not in line:
                continue
            has_parameters = _FUNCTION_MACRO.match(line)
            for call in _CALL.finditer(line):
                if call[1] not in wrappers:
                    continue
                if lookup := as_lookup(call[2]):
                    yield lookup._replace(everywhere=call[1].endswith("_next"))
                elif not has_parameters:
                    yield call[2]

    def hazard(self) -> str | None:
        """What in the text makes its build depend on something that no compiler reports."""
        if "__" in self.text and (match := _CLOCK.search(self.text)):
            return f"uses {match[0]}, which differs on every build"
        return assembler.READS_A_FILE if assembler.spells_a_read(self.text) else None


def probe_names(files: Sequence[Directives]) -> set[str]:
    """`__has_include` and its like, with every macro of `files` that leads to one."""
    users = defaultdict(list)
    for file in files:
        for macro, name in file.uses:
            users[name].append(macro)
    names, pending = set(_PROBES), list(_PROBES)
    while pending:
        new = set(users[pending.pop()]) - names
        names |= new
        pending += new
    return names


def point_at_folder(text: str, folder: str, spelled: str) -> str:
    """Put `spelled/` before each quoted include that names a file in `folder`.

    A copy of a source then finds the headers that were beside the original.
    """

    def pointed(match: re.Match[str]) -> str:
        name = match["name"]
        if name and not os.path.isabs(name) and os.path.isfile(os.path.join(folder, name)):
            return f'{match["start"]}"{spelled}/{name}"'
        return match[0]

    return _QUOTED_INCLUDE_OR_OTHER.sub(pointed, text)


def defined_macros(text: str) -> list[str]:
    return re.findall(rf"{_DEFINE}(\w++)", text)


def scan(text: str) -> Directives:
    return _scan(text) if len(text) > _MAX_REMEMBERED_CHARACTERS else _remembered_scan(text)


def _scan(text: str) -> Directives:
    text = lexer.plain_text(text)
    includes, computed = [], []
    for everywhere, operand in _INCLUDE.findall(f"\n{text}"):
        if lookup := as_lookup(operand):
            includes.append(lookup._replace(everywhere=bool(everywhere)))
        else:
            computed.append(operand)
    return Directives(text, includes, computed)


# Enough for the C library headers that the binding brings to every build.
_remembered_scan = lru_cache(maxsize=64)(_scan)


def as_lookup(spelling: str) -> Lookup | None:
    """Read `"file"` or `<file>`, the value of a macro that names a header."""
    name = spelling.strip()
    return Lookup(name[1:-1], name[0] == '"') if re.fullmatch(HEADER_NAME, name) else None
