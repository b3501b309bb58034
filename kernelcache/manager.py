"""`KernelCache`: from a spec to a loaded kernel. `_load` is that path from top to bottom.

Every program waits for this file's imports, so the rest is imported where it is used.
"""

import logging
import os
import time
import weakref
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, TypeVar

# Nearly every program loads a C++ kernel, so its first hit should not wait for an import.
import kernelcache.adapters.backends.tvm
import kernelcache.adapters.cpu.platform  # noqa: F401
from kernelcache.adapters import targets
from kernelcache.adapters.calls import tokens
from kernelcache.adapters.interface import Adapter, Context, Loaded, MemoryPlan, Plan, Request
from kernelcache.adapters.origin import Origin
from kernelcache.adapters.planner import Planner
from kernelcache.adapters.sources import Hook
from kernelcache.adapters.steps import Steps
from kernelcache.base.forks import KeyedLocks
from kernelcache.base.host import working_folder
from kernelcache.base.stamps import Stamps, Watch
from kernelcache.cache.build_cache import BuildCache
from kernelcache.cache.hit import Hit
from kernelcache.errors import KernelCacheError, LoadError, StoreError, ToolchainError
from kernelcache.memory import Memory, Slot
from kernelcache.module import CacheInfo, Module
from kernelcache.settings import read_settings
from kernelcache.spec import KernelSpec
from kernelcache.store.files import Damaged

if TYPE_CHECKING:
    from concurrent.futures import Future
    from pathlib import Path

    from kernelcache.base.threads import Pool
    from kernelcache.cache.action import Outputs
    from kernelcache.cache.explanations import Explanation
    from kernelcache.store.eviction import Removed
    from kernelcache.store.upkeep import Entry, Selection
    from kernelcache.store.verification import Problem

log = logging.getLogger("kernelcache")

T = TypeVar("T")
Progress = Callable[[float], None] | None
"""Is called with the fraction of the work that is done."""


