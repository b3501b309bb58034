"""Build a JIT kernel once, then load it from memory, disk or a shared store."""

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
]
