# contract: {"needs": ["torch"], "marks": ["servers"], "uncompared": ["torch.compile compiler"]}
import torch
import torch._inductor.config

torch._inductor.config.cpp.vec_isa_ok = True  # Skips a trial compile of most instruction sets.
values = torch.compile(lambda x: x * 2 + 1)(torch.arange(3.0)).tolist()
assert values == [1, 3, 5]
print(values)
