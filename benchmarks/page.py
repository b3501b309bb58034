"""Writes the tables and the chart of docs/benchmarks.md from docs/figures.json."""

import json
import math
import re
from html import escape
from pathlib import Path

from benchmarks.cold_start import COLD, STRICT, WARM, WARM_LOAD
from benchmarks.harness import Row
from benchmarks.report import HEADING, figure, line, times

DOCS = Path(__file__).parents[1] / "docs"
_PEERS = ("tvm-ffi", "torch", "ccache", "CuPy", "Triton", "TileLang", "load_inline")
_END = "<!-- end -->"
_ROW, _LABELS, _DECADE = 20, 520, 100


def chart(rows: list[Row]) -> str:
    """One bar for each comparison with another cache, on a log scale."""
    width, height, one = _LABELS + 4 * _DECADE + 70, _ROW * len(rows) + 50, _LABELS + _DECADE
    parts = [f'<rect width="{width}" height="{height}" fill="white"/>']
    for power in range(-1, 4):
        x = one + power * _DECADE
        parts.append(f'<path d="M{x} 30V{height - 20}" stroke="#ccc"/>')
        parts.append(f'<text x="{x}" y="{height - 6}" text-anchor="middle">{10**power}x</text>')
    parts.append(f'<text x="{one}" y="18">faster than the peer</text>')
    parts.append(f'<text x="{one - 8}" y="18" text-anchor="end">slower</text>')
    for index, row in enumerate(rows):
        ratio, y = row.theirs / row.ours, 34 + index * _ROW
        end = one + min(max(math.log10(ratio), -1), 3.2) * _DECADE
        label = escape(f"{row.work} ({row.peer})".replace("`", ""))
        parts += [
            f'<text x="{_LABELS - 8}" y="{y + 11}" text-anchor="end">{label}</text>',
            f'<rect x="{min(one, end):.0f}" y="{y}" width="{max(abs(end - one), 1):.0f}" '
            f'height="14" fill="{"#2b6cb0" if ratio >= 1 else "#c05621"}"/>',
            f'<text x="{max(one, end) + 5:.0f}" y="{y + 11}">{times(ratio)}</text>',
        ]
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
    return "\n".join([head + 'font-family="sans-serif" font-size="11">', *parts, "</svg>\n"])


def starts(rows: list[Row]) -> list[str]:
    """The table of `cold_start`: a line for each program, and then first loads."""
    found = {(row.work, row.peer): row for row in rows}
    lines = ["| Program | Cold | Warm machine | Fresh pod | Ratio |", "|---|--:|--:|--:|--:|"]
    for row in (row for row in rows if row.peer == WARM):
        check = found.get((row.work, STRICT))
        work = f"{row.work} (fails {STRICT})" if check and check.ours else row.work
        figures = (figure(s, "s") for s in (found[row.work, COLD].theirs, row.theirs, row.ours))
        lines.append(f"| {' | '.join([work, *figures, times(row.theirs / row.ours)])} |")
    loads = [line(row) for row in rows if row.peer == WARM_LOAD]
    return [*lines, "", HEADING, *loads] if loads else lines


def main() -> None:
    """Each mark on the page names the suites of one table, which ran on the same hardware."""
    suites, compared = json.loads((DOCS / "figures.json").read_text()), []

    def table(mark: re.Match[str]) -> str:
        names = mark[1].split()
        (hardware,) = {suites[name]["hardware"] for name in names}
        rows = [Row(**row) for name in names for row in suites[name]["rows"]]
        compared.extend(row for row in rows if any(peer in row.peer for peer in _PEERS))
        lines = starts(rows) if names == ["cold_start"] else [HEADING, *map(line, rows)]
        return "\n".join([f"<!-- {mark[1]} -->", f"Measured on {hardware}.\n", *lines, _END])

    page = (DOCS / "benchmarks.md").read_text()
    (DOCS / "benchmarks.md").write_text(re.sub(rf"(?s)<!-- ([\w ]+) -->.*?{_END}", table, page))
    (DOCS / "benchmarks.svg").write_text(chart(compared))


if __name__ == "__main__":
    main()
