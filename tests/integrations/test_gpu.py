"""On a real GPU: each framework gives right results from an imported bundle, building nothing."""

import shutil
from collections import Counter

import pytest

from tests.integrations.programs import Site, program
from tests.support import need_program

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

TRITON = """
import torch, triton, triton.language as tl

configs = [triton.Config({"BLOCK": size}) for size in (128, 1024)]

@triton.autotune(configs, key=["n"], cache_results=True)
@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)

x, y, out = (torch.randn(100_003, device="cuda") for _ in range(3))
add[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, y, out, len(x))
report(right=torch.equal(out, x + y))
"""
INDUCTOR = """
import torch
from torch._dynamo.utils import counters

def model(x, w):
    return (torch.softmax(x @ w / 16, -1) * x.sin()).sum(0)

if __name__ == "__main__":
    x, w = (torch.randn(256, 256, device="cuda", requires_grad=True) for _ in range(2))
    results = []
    for function in (model, torch.compile(model)):
        y = function(x, w)
        results.append([y, *torch.autograd.grad(y.square().sum(), [x, w])])
    right = all(torch.allclose(*pair, rtol=1e-3, atol=1e-3) for pair in zip(*results))
    report(right=right, counters=counters["inductor"])
"""
EXTENSION = """
import torch
from torch.utils.cpp_extension import load_inline

module = load_inline(
    "scale",
    '''at::Tensor scale(at::Tensor x, double a);
    TORCH_LIBRARY(kc_gpu, m) { m.def("scale", &scale); }''',
    '''#include <c10/cuda/CUDAException.h>
    #include <c10/cuda/CUDAStream.h>
    __global__ void kernel(const float* x, float* y, float a, int n) {
      int i = blockIdx.x * blockDim.x + threadIdx.x;
      if (i < n) y[i] = a * x[i];
    }
    at::Tensor scale(at::Tensor x, double a) {
      auto y = torch::empty_like(x);
      kernel<<<(x.numel() + 255) / 256, 256, 0, c10::cuda::getCurrentCUDAStream()>>>(
          x.data_ptr<float>(), y.data_ptr<float>(), a, x.numel());
      C10_CUDA_KERNEL_LAUNCH_CHECK();
      return y;
    }''',
    functions=["scale"],
)
with torch.cuda.stream(torch.cuda.Stream()):
    x = torch.randn(100_003, device="cuda")
    right = all(torch.equal(f(x, 2), x * 2) for f in (module.scale, torch.ops.kc_gpu.scale))
report(right=right)
"""
TVM_FFI = """
import torch
from tvm_ffi.cpp import load_inline

module = load_inline(
    "increment",
    cuda_sources='''__global__ void kernel(float* x) { x[threadIdx.x] += 1; }
    void increment(tvm::ffi::TensorView x) {
      auto stream = TVMFFIEnvGetStream(x.device().device_type, x.device().device_id);
      kernel<<<1, x.size(0), 0, (cudaStream_t)stream>>>((float*)x.data_ptr());
    }''',
    functions="increment",
)
module.increment(x := torch.zeros(32, device="cuda"))
report(right=x.tolist() == [1] * 32)
"""


def from_a_bundle(folder, code, **variables):
    """Run on one machine, then on another that may not build. Returns that one and its result."""
    script, bundle = program(folder, code), folder / "kernels.bundle"
    first = Site(folder / "first", **variables)
    cold = first.run(script)
    assert cold["right"], cold
    first.cli("export", bundle)
    shutil.rmtree(first.folder)

    second = Site(folder / "second", **variables)
    second.cli("import", bundle)
    result = second.run(script, KERNELCACHE_ON_MISS="error")
    assert result["right"], result
    assert "kernelcache leaves" not in second.log
    return second, result


def test_triton(tmp_path):
    site, _ = from_a_bundle(tmp_path, TRITON)
    assert {"add", "add.autotune", "cuda_utils"} <= {entry.name for entry in site.entries()}
    assert not (site.home / ".triton").exists()


@pytest.mark.parametrize("chosen", [False, True])
def test_torch_compile(tmp_path, chosen):
    folder = {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "first/inductor"} if chosen else {}
    site, result = from_a_bundle(tmp_path, INDUCTOR, KERNELCACHE_TRUST_PICKLES="1", **folder)
    assert {entry.backend for entry in site.entries()} == {"inductor", "triton"}
    counters = Counter(result["counters"])
    assert counters["fxgraph_cache_hit"] > counters["fxgraph_cache_miss"] == 0, counters
    # Inductor's fast launcher is kept only if it finds each cubin in Triton's own folder.
    assert counters["triton_bundler_load_static_autotuner"], counters


def test_a_cuda_torch_extension(tmp_path):
    need_program("nvcc")
    site, _ = from_a_bundle(tmp_path, EXTENSION)
    assert [(entry.name, entry.backend) for entry in site.entries()] == [
        ("scale", "torch_extension")
    ]


def test_a_cuda_tvm_ffi_module(tmp_path):
    need_program("nvcc")
    site, _ = from_a_bundle(tmp_path, TVM_FFI)
    assert [entry.backend for entry in site.entries("increment")] == ["tvm_ffi"]
