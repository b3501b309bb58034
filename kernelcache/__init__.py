"""Build a JIT kernel once, then load it from memory, disk or a shared store.

Each name is imported on first use, so that the compiler launcher, which starts once for every
compile, and programs that never load a kernel do not wait for the rest.
"""

TYPE_CHECKING = False  # Type checkers go by the name. `typing` takes milliseconds to import.

if TYPE_CHECKING:
    from kernelcache.adapters.calls.pointers import ptr
    from kernelcache.adapters.interface import InProcessAdapter, LibraryAdapter
    from kernelcache.bundles.huggingface.prebuilt import load_prebuilt
    from kernelcache.cache.action import Library
    from kernelcache.cache.explanations import Explanation
    from kernelcache.default import default_cache, load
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
    from kernelcache.spec import KernelSpec, Source
    from kernelcache.store.upkeep import Entry
    from kernelcache.warming.runner import warm
else:
    _NAMES = {
        "adapters.calls.pointers": "ptr",
        "adapters.interface": "InProcessAdapter LibraryAdapter",
        "bundles.huggingface.prebuilt": "load_prebuilt",
        "cache.action": "Library",
        "cache.explanations": "Explanation",
        "default": "default_cache load",
        "errors": "CacheMiss CompileError KernelCacheError LoadError SpecError StoreError "
        "ToolchainError",
        "manager": "KernelCache",
        "module": "Module",
        "spec": "KernelSpec Source",
        "store.upkeep": "Entry",
        "warming.runner": "warm",
    }
    _HOMES = {name: home for home, names in _NAMES.items() for name in names.split()}

    def __getattr__(name):
        from importlib import import_module

        if name in _HOMES:
            found = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
            return found
        if name.isidentifier() and not name.startswith("_"):
            try:
                return import_module(f"{__name__}.{name}")
            except ModuleNotFoundError as error:
                if error.name != f"{__name__}.{name}":
                    raise
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *_HOMES})


__version__ = "0.3.0"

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
    "ptr",
    "warm",
]
