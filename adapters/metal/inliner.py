"""One self-contained text from a source, its defines and the user's headers.

Every `#if` branch that Metal could take is inlined, and the compiler picks among them as it always
would. An include that none of the user's folders holds is left to the compiler. In
`#include MACRO`, the macro must be defined directly as a header's name.
"""

import re
from dataclasses import dataclass

from kernelcache.adapters.metal.expressions import evaluate
from kernelcache.adapters.metal.options import Options
from kernelcache.adapters.metal.preprocessor import DEFINED, NOT_INLINED, Branch, Conditions
from kernelcache.adapters.sources import Unit
from kernelcache.adapters.toolchain import lexer
from kernelcache.adapters.toolchain.directives import Lookup, as_lookup
from kernelcache.adapters.toolchain.input_recorder import FileId, InputRecorder, Place, parent
from kernelcache.adapters.toolchain.texts import read_text

_PROBE = re.compile(rf"__has_include\s*+\(\s*+({lexer.HEADER_NAME})\s*+\)")
_GUARD = re.compile(
    r"\s*#\s*(?:ifndef\s+|if\s*!\s*defined[\s(]+)(\w+)[ \t)]*\n\s*#\s*define\s+\1\b"
)
# A header with no guard that is open this many times at once is taken to recurse for ever.
_MAX_REENTRY = 2
# Each `#if` branch needs its own copy of a header, so the text can grow exponentially. Once it has
# this many characters, an include-once header is not copied again. The compiler is made to check
# that it has read an earlier copy.
_MAX_WITH_COPIES = 4 * 1024**2
# That check is impossible for a header with no guard. Once all copies come to this many characters,
# each counted as at least `_LEAST_COPY`, a further copy becomes an `#error` in its branch.
_MAX_COPIED = 64 * 1024**2
_LEAST_COPY = 512
# Each level of includes takes four of Python's thousand stack frames.
_MAX_DEPTH = 128


def inline(unit: Unit, root: str, options: Options, recorder: InputRecorder) -> str:
    """The unit's text with its headers inlined.

    `root` names the unit's folder. Each place that is searched is noted in `recorder`.
    """
    folder, ambiguous = (root, "") if unit.folder else None, set[str]()
    while True:
        inliner = _Inliner(options, recorder, ambiguous)
        text = inliner.run(unit, folder)
        if inliner.ambiguous == ambiguous:
            return text
        ambiguous = inliner.ambiguous


def to_ascii(text: str) -> str:
    """The same program, with a `\\U` escape in place of each character that is not ASCII."""
    return re.sub(r"[^\0-\x7f]", lambda match: f"\\U{ord(match[0]):08x}", text)


@dataclass(frozen=True)
class _File:
    name: str
    folder: Place | None
    search_index: int = -1
    """Where on the search path it was found, for `#include_next`."""


