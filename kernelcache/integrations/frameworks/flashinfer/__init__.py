"""FlashInfer: the modules that it builds with nvcc, how it chooses them, and its tuning results."""

from types import ModuleType

from kernelcache.integrations import Cache
from kernelcache.integrations.frameworks.flashinfer import choices, modules, tuning

_PARTS = {
    "flashinfer.jit.core": modules.attach,
    "flashinfer.jit.cpp_ext": choices.attach,
    "flashinfer.jit.fused_moe": choices.attach,
    "flashinfer.autotuner": tuning.attach,
}
TRIGGER = tuple(_PARTS)


def attach(module: ModuleType, cache: Cache) -> None:
    _PARTS[module.__name__](module, cache)
