"""torch's jiterator compiles the special and complex functions, and cuDNN its attention."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

torch.manual_seed(0)
x = torch.rand(4096, dtype=torch.float64) / 2 + 0.25
for name in ("digamma", "erfcx", "i0e", "i1e", "ndtri", "log_ndtr", "bessel_j0", "sinc"):
    function = getattr(torch.special, name)
    assert torch.allclose(function(x.cuda()).cpu(), function(x))
z = torch.complex(x, x.flip(0))
for function in (torch.exp, torch.log, torch.sqrt, torch.tanh, torch.abs):
    assert torch.allclose(function(z.cuda()).cpu(), function(z))


def attend(q, backend):
    with sdpa_kernel(backend):
        y = torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
    return torch.cat([y, *torch.autograd.grad(y.sum(), q)]).float()


q = torch.randn(2, 8, 256, 64, device="cuda", dtype=torch.half, requires_grad=True)
result, expected = attend(q, SDPBackend.CUDNN_ATTENTION), attend(q, SDPBackend.MATH)
assert torch.allclose(result, expected, atol=0.05, rtol=0.02)
print("right", flush=True)
