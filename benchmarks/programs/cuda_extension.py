import time

import torch
from torch.utils.cpp_extension import load_inline

SOURCE = """
__global__ void kernel(float* x) { x[threadIdx.x] *= 2; }
void twice(at::Tensor x) { kernel<<<1, x.numel()>>>(x.data_ptr<float>()); }
"""

x = torch.ones(32, device="cuda")
started = time.perf_counter()
module = load_inline("twice", "void twice(at::Tensor x);", SOURCE, functions=["twice"])
print("loaded", time.perf_counter() - started)
module.twice(x)
assert x.tolist() == [2] * 32
print("right", flush=True)
