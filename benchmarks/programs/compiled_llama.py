import torch
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
torch.set_grad_enabled(False)
sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 1024}
config = LlamaConfig(num_hidden_layers=2, num_attention_heads=4, use_cache=False, **sizes)
model = LlamaForCausalLM(config).cuda().eval()
tokens = torch.randint(1024, (2, 64), device="cuda")
expected = model(tokens).logits
assert torch.allclose(torch.compile(model)(tokens).logits, expected, atol=1e-3)
print("right", flush=True)
