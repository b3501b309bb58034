"""The same programs with and without the drop-ins: their first builds, later ones, and hits."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import kernelcache as kc
from benchmarks.frameworks import begin, in_turns, variables
from benchmarks.harness import Row, fresh, medians, need, timed

_TENSOR_VIEW = """
void scale(tvm::ffi::TensorView x) {
  for (int i = 0; i < x.size(0); ++i) static_cast<float*>(x.data_ptr())[i] *= %d;
}
"""
_EXTENSION = "at::Tensor scale(at::Tensor x) { return x * %d; }"
_FIRST = ("first", "second", "third")
# Our second program begins to precompile headers. That must not slow any of the peer's.
_FIRST_TURNS = [(False, 0), (True, 0), (False, 1), (False, 2), (True, 1), (True, 2)]


def run(folder: Path, *names: str) -> Iterator[Row]:
    need("torch", "numpy")
    if "tvm" in names or not names:
        yield from _drop_in("Kernel", "tvm-ffi", tvm_ffi_modules, folder, caches=6)
    if "torch" in names or not names:
        yield from _drop_in("Extension", "torch", torch_modules, folder, caches=1)


def wait_for_header(env: dict[str, str]) -> None:
    cache, deadline = kc.KernelCache(env["KERNELCACHE_DIR"]), time.monotonic() + 600
    while not cache.entries(name="precompiled header", internal=True):
        assert time.monotonic() < deadline, "no header was precompiled"
        time.sleep(1)


def _builds(work: Any, env: dict[str, str], later_builds: int) -> list[list[float]]:
    """Our seconds and theirs: for each of the first programs, whole, and for a later build."""
    programs: dict[tuple[bool, int], list[float]] = {turn: [] for turn in _FIRST_TURNS}
    for (ours, number), times in programs.items():
        with timed(times):
            fresh(work, ours, [2 + number], False, env=env)
    wait_for_header(env)
    later = medians(
        [fresh(work, ours, [factor], False, env=env)[0] for ours in (True, False)]
        for factor in range(5, 5 + later_builds)
    )
    return [*(programs[True, n] + programs[False, n] for n in range(len(_FIRST))), later]


def _drop_in(name: str, peer: str, work: Any, folder: Path, caches: int) -> Iterator[Row]:
    """`caches` is the number of empty caches in which the builds are repeated."""
    envs = [variables(folder / f"{peer}{number}") for number in range(caches)]
    by_cache = [_builds(work, env, 1 if caches > 1 else 3) for env in envs]
    labels = [*(f"the {which} program, whole" for which in _FIRST), "a later build"]
    for label, repeats in zip(labels, zip(*by_cache, strict=True), strict=True):
        ours, theirs = medians(repeats)
        yield Row(f"{name}: {label}", ours, peer, theirs)
    hits = in_turns(lambda ours: fresh(work, ours, [2, 3, 4], True, env=envs[0]))
    yield Row(f"{name}: a process's first hit", hits[0][0], peer, hits[0][1])
    yield Row(f"{name}: a later hit", hits[2][0], peer, hits[2][1])


def tvm_ffi_modules(ours: bool, factors: list[int], warm: bool) -> list[float]:
    begin(ours, warm)
    import numpy as np
    from tvm_ffi.cpp import load_inline

    times: list[float] = []
    for factor in factors:
        with timed(times):
            module = load_inline(f"k{factor}", cpp_sources=_TENSOR_VIEW % factor, functions="scale")
        module.scale(x := np.ones(1, np.float32))
        assert x[0] == factor
    return times


def torch_modules(ours: bool, factors: list[int], warm: bool) -> list[float]:
    begin(ours, warm)
    # A folder for each, since both write NAME.so there, and ninja would then link it again.
    os.environ["TORCH_EXTENSIONS_DIR"] += f"-{ours}"
    import torch
    from torch.utils.cpp_extension import load_inline

    times: list[float] = []
    for factor in factors:
        with timed(times):
            module = load_inline(f"k{factor}", _EXTENSION % factor, functions=["scale"])
        assert module.scale(torch.ones(1)) == factor
    return times
