"""`warm`: store many kernels at once, and go on past those that fail."""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from dataclasses import replace
from functools import partial
from pathlib import Path

from kernelcache.adapters.interface import MemoryPlan, Plan
from kernelcache.adapters.platforms import expected_memory
from kernelcache.base.capacity import Capacity
from kernelcache.base.threads import POLL_SECONDS, Pool, Scope
from kernelcache.cache.action import Action, Outputs
from kernelcache.cache.hit import Hit
from kernelcache.default import default_cache
from kernelcache.errors import KernelCacheError, SpecError
from kernelcache.manager import KernelCache
from kernelcache.warming.jobs import Job
from kernelcache.warming.reading import Item, read_jobs
from kernelcache.warming.report import Outcome, Report

log = logging.getLogger("kernelcache")

# Each kernel in flight has a thread here, which mostly waits for a remote or for a worker.
_IN_FLIGHT_WITH_REMOTE = 16
_IN_FLIGHT_WITH_EXECUTOR = 512
# After Ctrl-C: time for the compilers to be stopped, but not for a slow remote to answer.
_STOPPING_SECONDS = 2


def warm(
    specs: Item | Iterable[Item],
    *,
    cache: KernelCache | None = None,
    targets: Sequence[str] = (),
    jobs: int | None = None,
    executor: Executor | None = None,
    upload: bool = True,
) -> Report:
    """Build and store `specs`: KernelSpecs, or the paths of manifests and recordings.

    A kernel that fails is logged and listed in the report, so check `report.ok`. Each of `targets`
    replaces the target of the kernels of its kind. An `executor` gets up to `jobs` kernels at a
    time, or 512; for Dask, pass `client.get_executor(pure=False)`.
    """

    def tell(outcome: Outcome) -> None:
        if outcome.status == "failed":
            log.warning("%s (%s) failed: %s", outcome.name, outcome.target, outcome.detail)

    listed = read_jobs(specs, [targets] if isinstance(targets, str) else targets)
    return Warming(cache or default_cache(), jobs, executor, upload).run(listed, tell)


