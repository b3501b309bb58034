"""Builds with nvcc through the drop-ins, against tvm-ffi's and torch's own, on the same sources.

Each build has a process of its own. Some take most of a minute, so where there are 16 cores, six
series of builds run side by side, each in its own cache.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks.drop_ins import wait_for_header
from benchmarks.frameworks import begin, variables
from benchmarks.harness import Row, Unavailable, fresh, need, timed
from kernelcache.adapters import platforms
from kernelcache.base.host import usable_cores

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


class _Project:
    """A copy of the extension, in which `file` gets edited."""

    def __init__(self, folder: Path, file: str, ours: bool) -> None:
        self._folder, self._file, self._ours = folder / f"{file}-{ours}" / "project", file, ours
        self._env = variables(self._folder.parent)
        self._numbers = {"scale.cu": 2, "ops.cpp": 2}
        self._folder.mkdir(parents=True)
        for name, text in self._sources().items():
            (self._folder / name).write_text(text)

    def build(self) -> float:
        numbers = self._numbers.values()
        return fresh(build_extension, self._ours, self._folder, *numbers, env=self._env)

    def edits(self) -> list[float]:
        """The first and a later one. torch does the same work for each, so it makes only one."""
        first = self._edit()
        if not self._ours:
            return [first, first]
        wait_for_header(self._env)
        return [first, median(self._edit() for _ in range(3))]

    def _edit(self) -> float:
        self._numbers[self._file] += 1
        (self._folder / self._file).write_text(self._sources()[self._file])
        return self.build()

    def _sources(self) -> dict[str, str]:
        factor, step = self._numbers.values()
        return {
            "scale.cu": _OPERATOR.replace("NAME", "scale").replace("RESULT", f"x[i] * {factor}"),
            "shift.cu": _OPERATOR.replace("NAME", "shift").replace("RESULT", "x[i] + 1"),
            "ops.cpp": _BINDING % step,
        }


def run(folder: Path) -> Iterator[Row]:
    if (gpu := platforms.find("cuda").devices()[0]).startswith("cuda: none"):
        raise Unavailable(gpu)
    need("torch")
    files, sides = ("scale.cu", "ops.cpp"), (True, False)
    projects = [_Project(folder, file, ours) for file in files for ours in sides]
    with ThreadPoolExecutor(6 if usable_cores() >= 16 else 1) as pool:
        whole = list(pool.map(_Project.build, projects))
        edits = pool.map(_Project.edits, projects)
        kernels = pool.map(_kernels, [folder] * 2, sides)
        for which, ours, theirs in zip(
            ("the first", "the second", "a later"), *kernels, strict=True
        ):
            yield Row(f"Kernel: {which} build", ours, "tvm-ffi", theirs)
        name = "Extension"
        yield Row(f"{name}: the first build", median(whole[::2]), "torch", median(whole[1::2]))
        for file in files:
            for which, ours, theirs in zip(
                ("the first", "a later"), next(edits), next(edits), strict=True
            ):
                yield Row(
                    f"{name}: {which} edit to a {Path(file).suffix} file", ours, "torch", theirs
                )


def _kernels(folder: Path, ours: bool) -> list[float]:
    """The first build, the second, and a later one."""
    env = variables(folder / f"kernels-{ours}")
    first = [fresh(build_kernel, ours, number, env=env) for number in (1, 2)]
    if ours:
        wait_for_header(env)
    return [*first, median(fresh(build_kernel, ours, number, env=env) for number in (3, 4, 5))]


def build_kernel(ours: bool, number: int) -> float:
    begin(ours, warm=False)
    import torch
    from tvm_ffi.cpp import load_inline

    x, y = torch.ones(256, device="cuda"), torch.zeros(256, device="cuda")
    with timed(times := []):
        module = load_inline(f"k{number}", cuda_sources=_VIEW % number, functions="run")
    module.run(x, y, 256)
    assert (y == 1 + number).all()
    return times[0]


def build_extension(ours: bool, project: str, factor: int, step: int) -> float:
    begin(ours, warm=False)
    import torch
    from torch.utils.cpp_extension import load

    x = torch.ones(1000, device="cuda")
    with timed(times := []):
        module = load("ops", sorted(map(str, Path(project).iterdir())))
    assert (module.scale(x) == factor).all() and (module.shift(x) == 2 + step).all()
    return times[0]
