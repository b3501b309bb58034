"""Finding a function in source text, by pattern and so not for certain.

C++ needs this only to choose among sources and to name parameters in errors. For C, the compiler
checks what is found against the real function.
"""

import re
from dataclasses import dataclass

from kernelcache.adapters.directives import code_only

_ATTRIBUTES = re.compile(r"\b__attribute__\s*\(\(.*?\)\)+|\[\[.*?\]\]")
_TYPE_WORDS = re.compile(r"void|bool|char|short|int|long|float|double|(un)?signed|const|\w+_t")


@dataclass(frozen=True)
class Prototype:
    params: list[str]
    defined: bool

    @property
    def names(self) -> list[str]:
        """Empty for a parameter that has none."""
        return list(map(_name, self.params))


class Code:
    def __init__(self, text: str) -> None:
        self.text = code_only(text)

    def find(self, function: str) -> Prototype | None:
        """The function's definition, or else its first declaration."""
        name = re.escape(function.partition("<")[0].rpartition("::")[2].strip())
        declared = None
        for match in re.finditer(rf"\b{name}\s*\(", self.text):
            before = self.text[max(match.start() - 80, 0) : match.start()].rstrip()
            if not re.search(r"[\w*&>)]$", before) or re.search(r"\b(return|else)$|->$", before):
                continue
            params, end = _parameters(self.text, match.end())
            follows = re.match(r"[^;{}=,]{0,200}(.)", self.text[end : end + 202], re.DOTALL)
            if follows and follows[1] == "{":
                return Prototype(params, True)
            if follows and follows[1] == ";":
                declared = declared or Prototype(params, False)
        return declared


def _parameters(text: str, start: int) -> tuple[list[str], int]:
    params, depth, end = [], 0, start
    for match in re.compile(r"[()\[\]<>,]").finditer(text, start):
        end = match.end()
        if depth == 0 and match[0] in ",)":
            params.append(" ".join(text[start : match.start()].split()))
            start = end
            if match[0] == ")":
                break
        elif match[0] != ",":
            depth = depth + 1 if match[0] in "([<" else max(depth - 1, 0)
    return [] if params in ([""], ["void"]) else params, end


def _name(param: str) -> str:
    declarator = re.split(r"[=\[]", _ATTRIBUTES.sub("", param))[0].strip()
    match = re.search(r"[\s*&>]([A-Za-z_]\w*)$", declarator, re.ASCII)
    return match[1] if match and not _TYPE_WORDS.fullmatch(match[1]) else ""
