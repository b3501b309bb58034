"""What a whole NumPy program waits for, imports included, where torch is installed."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Row, medians, need, timed
from benchmarks.kernels import PLAIN, VIEW, VIEW_INCLUDES

RUNS = 9
# A program of its own, since the harness imports much that kernelcache would then find loaded.
PROGRAM = """
import sys, time
marks = [time.perf_counter()]
import numpy as np
marks.append(time.perf_counter())
{imports}
for number in map(int, sys.argv[1:]):
    x, y = np.ones(8, np.float32), np.zeros(8, np.float32)
    {load}.add(x, y, 8)
    marks.append(time.perf_counter())
    assert y[0] == 1 + number
assert ("torch" in sys.modules) == ("tvm_ffi" in sys.modules) == {imports_torch}
print([end - start for start, end in zip(marks, marks[1:])])
"""
POINTERS, OURS = (
    PROGRAM.format(
        imports="import kernelcache as kc",
        load=f"kc.load({source!r} % number, functions=['add'])",
        imports_torch=False,
    )
    for source in (PLAIN, VIEW_INCLUDES + VIEW)
)
THEIRS = PROGRAM.format(
    imports="from tvm_ffi.cpp import load_inline",
    load=f"load_inline('k', cpp_sources={VIEW!r} % number, functions=['add'])",
    imports_torch=True,
)


def _run(program: str, cache: Path, *numbers: int) -> list[float]:
    """Seconds for NumPy's import, for each kernel, and for the whole process.

    The first kernel's figure includes the import of its cache.
    """
    env = {name: value for name, value in os.environ.items() if not name.startswith("KERNELCACHE_")}
    env |= {"KERNELCACHE_DIR": str(cache), "TVM_FFI_CACHE_DIR": str(cache)}
    command, whole = [sys.executable, "-c", program, *map(str, numbers)], []
    with timed(whole):
        printed = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout
    return [*json.loads(printed), *whole]


def run(folder: Path) -> Iterator[Row]:
    need("numpy", "torch")
    builds = [[_run(POINTERS, folder / f"empty{n}", k)[1] for k in (1, 2)] for n in range(RUNS)]
    first, later = medians(builds)
    yield Row("Import, and a build with plain pointers, in an empty cache", first)
    yield Row("The same in a later program", later)

    contenders = [(OURS, folder / "ours"), (THEIRS, folder / "tvm")]
    for program, cache in contenders * 2:
        _run(program, cache, 1)
        time.sleep(1)  # A file gets a stamp once it is two seconds old.
    hits = [[_run(program, cache, 1) for program, cache in contenders] for _ in range(RUNS)]
    ours, theirs = map(medians, zip(*hits, strict=True))
    yield Row("Import, first hit and call", ours[1], "`import numpy`", ours[0])
    yield Row("That whole program", ours[2], "tvm-ffi, which imports torch", theirs[2])
