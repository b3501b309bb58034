"""The CUDA backends against CuPy, Triton and tvm-ffi, on a GPU."""

import importlib.util
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.harness import Row, Unavailable, fresh, need, timed
from kernelcache.adapters.cuda.device import describe_gpus

KERNELS, HOST_KERNELS, LAUNCHES = 21, 4, 2000

DEVICE = """
extern "C" __global__ void add(const float* x, float* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = x[i] + %d;
}
"""
OURS = (
    DEVICE
    + """void run(const float* x, float* y, int n, cudaStream_t s) {
  add<<<1, 256, 0, s>>>(x, y, n);
}"""
)
THEIRS = (
    DEVICE
    + """void run(tvm::ffi::TensorView x, tvm::ffi::TensorView y, int n) {
  auto s = static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, x.device().device_id));
  add<<<1, 256, 0, s>>>(static_cast<float*>(x.data_ptr()), static_cast<float*>(y.data_ptr()), n);
}"""
)
TRITON = """
@triton.jit
def add%d(x, y, n):
    i = tl.arange(0, 256)
    tl.store(y + i, tl.load(x + i, mask=i < n) + %d, mask=i < n)
"""


def _loader(who: str, folder: str) -> Callable[[int], Callable[..., Any]]:
    """Returns a function from a kernel's number to `launch(x, y)`."""
    import kernelcache as kc

    if who.startswith("nvrtc"):

        def ours(number: int) -> Callable[..., Any]:
            k = kc.load(DEVICE % number, functions=["add"], target="cuda", backend="nvrtc").add
            return lambda x, y: k(x, y, 256, grid=1, block=256)

        return ours
    if who == "cupy":
        import cupy

        def theirs(number: int) -> Callable[..., Any]:
            k = cupy.RawKernel(DEVICE % number, "add")
            k.compile()
            return lambda x, y: k((1,), (256,), (x, y, 256))

        return theirs
    if who == "triton":
        path = Path(folder, "triton_kernels.py")
        sources = (TRITON % (number, number) for number in range(KERNELS))
        path.write_text("import triton\nimport triton.language as tl\n" + "".join(sources))
        spec = importlib.util.spec_from_file_location(path.stem, path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return lambda number: lambda x, y, k=getattr(module, f"add{number}"): k[(1,)](x, y, 256)  # noqa: B008
    from tvm_ffi.cpp import load_inline

    def host(number: int) -> Callable[..., Any]:
        if who == "nvcc":
            run = kc.load(OURS % number, functions=["run"], target="cuda").run
        else:
            run = load_inline(f"k{number}", cuda_sources=THEIRS % number, functions=["run"]).run
        return lambda x, y: run(x, y, 256)

    return host


def measure(who: str, folder: str, count: int) -> dict[str, float]:
    """Medians of the time to a callable kernel, to the end of its first launch, and per launch."""
    import torch

    x, y = torch.ones(256, device="cuda"), torch.zeros(256, device="cuda")
    given = (x, y)
    if "cupy" in who:
        import cupy

        given = (cupy.from_dlpack(x), cupy.from_dlpack(y))
    load, loads, firsts, rounds = _loader(who, folder), [], [], []
    for number in range(count):
        with timed(firsts):
            with timed(loads):
                launch = load(number)
            launch(*given)
        assert (y == 1 + number).all()
    for _ in range(25):
        torch.cuda.synchronize()
        with timed(rounds):
            for _ in range(LAUNCHES):
                launch(*given)
    return {"load": median(loads), "first": median(firsts), "launch": median(rounds) / LAUNCHES}


def nvrtc_alone() -> float:
    from cuda.bindings import nvrtc

    from kernelcache.adapters.cuda.device import Gpus

    options, times = [f"-arch={Gpus().archs()[0]}".encode(), b"--no-cache"], []
    for number in range(KERNELS):
        with timed(times):
            _, program = nvrtc.nvrtcCreateProgram((DEVICE % number).encode(), b"k.cu", 0, [], [])
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        assert not int(status)
    return median(times)


def run(folder: Path) -> Iterator[Row]:
    if (gpu := describe_gpus()[0]).startswith("cuda: none"):
        raise Unavailable(gpu)
    need("torch", "cupy", "triton")
    env = {
        "KERNELCACHE_DIR": folder / "ours",
        "CUPY_CACHE_DIR": folder / "cupy",
        "TRITON_CACHE_DIR": folder / "triton",
        "TVM_FFI_CACHE_DIR": folder / "tvm",
        "CUDA_CACHE_DISABLE": 1,
    }
    counts = {
        "nvrtc": KERNELS,
        "cupy": KERNELS,
        "triton": KERNELS,
        "nvcc": HOST_KERNELS,
        "tvm": HOST_KERNELS,
    }
    cold = {who: fresh(measure, who, folder, count, env=env) for who, count in counts.items()}
    time.sleep(2)  # Files younger than this are hashed again at every load.
    counts["nvrtc cupy"] = KERNELS
    runs = [
        {who: fresh(measure, who, folder, n, env=env) for who, n in counts.items()}
        for _ in range(3)
    ]
    warm = {who: {k: median(r[who][k] for r in runs) for k in runs[0][who]} for who in counts}

    (source := folder / "floor.cu").write_text(DEVICE % 0)
    with timed(floor := []):
        subprocess.run(
            ["nvcc", "-arch=native", "-cubin", source, "-o", folder / "floor"], check=True
        )

    yield Row("Cold build, nvrtc", cold["nvrtc"]["load"], "CuPy", cold["cupy"]["load"], 1)
    yield Row(
        "Cold build, nvrtc",
        cold["nvrtc"]["load"],
        "NVRTC alone (floor)",
        fresh(nvrtc_alone, env=env),
    )
    yield Row("Cold build, nvcc", cold["nvcc"]["load"], "tvm-ffi", cold["tvm"]["load"], 3)
    yield Row("Cold build, nvcc", cold["nvcc"]["load"], "nvcc -cubin (floor)", floor[0])
    yield Row("Disk hit, cubin", warm["nvrtc"]["load"], "CuPy", warm["cupy"]["load"], 1 / 1.5)
    yield Row(
        "Disk hit and first launch, cubin", warm["nvrtc"]["first"], "CuPy", warm["cupy"]["first"]
    )
    yield Row(
        "Disk hit and first launch, cubin",
        warm["nvrtc"]["first"],
        "Triton",
        warm["triton"]["first"],
        5,
    )
    yield Row("Disk hit, .so", warm["nvcc"]["load"], "tvm-ffi", warm["tvm"]["load"], 10)
    yield Row(
        "Disk hit and first launch, .so", warm["nvcc"]["first"], "tvm-ffi", warm["tvm"]["first"]
    )
    yield Row(
        "Launch, nvrtc, torch tensors", warm["nvrtc"]["launch"], "CuPy", warm["cupy"]["launch"], 1
    )
    yield Row(
        "Launch, nvrtc, torch tensors", warm["nvrtc"]["launch"], "Triton", warm["triton"]["launch"]
    )
    yield Row(
        "Launch, nvrtc, CuPy arrays", warm["nvrtc cupy"]["launch"], "CuPy", warm["cupy"]["launch"]
    )
    yield Row("Launch, .so", warm["nvcc"]["launch"], "tvm-ffi", warm["tvm"]["launch"])
