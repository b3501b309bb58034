"""Builds with nvcc through the drop-ins, against tvm-ffi's and torch's own, on the same sources.

Each build has a process of its own. One takes up to a minute, so the four series (two projects,
ours and theirs) run side by side where there are four cores for each.
"""

import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks.harness import Row, Unavailable, fresh, need, timed
from kernelcache.adapters import platforms
from kernelcache.base.host import usable_cores

_KERNELS, _FIRST = 8, 3
_VIEW = """
__global__ void add(const float* x, float* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = x[i] + %d;
}
void run(tvm::ffi::TensorView x, tvm::ffi::TensorView y, int n) {
  auto s = static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, x.device().device_id));
  add<<<1, 256, 0, s>>>(static_cast<float*>(x.data_ptr()), static_cast<float*>(y.data_ptr()), n);
}
"""
# The extension has one .cu file for each operator, and a .cpp file that checks and binds them.
_OPERATOR = """#include <ATen/ATen.h>
#include <c10/cuda/CUDAStream.h>

template <typename T> __global__ void NAME_kernel(const T* x, T* y, int64_t n) {
  int64_t i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = RESULT;
}

at::Tensor NAME_cuda(const at::Tensor& x) {
  auto y = at::empty_like(x);
  AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), "NAME", [&] {
    NAME_kernel<<<(x.numel() + 255) / 256, 256, 0, c10::cuda::getCurrentCUDAStream()>>>(
        x.data_ptr<scalar_t>(), y.data_ptr<scalar_t>(), x.numel());
  });
  return y;
}
"""
_BINDING = """#include <torch/extension.h>

at::Tensor scale_cuda(const at::Tensor& x);
at::Tensor shift_cuda(const at::Tensor& x);

at::Tensor scale(const at::Tensor& x) {
  TORCH_CHECK(x.is_cuda(), "x must be on a GPU");
  return scale_cuda(x.contiguous());
}

at::Tensor shift(const at::Tensor& x) {
  TORCH_CHECK(x.is_cuda(), "x must be on a GPU");
  return shift_cuda(x.contiguous()) + %d;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("scale", &scale);
  m.def("shift", &shift);
}
"""
# What is built, and the numbers in scale.cu and in ops.cpp.
_EDITS = [
    ("the first build", 2, 2),
    ("the first edit to a .cu file", 3, 2),
    ("the first edit to the .cpp file", 3, 3),
    ("a later edit to a .cu file", 4, 3),
    ("a later edit to the .cpp file", 4, 4),
]


def run(folder: Path) -> Iterator[Row]:
    if (gpu := platforms.find("cuda").devices()[0]).startswith("cuda: none"):
        raise Unavailable(gpu)
    need("torch")
    with ThreadPoolExecutor(max(usable_cores() // 4, 1)) as pool:
        # torch does the same work for every edit to one file, so its first edits stand for all.
        edits = pool.map(_edits, [folder] * 2, (True, False), (_EDITS, _EDITS[:3]))
        ours, theirs = pool.map(_kernels, [folder] * 2, (True, False))
        peer = "tvm-ffi's load_inline"
        yield Row("A TensorView kernel: the first build", ours[0], peer, theirs[0])
        yield Row("A TensorView kernel: the second build", ours[1], peer, theirs[1])
        later = median(ours[_FIRST:]), median(theirs[_FIRST:])
        yield Row("A TensorView kernel: a later build", later[0], peer, later[1])
        ours, theirs = edits
        for (what, *_), mine, other in zip(_EDITS, ours, theirs + theirs[1:], strict=True):
            yield Row(f"A torch extension of three sources: {what}", mine, "torch's load", other)


def _variables(folder: Path) -> dict[str, str]:
    caches = ("KERNELCACHE_DIR", "TVM_FFI_CACHE_DIR", "TORCH_EXTENSIONS_DIR")
    return {
        **{name: str(folder / name.lower()) for name in caches},
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]),  # ninja
        "PYTHONWARNINGS": "ignore",
    }


def _kernels(folder: Path, ours: bool) -> list[float]:
    env = _variables(folder / f"tvm-{ours}")
    return [fresh(build_kernel, ours, number, env=env) for number in range(_KERNELS)]


def _edits(folder: Path, ours: bool, edits: list[tuple[str, int, int]]) -> list[float]:
    (project := folder / f"torch-{ours}" / "project").mkdir(parents=True)
    times = []
    for _, factor, step in edits:
        sources = {
            "scale.cu": _OPERATOR.replace("NAME", "scale").replace("RESULT", f"x[i] * {factor}"),
            "shift.cu": _OPERATOR.replace("NAME", "shift").replace("RESULT", "x[i] + 1"),
            "ops.cpp": _BINDING % step,
        }
        for name, text in sources.items():
            if not (file := project / name).exists() or file.read_text() != text:
                file.write_text(text)
        env = _variables(project.parent)
        times.append(fresh(build_extension, ours, project, factor, step, env=env))
    return times


def _install(ours: bool) -> None:
    if ours:
        from kernelcache.integrations import install

        install()


def build_kernel(ours: bool, number: int) -> float:
    _install(ours)
    import torch
    from tvm_ffi.cpp import load_inline

    x, y = torch.ones(256, device="cuda"), torch.zeros(256, device="cuda")
    with timed(times := []):
        module = load_inline(f"k{number}", cuda_sources=_VIEW % number, functions="run")
    module.run(x, y, 256)
    assert (y == 1 + number).all()
    return times[0]


def build_extension(ours: bool, project: str, factor: int, step: int) -> float:
    _install(ours)
    import torch
    from torch.utils.cpp_extension import load

    x = torch.ones(1000, device="cuda")
    with timed(times := []):
        module = load("ops", sorted(map(str, Path(project).iterdir())))
    assert (module.scale(x) == factor).all() and (module.shift(x) == 2 + step).all()
    return times[0]
