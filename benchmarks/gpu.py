"""The CUDA backends against CuPy, Triton and tvm-ffi, on a GPU."""

import importlib.util
import subprocess
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.harness import Row, Unavailable, fresh, import_kernelcache, need, timed
from kernelcache.adapters import platforms

KERNELS, ROUNDS, LAUNCHES = 21, 25, 2000
COUNTS = {"nvrtc": KERNELS, "cupy": KERNELS, "triton": KERNELS, "nvcc": 5, "tvm": 5}
NAMES = {"cupy": "CuPy", "triton": "Triton", "tvm": "tvm-ffi"}
WARM = [
    ("Disk hit, cubin", "load", "nvrtc", "cupy"),
    ("Disk hit and first launch, cubin", "first", "nvrtc", "cupy"),
    ("Disk hit and first launch, cubin", "first", "nvrtc", "triton"),
    ("Disk hit, .so", "load", "nvcc", "tvm"),
    ("Disk hit and first launch, .so", "first", "nvcc", "tvm"),
    ("Launch, nvrtc, torch tensors", "launches", "nvrtc", "cupy"),
    ("Launch, nvrtc, torch tensors", "launches", "nvrtc", "triton"),
    ("Launch, nvrtc, CuPy arrays", "launches", "nvrtc, cupy", "cupy"),
    ("Launch, .so", "launches", "nvcc", "tvm"),
]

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
    kc = import_kernelcache()

    if who == "nvrtc":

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


def measure(folder: str, rounds: int) -> dict[str, dict[str, float]]:
    """Medians of the time to a callable kernel, to the end of its first launch, and per launch.

    All share one process, since its start, with torch and a CUDA context, takes seconds.
    """
    import cupy
    import torch

    x, y = torch.ones(256, device="cuda"), torch.zeros(256, device="cuda")
    arrays = (cupy.from_dlpack(x), cupy.from_dlpack(y))
    loaders = {who: _loader(who, folder) for who in COUNTS}
    times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    launches = {}
    # NVRTC's two users are close, so they take turns, and the machine's mood is the same for each.
    turns = [(who, number) for number in range(KERNELS) for who in ("nvrtc", "cupy")]
    turns += [(who, n) for who in ("triton", "nvcc", "tvm") for n in range(COUNTS[who])]
    for who, number in turns:
        given = arrays if who == "cupy" else (x, y)
        with timed(times[who]["first"]):
            with timed(times[who]["load"]):
                launch = loaders[who](number)
            launch(*given)
        assert (y == 1 + number).all()
        y.zero_()
        launches[who] = (launch, given)
    launches["nvrtc, cupy"] = (launches["nvrtc"][0], arrays)
    for _ in range(rounds):
        for who, (launch, given) in launches.items():
            y.zero_()
            torch.cuda.synchronize()
            with timed(times[who]["launches"]):
                for _ in range(LAUNCHES):
                    launch(*given)
            assert y.all()
    return {who: {what: median(v) for what, v in each.items()} for who, each in times.items()}


def nvrtc_alone() -> float:
    from cuda.bindings import nvrtc

    from kernelcache.adapters.cuda.platform import Cuda

    options, times = [f"-arch={Cuda('cuda').gpus[0]}".encode(), b"--no-cache"], []
    for number in range(KERNELS):
        with timed(times):
            _, program = nvrtc.nvrtcCreateProgram((DEVICE % number).encode(), b"k.cu", 0, [], [])
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        assert not int(status)
    return median(times)


def run(folder: Path) -> Iterator[Row]:
    if (gpu := platforms.find("cuda").devices()[0]).startswith("cuda: none"):
        raise Unavailable(gpu)
    need("torch", "cupy", "triton")
    env = {
        "KERNELCACHE_DIR": folder / "ours",
        "CUPY_CACHE_DIR": folder / "cupy",
        "TRITON_CACHE_DIR": folder / "triton",
        "TVM_FFI_CACHE_DIR": folder / "tvm",
        "CUDA_CACHE_DISABLE": 1,
    }
    cold = {who: each["load"] for who, each in fresh(measure, folder, 0, env=env).items()}
    (source := folder / "floor.cu").write_text(DEVICE % 0)
    floor: list[float] = []
    for _ in range(3):
        with timed(floor):
            subprocess.run(["nvcc", "-arch=native", "-cubin", source], cwd=folder, check=True)
    yield Row("Cold build, nvrtc", cold["nvrtc"], "CuPy", cold["cupy"])
    yield Row("Cold build, nvrtc", cold["nvrtc"], "NVRTC (floor)", fresh(nvrtc_alone, env=env))
    yield Row("Cold build, nvcc", cold["nvcc"], "tvm-ffi", cold["tvm"])
    yield Row("Cold build, nvcc", cold["nvcc"], "nvcc -cubin (floor)", median(floor))

    runs = [fresh(measure, folder, ROUNDS, env=env) for _ in range(3)]
    for work, what, ours, peer in WARM:
        mine, theirs = (median(each[who][what] for each in runs) for who in (ours, peer))
        calls = LAUNCHES if what == "launches" else 1
        yield Row(work, mine / calls, NAMES[peer], theirs / calls)
