"""`doctor --self-test`: build, reload and check a kernel on one backend.

Each load runs in a process of its own, so that a driver that aborts spoils only its own row. The
cache is a temporary one, with no layers and no remote.
"""

import subprocess
import sys
import tempfile
from array import array
from importlib.util import find_spec
from typing import Any

from kernelcache.adapters import platforms
from kernelcache.base.stamps import Watch
from kernelcache.errors import KernelCacheError
from kernelcache.manager import KernelCache
from kernelcache.spec import KernelSpec

_COUNT, _SPARE = 1031, 9  # A prime, so that the last block is cut short.
_SECONDS = 900
_CPU = "float total(int n) { float sum = 0; for (int i = 0; i < n; ++i) sum += 2 * i; return sum; }"
_NVRTC = """
__global__ void fill(float* x, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) x[i] = 2 * i;
}
"""
_CUDA = f"""#include <cuda_runtime.h>{_NVRTC}
float total(int n) {{
  float *x, sum = 0;
  if (cudaMallocManaged(&x, n * sizeof(float)) != cudaSuccess) return -1;
  fill<<<(n + 255) / 256, 256>>>(x, n);
  if (cudaDeviceSynchronize() == cudaSuccess) for (int i = 0; i < n; ++i) sum += x[i];
  cudaFree(x);
  return sum;
}}
"""
_METAL = """
#include <metal_stdlib>
using namespace metal;
struct Line { half slope; float3 shift; };
kernel void fill(device float* x [[buffer(0)]], constant Line& line [[buffer(2)]],
                 uint i [[thread_position_in_grid]]) {
  x[i] = float(line.slope) * i + line.shift.z;
}
"""
_METAL_DIRECT = """
constant int STEP [[function_constant(0)]];
kernel void turn(device float* x [[buffer(0)]], threadgroup float* tile [[threadgroup(0)]],
                 uint i [[thread_position_in_grid]]) {
  tile[i] = x[i];
  threadgroup_barrier(mem_flags::mem_threadgroup);
  x[i] = tile[(i + STEP) % 4];
}
"""


def run(kind: str, backend: str) -> dict[str, Any]:
    """A row of the report. Its `ok` is None where the test cannot run on this machine."""
    row = {"target": kind, "backend": backend}
    if why := _obstacle(kind, backend):
        return row | {"ok": None, "detail": why}
    stored = (kind, backend) != ("metal", "torch")
    with tempfile.TemporaryDirectory() as root:
        for step, origin in [("building", "built"), ("reloading", "disk" if stored else "built")]:
            command = [sys.executable, "-m", __name__, kind, backend, root, origin]
            try:
                done = subprocess.run(command, capture_output=True, timeout=_SECONDS)
            except subprocess.TimeoutExpired:
                return row | {"ok": False, "detail": f"{step} took over {_SECONDS} s"}
            if done.returncode:
                detail = f"{step} ended with status {done.returncode}"
                return row | {
                    "ok": False,
                    "detail": detail,
                    "log": done.stderr.decode(errors="replace"),
                }
    how = "reloaded from disk" if stored else "built again"
    return row | {"ok": True, "detail": f"built, {how} in a new process, and right both times"}


def _obstacle(kind: str, backend: str) -> str | None:
    platform = platforms.find(kind) if kind in ("cpu", "cuda", "metal") else None
    if platform is None or backend not in platform.backends:
        return "there is no test kernel for it"
    try:
        platform.resolve(platforms.Target(kind), Watch())
    except KernelCacheError:
        return "this machine has no device for it"
    if backend == "nvrtc" and not (find_spec("cupy") or _torch_has_cuda()):
        return "its test needs CuPy, or torch with CUDA, for memory on the GPU"
    return None


def _torch_has_cuda() -> bool:
    return bool(find_spec("torch") and __import__("torch").cuda.is_available())


def _check(kind: str, backend: str, root: str, origin: str) -> None:
    cache = KernelCache(root, layers=(), remote=False, record=False, tag=False, on_miss="build")
    if kind == "metal":
        source, name = _METAL + _METAL_DIRECT * (backend == "tvm_ffi"), "fill"
    elif backend == "nvrtc":
        source, name = _NVRTC, "fill"
    else:
        source, name = _CUDA if kind == "cuda" else _CPU, "total"
    module = cache.load(KernelSpec(source, functions=[name], target=kind, backend=backend))
    _expect("the kernel's origin", module.cache_info.origin, origin)
    if name == "total":
        _expect("the result", module.total(_COUNT), _COUNT * (_COUNT - 1))
        return
    x = _zeros(kind, backend)
    if kind == "metal":
        module.fill(x[_SPARE:], slope=2, shift=(5, 5, 0), threads=_COUNT)
    else:
        module.fill(x[_SPARE:], _COUNT, grid=5, block=256)
    _expect("the result", _read(x), [0] * _SPARE + [*range(0, 2 * _COUNT, 2)] + [0] * _SPARE)
    if (kind, backend) == ("metal", "tvm_ffi"):
        module.turn(x[_SPARE:], tile=16, threads=4, constants={"STEP": 1})
        _expect("the result with a function constant", _read(x)[_SPARE:][:4], [2, 4, 6, 0])


def _zeros(kind: str, backend: str) -> Any:
    size = _COUNT + 2 * _SPARE
    if (kind, backend) == ("metal", "tvm_ffi"):
        from kernelcache.adapters.metal.buffers import Buffer

        return Buffer(array("f", [0] * size))
    if kind == "cuda" and not _torch_has_cuda():
        return __import__("cupy").zeros(size, "float32")
    return __import__("torch").zeros(size).to("mps" if kind == "metal" else kind)


def _read(x: Any) -> list[float]:
    x = x.cpu() if hasattr(x, "cpu") else x
    return list(x.tolist() if hasattr(x, "tolist") else x.numpy().tolist())


def _expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        sys.exit(f"{what} is {found!s:.300}, and should be {wanted!s:.300}")


if __name__ == "__main__":
    _check(*sys.argv[1:])
