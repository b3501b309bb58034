"""Numba's CUDA kernels. A device function is stored as a part of each kernel that calls it."""

import functools
import sys
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any

from numba.core import sigutils
from numba.core.target_extension import target_override

from kernelcache.integrations import Cache, Unkeyable
from kernelcache.integrations.frameworks.numba import builds, keys
from kernelcache.integrations.frameworks.numba.values import KEYED, Reach, is_dispatcher, package_of
from kernelcache.integrations.patches import require, require_named


class _Kernel(builds.Build):
    def __init__(self, module: ModuleType, owner: Any, signature: Any, cache: Cache) -> None:
        super().__init__(owner, owner.py_func.__qualname__, cache)
        self._module, self._types = module, tuple(sigutils.normalize_signature(signature)[0])

    def key(self) -> dict[str, str]:
        context = self.owner.targetctx
        with target_override("cuda"):
            context.refresh()
        settings = keys.settings(self._module.config, cuda=True)
        parts = keys.parts(self.reach, context, self.owner, self._types, settings)
        for function in self.reach.objects:
            if is_dispatcher(function) and function is not self.owner and _has_changed(function):
                name = function.py_func.__name__
                raise Unkeyable(f"a value that {name} reads has changed since its first use")
        return parts

    def where(self) -> dict[str, Any]:
        major, minor = self._module.get_current_device().compute_capability[:2]
        tools = {
            "CUDA": str(self.owner.targetctx.codegen().magic_tuple()[0]),
            "NVVM": str(import_module("numba.cuda.cudadrv.nvvm").NVVM().get_version()),
            # It may be the linker.
            "driver": str(import_module("numba.cuda.cudadrv.driver").driver.get_version()),
        }
        separate = ["numba_cuda"] if "numba_cuda" in str(self._module.__file__) else []
        return {
            "target": f"cuda:sm_{major}{minor}",
            "toolchain": keys.toolchain(*separate) | tools,
            "about": keys.about(self.reach, self._types),
        }

    def pack(self, result: Any) -> Any:
        if getattr(result, "launch_config_sensitive", False):
            raise Unkeyable("its code depends on how it is launched")
        return result._reduce_states() | {"extensions": []}

    def unpack(self, packed: Any) -> Any:
        extensions = self.owner.targetoptions.get("extensions") or []
        kernel = self._module._Kernel._rebuild(**packed | {"extensions": extensions})
        kernel.py_func, kernel.argtypes, kernel.objectmode = self.owner.py_func, self._types, False
        kernel.target_context, kernel.kernelcache_options = (
            self.owner.targetctx,
            self.owner.targetoptions,
        )
        kernel.bind()  # It applies options such as the share of shared memory.
        return kernel


def attach(module: ModuleType, cache: Cache) -> None:
    dispatchers = require(module, "CUDADispatcher")
    compile_kernel = require(dispatchers, "compile", "sig")
    compile_device = require_named(dispatchers, "compile_device", "args")
    for name in ("_reduce_states", "_rebuild", "bind"):
        require(require(module, "_Kernel"), name)
    require(module, "get_current_device")
    require(require(module, "config"), "reload_config")

    @functools.wraps(compile_kernel)
    def kernel(self: Any, sig: Any) -> Any:
        with _Kernel(module, self, sig, cache).running():
            return compile_kernel(self, sig)

    @functools.wraps(compile_device)
    def device_function(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(self, "kernelcache_first"):
            with suppress(Unkeyable):  # Then so is each kernel that calls it.
                _has_changed(self)
        return compile_device(self, *args, **kwargs)

    @functools.wraps(inspect_types := require(module._Kernel, "inspect_types"))
    def inspect_anew(self: Any, *args: Any, **kwargs: Any) -> Any:
        """The annotated types quote the whole source, so they are not stored."""
        if self._type_annotation is None and hasattr(self, "kernelcache_options"):
            anew = module._Kernel(self.py_func, self.argtypes, **self.kernelcache_options)
            self._type_annotation = anew._type_annotation
        return inspect_types(self, *args, **kwargs)

    module._Kernel.inspect_types = inspect_anew
    builds.replace_cache(dispatchers, "_cache")
    dispatchers.compile, dispatchers.compile_device = kernel, device_function
    if pipelines := sys.modules.get("numba.cuda.core.compiler"):  # Older releases use Numba's.
        builds.report_other_compiles(pipelines.CompilerBase, cache)


def _has_changed(dispatcher: Any) -> bool:
    """A device function keeps the globals that it was first compiled with."""
    if package_of(dispatcher.py_func) in KEYED:
        return False
    now = Reach().key(dispatcher.py_func)
    return bool(vars(dispatcher).setdefault("kernelcache_first", now) != now)
