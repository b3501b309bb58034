"""Cutting a source at its `// Function: NAME` lines, so that each kernel compiles alone."""

import re
from dataclasses import dataclass
from itertools import accumulate, pairwise

from kernelcache.adapters.sources import Unit
from kernelcache.adapters.toolchain.lexer import OPAQUE, code_only, mentioned
from kernelcache.errors import SpecError

_DELIMITER = re.compile(
    rf"^[ \t]*+// Function:[ \t]++(?P<name>[\w:]++)[ \t\r]*+$|{OPAQUE}", re.MULTILINE
)


@dataclass(eq=False)
class Part(Unit):
    """One delimited kernel, after whatever its source has before the first delimiter.

    Its place in the source is not in its text, so an edit above it leaves its key alone.
    """

    kernel: str = ""
    first: bool = True
    shared_lines: int = 0
    """How many lines the source has before its first delimiter."""
    skipped_lines: int = 0
    """How many lines the parts before it have."""


def split_source(source: str) -> dict[str, str]:
    """Each kernel's text by its name. What precedes the first delimiter starts every one.

    Raises SpecError for a source with no `// Function: NAME` line.
    """
    parts = _parts(Unit("the source", source))
    if not parts:
        raise SpecError(
            "the source has no '// Function: NAME' delimiter; put that line before each kernel"
        )
    return {part.kernel: part.text for part in parts}


def split_unit(unit: Unit) -> list[Unit]:
    """As `split_source`, but a source stays whole if it has no delimiter, or if one is only the
    comment above a helper: a function that is no kernel, and that a kernel's part uses.
    """
    parts = _parts(unit)
    code = {part.kernel: code_only(part.text.partition("// Function:")[2]) for part in parts}
    helpers = {name for name, text in code.items() if not re.search(r"\bkernel\b", text)}
    used = mentioned(helpers, " ".join(code[name] for name in code.keys() - helpers))
    return [*parts] if parts and not used else [unit]


def starts_source(unit: Unit) -> bool:
    return not isinstance(unit, Part) or unit.first


def title(unit: Unit) -> str:
    return f"{unit.kernel} in {unit.name}" if isinstance(unit, Part) else unit.name


def with_source_lines(log: str, unit: Unit) -> str:
    """Turn the line numbers of a part, in a compiler's messages, into those of its source."""
    shared, skipped = (unit.shared_lines, unit.skipped_lines) if isinstance(unit, Part) else (0, 0)

    def moved(match: re.Match[str]) -> str:
        line = int(match[1])
        return f"{unit.name}:{line + skipped * (line > shared)}"

    # Metal calls text that it was handed in memory `program_source`.
    place = rf"(?<![\w.-])(?:{re.escape(unit.name)}|program_source):(\d{{1,18}})(?!\d)"
    return re.sub(place, moved, log)


def _parts(unit: Unit) -> list[Part]:
    text = unit.text
    if "// Function:" not in text:
        return []
    starts: dict[str, int] = {}
    for match in _DELIMITER.finditer(text):
        if match["name"] and starts.setdefault(match["name"], match.start()) != match.start():
            raise SpecError(f"{unit.name} has '// Function: {match['name']}' twice; rename one")
    edges = [*starts.values(), len(text)]
    shared = text[: edges[0]]
    shared_lines = shared.count("\n")
    skipped = accumulate((text.count("\n", *span) for span in pairwise(edges)), initial=0)
    return [
        Part(
            unit.name,
            # Trailing blank lines are dropped, so that adding a kernel leaves this text alone.
            f"{shared}{text[start:end].rstrip()}\n",
            unit.folder,
            kernel=name,
            first=start == edges[0],
            shared_lines=shared_lines,
            skipped_lines=lines,
        )
        for (name, start), end, lines in zip(starts.items(), edges[1:], skipped, strict=False)
    ]
