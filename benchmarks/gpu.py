"""The CUDA backends against CuPy, Triton and tvm-ffi, on a GPU.

Both sides of a row get the same source and the same arrays, unless the row says otherwise.
"""

import importlib
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import kernelcache as kc
from benchmarks.harness import Row, Unavailable, fresh, import_kernelcache, need, timed
from kernelcache.adapters import platforms

ROUNDS, LAUNCHES = 25, 2000
Launch = Callable[[Any, Any], object]

DEVICE = """
extern "C" __global__ void add(const float* x, float* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = x[i] + %d;
}
"""
VIEWS = f"""
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
{DEVICE}
void run(tvm::ffi::TensorView x, tvm::ffi::TensorView y, int n) {{
  auto s = static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, x.device().device_id));
  add<<<1, 256, 0, s>>>(static_cast<float*>(x.data_ptr()), static_cast<float*>(y.data_ptr()), n);
}}
"""
POINTERS = f"""{DEVICE}
void run(const float* x, float* y, int n, cudaStream_t s) {{ add<<<1, 256, 0, s>>>(x, y, n); }}
"""
TRITON = """
import triton
import triton.language as tl

@triton.jit
def add(x, y, n):
    i = tl.arange(0, 256)
    tl.store(y + i, tl.load(x + i, mask=i < n) + %d, mask=i < n)
"""


def _nvrtc(source: str, number: int) -> Launch:
    add = kc.load(source % number, functions=["add"], target="cuda", backend="nvrtc").add
    return lambda x, y: add(x, y, 256, grid=1, block=256)


def _cupy(number: int) -> Launch:
    import cupy

    add = cupy.RawKernel(DEVICE % number, "add")
    return lambda x, y: add((1,), (256,), (x, y, 256))


def _triton(number: int) -> Launch:
    add = importlib.import_module(f"triton_add{number}").add
    return lambda x, y: add[(1,)](x, y, 256)


def _nvcc(source: str, number: int) -> Launch:
    run = kc.load(source % number, functions=["run"], target="cuda").run
    return lambda x, y: run(x, y, 256)


def _tvm_ffi(number: int) -> Launch:
    from tvm_ffi.cpp import load_inline

    run = load_inline(f"add{number}", cuda_sources=VIEWS % number, functions=["run"]).run
    return lambda x, y: run(x, y, 256)


class Side(NamedTuple):
    load: Callable[[int], Launch]
    """Gives the kernel that adds this number."""
    kernels: int
    takes_cupy: bool = False


SIDES = {
    "nvrtc, CuPy": Side(partial(_nvrtc, DEVICE), 15, takes_cupy=True),
    "CuPy": Side(_cupy, 15, takes_cupy=True),
    "nvrtc, torch": Side(partial(_nvrtc, DEVICE + "// Not yet in memory."), 15),
    "Triton": Side(_triton, 15),
    "views": Side(partial(_nvcc, VIEWS), 3),
    "tvm-ffi": Side(_tvm_ffi, 3),
    "pointers": Side(partial(_nvcc, POINTERS), 1),
}
PAIRS = [
    ("NVRTC, CuPy arrays", "nvrtc, CuPy", "CuPy"),
    ("NVRTC against the same kernel in Triton, torch tensors", "nvrtc, torch", "Triton"),
    ("nvcc, torch tensors", "views", "tvm-ffi"),
]
LAUNCHED_ONLY = [
    ("nvcc, CuPy arrays", "views, CuPy", "tvm-ffi, CuPy"),
    ("nvcc, our plain pointers against their TensorView", "pointers", "tvm-ffi"),
]


def build_with_nvcc() -> None:
    """These builds are not timed, so they run together."""
    kernels = [(w, n) for w in ("views", "tvm-ffi", "pointers") for n in range(SIDES[w].kernels)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda kernel: SIDES[kernel[0]].load(kernel[1]), kernels))


def measure(folder: str, rounds: int) -> dict[str, dict[str, float]]:
    """For each side, the median time from a source to its first launch, and of one more launch.

    All share one process, since its start, with torch and a CUDA context, takes seconds. They take
    turns, so that a change in the machine's speed meets each alike.
    """
    import cupy
    import torch
    import tvm_ffi.cpp  # noqa: F401 - no side's imports are timed.

    import_kernelcache()
    sys.path.append(folder)
    for number in range(SIDES["Triton"].kernels):
        _triton(number)
    x, y = torch.ones(256, device="cuda"), torch.zeros(256, device="cuda")
    arrays = (cupy.from_dlpack(x), cupy.from_dlpack(y))
    times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    loaded = {}
    for number, who in sorted((n, who) for who, s in SIDES.items() for n in range(s.kernels)):
        given = arrays if SIDES[who].takes_cupy else (x, y)
        with timed(times[who]["first"]):
            launch = SIDES[who].load(number)
            launch(*given)
        assert (y == 1 + number).all()
        y.zero_()
        loaded[who] = (launch, *given)
    for who in ("views", "tvm-ffi"):
        loaded[f"{who}, CuPy"] = (loaded[who][0], *arrays)
    for _ in range(rounds):
        for who, (launch, source, target) in loaded.items():
            y.zero_()
            torch.cuda.synchronize()
            with timed(times[who]["launches"]):
                for _ in range(LAUNCHES):
                    launch(source, target)
            assert y.all()
    return {who: {what: median(v) for what, v in each.items()} for who, each in times.items()}


def run(folder: Path) -> Iterator[Row]:
    if (gpu := platforms.find("cuda").devices()[0]).startswith("cuda: none"):
        raise Unavailable(gpu)
    need("torch", "cupy", "triton")
    for number in range(SIDES["Triton"].kernels):  # Triton reads a kernel from its file.
        (folder / f"triton_add{number}.py").write_text(TRITON % number)
    env = {
        "KERNELCACHE_DIR": folder / "ours",
        "CUPY_CACHE_DIR": folder / "cupy",
        "TRITON_CACHE_DIR": folder / "triton",
        "TVM_FFI_CACHE_DIR": folder / "tvm",
        "CUDA_CACHE_DISABLE": 1,
    }
    fresh(build_with_nvcc, env=env)
    cold = fresh(measure, folder, 0, env=env)
    work, ours, peer = PAIRS[0]
    yield Row(f"Build and first launch: {work}", cold[ours]["first"], peer, cold[peer]["first"])
    runs = [fresh(measure, folder, ROUNDS, env=env) for _ in range(3)]

    def row(work: str, ours: str, peer: str, what: str, calls: int = 1) -> Row:
        mine, theirs = (median(each[who][what] for each in runs) / calls for who in (ours, peer))
        return Row(work, mine, peer.partition(",")[0], theirs)

    for work, ours, peer in PAIRS:
        yield row(f"Disk hit and first launch: {work}", ours, peer, "first")
    for work, ours, peer in PAIRS + LAUNCHED_ONLY:
        yield row(f"Launch: {work}", ours, peer, "launches", LAUNCHES)
