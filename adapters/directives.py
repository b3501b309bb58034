"""Finding, in C-family text, the places that make a compiler look for a file.

This is no preprocessor: it reads every branch of every `#if`. Callers use the compiler's own report
to tell which directives were live.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

# A quote after a digit is a separator (1'000), not the start of a literal.
_COMMENT_OR_LITERAL = re.compile(
    r"""//[^\n]*|/\*.*?\*/"""
    r"""|(R"(?P<fence>[^\s()\\]{0,16})\(.*?\)(?P=fence)"|"(?:\\.|[^"\\\n])*"|'(?<![0-9a-fA-F]')(?:\\.|[^'\\\n]){1,10}')""",
    re.DOTALL,
)
_GAP = r"(?:[ \t]|\\\n|/\*[^\n]*?\*/)*"
_QUOTED_INCLUDE_OR_OTHER = re.compile(
    rf'(?P<start>(?:#|%:){_GAP}(?:include|import|embed){_GAP})"(?P<name>[^"\n]+)"'
    f"|{_COMMENT_OR_LITERAL.pattern}",
    re.DOTALL,
)
_NAME = r"""(?:"([^"\n]+)"|<([^>\n]+)>|(\w+(?:\([^()\n]*\))?))"""
_INCLUDE = re.compile(r"(?:#|%:)[ \t]*(?:include|import|embed)(_next)?\b[ \t]*" + _NAME)
_PROBES = ("__has_include", "__has_include_next", "__has_embed")
_CLOCK = re.compile(r"\b__(?:DATE|TIME|TIMESTAMP)__\b")
_ASSEMBLER_READ = re.compile(r"""(?i)\.inc(?:bin\b|(?<=["\s;n]\.inc)lude[ \t]*\\?")""")


class Lookup(NamedTuple):
    name: str
    quoted: bool
    """`"name"`, which is tried beside the including file first."""
    everywhere: bool = False
    """`include_next`, which starts its search we know not where."""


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

    def wrappers_of(self, probes: Iterable[str]) -> list[str]:
        """Macros that stand for one of `probes`, or call it."""
        if not (present := "|".join(name for name in probes if name in self.text)):
            return []
        pattern = (
            rf"#[ \t]*define[ \t]+(\w+)(?:\([^\n]*\b(?:{present})\b|[ \t]+(?:{present})[ \t]*$)"
        )
        return re.findall(pattern, self.text, re.MULTILINE)

    def probes(self, wrappers: Iterable[str]) -> Iterator[Lookup | str]:
        """What `__has_include` and its wrappers ask about: a name, or a macro that hides one."""
        present = sorted(name for name in wrappers if name in self.text)
        if not present:
            return
        for match in re.finditer(rf"\b({'|'.join(present)})\s*\(\s*{_NAME}", self.text):
            line = self.text[self.text.rfind("\n", 0, match.start()) + 1 : match.end()]
            if match[4] is None:
                yield Lookup(match[2] or match[3], bool(match[2]), match[1].endswith("_next"))
            elif not re.match(r"\s*#\s*define\s+\w+\(", line):  # Else it is a macro's parameter.
                yield match[4]

    def hazard(self) -> str | None:
        """What in the text makes its build depend on something that no compiler reports."""
        if "__" in self.text and (match := _CLOCK.search(self.text)):
            return f"uses {match[0]}, which differs on every build"
        if _ASSEMBLER_READ.search(self.text):
            return "has the assembler read a file (.incbin or .include)"
        return None


def probe_names(files: Sequence[Directives]) -> set[str]:
    """`__has_include` and its like, with every macro of `files` that leads to one."""
    names: set[str] = set()
    new = set(_PROBES)
    while new:
        names |= new
        new = {name for file in files for name in file.wrappers_of(new)} - names
    return names


def strip_comments(text: str) -> str:
    return _COMMENT_OR_LITERAL.sub(lambda match: match[1] or " ", text)


def code_only(text: str) -> str:
    """The text without comments, and with every string and character literal emptied."""
    return _COMMENT_OR_LITERAL.sub(lambda match: '""' if match[1] else " ", text)


def point_at_folder(text: str, folder: str, spelled: str) -> str:
    """For a copy of a source: make each quoted include that `folder` has start with `spelled`."""

    def pointed(match: re.Match[str]) -> str:
        name = match["name"]
        if name and not os.path.isabs(name) and os.path.isfile(os.path.join(folder, name)):
            return f'{match["start"]}"{spelled}/{name}"'
        return match[0]

    return _QUOTED_INCLUDE_OR_OTHER.sub(pointed, text)


def defined_macros(text: str) -> list[str]:
    return re.findall(r"#[ \t]*define[ \t]+(\w+)", text)


@lru_cache(maxsize=64)  # Enough for the C library headers that the binding brings to every build.
def scan(text: str) -> Directives:
    text = strip_comments(re.sub(r"\\[ \t]*\r?\n", "", text))
    includes, computed = [], []
    for match in _INCLUDE.finditer(text):
        if text[text.rfind("\n", 0, match.start()) + 1 : match.start()].strip("\ufeff \t\r\f\v"):
            continue
        if match[4]:
            computed.append(match[4])
        else:
            includes.append(Lookup(match[2] or match[3], bool(match[2]), bool(match[1])))
    return Directives(text, includes, computed)


def as_lookup(spelling: str) -> Lookup | None:
    """Read `"file"` or `<file>`, the value of a macro that names a header."""
    match = re.fullmatch(_NAME, spelling.strip())
    return Lookup(match[1] or match[2], bool(match[1])) if match and not match[3] else None
