"""torch.compile: the best configuration that Inductor has timed for each Triton kernel.

This has a trigger of its own, since Inductor's worker processes read the results too.
"""

import functools
from pathlib import Path
from types import ModuleType
from typing import Any

from kernelcache.cache.action import Label
from kernelcache.default import default_cache
from kernelcache.integrations.keyed_files import KeyedFiles
from kernelcache.integrations.patches import require
from kernelcache.manager import KernelCache

TRIGGER = "torch._inductor.runtime.autotune_cache"


def attach(module: ModuleType, cache: KernelCache | None) -> None:
    tuner = require(module, "AutotuneCache")
    read, save = require(tuner, "_read", ""), require(tuner, "save")
    require(tuner, "local_cache")

    def entry(path: Path) -> KeyedFiles:
        # The name is a hash of torch's code and the kernel's source, which describes the GPU.
        label = Label("torch.compile tuning", "gpu", "inductor", "support")
        return KeyedFiles((cache or default_cache()).builds, label, f"tuning {path.name}")

    @functools.wraps(read)
    def restore_and_read(self: Any) -> Any:
        if not self.local_cache:
            return read(self)
        stored = entry(path := Path(self.local_cache[1]))
        if hit := stored.find():
            stored.restore(hit, path.parent)
        best = read(self)
        if best and not hit and path.is_file():
            stored.put({path.name: path})
        return best

    @functools.wraps(save)
    def save_and_store(self: Any, *args: Any, **kwargs: Any) -> None:
        save(self, *args, **kwargs)
        if self.local_cache and (path := Path(self.local_cache[1])).is_file():
            entry(path).put({path.name: path})

    tuner._read, tuner.save = restore_and_read, save_and_store
