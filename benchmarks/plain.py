"""Small CPU kernels against `tvm_ffi.cpp.load_inline`, ccache and the floors.

`ours` and `tvm` get the source with TensorView. `pointers` is kernelcache too, with the source that
ccache and the floors get.
"""

import ctypes
import importlib.util
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.harness import Row, fresh, import_kernelcache, medians, need, timed
from benchmarks.kernels import PLAIN, VIEW, VIEW_INCLUDES, check

KERNELS, RUNS, CALLS, SWEPT_BYTES = 7, 5, 20_000, 256 << 20


def loader(who: str, folder: str) -> Callable[[int], Any]:
    """Returns a function from a kernel's number to the kernel. Imports are done by then."""
    from tvm_ffi.cpp import load_inline

    kc = import_kernelcache()

    stem = "ccache" if who == "ccache" else "bare"

    def by_hand(number: int) -> Any:
        source, library = Path(folder, f"{number}.cpp"), Path(folder, f"{stem}{number}.so")
        if who != "dlopen":
            source.write_text('extern "C" ' + PLAIN % number)
            compiler = ["ccache", "c++"] if who == "ccache" else ["c++"]
            subprocess.run(
                [*compiler, "-O3", "-fPIC", "-c", source, "-o", f"{source}.o"], check=True
            )
            subprocess.run(["c++", "-shared", f"{source}.o", "-o", library], check=True)
        add, pointer = ctypes.CDLL(library).add, ctypes.c_void_p
        return lambda x, y, n: add(pointer(x.ctypes.data), pointer(y.ctypes.data), ctypes.c_long(n))

    return {
        "ours": lambda number: kc.load(VIEW_INCLUDES + VIEW % number, functions=["add"]).add,
        "pointers": lambda number: kc.load(PLAIN % number, functions=["add"]).add,
        "tvm": lambda n: load_inline(f"k{n}", cpp_sources=VIEW % n, functions=["add"]).add,
    }.get(who, by_hand)


def loads(who: str, folder: str, sweep: bool = False) -> dict[str, float]:
    """With `sweep`, other work empties the processor's caches before each load."""
    import numpy as np

    load, times = loader(who, folder), []
    kernels, other_work = [], np.zeros(SWEPT_BYTES * sweep, np.uint8)
    for number in range(KERNELS):
        other_work += 1
        with timed(times):
            kernels.append(load(number))
    for number, add in enumerate(kernels):
        check(add, number)
    return {"first": times[0], "median": median(times)}


def builds(contenders: list[str], folder: str) -> dict[str, float]:
    """In turns, so that the machine's mood is the same for each."""
    loaders, times = {who: loader(who, folder) for who in contenders}, defaultdict(list)
    for number in range(KERNELS):
        for who, load in loaders.items():
            with timed(times[who]):
                add = load(number)
            check(add, number)
    return {who: median(each) for who, each in times.items()}


def calls(package: str, folder: str) -> list[float]:
    """Both in one process, in turns, so that the machine's mood is the same for each."""
    arrays = importlib.import_module(package)
    x, y = arrays.ones(8, dtype=arrays.float32), arrays.zeros(8, dtype=arrays.float32)
    rounds = {loader(who, folder)(1): [] for who in ("ours", "tvm")}
    for _ in range(41):
        for add, times in rounds.items():
            y[0] = 0
            with timed(times):
                for _ in range(CALLS):
                    add(x, y, 8)
            assert y[0] == 2
    return [median(times) / CALLS for times in rounds.values()]


def run(folder: Path) -> Iterator[Row]:
    need("numpy", "torch")
    env = {
        "KERNELCACHE_DIR": folder / "ours",
        "TVM_FFI_CACHE_DIR": folder / "tvm",
        "CCACHE_DIR": folder / "ccache",
    }
    ccache = ["ccache"] if shutil.which("ccache") else []
    cold = fresh(builds, ["pointers", "tvm", "compiler"], folder, env=env)
    for who in ("ours", *ccache):
        fresh(builds, [who], folder, env=env)
    work = "Build with plain pointers"
    yield Row(work, cold["pointers"], "tvm-ffi, which needs `TensorView`", cold["tvm"])
    yield Row(work, cold["pointers"], "the bare compiler (floor)", cold["compiler"])

    contenders = ["ours", "tvm", "pointers", *ccache, "dlopen"]
    runs = [{who: fresh(loads, who, folder, env=env) for who in contenders} for _ in range(RUNS)]

    def hit(who: str, which: str = "median") -> float:
        return median(each[who][which] for each in runs)

    yield Row("A process's first hit", hit("ours", "first"), "tvm-ffi", hit("tvm", "first"))
    yield Row("A later hit", hit("ours"), "tvm-ffi", hit("tvm"))
    pair = ("ours", "tvm")
    swept = [[fresh(loads, who, folder, True, env=env)["median"] for who in pair] for _ in range(3)]
    ours, theirs = medians(swept)
    yield Row("A later hit, with cold processor caches", ours, "tvm-ffi", theirs)
    work = "A later hit, with plain pointers"
    if ccache:
        yield Row(work, hit("pointers"), "ccache, link and load", hit("ccache"))
    yield Row(work, hit("pointers"), "a bare dlopen (floor)", hit("dlopen"))
    for package in ("torch", "numpy"):
        ours, theirs = fresh(calls, package, folder, env=env)
        yield Row(f"A call with {package} tensors", ours, "tvm-ffi", theirs)
