"""Results as text."""

import platform
import re
from pathlib import Path

from benchmarks.harness import Row
from kernelcache.adapters import platforms
from kernelcache.base.host import usable_cores

HEADING = "| Work | kernelcache | Against | Ratio |\n|---|--:|---|--:|"


def hardware(suite: str) -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    parts = [f"{usable_cores()} cores of {model[1] if model else platform.machine()}"]
    if suite in ("gpu", "cuda_builds", "cold_start"):
        parts.insert(0, platforms.find("cuda").devices()[0].partition(": ")[2])
    return ", ".join([*parts, f"Python {platform.python_version()}"])


def figure(value: float, unit: str) -> str:
    if not unit:
        return f"{value:,}"
    if unit == "B":
        return f"{value / 1e6:.0f} MB"
    scale, name = next((s for s in ((1, "s"), (1e-3, "ms")) if value >= s[0]), (1e-6, "us"))
    return f"{value / scale:.3g} {name}" if value / scale < 999 else f"{value / scale:.0f} {name}"


def times(ratio: float) -> str:
    return f"{ratio:,.0f}x" if ratio >= 100 else f"{ratio:.3g}x"


def line(row: Row) -> str:
    theirs = f"{row.peer}, {figure(row.theirs, row.unit)}" if row.peer else ""
    ratio = times(row.theirs / row.ours) if row.peer and row.unit else ""
    return f"| {' | '.join([row.work, figure(row.ours, row.unit), theirs, ratio])} |"