class KernelCache:
    """Builds each kernel once. Safe to share among threads, and to go on using after a fork.

    It reads the environment's variables once, when it is made.
    `builds`, `planner`, `plan` and `store` are for the package's other parts, and are not public.
    """

    def __init__(
        self,
        root: str | os.PathLike[str] | None = None,
        *,
        adapters: Iterable[Adapter] = (),
        hook: Hook | None = None,
        **settings: object,
    ) -> None:
        environ = {**os.environ, "PWD": working_folder()}
        self.settings = read_settings({"root": root, **settings}, environ)
        self._memory = Memory()
        self.builds = builds = BuildCache(self.settings, self._memory.take_uses)
        self.stats = builds.stats
        context = Context(
            environ=environ,
            timeout=self.settings.compile_timeout,
            precompile_headers=self.settings.precompile_headers,
            stamps=builds.stamps,
            notes=builds.notes,
            steps=Steps(builds),
            load_support=lambda spec: self._load(self.planner.request(spec, Watch(), "support")),
        )
        self.planner = Planner(context, adapters, hook)
        self._recorder = None
        if self.settings.record is not None:
            from kernelcache.recorder import Recorder

            self._recorder = Recorder(self.settings.record, builds.warnings)
        self._unsaved_stamps = Stamps()  # For memory-only backends, which touch no file of ours.
        self._loading = KeyedLocks()
        self._pool: Pool | None = None
        weakref.finalize(self, _flush, builds, os.getpid())

    def load(self, spec: KernelSpec) -> Module:
        """The kernel, from memory, from a store, or built now. A memory hit is the same object."""
        if (module := self._memory.recall(spec)) is None:
            return self._load(self._request(spec))
        self.stats.memory_hits += 1
        return module

    def _load(self, request: Request) -> Module:
        plan, spec, watch = self._plan(request), request.spec, request.watch
        # Threads take turns on one build. One request's GPU architectures are different builds.
        with self._loading.hold((plan.request, *plan.abi.values())):
            if slot := self._memory.match(plan, self._stamps_for(plan), watch):
                self._memory.shortcut(spec, watch, slot)
                self.stats.memory_hits += plan.label.kind == "kernel"
                return self._memory.use(slot)

            if isinstance(plan, Plan):
                on_miss = self.builds.settings.on_miss  # `run --verify` has settings of its own.
                loaded, hit = self._obtain(plan, partial(self._open, plan), on_miss)
                record, inputs, path = hit.record, hit.inputs, hit.library.path
                record_path = self.builds.store.record_path(record)
                info = CacheInfo(record.key, record.target, record.backend, hit.origin, path)
            else:
                started = time.monotonic()
                loaded, inputs = plan.compile()
                self.builds.built(plan, time.monotonic() - started, cause="memory")
                record_path, label = None, plan.label
                info = CacheInfo(plan.key(inputs), label.target, label.backend, "built", None)

            given = (request.target.kind, request.label.backend) in self.planner.given
            origin = Origin(request, self.planner.hook is not None, given)
            module = Module(loaded, info, origin, tokens.name_for(plan.request, inputs))
            if not inputs.untracked:
                slot = Slot(module, plan.toolchain, plan.abi, plan.device, inputs.user, record_path)
                self._memory.add(plan.request, slot)
                if not slot.inputs:  # Otherwise the next load, through `match`, fills the watch.
                    self._memory.shortcut(spec, watch, slot)
            return module

    def _obtain(self, plan: Plan, use: Callable[[Hit], T], on_miss: str = "build") -> T:
        def build(folder: "Path") -> "Outputs":
            outputs = plan.build(folder)
            if said := outputs.log.strip():
                log.warning("%s was built, and the compiler said:\n%s", plan.label.name, said)
            return outputs

        try:
            return self.builds.get_or_build(plan, build, use, on_miss)
        except ToolchainError:
            if plan.label.kind == "kernel":  # A missing helper is no error that the user sees.
                self.planner.look_again()
            raise

    def _open(self, plan: Plan, hit: Hit) -> tuple[Loaded, Hit]:
        if why := plan.obstacle(hit.record):
            raise LoadError(f"{plan.label.name} cannot run here: {why}")
        hit = self.builds.usable(hit)
        try:
            return plan.load(hit.library), hit
        except LoadError as error:
            if hit.store.noexec:  # Another build would not load either.
                raise LoadError(f"{error}; {hit.store.noexec_advice()}") from error
            if all(hit.path(name).exists() for name in hit.record.files):
                raise
            raise Damaged("its files were removed while it was being loaded") from None

    def submit(self, spec: KernelSpec) -> "Future[Module]":
        """`load` in the background, of the sources, folder and device as they are now.

        At exit, Python waits for it, unless the program ended by an error or Ctrl-C, or has a
        handler of its own for SIGTERM or SIGINT.
        """
        from concurrent.futures import Future

        from kernelcache.base.capacity import process_capacity
        from kernelcache.base.threads import Pool

        self._pool = self._pool or Pool(process_capacity.width, finish_at_exit=True)
        try:
            return self._pool.submit(partial(self._load, self._request(spec)))
        except KernelCacheError as error:
            failed: Future[Module] = Future()
            failed.set_exception(error)
            return failed

    def build(self, spec: KernelSpec) -> "Entry":
        """Store the kernel without loading it, which needs no device. Raises if it cannot.

        It builds whatever `on_miss` says.
        """
        from kernelcache.store.upkeep import Entry

        if isinstance(plan := self.plan(spec), MemoryPlan):
            raise StoreError(
                f"there is nothing to store for {plan.label.name}: the {plan.label.backend} "
                "backend compiles in the process and has no library file, so it is cached in "
                "memory only; use load()"
            )
        hit = self.store(plan)
        self.store_helpers(plan)
        return Entry.of(hit.store, hit.record)

    def store(self, plan: Plan) -> Hit:
        """Raises StoreError unless the kernel ends up in the root or a layer."""
        hit = self._obtain(plan, lambda hit: hit)
        if hit.problem:
            did = "was built but not stored" if hit.origin == "built" else "cannot be kept here"
            raise StoreError(f"{plan.label.name} {did}: {hit.problem}")
        return hit

    def store_helpers(
        self, plan: Plan, obtain: Callable[[Plan], object] | None = None
    ) -> list[Hit]:
        """Store the helper kernels that speed up `plan`'s calls. One that fails is skipped."""
        found = []
        for spec in plan.support:
            try:
                helper = self.planner.plan(spec, Watch(), "support")
                assert isinstance(helper, Plan)
                found.append((obtain or self.store)(helper))
            except KernelCacheError as error:
                log.info("%s is not stored: %s", spec.name, error)
        return [hit for hit in found if isinstance(hit, Hit)]

    def explain(self, spec: KernelSpec) -> "Explanation":
        """Whether `load` would hit, and otherwise what differs from the nearest entry."""
        from kernelcache.cache.explanations import Explanation

        plan = self.planner.plan(spec, Watch())
        if slot := self._memory.match(plan, self._stamps_for(plan)):
            return Explanation(True, "in memory", slot.module.cache_info.key)
        if isinstance(plan, MemoryPlan):
            return Explanation(False, f"not compiled yet; {plan.label.backend} is memory-only")
        if isinstance(found := self.builds.lookup(plan, download=False), Hit):
            if why := plan.obstacle(found.record):
                return Explanation(False, f"it is stored, but {why}")
            place = "the remote" if found.origin == "remote" else found.store.root
            return Explanation(True, f"stored in {place}", found.record.key)
        return Explanation(False, self.builds.reason(plan, found, limit=None))

    def entries(
        self,
        *,
        name: str | None = None,
        target: str | None = None,
        backend: str | None = None,
        key: str | None = None,
        internal: bool = False,
        progress: Progress = None,
    ) -> "list[Entry]":
        """The root's kernels, most recently used first. `internal` adds objects and helpers.

        `name` may hold the wildcards `*` and `?`, and `key` may be the start of a key.
        """
        from kernelcache.store import upkeep

        with self.builds.whole_root() as store:
            return upkeep.entries(store, selection(name, target, backend, key), internal, progress)

    def prune(
        self,
        max_size: int | str | None = None,
        *,
        older_than: float | str | timedelta | None = None,
        unused_since: float | str | timedelta | datetime | None = None,
        dry_run: bool = False,
        progress: Progress = None,
    ) -> "Removed":
        """Remove entries built more than `older_than` ago, those not used since `unused_since`
        (a moment, or a duration ago), then the least recently used, down to `max_size`.
        """
        from kernelcache.cache.pruning import Pruning

        return Pruning(self.builds, max_size, older_than, unused_since).run(dry_run, progress)

    def clear(
        self,
        *,
        name: str | None = None,
        target: str | None = None,
        backend: str | None = None,
        key: str | None = None,
        dry_run: bool = False,
        progress: Progress = None,
    ) -> "Removed":
        """Remove all entries or those that match, and forget memory. Loaded modules still work."""
        from kernelcache.store import upkeep

        with self.builds.whole_root() as store:
            removed = upkeep.clear(store, selection(name, target, backend, key), dry_run, progress)
        if not dry_run:
            self._memory.clear()
        return removed

    def verify(self, *, repair: bool = False, progress: Progress = None) -> "list[Problem]":
        """Hash every file of the root, and list what is damaged. `repair` removes it."""
        from kernelcache.store import verification

        with self.builds.whole_root() as store:
            return verification.verify(store, repair=repair, progress=progress)

    def plan(self, spec: KernelSpec) -> Plan | MemoryPlan:
        """What `load` would look for. Unlike `planner.plan`, it adds the spec to the recording."""
        return self._plan(self._request(spec))

    def _request(self, spec: KernelSpec) -> Request:
        try:
            return self.planner.request(spec, Watch())
        except KernelCacheError:  # Another machine may be able to build it.
            if self._recorder is not None and isinstance(spec, KernelSpec):
                self._recorder.note(spec, None, working_folder())
            raise

    def _plan(self, request: Request) -> Plan | MemoryPlan:
        plan = None
        try:
            plan = self.planner.finish(request)
            return plan
        except ToolchainError:
            self.planner.look_again()
            raise
        finally:
            if self._recorder is not None and request.label.kind == "kernel":
                self._recorder.note(request.spec, plan, request.cwd)

    def _stamps_for(self, plan: Plan | MemoryPlan) -> Stamps:
        return self.builds.stamps if isinstance(plan, Plan) else self._unsaved_stamps


def selection(
    name: str | None, target: str | None, backend: str | None, key: str | None
) -> "Selection":
    """A selection whose target is spelled as entries spell it."""
    from kernelcache.store.upkeep import Selection

    return Selection(name, target and str(targets.parse(target)), backend, key)


def _flush(builds: BuildCache, pid: int) -> None:
    if os.getpid() == pid:
        builds.flush()
