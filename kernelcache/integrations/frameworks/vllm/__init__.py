"""vLLM: what it learns by inspecting a model's class, and the model that it has compiled.

code         the code and the variables that both depend on
inspection   storing what a model's class can do
models       storing a compiled model; `reads` checks the values that went into it
"""

from types import ModuleType

from kernelcache.integrations import Cache
from kernelcache.integrations.patches import require

TRIGGER = ("vllm.model_executor.models.registry", "vllm.compilation.decorators")


def attach(module: ModuleType, cache: Cache) -> None:
    from kernelcache.integrations.frameworks.vllm import code

    require(code.envs(), "compile_factors", "")
    if module.__name__ == TRIGGER[0]:
        from kernelcache.integrations.frameworks.vllm import inspection

        inspection.attach(module, cache)
    else:
        from kernelcache.integrations.frameworks.vllm import models

        models.attach(module, cache)
