"""Caching the parts of a build: objects, precompiled headers, the kernels of one source."""

import os
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from threading import Thread
from typing import Any

from kernelcache.cache.action import Action, Outputs
from kernelcache.cache.build_cache import BuildCache
from kernelcache.cache.hit import Hit
from kernelcache.store.records import EXTRA, LIBRARY


@dataclass(eq=False, repr=False)
class Step(Action):
    """An action together with the way to build it."""

    _: KW_ONLY
    build: Callable[[Path], Outputs]
    """Gets an empty private folder, which outlives any use of the files in it."""


@dataclass(eq=False, repr=False)
class Steps:
    """Finds or builds the steps of builds."""

    builds: BuildCache
    precompiling: dict[str, Thread] = field(default_factory=dict)
    """By opening, a thread that lasts as long as the process that this cache began for it."""

    def obtain(self, step: Step, folder: Path) -> Outputs:
        """The step's outputs, stored or else built now, as private files under `folder`."""

        def copied(hit: Hit) -> Outputs:
            def copy(name: str) -> Path:
                return hit.copy(name, folder / (os.urandom(8).hex() + hit.path(name).suffix))

            extras = {name: copy(EXTRA + name) for name in hit.library.extras}
            library = replace(hit.library, path=copy(LIBRARY), extras=extras)
            said: dict[str, Any] = (
                hit.details if hit.origin == "built" else {"commands": [], "log": ""}
            )
            return Outputs(library, hit.inputs, said["commands"], said["log"])

        return self.builds.get_or_build(step, step.build, copied)

    def shared(self, step: Step, *, build: bool) -> Outputs | None:
        """The step's outputs in the store, if they are or can be there. They may be evicted."""
        if not (build or isinstance(self.builds.tiers.find_locally(step), Hit)):
            return None
        found = self.builds.get_or_build(step, step.build, lambda hit: hit)
        return None if found.problem else Outputs(found.library, found.inputs)
