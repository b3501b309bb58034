"""torch's extension builders, replaced by the drop-ins of `kernelcache.compat.torch`."""

from importlib import import_module
from types import ModuleType

from kernelcache.integrations import Cache
from kernelcache.integrations.patches import install_drop_ins, require_version

TRIGGER = "torch.utils.cpp_extension"


def attach(cpp_extension: ModuleType, cache: Cache) -> None:
    require_version("torch", import_module("torch.version").__version__, "2.11")
    install_drop_ins(cpp_extension, import_module("kernelcache.compat.torch"), cache)
