"""Many kernels, large stores, many processes, and the command line's start."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import kernelcache as kc
from benchmarks.harness import Row, fresh, import_kernelcache, medians, need, result, start, timed
from benchmarks.kernels import PLAIN, VIEW, VIEW_INCLUDES, check
from benchmarks.plain import loader
from kernelcache.base.hashes import request_id
from kernelcache.base.host import usable_cores
from kernelcache.store.disk import Store
from kernelcache.store.records import key_of

KERNELS, PROCESSES = 1000, 16
SMALL, LARGE = 1000, 100_000


def _resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def load_many(who: str, count: int, folder: str, threads: int = 1) -> dict[str, float]:
    import tvm_ffi

    load = loader(who, folder)
    if who == "libraries":
        paths = [entry.library_path for entry in kc.KernelCache().entries()]
        load = lambda number: tvm_ffi.load_module(paths[number]).add  # noqa: E731
    before = _resident()
    with timed(times := []), ThreadPoolExecutor(threads) as pool:
        kernels = list((pool.map if threads > 1 else map)(load, range(count)))
    grown = _resident() - before
    for number, add in enumerate(kernels if who != "libraries" else ()):
        check(add, number)
    return {"each": times[0] / count, "memory": grown}


class Text:
    """An adapter with no compiler, so that only the store is timed."""

    name, targets = "text", ("cpu",)

    def identity(self, spec: kc.KernelSpec) -> dict[str, str]:
        return {}

    def build(self, spec: kc.KernelSpec, workdir: Path) -> kc.Library:
        (workdir / "text").write_text(spec.source)
        return kc.Library(workdir / "text")

    def load(self, library: kc.Library) -> object:
        return {"text": library.path.read_text()}


def fill(root: str, count: int) -> None:
    """Copies of one real entry, each with a request and a blob of its own."""
    kc.KernelCache(root, adapters=[Text()]).build(kc.KernelSpec("model", backend="text"))
    store = Store(root)
    model = next(store.scan()).record
    os.fsync = lambda descriptor: None
    for number in range(count - 1):
        request = request_id(parts := {**model.parts, "salt": str(number)})
        files = {"library": store.put_bytes(b"%d" % number, "")}
        key = key_of(request, model.toolchain, model.abi, model.inputs)
        store.put_record(replace(model, key=key, request=request, parts=parts, files=files))
    kc.KernelCache(root).prune()
    os.sync()


def publish_and_hit(roots: list[str]) -> list[list[float]]:
    """For each root, the median publish and hit. The roots take turns."""
    times: list[list[list[float]]] = [[[], []] for _ in roots]
    for phase, origin in enumerate(("built", "disk")):
        caches = [kc.KernelCache(root, adapters=[Text()]) for root in roots]
        for number in range(200):
            for cache, measured in zip(caches, times, strict=True):
                with timed(measured[phase]):
                    module = cache.load(kc.KernelSpec(f"new {number}", backend="text"))
                assert (module.text, module.cache_info.origin) == (f"new {number}", origin)
    return [list(map(median, measured)) for measured in times]


def command(*words: object) -> tuple[float, int]:
    """A Python command's seconds and peak memory."""
    with timed(times := []):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen([sys.executable, *map(str, words)], **quiet)
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return times[0], usage.ru_maxrss * 1024


def racer(source: str, number: int, moment: float) -> dict[str, Any]:
    # tvm-ffi would import these, for seconds in each racer.
    sys.modules["torch"] = sys.modules["ml_dtypes"] = None
    import tvm_ffi  # noqa: F401

    import_kernelcache()
    assert time.time() < moment, "a process had not started by the gun"
    time.sleep(moment - time.time())
    add = kc.load(source % number, functions=["add"]).add
    elapsed, builds = time.time() - moment, kc.default_cache().stats.builds
    time.sleep(1)  # An exit is no part of the race, and would take the cores.
    check(add, number)
    return {"elapsed": elapsed, "builds": builds}


def race(source: str, processes: int, root: Path) -> float:
    """From a shared moment until the last has its kernel, on a cache that knows its compiler."""
    kc.KernelCache(root).build(kc.KernelSpec(PLAIN % 0, functions=["add"]))
    moment, env = time.time() + 2 + 0.5 * processes, {"KERNELCACHE_DIR": root}
    racers = [start(racer, source, 1, moment, env=env) for _ in range(processes)]
    finishes = list(map(result, racers))
    assert sum(finish["builds"] for finish in finishes) == 1
    return max(finish["elapsed"] for finish in finishes)


def run(folder: Path) -> Iterator[Row]:
    need("numpy")
    env, pair = {"KERNELCACHE_DIR": folder / "ours"}, ("pointers", "libraries")
    fresh(load_many, "pointers", KERNELS, folder, usable_cores(), env=env)
    runs = [[fresh(load_many, who, KERNELS, folder, env=env) for who in pair] for _ in range(3)]
    ours, floor = medians([each["each"] for each in run] for run in runs)
    label = f"A new process loads {KERNELS:,} kernels"
    yield Row(f"{label}, per kernel", ours, "a bare load (floor)", floor)
    extra = runs[0][0]["memory"] - runs[0][1]["memory"]
    yield Row(f"{label}, memory over the libraries", extra, unit="B")

    roots = {count: folder / f"store{count}" for count in (3, SMALL, LARGE)}
    for count, root in roots.items():
        fresh(fill, root, count)
    small, large = fresh(publish_and_hit, [roots[SMALL], roots[LARGE]])
    for work, ours, theirs in zip(("Publish", "Hit"), large, small, strict=True):
        yield Row(f"{work}, {LARGE:,} entries", ours, f"{SMALL:,} entries", theirs)
    for name in ("ls", "prune"):
        whole, peak = command("-m", "kernelcache", "--dir", roots[LARGE], name)
        yield Row(f"`{name}`, {LARGE:,} entries", whole)
        yield Row(f"`{name}`, {LARGE:,} entries, memory", peak, unit="B")

    starts = {
        "ls": ("-m", "kernelcache", "--dir", roots[3], "ls"),
        "typer": ("-c", "import typer; typer.run(lambda: None)"),
    }
    rounds = [{name: command(*words)[0] for name, words in starts.items()} for _ in range(15)]
    took = {name: median(each[name] for each in rounds) for name in starts}
    yield Row("`ls`, a small store", took["ls"], "an empty typer program (floor)", took["typer"])

    for kind, source in (("plain", PLAIN), ("TensorView", VIEW_INCLUDES + VIEW)):
        turns = [
            [race(source, count, folder / f"{kind}{count}.{n}") for count in (1, PROCESSES)]
            for n in range(3)
        ]
        one, many = medians(turns)
        yield Row(f"{PROCESSES} processes, one cold {kind} kernel", many, "one build", one)
