"""Having an executor build a kernel, and taking the result into the client's store."""

import io
import logging
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import replace

from kernelcache.adapters.interface import Plan
from kernelcache.base.threads import POLL_SECONDS
from kernelcache.bundles.merging import Arrival, merge_into
from kernelcache.cache.hit import Hit
from kernelcache.errors import KernelCacheError, SpecError, StoreError, ToolchainError
from kernelcache.manager import KernelCache
from kernelcache.remote.trust import TrustPolicy
from kernelcache.spec import KernelSpec
from kernelcache.warming.tasks import Immovable, Packer
from kernelcache.warming.worker import Result, build_task

log = logging.getLogger("kernelcache")

_CONNECT_SECONDS = 10


class Delegate:
    def __init__(self, cache: KernelCache, executor: Executor, stopped: threading.Event) -> None:
        self._cache = cache
        self._executor = executor
        self._stopped = stopped
        self._packer = Packer()

    def build(self, spec: KernelSpec, plan: Plan) -> Hit | None:
        """None for a kernel that has to be built here. Raises KernelCacheError."""
        try:
            return self._build(spec, plan)
        except Immovable as why:
            if plan.missing_tool:
                raise ToolchainError(
                    f"it cannot be built on a worker ({why}), nor here: {plan.missing_tool}"
                ) from None
            log.warning("building %s here, not on a worker: %s", plan.label.name, why)
            return None

    def _build(self, spec: KernelSpec, plan: Plan) -> Hit:
        cache, planner = self._cache, self._cache.planner
        if (plan.label.target.partition(":")[0], plan.label.backend) in planner.given:
            raise Immovable("its adapter was passed as an argument, not installed")
        local = isinstance(self._executor, ProcessPoolExecutor)
        root = str(cache.settings.root) if local else None
        task = self._packer.pack(spec, plan, hooked=planner.hook is not None, root=root)
        self._check_connection()
        result = self._wait(self._executor.submit(build_task, task))
        if result.error is not None:
            raise KernelCacheError(result.error)
        # A worker runs the client's own code, so trusted_keys has no say over what it returns.
        arrivals: list[Arrival] = []
        merge_into(
            cache, io.BytesIO(result.bundle), TrustPolicy(), "a worker's bundle", arrivals.append
        )
        found = cache.builds.tiers.find_locally(plan)
        if isinstance(found, Hit):
            cache.builds.built(plan, found.record.seconds, found)
            return replace(found, origin="built")
        if found.category == "input" or plan.request not in (a.record.request for a in arrivals):
            raise Immovable(f"the worker saw other files: {cache.builds.reason(plan, found)}")
        raise StoreError(
            f"the worker's build is stored, but this machine would not load it: {found.reason}; "
            "give the client and the workers one image"
        )

    def _wait(self, future: "Future[Result]") -> Result:
        while not (future.cancelled() or wait([future], POLL_SECONDS).done):
            if self._stopped.is_set():
                future.cancel()
                raise KernelCacheError("interrupted")
            self._check_connection()
        if future.cancelled():
            raise KernelCacheError("the executor cancelled the build; is its scheduler still up?")
        if error := future.exception():
            raise KernelCacheError(
                f"the worker failed: {error!r}; it needs this release of kernelcache, and enough "
                "memory for the compiler"
            ) from error
        return future.result()

    def _check_connection(self) -> None:
        """Dask never settles a future whose result was on its way when the scheduler died."""
        client = getattr(self._executor, "_client", None)
        if getattr(client, "status", None) in ("connecting", "closing", "closed"):
            raise KernelCacheError("the connection to the scheduler is lost; is it still up?")


@contextmanager
def dask_executor(address: str) -> Iterator[Executor]:
    try:
        from distributed import Client
        from distributed.comm import get_address_host_port
    except ImportError as error:
        raise ToolchainError(
            "a scheduler needs the package distributed; install kernelcache's `dask` extra"
        ) from error
    try:
        # A client that fails on the form of its address hangs, and then hides the cause.
        get_address_host_port(address)
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise SpecError(
            f"cannot reach a Dask scheduler at {address} ({error}); "
            "give the address that it printed, like tcp://HOST:8786"
        ) from None
    with client:
        if not client.nthreads():
            log.warning("the scheduler at %s has no workers yet; builds wait for one", address)
        yield client.get_executor(pure=False)
