"""Noticing that a build has the assembler read a file, which no compiler reports."""

import re

from kernelcache.adapters.toolchain import lexer

READS_A_FILE = "has the assembler read a file (.incbin or .include)"

_KEYWORD = r"\b(?:asm|__asm|__asm__)\b"
_LINE_MARKER = r"(?m)^#[ \t]*+(?:line )?\d.*"
_STATEMENT_OR_LITERAL = rf"(?P<asm>{_KEYWORD})[\w\s]*+\(|{lexer.LITERAL}"
_PIECE = rf"\s*+(?:u8)?(?P<literal>{lexer.RAW_STRING}|{lexer.STRING})"
_ESCAPE = r"\\(?:([0-7]{1,3})|(?:x|u00|U000000)([0-9a-fA-F]{1,2})|(.))"
# The assembler's own macros can complete the name too, as in `.inc\suffix`.
_DIRECTIVE = r"(?i)\.inc(?:bin|lude)\b|\.(?:i|in|inc|incbi?|incl|inclu|includ)?\\[a-z_(]"
_SPELLED_OUT = r"""(?i)\.inc(?:bin\b|(?<=["\s;n]\.inc)lude[ \t]*\\?")"""


def spells_a_read(text: str) -> bool:
    """Whether a header or source has `.incbin` or `.include` before any macro is expanded."""
    return re.search(_SPELLED_OUT, text) is not None


def may_read_a_file(text: str, *, users: bool) -> bool:
    """Whether a header or source calls for a look at the preprocessed text.

    The system's headers are full of `asm`, so there only a directive's name counts.
    """
    if "incbin" in text or "INCBIN" in text or re.search(r'\.include[ \t\\"]', text):
        return True
    return users and "asm" in text and re.search(_KEYWORD, text) is not None


def reads_a_file(preprocessed: str) -> bool:
    """Whether an `asm` statement has `.incbin` or `.include`, or a text that is computed."""
    if "asm" not in preprocessed:
        return False
    text = re.sub(_LINE_MARKER, "", preprocessed)
    pieces = re.compile(_PIECE)
    for statement in re.finditer(_STATEMENT_OR_LITERAL, text):
        if statement["asm"]:
            code, end = [], statement.end()
            while piece := pieces.match(text, end):
                literal, end = piece["literal"], piece.end()
                code.append(_value(literal))
            if not code or re.search(_DIRECTIVE, "".join(code)):
                return True
    return False


def _value(literal: str) -> str:
    def unescape(match: re.Match[str]) -> str:
        octal, hexadecimal, other = match.groups()
        if other:
            return " " if other.isalpha() else other
        return chr(int(octal, 8) if octal else int(hexadecimal, 16))

    if literal[0] == "R":
        return literal[literal.find("(") + 1 : literal.rfind(")")]
    return re.sub(_ESCAPE, unescape, literal[1:-1])
