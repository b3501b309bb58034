"""Whether two builds made the same code."""

import re
import struct
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import NamedTuple

SAME, UNCOMPARED, DIFFERS = RESULTS = ("same", "uncompared", "differs")
"""From the best to the worst."""

_PREMISE = "if "
"""Begins the name of a part that is no code. Where it differs, the code may rightly differ too."""
_WORD = rb"(?:[\w.+@~=-]|[\xc2-\xef][\x80-\xbf]{1,2})++"
# What changes with the place of a build: a path, or a name that nvcc derives from one. A path must
# be long enough not to occur by chance in machine code.
_PLACE = re.compile(
    rb"(?<![\w./+)\]-])(?=/[\w./ -]{6})(?:/%b(?: %b)*)+/%b" % (_WORD, _WORD, _WORD)
    + rb"|tmpxft_\w+|_[0-9a-f]{8}_\d+_\w+"
)
_NOT_CODE = re.compile(rb".*debug.*|\.note.*|\.comment|\.(sh)?strtab")
_SYMBOLS, _NO_CONTENT, _FILE_SYMBOL = 2, 8, 4
_SHOWN = 100


class Verdict(NamedTuple):
    result: str
    file: str = ""
    reason: str = ""


def compare(stored: Mapping[str, bytes], built: Mapping[str, bytes]) -> Verdict:
    """The worst verdict of any file. A lone file may have another name in each build."""
    if len(stored) == len(built) == 1:
        built = dict(zip(stored, built.values(), strict=True))
    names = list(dict.fromkeys([*stored, *built]))
    if not (code := [name for name in names if not name.startswith(_PREMISE)]):
        return Verdict(UNCOMPARED, "", "it holds no code")
    verdicts = (_compare_file(name, stored.get(name), built.get(name)) for name in code)
    worst = max(verdicts, key=lambda verdict: RESULTS.index(verdict.result))
    for name in names if worst.result == DIFFERS else ():
        if name not in code and stored.get(name) != built.get(name):
            why = f"it was built with a change in {name.removeprefix(_PREMISE)}"
            return Verdict(UNCOMPARED, worst.file, why)
    return worst


def _compare_file(name: str, old: bytes | None, new: bytes | None) -> Verdict:
    if old is None or new is None:
        return Verdict(DIFFERS, name, f"only the {'new' if old is None else 'stored'} build has it")
    if old == new or (old := _without_notes(old)) == (new := _without_notes(new)):
        return Verdict(SAME)
    if b".gnu.lto_" in new:
        return Verdict(UNCOMPARED, name, "gcc's objects for -flto are not repeatable")
    is_text = b"\0" not in old + new
    if moved := set(_PLACE.findall(old)) ^ set(_PLACE.findall(new)):
        lengths = [sorted(map(len, _PLACE.findall(each))) for each in (old, new)]
        old, new = _PLACE.sub(b"PATH", old), _PLACE.sub(b"PATH", new)
        # In a binary, a longer string moves all that follows it, and nvcc compresses some.
        is_aligned = lengths[0] == lengths[1] and b".nv_fatbin" not in new
        if old == new or not (is_text or is_aligned):
            why = f"it holds the place of its build, such as ...{_shown(min(moved)[-60:])}"
            return Verdict(UNCOMPARED, name, why)
    if not is_text:
        return Verdict(DIFFERS, name, "its binary code differs")
    lines = zip_longest(old.splitlines(True), new.splitlines(True), fillvalue=b"")
    was, now = next(pair for pair in lines if pair[0] != pair[1])
    start = next((i for i, (a, b) in enumerate(zip(was, now, strict=False)) if a != b), 0)
    start = max(start - _SHOWN // 2, 0)
    return Verdict(DIFFERS, name, f"`{_shown(was[start:])}` is now `{_shown(now[start:])}`")


def _shown(text: bytes) -> str:
    return text.strip()[:_SHOWN].decode(errors="replace")


def _without_notes(content: bytes) -> bytes:
    """An ELF file without its debug information and build ids. Any other file as it is."""
    if not content.startswith(b"\x7fELF\x02\x01"):
        return content
    try:
        return b"\0".join([b"", *_sections(content)]) or content
    except (struct.error, IndexError, ValueError):
        return content


def _sections(elf: bytes) -> Iterator[bytes]:
    table, size, count, names = struct.unpack_from("<Q10xHHH", elf, 0x28)
    headers = [struct.unpack_from("<II16xQQI", elf, table + i * size) for i in range(count)]

    def text(section: int, offset: int) -> bytes:
        start = headers[section][2] + offset
        return elf[start : elf.index(b"\0", start)]

    for at, kind, start, length, link in headers:
        if _NOT_CODE.fullmatch(name := text(names, at)):
            continue
        yield name
        if kind == _SYMBOLS:
            symbols = struct.iter_unpack("<IB19x", elf[start : start + length])
            yield from (text(link, at) for at, info in symbols if info & 15 != _FILE_SYMBOL)
        else:
            yield b"%d" % length if kind == _NO_CONTENT else elf[start : start + length]