class _Inliner:
    def __init__(self, options: Options, recorder: InputRecorder, ambiguous: set[str]) -> None:
        self._options = options
        self._recorder = recorder
        self.ambiguous = set(ambiguous)
        """The macros that name a header and have several definitions.

        An `#if` cannot compare file names, so each definition of such a macro also defines a number
        that the `#include` can test. The definitions have been written out before the `#include`
        is reached, so `inline` starts again whenever this set grows.
        """
        self._values: dict[str, list[str]] = {}
        self._numbers: dict[tuple[str, str], int] = {}
        """For a macro and one of its values, that value's position among them, from 1."""
        self._headers: dict[FileId | None, tuple[str, str, bool]] = {}
        """What `_read_header` gave for each header."""
        self._guards: dict[str, FileId | None] = {}
        self._open: list[FileId | None] = []
        self._markers: dict[FileId | None, str] = {}
        """For each include-once header, the macro that is defined once the compiler has read it."""
        self._size = self._copied = 0
        self._branch = Branch()
        """The innermost `#if` branch around the current line, in this file or an including one."""
        self._included: dict[FileId | None, Branch] = {}
        """The branch that has each include-once header. Until it ends, no other copy is needed."""

    def run(self, unit: Unit, folder: Place | None) -> str:
        head = "".join(
            f"#define {name} {value}\n{self._define(name, value)}"
            for name, value in self._options.macros.items()
        )
        for name in self._options.forced:
            place = self._options.place_of_forced(name)
            beside = _File("", place and parent(place))
            found = self._include(Lookup(place[1] if place else name, True), beside)
            head += f'#include "{name}"\n' if found is None else found
        body = self._expand(unit.text, _File(unit.name, folder))
        return head + _line(1, unit.name) + body if head else body

    def _expand(self, text: str, file: _File, *, guarded: bool = False) -> str:
        pieces, done, line = [], 0, 1
        outer, shifted, conditions = self._branch, False, Conditions(_on_metal)
        for start, end, plain, word, rest in lexer.directive_lines(text):
            conditions.see(word, rest)
            # An include guard counts as no branch: its text is read whenever its header is.
            self._branch = conditions.open[-1] if len(conditions.open) > guarded else outer
            new = None if conditions.skipping else self._rewrite(word, rest, file)
            if new is None and shifted and word.startswith(("el", "endif")):
                # A skipped branch skips its `#line` too, so the line number is given again.
                new = f"{plain}\n"
            if new is not None:
                line += text.count("\n", done, end)
                pieces += [text[done:start], new, _line(line + 1, file.name).rstrip()]
                done, shifted = end, True
        self._branch = outer
        return "".join([*pieces, text[done:]])

    def _rewrite(self, word: str, rest: str, file: _File) -> str | None:
        """The lines that take the place of a directive, or None where it stays."""
        if word in ("include", "include_next", "import"):
            return self._include_any(word, rest, file)
        if word == "pragma" and rest == "once":
            return ""
        if word == "undef" and rest in self._guards:
            self._included.pop(self._guards[rest], None)
        if word == "define" and rest:
            name, *tail = rest.split(None, 1)
            if choice := self._define(name, "".join(tail)):
                return f"#define {rest}\n{choice}"
        answered = _PROBE.sub(lambda probe: self._probe(probe, file), rest)
        return None if answered == rest else f"#{word} {answered}\n"

    def _include_any(self, word: str, operand: str, file: _File) -> str | None:
        """Inline the header that `operand` spells, or each that it may stand for as a macro."""
        values = self._values.get(operand, [operand])
        if len(values) == 1:
            [value] = values
            if value != operand and not self._may_copy(len(value)):
                return _not_inlined(operand)
            return self._include_as(word, value, file)
        self.ambiguous.add(operand)
        choices, kept = "", f"#{word} {operand}\n"
        for number, value in enumerate(values, 1):
            if not self._may_copy(len(operand) + len(value)):
                return _not_inlined(operand)
            self._branch = Branch()
            choices += f"#{'elif' if choices else 'if'} KERNELCACHE_CHOICE_{operand} == {number}\n"
            body = self._include_as(word, value, file)
            choices += kept if body is None else body
            self._branch.ended = True
        return f"{choices}#else\n{kept}#endif\n"

    def _define(self, name: str, value: str) -> str:
        """Note a definition. For an ambiguous macro, return the lines that define its number."""
        values = self._values.setdefault(name, [])
        if (name, value) not in self._numbers:
            values.append(value)
            self._numbers[name, value] = len(values)
        if name not in self.ambiguous:
            return ""
        choice = f"KERNELCACHE_CHOICE_{name}"
        return f"#undef {choice}\n#define {choice} {self._numbers[name, value]}\n"

    def _may_copy(self, characters: int) -> bool:
        self._copied += max(characters, _LEAST_COPY)
        return self._copied <= _MAX_COPIED

    def _include_as(self, word: str, spelling: str, file: _File) -> str | None:
        if not (lookup := as_lookup(spelling)):
            return None
        lookup = lookup._replace(everywhere=word == "include_next")
        return self._include(lookup, file, once=word == "import")

    def _probe(self, match: re.Match[str], file: _File) -> str:
        lookup = as_lookup(match[1])
        return "1" if lookup and self._find(lookup, file) else match[0]

    def _find(self, lookup: Lookup, file: _File) -> tuple[Place, int] | None:
        """The file that the compiler would take, and its folder's index on the search path."""
        after = file.search_index if lookup.everywhere else None
        for index, place in self._options.search.places(lookup, file.folder, after):
            self._recorder.note(place)
            if self._recorder.status(self._recorder.path(place)):
                return place, file.search_index if index is None else index
        return None

    def _include(self, lookup: Lookup, file: _File, *, once: bool = False) -> str | None:
        if not (found := self._find(lookup, file)):
            return None
        place, index = found
        path = self._recorder.path(place)
        identity = self._recorder.file_id(path)
        if identity in self._included and not self._included[identity].ended:
            return ""
        if self._open.count(identity) == _MAX_REENTRY:
            return f"#error {_quoted(lookup.name)} includes itself without a guard\n"
        if self._size > _MAX_WITH_COPIES and (marker := self._markers.get(identity)):
            error = f"{_quoted(lookup.name)} {NOT_INLINED}"
            return f"#ifndef {marker}\n#error {error}; include it earlier\n#endif\n"
        if len(self._open) == _MAX_DEPTH:
            return _not_inlined(lookup.name)
        if identity not in self._headers:
            self._headers[identity] = _read_header(path)
        elif not self._may_copy(len(self._headers[identity][0])):
            return _not_inlined(lookup.name)
        text, guard, says_once = self._headers[identity]
        self._size += len(text)
        once = once or says_once
        if guard or once:
            self._included[identity] = self._branch
            marker = f"KERNELCACHE_ONCE_{len(self._markers)}" if once else guard
            self._markers.setdefault(identity, marker)
        if guard and guard not in self._values:
            self._guards[guard] = identity
        # A guard that something else defines may hide the header, as any other `#if` may.
        guarded = self._guards.get(guard) == identity
        self._open.append(identity)
        body = self._expand(text, _File(lookup.name, parent(place), index), guarded=guarded)
        self._open.pop()
        # Two newlines, since the header may end in a backslash.
        body = f"{_line(1, lookup.name)}{body}\n\n"
        if once and self._markers[identity] != guard:
            seen = self._markers[identity]
            return f"#ifndef {seen}\n#define {seen}\n{body}#endif\n"
        return body


