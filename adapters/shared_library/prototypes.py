"""Finding a function in source text, by pattern and so not for certain.

C++ needs this only to choose among sources and to name parameters in errors and signatures. For C,
the compiler checks what is found against the real function.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from kernelcache.adapters.toolchain.lexer import separate

_ATTRIBUTES = re.compile(r"\b__attribute__\s*+\(\((?:.*?\)\)++|.*)|\[\[(?:.*?\]\]|.*)")
_BRACKET = re.compile(r"\b(\w++)\s*+\(|[()]")
_FOLLOWS = re.compile(r"[^;{}=,]{0,200}+([;{])")
_TYPE_WORDS = re.compile(r"void|bool|char|short|int|long|float|double|(un)?signed|const|\w+_t")


@dataclass(frozen=True)
class Prototype:
    params: list[str]
    defined: bool

    @property
    def names(self) -> list[str]:
        """The name of each parameter, or an empty string for an unnamed one."""
        return list(map(_name, self.params))


def plain_name(function: str) -> str:
    """`add`, for `ops::add<float>`."""
    return function.partition("<")[0].rpartition("::")[2].strip()


def find_prototypes(code: str, names: Collection[str]) -> dict[str, Prototype]:
    """For each plain name, its definition or else its first declaration. `code` has no comments."""
    found: dict[str, Prototype] = {}
    for name, prototype in all_prototypes(code, names):
        if name not in found or (prototype.defined and not found[name].defined):
            found[name] = prototype
    return found


def all_prototypes(code: str, names: Collection[str]) -> Iterator[tuple[str, Prototype]]:
    for name, start, end in _parameter_lists(code, set(names)):
        if follows := _FOLLOWS.match(code, end + 1):
            yield name, Prototype(_parameters(code[start:end]), follows[1] == "{")


def _parameter_lists(code: str, names: set[str]) -> list[tuple[str, int, int]]:
    """Each name with the start and end of its brackets. A list inside another is left out."""
    lists: list[tuple[str, int, int]] = []
    opened: list[tuple[int, str, int]] = []
    depth = 0
    for match in _BRACKET.finditer(code):
        if match[0] != ")":
            if match[1] in names and _follows_type(code, match.start()):
                opened.append((depth, match[1], match.end()))
            depth += 1
            continue
        depth -= 1
        if opened and opened[-1][0] == depth:
            _, name, start = opened.pop()
            while lists and lists[-1][1] > start:
                lists.pop()
            lists.append((name, start, match.start()))
    return lists


def _follows_type(code: str, at: int) -> bool:
    before = code[max(at - 80, 0) : at].rstrip()[-7:]
    return bool(re.search(r"[\w*&>)]$", before)) and not re.search(r"\b(return|else)$|->$", before)


def _parameters(inside: str) -> list[str]:
    if inside.strip() in ("", "void"):
        return []
    pieces = re.split(r"([()\[\]{}<>,])", inside)
    return [" ".join("".join(each).split()) for each in separate(pieces, ",", angles=True)]


def _name(param: str) -> str:
    declarator = re.split(r"[=\[]", _ATTRIBUTES.sub("", param))[0].strip()
    match = re.search(r"[\s*&>]([A-Za-z_]\w*)$", declarator, re.ASCII)
    return match[1] if match and not _TYPE_WORDS.fullmatch(match[1]) else ""
