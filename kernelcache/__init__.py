"""Build a JIT kernel once, then load it from memory, disk or a shared store."""

from importlib import import_module
from typing import TYPE_CHECKING

# Nearly every program loads a C++ kernel, so its first hit should not wait for an import.
import kernelcache.adapters.tvm  # noqa: F401
from kernelcache.default import default_cache, load
from kernelcache.differences import Explanation
from kernelcache.entry import Entry
from kernelcache.errors import (
    CacheMiss,
    CompileError,
    KernelCacheError,
    LoadError,
    SpecError,
    StoreError,
    ToolchainError,
)
from kernelcache.manager import KernelCache
from kernelcache.module import Module
from kernelcache.plan import InProcessAdapter, Library, LibraryAdapter
from kernelcache.spec import KernelSpec, Source

if TYPE_CHECKING:
    from kernelcache.shipping.prebuilt import load_prebuilt
    from kernelcache.warming.running import warm
else:
    # These import pydantic, which costs as much as five hundred disk hits.
    _LAZY = {
        "load_prebuilt": "kernelcache.shipping.prebuilt",
        "warm": "kernelcache.warming.running",
    }

    def __getattr__(name):
        if name in ("compat", "integrations", "metal"):
            return import_module(f"kernelcache.{name}")
        if name not in _LAZY:
            raise AttributeError(f"module 'kernelcache' has no attribute {name!r}")
        return getattr(import_module(_LAZY[name]), name)

    def __dir__():
        return sorted({*globals(), *_LAZY})


__version__ = "0.1.0"

__all__ = [
    "CacheMiss",
    "CompileError",
    "Entry",
    "Explanation",
    "InProcessAdapter",
    "KernelCache",
    "KernelCacheError",
    "KernelSpec",
    "Library",
    "LibraryAdapter",
    "LoadError",
    "Module",
    "Source",
    "SpecError",
    "StoreError",
    "ToolchainError",
    "default_cache",
    "load",
    "load_prebuilt",
    "warm",
]