def _not_inlined(name: str) -> str:
    return f"#error {_quoted(name)} {NOT_INLINED}, or through too many headers\n"


def _on_metal(condition: str) -> int | None:
    """Decide a condition that only asks for Metal, which is how shared headers hide host code."""

    def answer(match: re.Match[str]) -> str:
        return " 1 " if (match[1] or match[2]) in ("__METAL__", "__METAL_VERSION__") else match[0]

    return evaluate(lexer.tokenize(DEFINED.sub(answer, condition)), {})


def _read_header(path: str) -> tuple[str, str, bool]:
    """A header's text, the include guard around all of it (or ""), and whether it says `once`."""
    code = lexer.strip_comments(text := read_text(path))
    lines, conditions = list(lexer.directive_lines(code)), Conditions(lambda _: None)
    once = any(line.word == "pragma" and re.match(r"once\b", line.rest) for line in lines)
    if guard := _GUARD.match(code):
        for _, end, _, word, rest in lines:
            if len(conditions.open) == 1 and word.startswith(("el", "endif")):
                is_last = word == "endif" and not (rest + code[end:]).strip()
                return text, guard[1] if is_last else "", once
            conditions.see(word, rest)
    return text, "", once


def _line(number: int, name: str) -> str:
    return f"#line {number} {_quoted(name)}\n"


def _quoted(name: str) -> str:
    return '"{}"'.format(re.sub(r'[^ -~]|["\\]', "_", name))
