"""Triton and TileLang through kernelcache, against the same code on their own caches."""

import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import Row, fresh, medians, need, timed

_KERNELS = 10
_ROUNDS = 5


def run(folder: Path) -> Iterator[Row]:
    need("torch", "triton", "numpy")
    yield from _warm_start("Triton", triton_kernels, variables(folder), sys.executable)
    if python := os.environ.get("KC_TILELANG_PYTHON"):
        yield from _warm_start("TileLang", tilelang_kernels, variables(folder), python)
    else:
        print("TileLang is left out: set KC_TILELANG_PYTHON to a Python that has it")


def variables(folder: Path) -> dict[str, str]:
    caches = (
        *("KERNELCACHE_DIR", "TRITON_CACHE_DIR", "TILELANG_CACHE_DIR"),
        *("TVM_FFI_CACHE_DIR", "TORCH_EXTENSIONS_DIR"),
    )
    return {
        **{name: str(folder / name.lower()) for name in caches},
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]),  # ninja
        "PYTHONWARNINGS": "ignore",
    }


def in_turns(measure: Callable[[bool], list[float]]) -> list[tuple[float, float]]:
    """For each figure that `measure` gives: ours and theirs, taking turns."""
    rounds = [(measure(True), measure(False)) for _ in range(_ROUNDS)]
    ours, theirs = map(medians, zip(*rounds, strict=True))
    return list(zip(ours, theirs, strict=True))


def _warm_start(name: str, work: Any, env: dict[str, str], python: str) -> Iterator[Row]:
    for ours in (True, False):
        fresh(work, ours, False, env=env, python=python)
    whole, each = in_turns(lambda ours: fresh(work, ours, True, env=env, python=python))
    peer = f"{name}'s own cache"
    yield Row(f"{name}: import, and {_KERNELS} warm kernels", whole[0], peer, whole[1])
    yield Row(f"{name}: each warm kernel after the first", each[0], peer, each[1])


def begin(ours: bool, warm: bool) -> float:
    """Start the clock, so that it counts kernelcache's own import."""
    started = time.perf_counter()
    if ours:
        os.environ["KERNELCACHE_ON_MISS"] = "error" if warm else "build"
        from kernelcache.integrations import install

        install()
    return started


def triton_kernels(ours: bool, warm: bool) -> list[float]:
    started = begin(ours, warm)
    import torch  # noqa: F401 - a program that launches kernels has it.
    import triton
    from triton.backends.compiler import GPUTarget

    tl = globals()["tl"] = triton.language  # Triton resolves a kernel's names among the globals.

    @triton.jit
    def double(x, N: tl.constexpr):
        at = x + tl.arange(0, N)
        tl.store(at, tl.load(at) * 2)

    hits: list[bool] = []
    times: list[float] = []
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
    for power in range(_KERNELS):
        source = triton.compiler.ASTSource(
            double, {"x": "*fp32", "N": "constexpr"}, {"N": 2 << power}
        )
        with timed(times):
            kernel = triton.compile(source, target=GPUTarget("cuda", 90, 32))
        assert kernel.kernel.startswith(b"\x7fELF")
    assert hits == [warm] * _KERNELS
    return [time.perf_counter() - started, statistics.median(times[1:])]


def tilelang_kernels(ours: bool, warm: bool) -> list[float]:
    started = begin(ours, warm)
    import tilelang
    import tilelang.language as T
    import torch

    def adder(step):
        @T.prim_func
        def add(A: T.Tensor((4,), "float32"), B: T.Tensor((4,), "float32")):
            with T.Kernel(1):
                for i in T.serial(4):
                    B[i] = A[i] + step

        return add

    times: list[float] = []
    for step in range(_KERNELS):
        function = adder(step)
        with timed(times):
            kernel = tilelang.compile(function, [1], target="c", execution_backend="cython")
        assert kernel(torch.ones(4))[0] == 1 + step
        assert (kernel.artifact is None) == warm
    return [time.perf_counter() - started, statistics.median(times[1:])]
