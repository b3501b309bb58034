# contract: {"needs": ["vllm"], "marks": ["engines"], "uncompared": ["Square"]}
import os

os.environ["VLLM_TARGET_DEVICE"] = "cpu"

import torch
from vllm.compilation.decorators import support_torch_compile
from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.platforms import current_platform

# For a CPU, vLLM would turn off the compiler that it uses for GPUs.
type(current_platform).check_and_update_config = lambda *_: None
# One of its passes looks for this operator of its GPU library.
torch.ops._C.rotary_embedding = torch.ops.aten.abs


@support_torch_compile
class Square(torch.nn.Module):
    def forward(self, x: torch.Tensor):
        return x.T @ x


config = VllmConfig(compilation_config=CompilationConfig(mode=3, compile_sizes=[]))
with set_current_vllm_config(config), set_forward_context(None, config), torch.inference_mode():
    result = Square()(torch.ones(3, 2)).tolist()
assert result == [[3, 3], [3, 3]]
print(result)
