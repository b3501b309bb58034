"""A cache as a drop-in sees it.

A `KernelCache` reads the environment once, and refuses to load what no GPU here can run. The
originals read their variables at each call, and load without a word to the driver.
"""

import copy
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kernelcache.adapters.interface import Loaded, MemoryPlan, Plan, Request
from kernelcache.adapters.planner import Planner
from kernelcache.adapters.shared_library.backend import NativeBackend
from kernelcache.base.host import working_folder
from kernelcache.cache.action import Library
from kernelcache.manager import KernelCache


@dataclass(eq=False)
class Call:
    """The drop-in's call that this thread is in."""

    cache: KernelCache
    open_library: Callable[[Path], Any] | None = None
    """Loads a binary, if the backend is not to."""


_call: ContextVar[Call | None] = ContextVar("kernelcache_drop_in", default=None)


def current() -> Call:
    call = _call.get()
    assert call is not None
    return call


@contextmanager
def calling(cache: KernelCache, variables: Mapping[str, str]) -> Iterator[None]:
    """Until the block ends, `current` has `cache`, with the environment of now and `variables`."""
    environ = {**os.environ, "PWD": working_folder(), **variables}
    token = _call.set(Call(_view(cache, tuple(environ.items()))))
    try:
        yield
    finally:
        _call.reset(token)


@functools.lru_cache(maxsize=4)
def _view(cache: KernelCache, environ: tuple[tuple[str, str], ...]) -> KernelCache:
    """It shares the store, the loaded modules and the counts with `cache`."""
    view, planner = copy.copy(cache), cache.planner
    context = replace(planner.context, environ=dict(environ))
    view.planner = _Planner(context, (), planner.hook)
    view.planner.given = planner.given
    return view


def forget() -> None:
    """Have the next call find its tools anew."""
    _view.cache_clear()


class _Planner(Planner):
    def look_again(self) -> None:
        forget()

    def finish(self, request: Request) -> Plan | MemoryPlan:
        # The memory tier answers an equal spec with no plan, which is right only in this view.
        request.watch.require(lambda: (call := _call.get()) is not None and self._serves(call))
        plan = super().finish(request)
        backend = self.backend(request.target.kind, request.label.backend)
        if isinstance(plan, Plan) and isinstance(backend, NativeBackend):
            plan.load = functools.partial(_load, backend, request)
            if request.target.device is None:  # The driver has not been opened, and must not be.
                plan.obstacle = lambda record: None
        return plan

    def _serves(self, call: Call) -> bool:
        return call.cache.planner is self


def _load(backend: NativeBackend, request: Request, library: Library) -> Loaded:
    if (open_library := current().open_library) is None:
        return backend.load(request, library)
    native = open_library(library.path)
    return Loaded(native, functools.partial(getattr, native))
