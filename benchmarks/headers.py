"""Real kernels: heavy headers, many sources, and a large library."""

import importlib.util
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.harness import Row, Unavailable, fresh, import_kernelcache, need, timed
from benchmarks.kernels import PLAIN, VIEW, VIEW_INCLUDES, check
from kernelcache.adapters.cuda.toolkit import pip_folders
from kernelcache.base.host import usable_cores

CUTLASS_KERNELS, SOURCES = 8, 20
PRELUDES = {
    "cutlass": "#include <cutlass/array.h>\n#include <cutlass/numeric_types.h>\n",
    "large": "char table[100 << 20] = {1};\n",
}


def _include_dirs(work: str) -> list[str]:
    if work != "cutlass":
        return []
    cutlass = Path(importlib.util.find_spec("cutlass_library").origin).parent / "source/include"
    toolkit = (f"{home}/{name}" for home in pip_folders() for name in ("include", "include/cccl"))
    return [str(cutlass), *toolkit]


def _load(who: str, work: str, number: int, include_dirs: list[str]) -> Any:
    kc = import_kernelcache()

    source = PRELUDES[work] + VIEW % number
    if who == "ours":
        return kc.load(VIEW_INCLUDES + source, functions=["add"], include_dirs=include_dirs).add
    from tvm_ffi.cpp import load_inline

    options = {"cpp_sources": source, "functions": ["add"], "extra_include_paths": include_dirs}
    return load_inline(f"{work}{number}", **options).add


def loads(who: str, work: str, count: int, threads: int = 1) -> dict[str, Any]:
    """The time of each load, and how often the most-hashed file was hashed."""
    import tvm_ffi.cpp  # noqa: F401

    from kernelcache.base import stamps

    import_kernelcache()
    hashed, hash_file, times, folders = Counter(), stamps.hash_file, [], _include_dirs(work)
    stamps.hash_file = lambda path: hashed.update([path]) or hash_file(path)

    def load(number: int) -> None:
        with timed(times):
            add = _load(who, work, number, folders)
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
    if not any(pip_folders()):
        raise Unavailable("NVIDIA's header packages are not installed")
    env = {
        "KERNELCACHE_DIR": folder / "ours",
        "TVM_FFI_CACHE_DIR": folder / "tvm",
    }

    def measure(who: str, work: str, count: int, threads: int = 1) -> dict[str, Any]:
        return fresh(loads, who, work, count, threads, env=env)

    whole, edited = fresh(edit_one_source, folder, env=env)
    yield Row(f"An edit to one source of {SOURCES}", edited, "building them all", whole)

    for work, count, label in [
        ("cutlass", CUTLASS_KERNELS, "Hit, a kernel on CUTLASS's headers"),
        ("large", 1, "Hit, a 100 MB library"),
    ]:
        peers = ("ours", "tvm")
        for who in peers:
            measure(who, work, count, usable_cores())
        time.sleep(2)  # A younger file has no stamp yet.
        assert measure("ours", work, count)["hashed"] <= 1
        hits = {who: [measure(who, work, count) for _ in range(3)] for who in peers}
        assert not any(each["hashed"] for each in hits["ours"])
        hit = {who: median(median(each["times"]) for each in hits[who]) for who in peers}
        yield Row(label, hit["ours"], "tvm-ffi", hit["tvm"])
