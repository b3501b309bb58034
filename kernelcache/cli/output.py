"""Printing. Names come from users and bundles, so their text is never markup or a control code."""

import json
import shutil
import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from kernelcache.base.quantities import format_duration, format_size

_PROGRESS_AFTER_SECONDS = 1.0


def printable(text: str, *, lines: bool = False) -> str:
    """`text` with control characters, and any that the terminal cannot encode, spelled out."""
    if not text.isprintable():
        kept = "\n\t" if lines else ""
        text = "".join(c if c.isprintable() or c in kept else ascii(c)[1:-1] for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return text if text.isascii() else text.encode(encoding, "backslashreplace").decode(encoding)


def say(text: str) -> None:
    print(printable(text, lines=True))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=str))


def print_json_list(items: Iterable[object]) -> None:
    """One item a line, so that a long list is never in memory as text."""
    separator = "["
    for item in items:
        sys.stdout.write(f"{separator}\n  {json.dumps(item, default=str)}")
        separator = ","
    print("[]" if separator == "[" else "\n]")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """On a terminal that is too narrow for the table, each row becomes a paragraph."""
    cells = [tuple(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(headings, *cells, strict=True)]
    columns = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    if sum(widths) + 2 * (len(widths) - 1) <= columns:
        for line in (headings, *cells):
            sys.stdout.write("  ".join(map(str.ljust, line, widths)).rstrip() + "\n")
        return
    indent = max(map(len, headings)) + 2
    for row in cells:
        for heading, cell in zip(headings, row, strict=True):
            first, later = heading.lower().ljust(indent), " " * indent
            for text in textwrap.wrap(
                cell, max(columns, 2 * indent), initial_indent=first, subsequent_indent=later
            ):
                print(text)
        print()


def fields(values: Mapping[str, object]) -> list[str]:
    width = max(map(len, values), default=0)
    return [f"{name:<{width}}  {value}" for name, value in values.items()]


def ago(moment: float) -> str:
    elapsed = time.time() - moment
    return "just now" if elapsed < 1 else f"{format_duration(elapsed)} ago"


def amount(entries: int, size: int) -> str:
    return f"{entries:,} {'entry' if entries == 1 else 'entries'} ({format_size(size)})"


@contextmanager
def progress(what: str) -> Iterator[Callable[[float], None]]:
    """Yields a function of the fraction done. Quick work shows nothing; a log gets plain lines."""
    terminal = sys.stderr.isatty()
    due, shown = time.monotonic() + _PROGRESS_AFTER_SECONDS, False

    def update(done: float) -> None:
        nonlocal due, shown
        if time.monotonic() >= due:
            due, shown = time.monotonic() + (0.1 if terminal else 2), True
            print(
                f"{what}: {done:.0%}", end="\r" if terminal else "\n", file=sys.stderr, flush=True
            )

    try:
        yield update
    finally:
        if shown and terminal:
            print(" " * (len(what) + 6), end="\r", file=sys.stderr)
