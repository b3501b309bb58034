import torch
import triton
import triton.language as tl

TILES = [(m, n, k) for m in (64, 128) for n in (64, 128) for k in (32, 64)]


@triton.autotune([triton.Config({"M": m, "N": n, "K": k}) for m, n, k in TILES], key=["size"])
@triton.jit
def matmul(a, b, c, size, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    rows = (tl.program_id(0) * M + tl.arange(0, M))[:, None]
    columns = (tl.program_id(1) * N + tl.arange(0, N))[None, :]
    total = tl.zeros((M, N), tl.float32)
    for start in range(0, size, K):
        inner = start + tl.arange(0, K)
        left = tl.load(a + rows * size + inner[None, :])
        total += tl.dot(left, tl.load(b + inner[:, None] * size + columns))
    tl.store(c + rows * size + columns, total.to(tl.float16))


torch.manual_seed(0)
a, b, c = (torch.randn(1024, 1024, device="cuda", dtype=torch.half) for _ in range(3))
matmul[lambda tile: (1024 // tile["M"], 1024 // tile["N"])](a, b, c, 1024)
assert torch.allclose(c, a @ b, atol=0.1, rtol=0.01)
print("right", flush=True)
