import time

import flashinfer
import torch
from flashinfer.jit.core import JitSpec


def timed(spec, load=JitSpec.build_and_load):
    started = time.perf_counter()
    module = load(spec)
    print("loaded", time.perf_counter() - started)
    return module


JitSpec.build_and_load = timed
torch.manual_seed(0)
q, weight = (torch.randn(*shape, device="cuda").half() for shape in [(8, 128), (128,)])
k, v = (torch.randn(256, 8, 128, device="cuda").half() for _ in range(2))
scores = torch.einsum("hd,nhd->hn", q.float(), k.float()) / 128**0.5
attended = torch.einsum("hn,nhd->hd", scores.softmax(-1), v.float())
expected = torch.nn.functional.rms_norm(attended, [128], weight.float(), 1e-6)
result = flashinfer.rmsnorm(flashinfer.single_decode_with_kv_cache(q, k, v), weight)
assert torch.allclose(result.float(), expected, atol=0.02, rtol=0.02)
print("right", flush=True)
