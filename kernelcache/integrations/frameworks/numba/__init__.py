"""Numba's functions for the CPU and its CUDA kernels, whether or not they ask for caching.

cpu, gpu    where Numba compiles, and how its results are saved
builds      one compile's look-up and entry
keys        its key; `values` and `extensions` help
libraries   joining stored machine code to this process
"""

from importlib import import_module
from types import ModuleType

from kernelcache.integrations import Cache
from kernelcache.integrations.patches import require, require_version

TRIGGER = ("numba", "numba.cuda.dispatcher")


def attach(module: ModuleType, cache: Cache) -> None:
    require_version("Numba", require(import_module("numba"), "__version__"), "0.61")
    # numba-cuda's import hook fails on any other module with "numba.cuda" in its name.
    part = "cpu" if module.__name__ == "numba" else "gpu"
    import_module(f"{__name__}.{part}").attach(module, cache)
