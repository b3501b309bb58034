"""Printing. Names come from users and bundles, so their text is never markup or a control code."""

import json
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, TextIO

from kernelcache.base.quantities import format_duration, format_size

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress

_PROGRESS_SECONDS = 1.0
# rich takes about a millisecond for a row, so a longer table is only separated by tabs.
_MOST_ALIGNED_ROWS = 300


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
    """The last column wraps. Where a terminal has no room for it, each row becomes a paragraph."""
    cells = [tuple(map(printable, row)) for row in rows]
    if len(cells) > _MOST_ALIGNED_ROWS:
        sys.stdout.writelines("\t".join(row) + "\n" for row in (headings, *cells))
        return
    from rich.table import Table

    console = _console(sys.stdout)
    table = Table(*headings, box=None, pad_edge=False)
    *widths, _ = (max(map(len, column)) + 2 for column in zip(headings, *cells, strict=True))
    if sum(widths) + len(headings[-1]) * 2 > console.width:
        table = Table("", "", box=None, pad_edge=False, show_header=False)
        names = [*map(str.lower, headings), ""]
        cells = [pair for row in cells for pair in zip(names, (*row, ""), strict=True)]
    for column in table.columns:
        column.no_wrap, column.overflow = column is not table.columns[-1], "fold"
    for row in cells:
        table.add_row(*row)
    for line in console.render_lines(table, pad=False):
        print("".join(segment.text for segment in line).rstrip())


def _console(stream: TextIO) -> "Console":
    from rich.console import Console

    width = None if stream.isatty() else sys.maxsize
    return Console(file=stream, width=width, markup=False, emoji=False, highlight=False)


def fields(values: Mapping[str, object]) -> list[str]:
    width = max(map(len, values), default=0)
    return [f"{name:<{width}}  {value}" for name, value in values.items()]


def ago(moment: float) -> str:
    elapsed = time.time() - moment
    return "just now" if elapsed < 1 else f"{format_duration(round(elapsed), units=1)} ago"


def amount(entries: int, size: int) -> str:
    return f"{entries:,} {'entry' if entries == 1 else 'entries'} ({format_size(size)})"


def progress_bar(what: str, total: int) -> "Progress":
    """For a terminal. It is drawn on standard error, and leaves no trace."""
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

    columns = (what, BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=_console(sys.stderr), transient=True, redirect_stdout=False)
    bar.add_task("", total=total)
    return bar


@contextmanager
def progress(what: str) -> Iterator[Callable[[float], None]]:
    """Yields a function of the fraction done. Quick work shows nothing; a log gets plain lines."""
    due, bar = time.monotonic() + _PROGRESS_SECONDS, None

    def update(done: float) -> None:
        nonlocal due, bar
        if time.monotonic() >= due and sys.stderr.isatty():
            due, bar = math.inf, stack.enter_context(progress_bar(what, 1))
        elif time.monotonic() >= due:
            due = time.monotonic() + _PROGRESS_SECONDS
            print(f"{what}: {done:.0%}", file=sys.stderr, flush=True)
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done)

    with ExitStack() as stack:
        yield update
