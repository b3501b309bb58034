"""torch.compile: the best configuration that Inductor has timed for each Triton kernel.

This has a trigger of its own, since Inductor's worker processes read the results too.
"""

import functools
import json
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from kernelcache.errors import StoreError
from kernelcache.integrations import Cache, FileGroup, phase
from kernelcache.integrations.patches import require

# By module: the class and the methods that time candidates. They are wrapped only for reports.
_TUNERS = {
    "torch._inductor.runtime.triton_heuristics": (
        "CachingAutotuner",
        ("autotune_to_one_config", "coordinate_descent_tuning"),
    ),
    "torch._inductor.select_algorithm": ("AlgorithmSelectorCache", ("benchmark",)),
}

TRIGGER = ("torch._inductor.runtime.autotune_cache", *_TUNERS)


def attach(module: ModuleType, cache: Cache) -> None:
    if module.__name__ in _TUNERS:
        holder, methods = _TUNERS[module.__name__]
        owner = getattr(module, holder, object)
        for name in vars(owner).keys() & {*methods}:
            setattr(owner, name, phase("tuning", "inductor", name)(vars(owner)[name]))
        return
    tuner = require(module, "AutotuneCache")
    read, save = require(tuner, "_read", ""), require(tuner, "save")
    require(tuner, "local_cache")

    def group(path: Path) -> FileGroup:
        # The name is a hash of torch's code and the kernel's source, which has no GPU model.
        label: dict[str, Any] = {"name": "torch.compile tuning", "target": "gpu", "kind": "support"}
        return FileGroup("inductor", f"tuning {path.name}", device=True, cache=cache, **label)

    @functools.wraps(read)
    def restore_and_read(self: Any) -> Any:
        if self.local_cache:
            path = Path(self.local_cache[1])
            with suppress(StoreError, OSError):
                if files := group(path).peek():
                    files.copy_to(path.parent)
                try:
                    json.loads(path.read_bytes())
                except ValueError:  # torch would fail on it at every start.
                    path.unlink()
        return read(self)

    @functools.wraps(save)
    def save_and_store(self: Any, *args: Any, **kwargs: Any) -> None:
        save(self, *args, **kwargs)
        if self.local_cache and (path := Path(self.local_cache[1])).is_file():
            group(path).try_put({path.name: path})

    tuner._read, tuner.save = restore_and_read, save_and_store
