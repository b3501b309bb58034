"""Three kernels, each tuned over six configurations at four widths."""

import torch
import triton
import triton.language as tl

CONFIGS = [triton.Config({"B": b}, num_warps=warps) for b in (256, 512, 1024) for warps in (4, 8)]


@triton.autotune(CONFIGS, key=["width"])
@triton.jit
def rms_norm(x, y, width, B: tl.constexpr):
    row, total = tl.program_id(0) * width + tl.arange(0, B), tl.zeros([B], tl.float32)
    for start in range(0, width, B):
        values = tl.load(x + row + start)
        total += values * values
    scale = tl.rsqrt(tl.sum(total) / width + 1e-6)
    for start in range(0, width, B):
        tl.store(y + row + start, tl.load(x + row + start) * scale)


@triton.autotune(CONFIGS, key=["width"])
@triton.jit
def silu(x, y, width, B: tl.constexpr):
    row = tl.program_id(0) * width + tl.arange(0, B)
    for start in range(0, width, B):
        values = tl.load(x + row + start)
        tl.store(y + row + start, values * tl.sigmoid(values))


@triton.autotune(CONFIGS, key=["width"])
@triton.jit
def softmax(x, y, width, B: tl.constexpr):
    row, total = tl.program_id(0) * width + tl.arange(0, B), tl.zeros([B], tl.float32)
    for start in range(0, width, B):
        total += tl.exp(tl.load(x + row + start))
    for start in range(0, width, B):
        tl.store(y + row + start, tl.exp(tl.load(x + row + start)) / tl.sum(total))


torch.manual_seed(0)
for width in (1024, 2048, 4096, 8192):
    x, normed, gated, y = (torch.randn(512, width, device="cuda") for _ in range(4))
    rms_norm[(512,)](x, normed, width)
    silu[(512,)](normed, gated, width)
    softmax[(512,)](gated, y, width)
    expected = torch.nn.functional.silu(torch.nn.functional.rms_norm(x, [width], eps=1e-6))
    assert torch.allclose(y, expected.softmax(-1), rtol=1e-3, atol=1e-7)
print("right", flush=True)