class Warming:
    def __init__(
        self,
        cache: KernelCache,
        jobs: int | None = None,
        executor: Executor | None = None,
        upload: bool = True,
    ) -> None:
        if jobs is not None and not (isinstance(jobs, int) and jobs > 0):
            raise SpecError(f"jobs must be a number above zero, not {jobs!r}")
        if executor is not None and not isinstance(executor, Executor):
            raise SpecError(
                f"executor must be a concurrent.futures executor, not {type(executor).__name__}; "
                "for Dask, pass client.get_executor(pure=False)"
            )
        self._cache = cache
        self._builds = cache.builds
        self._upload = upload
        # Kernels and compilers have a limit each, since one kernel can run several compilers.
        self._capacity = Capacity(jobs)
        self._scope = Scope(Capacity(jobs) if jobs else None)
        self._stopped = threading.Event()
        self._paths: dict[str, list[str]] = {}
        # Looked up, since importing that module fails once the main thread has returned.
        pools = getattr(sys.modules.get("concurrent.futures.thread"), "ThreadPoolExecutor", ())
        self._threads: Executor | None = executor if isinstance(executor, pools) else None
        self._delegate = None
        self._width = max(
            self._capacity.width(), _IN_FLIGHT_WITH_REMOTE * bool(cache.settings.remote)
        )
        if executor is not None:
            self._width = jobs or _IN_FLIGHT_WITH_EXECUTOR
        if executor is not None and self._threads is None:
            from kernelcache.warming.executors import Delegate

            self._delegate = Delegate(cache, executor, self._stopped)

    def run(
        self, jobs: Sequence[Job], tell: Callable[[Outcome], None], *, build: bool = True
    ) -> Report:
        """`tell` gets each outcome as it comes. Without `build`, nothing is built or fetched."""
        outcomes: dict[int, Outcome] = {}
        pending: dict[Future[Outcome], int] = {}

        def finish(index: int, outcome: Outcome) -> None:
            outcomes[index] = outcome
            tell(outcome)

        def collect(down_to: int) -> None:
            while len(pending) > down_to:
                for future in wait(pending, POLL_SECONDS, FIRST_COMPLETED).done:
                    finish(pending.pop(future), future.result())

        pool = Pool(lambda: self._width)
        try:
            for index, job in enumerate(jobs):
                begun = self._begin(job, build)
                if isinstance(begun, Outcome):
                    finish(index, begun)
                else:
                    pending[pool.submit(partial(self._scope.call, begun))] = index
                    collect(2 * self._width)
            collect(0)
        except BaseException:
            self._stopped.set()
            self._scope.cancel()
            wait([future for future in pending if not future.cancel()], _STOPPING_SECONDS)
            raise
        return Report([self._if_still_stored(outcomes[index], tell) for index in range(len(jobs))])

    def _begin(self, job: Job, build: bool) -> Outcome | Callable[[], Outcome]:
        """Settle at once whatever needs neither a compiler nor the network."""
        try:
            plan = job.plan(self._cache)
        except Exception as error:  # noqa: BLE001 - a hook or adapter may raise anything.
            return _outcome(job, None, "failed", detail=_cause(error))
        if isinstance(plan, MemoryPlan):
            return _outcome(job, plan, "memory-only")
        if not self._cache.settings.remote and not plan.support:
            if not build:
                return self._look(job, plan)
            if isinstance(self._builds.lookup(plan), Hit):
                return self._store(job, plan)
        return partial(self._store if build else self._look, job, plan)

    def _look(self, job: Job, plan: Plan) -> Outcome:
        if isinstance(found := self._builds.lookup(plan, download=False), Hit):
            if why := plan.obstacle(found.record):
                return _outcome(job, plan, "missing", detail=f"it is stored, but {why}")
            return _outcome(job, plan, "cached", key=found.record.key, origin=found.origin)
        return _outcome(job, plan, "missing", detail=self._builds.reason(plan, found, limit=100))

    def _store(self, job: Job, plan: Plan) -> Outcome:
        started = time.monotonic()
        try:
            hits = [self._obtain(job, plan), *self._cache.store_helpers(plan)]
        except Exception as error:  # noqa: BLE001 - reported with its cause, as that kernel's.
            return _outcome(job, plan, "failed", detail=_cause(error))
        outcome = self._stored(job, plan, hits[0])
        if self._upload and (remote := self._builds.tiers.remote(plan)):
            try:
                sent = [remote.upload(h.store, h.record, fresh=h.origin == "built") for h in hits]
                outcome = replace(outcome, uploaded=sent[0])
            except KernelCacheError as error:
                detail = f"it is stored here, but {error} (--no-upload only reads the remote)"
                outcome = replace(outcome, status="failed", detail=detail)
        return replace(outcome, seconds=round(time.monotonic() - started, 3))

    def _obtain(self, job: Job, plan: Plan) -> Hit:
        if (
            self._delegate is not None
            and not isinstance(self._builds.lookup(plan, download=False), Hit)
            and (built := self._delegate.build(job.spec, plan))
        ):
            return built

        def build(folder: Path) -> Outputs:
            if self._threads is not None:
                return self._threads.submit(self._scope.call, partial(plan.build, folder)).result()
            with self._capacity.slot(expected_memory(plan.label)):
                return plan.build(folder)

        return self._cache.store(replace(plan, build=build))

    def _stored(self, job: Job, plan: Plan, stored: Hit) -> Outcome:
        self._paths[stored.record.key] = [
            stored.store.record_path(stored.record),
            *map(stored.store.blob_path, stored.record.blobs),
        ]
        status = "built" if stored.origin == "built" else "cached"
        return _outcome(job, plan, status, key=stored.record.key, origin=stored.origin)

    def _if_still_stored(self, outcome: Outcome, tell: Callable[[Outcome], None]) -> Outcome:
        paths = self._paths.get(outcome.key or "", ())
        if outcome.status == "failed" or all(map(os.path.exists, paths)):
            return outcome
        detail = "it was evicted to make room for the rest; raise max_size (KERNELCACHE_MAX_SIZE)"
        tell(outcome := replace(outcome, status="failed", detail=detail))
        return outcome


def _outcome(job: Job, plan: Action | None, status: str, **more: str | None) -> Outcome:
    target = plan.label.target if plan else job.spec.target or "auto"
    backend = plan.label.backend if plan else job.spec.backend
    return Outcome(job.spec, job.label, target, backend, status, **more)  # type: ignore[arg-type]


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, KernelCacheError) else repr(error)
