"""What every suite uses: fresh processes, and one kind of result.

A suite is a module with `run(folder) -> Iterator[Row]`, listed in `__main__`. Its measuring
functions check each result that they time.
"""

import importlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

_RESULT = "benchmark result: "


class Unavailable(Exception):
    """A suite's peer or device is not here. The text names it."""


@dataclass(frozen=True)
class Row:
    work: str
    ours: float
    peer: str = ""
    """What `theirs` is the figure of. Empty for a figure that stands alone."""
    theirs: float = 0
    unit: str = "s"
    """`s`, `B`, or nothing for a count. Less is better."""


def start(
    function: Callable[..., Any],
    *args: object,
    env: Mapping[str, object] | None = None,
    python: str = sys.executable,
) -> "subprocess.Popen[str]":
    """Begin `function(*args)` in a new process. Arguments and the result travel as JSON."""
    call = json.dumps([function.__module__, function.__name__, args], default=str)
    clean = {n: v for n, v in os.environ.items() if not n.startswith("KERNELCACHE_")}
    return subprocess.Popen(
        [python, "-m", "benchmarks.harness", call],
        cwd=Path(__file__).parents[1],
        env=clean | {name: str(value) for name, value in (env or {}).items()},
        stdout=subprocess.PIPE,
        text=True,
    )


def result(process: "subprocess.Popen[str]") -> Any:
    out = process.communicate()[0]
    if process.returncode:
        raise RuntimeError(f"{process.args!r} exited with {process.returncode}:\n{out}")
    return json.loads(out.rpartition(_RESULT)[2].splitlines()[0])


def fresh(
    function: Callable[..., Any],
    *args: object,
    env: Mapping[str, object] | None = None,
    python: str = sys.executable,
) -> Any:
    return result(start(function, *args, env=env, python=python))


@contextmanager
def timed(times: list[float]) -> Iterator[None]:
    """Append the seconds that the block takes."""
    started = time.perf_counter()
    yield
    times.append(time.perf_counter() - started)


def medians(runs: Iterable[Sequence[float]]) -> list[float]:
    """The median of each figure, over runs that all give the same figures in the same order."""
    return [median(figure) for figure in zip(*runs, strict=True)]


def import_kernelcache() -> Any:
    """The package, with the imports done that its first use would do inside the clock."""
    importlib.import_module("kernelcache.default")
    return importlib.import_module("kernelcache")


def need(*packages: str) -> None:
    from importlib.util import find_spec

    if missing := [name for name in packages if find_spec(name) is None]:
        raise Unavailable(f"{', '.join(missing)} is not installed")


if __name__ == "__main__":
    module, name, arguments = json.loads(sys.argv[1])
    print(_RESULT + json.dumps(getattr(importlib.import_module(module), name)(*arguments)))
