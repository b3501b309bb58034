"""Cutting gcc's preprocessed text in two, where the compiler can stop and later go on.

The *opening* is the text that the first includes of a source became. It is what gets precompiled.
"""

import re
from collections import Counter
from typing import NamedTuple

_DIRECTIVE = re.compile(r"\n[ \t]*+#(?! \d)([^\n]*+)")
_MARKER = re.compile(r"\n# (\d{1,10}) ")
_PRAGMA_AND_MARKER = re.compile(
    r"\n#pragma (?!GCC (?:diagnostic|unroll|ivdep)|message)[^\n]*+"
    r'(?=\n# (\d{1,10}) "(?:[^"\\\n]|\\.)*+"(?! [12]))'  # Flags 1 and 2 mean another file.
)
_RAW_STRING = re.compile(r'R"([^\s()\\]{0,16})\(.*?(?:\)\1"|\Z)', re.DOTALL)
# Each of these affects only warnings, or only the statement or declaration that follows it.
_PASSING = re.compile(
    r"pragma (?:GCC diagnostic (?:push|pop|ignored|warning)|message|(?:end)?region"
    r"|(?:GCC )?(?:unroll|ivdep|novector)|omp (?:parallel|for|simd|atomic|critical|barrier|single"
    r"|master|sections?|task|taskwait|declare (?:simd|reduction)))\b"
)
# For each stack of the compiler's: what pushes, what pops, and what changes its top.
_STACKS = (
    (r"GCC visibility push ?\( ?(default|hidden|internal|protected) ?\)", "GCC visibility pop", ""),
    (r"pack ?\( ?push(, ?(1|2|4|8|16))? ?\)", r"pack ?\( ?pop ?\)", r"pack ?\( ?\d* ?\)"),
    ("GCC push_options", "GCC pop_options", r"GCC target\b.*"),
)


class Cut(NamedTuple):
    opening: str
    """It does not name the source, so that other sources can share it."""
    rest: str


def cut(text: str, quoted_name: str, lines: int) -> Cut | None:
    """Cut after the last include among the first `lines` lines of the source, before any code."""
    marker = re.compile(rf"\n# (\d{{1,10}}) {re.escape(quoted_name)}( 2)?(?=\n)")
    more = re.compile(r"\s*+(?<=\n)# \d")
    last = None
    for match in marker.finditer(text):
        if int(match[1]) > lines + 1:
            break
        if match[2]:  # The return from an include.
            last = match
        if not more.match(text, match.end()):
            break
    if last is None:
        return None
    opening = marker.sub(r'\n# 1 "the source"\2', text[: last.end() + 1])
    return Cut(opening, f"# {last[1]} {quoted_name}{text[last.end() :]}")


def needs_the_source(text: str) -> bool:
    """Whether `text` may mean something else than the source that it came from."""
    return needs_the_layout(text) or _has_pragma_operator(text)


def needs_the_layout(text: str) -> bool:
    """It has lost the source's columns, and the macros and comments that some warnings go by."""
    makes_errors = re.search(r"#pragma GCC diagnostic\s++error", text)
    reads_columns = "__builtin_source_location" in text and re.search(r"[.>:]\s*+column\b", text)
    return bool(makes_errors or reads_columns)


def _has_pragma_operator(text: str) -> bool:
    """gcc before 12 prints a `_Pragma` in a macro's argument ahead of the rest of the argument.

    Unlike a `#pragma`, it has no line to itself, so a line marker after it steps back.
    """
    for match in _PRAGMA_AND_MARKER.finditer(text):
        before = _MARKER.match(text, max(text.rfind("\n# ", 0, match.start()), 0))
        line = int(before[1]) + text.count("\n", before.end(), match.start()) if before else None
        if line is None or int(match[1]) <= line:
            return True
    return False


def lasting_directive(opening: str) -> str | None:
    """A directive that may affect the code after `opening`. gcc saves only some of those."""
    if any("#pragma" in match[0] for match in _RAW_STRING.finditer(opening)):
        return "a #pragma in a string"  # It would be counted below.
    depths: Counter[str] = Counter()
    for match in _DIRECTIVE.finditer(opening):
        line = " ".join(match[1].split())
        if _PASSING.match(line):
            continue
        for push, pop, change in _STACKS:
            if re.fullmatch(f"pragma {push}", line):
                depths[push] += 1
                break
            if depths[push] and re.fullmatch(f"pragma (?:({pop})|{change})", line):
                depths[push] -= bool(re.fullmatch(f"pragma {pop}", line))
                break
        else:
            return f"#{line}"
    return "a #pragma that pushes and is not popped" if depths.total() else None
