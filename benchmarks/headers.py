"""Real kernels: heavy headers, many sources, and a large library."""

import ctypes
import importlib.util
import shutil
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.harness import Row, Unavailable, fresh, import_kernelcache, medians, need, timed
from benchmarks.kernels import PLAIN, VIEW, VIEW_INCLUDES, check
from kernelcache.adapters.cuda.toolkit import pip_folders
from kernelcache.base.host import usable_cores

VIEW_KERNELS, CUTLASS_KERNELS, SOURCES = {"ours": 9, "tvm": 4}, 50, 20
PRELUDES = {
    "view": "",
    "cutlass": "#include <cutlass/array.h>\n#include <cutlass/numeric_types.h>\n",
    "large": "char table[100 << 20] = {1};\n",
}


def _include_dirs(work: str) -> list[str]:
    if work != "cutlass":
        return []
    cutlass = Path(importlib.util.find_spec("cutlass_library").origin).parent / "source/include"
    toolkit = (f"{home}/{name}" for home in pip_folders() for name in ("include", "include/cccl"))
    return [str(cutlass), *toolkit]


def _load(who: str, work: str, number: int, folder: str, include_dirs: list[str]) -> Any:
    kc = import_kernelcache()

    if who == "ours":
        source = PRELUDES[work] + (VIEW_INCLUDES + VIEW if work == "view" else PLAIN) % number
        return kc.load(source, functions=["add"], include_dirs=include_dirs).add
    if who == "tvm":
        from tvm_ffi.cpp import load_inline

        options = {"cpp_sources": PRELUDES[work] + VIEW % number, "functions": ["add"]}
        return load_inline(f"{work}{number}", extra_include_paths=include_dirs, **options).add
    (path := Path(folder, f"{work}{number}.cpp")).write_text(
        f'{PRELUDES[work]}extern "C" {PLAIN % number}'
    )
    flags = ["-O3", "-std=c++17", "-fPIC", "-w", *(f"-I{each}" for each in include_dirs)]
    subprocess.run(["ccache", "c++", *flags, "-c", path, "-o", f"{path}.o"], check=True)
    subprocess.run(["c++", "-shared", f"{path}.o", "-o", f"{path}.so"], check=True)
    add, pointer = ctypes.CDLL(f"{path}.so").add, ctypes.c_void_p
    return lambda x, y, n: add(pointer(x.ctypes.data), pointer(y.ctypes.data), ctypes.c_long(n))


def loads(who: str, work: str, count: int, folder: str, threads: int = 1) -> dict[str, Any]:
    """The time of each load, and how often the most-hashed file was hashed."""
    import tvm_ffi.cpp  # noqa: F401

    from kernelcache.base import stamps

    import_kernelcache()
    hashed, hash_file, times, folders = Counter(), stamps.hash_file, [], _include_dirs(work)
    stamps.hash_file = lambda path: hashed.update([path]) or hash_file(path)

    def load(number: int) -> None:
        with timed(times):
            add = _load(who, work, number, folder, folders)
        check(add, number)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(load, range(count)))
    counts = [count for path, count in hashed.items() if not path.startswith(("/proc/", "/sys/"))]
    return {"times": times, "hashed": max(counts, default=0)}


def edit_one_source(folder: str) -> list[float]:
    kc = import_kernelcache()

    paths, times = [Path(folder, f"part{index}.cpp") for index in range(SOURCES)], []
    for index, path in enumerate(paths):
        path.write_text(
            f"#include <vector>\nint f{index}(int n) {{ return std::vector<int>(n).size(); }}"
        )
    for number in range(2):
        paths[0].write_text("#include <vector>\n" + PLAIN % number)
        with timed(times):
            add = kc.load(paths, functions=["add"]).add
        check(add, number)
    return times


def run(folder: Path) -> Iterator[Row]:
    need("numpy", "cutlass_library")
    if not (shutil.which("ccache") and any(pip_folders())):
        raise Unavailable("ccache or NVIDIA's header packages are not installed")
    env = {
        "KERNELCACHE_DIR": folder / "ours",
        "TVM_FFI_CACHE_DIR": folder / "tvm",
        "CCACHE_DIR": folder / "ccache",
    }

    def measure(who: str, work: str, count: int, threads: int = 1) -> dict[str, Any]:
        return fresh(loads, who, work, count, folder, threads, env=env)

    rounds = []  # Each from empty caches, in turns, since one build's time is noisy.
    for turn in range(3):
        empty = {name: f"{path}{turn}" for name, path in env.items()}
        counts = VIEW_KERNELS.items()
        runs = [fresh(loads, who, "view", count, folder, env=empty) for who, count in counts]
        rounds.append([each["times"] for each in runs])
    ours = medians(each[0] for each in rounds)
    theirs = [took for each in rounds for took in each[1]]
    yield Row("TensorView kernel, the first", ours[0], "tvm-ffi", median(theirs))
    work = f"TensorView kernel, the slowest of {len(ours)} in a row"
    yield Row(work, max(ours), "tvm-ffi", median(theirs))
    work = "TensorView kernel, once its headers are precompiled"
    yield Row(work, median(ours[-4:]), "tvm-ffi", median(theirs))
    whole, edited = fresh(edit_one_source, folder, env=env)
    yield Row(f"An edit to one source of {SOURCES}", edited, "building them all", whole)

    for work, count, label in [
        ("cutlass", CUTLASS_KERNELS, f"Hit, {CUTLASS_KERNELS} kernels on CUTLASS's headers"),
        ("large", 1, "Hit, a 100 MB library"),
    ]:
        peers = ("ours", "tvm", "ccache")
        for who in peers:
            measure(who, work, count, usable_cores())
        time.sleep(2)  # A younger file has no stamp yet.
        assert measure("ours", work, count)["hashed"] <= 1
        hits = {who: [measure(who, work, count) for _ in range(3)] for who in peers}
        assert not any(each["hashed"] for each in hits["ours"])
        hit = {who: median(median(each["times"]) for each in hits[who]) for who in peers}
        yield Row(label, hit["ours"], "tvm-ffi", hit["tvm"])
        yield Row(label, hit["ours"], "ccache, link and load", hit["ccache"])
