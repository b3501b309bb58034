"""tvm-ffi's builders, replaced by the drop-ins of `kernelcache.compat.tvm_ffi`."""

from importlib import import_module
from types import ModuleType

from kernelcache.integrations import Cache
from kernelcache.integrations.patches import install_drop_ins, require, require_version

TRIGGER = "tvm_ffi.cpp"


def attach(cpp: ModuleType, cache: Cache) -> None:
    version = require(import_module("tvm_ffi._version"), "__version__")
    require_version("tvm-ffi", version, "0.1.10")
    install_drop_ins(cpp, import_module("kernelcache.compat.tvm_ffi"), cache)
