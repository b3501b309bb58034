"""`BuildCache`: find an action's outputs, or let exactly one caller build them.

    lookup        the root, then the layers, then the remote
    claim         a hit, or else the right to build, held under a lock
    get_or_build  claim, build, store, and use the files

Locks only save duplicate work. Correctness rests on the store's immutable files.
"""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from kernelcache.base.forks import cached_property
from kernelcache.base.messages import Warnings
from kernelcache.base.stamps import Stamps
from kernelcache.cache.action import Action, Inputs, Outputs
from kernelcache.cache.counters import Counters
from kernelcache.cache.hit import Hit, Miss, store_outputs
from kernelcache.cache.tiers import Tiers
from kernelcache.errors import CacheMiss, LoadError, StoreError, ToolchainError, Unloadable
from kernelcache.settings import Settings
from kernelcache.store import locks, tags
from kernelcache.store.disk import Store
from kernelcache.store.files import Damaged
from kernelcache.store.records import LIBRARY
from kernelcache.store.tags import Member

if TYPE_CHECKING:
    from kernelcache.cache.explanations import Explainer

log = logging.getLogger("kernelcache")

T = TypeVar("T")

# How many records a logged miss is compared with, to stay within some 50 ms.
_RECORDS_COMPARED = 1000


@dataclass(eq=False)
class Claim:
    """The right to build an action. Others who claim it wait until the `with` block ends."""

    builds: "BuildCache"
    action: Action
    started: float

    def put(self, outputs: Outputs) -> Hit:
        return self.builds.put(self.action, outputs, time.monotonic() - self.started)


class BuildCache:
    """`recent_uses` gives the records that were used without asking this cache, and when."""

    def __init__(
        self, settings: Settings, recent_uses: Callable[[], Iterable[tuple[str, int]]] = tuple
    ) -> None:
        self.settings = settings
        self.warnings = Warnings()
        self.tiers = Tiers(settings, self.warnings)
        self.store, self.notes = self.tiers.root, self.tiers.notes
        self.stamps: Stamps = self.tiers.stamps
        self.counters = Counters(self.notes)
        self._recent_uses = recent_uses
        self._swept = False
        self._tagged: set[Member] | None = None

    def lookup(self, action: Action, *, download: bool = True) -> Hit | Miss:
        """Counts nothing. Without `download`, a remote entry's files stay where they are."""
        return self.tiers.find(action, download=download)

    @contextmanager
    def claim(self, action: Action, on_miss: str = "build") -> Iterator[Hit | Claim]:
        """Yields a hit, or else a claim. A thread may claim an action again inside its own claim.

        A miss raises CacheMiss if `on_miss` is `error`, and ToolchainError if a tool is missing.
        """
        found = self.tiers.find_locally(action)
        if isinstance(found, Miss):
            can_build = on_miss != "error" and not action.missing_tool
            # The remote is asked under the lock, so that ranks share one download.
            with self.lock(action) if can_build or self.tiers.remote(action) else nullcontext():
                found = self.lookup(action)
                if isinstance(found, Miss):
                    self.report_miss(action, found, on_miss)
                    with self.counters.building(action):
                        yield Claim(self, action, time.monotonic())
                    return
        if found.store is self.store:  # Layers are never written.
            self.store.touch(self.store.record_path(found.record))
        if self.tiers.was_prefetched(found):
            found.origin = "remote"
        if found.origin == "remote":
            log.info("%s (%s) came from the remote", action.label.name, action.label.target)
        self.add_to_tag(found)
        yield found
        self.counters.hit(action, found.origin, found.record.seconds)

    def get_or_build(
        self,
        action: Action,
        build: Callable[[Path], Outputs],
        use: Callable[[Hit], T],
        on_miss: str = "build",
    ) -> T:
        """Returns what `use` makes of the action's files. `build` runs at most once.

        `build` gets an empty private folder. If `use` raises Damaged (the files were just evicted)
        or Unloadable for a stored entry, the next variant is tried, and then a build.
        """
        refusal: LoadError | None = None
        with ExitStack() as cleanup:
            while True:
                found: Hit | Claim | None = None
                try:
                    with self.claim(action, on_miss) as found:
                        if isinstance(found, Hit):
                            return use(found)
                        folder = self._build_folder(cleanup)
                        outputs = build(folder).checked(folder, action.label.backend)
                        hit = found.put(outputs)
                        break
                except (Damaged, Unloadable, CacheMiss, ToolchainError) as error:
                    if found is None and refusal is not None:  # Nothing else fits, and no build.
                        raise refusal from refusal.__cause__
                    if not (isinstance(found, Hit) and isinstance(error, Damaged | Unloadable)):
                        raise
                    refusal = error if isinstance(error, Unloadable) else refusal
                    action.refused[found.record.files[LIBRARY].name] = str(error)
            with suppress(Damaged):
                return use(hit)
            why = "it was removed as soon as it was stored"
            return use(self._put_aside(action, outputs, hit.record.seconds, why))

    def put(self, action: Action, outputs: Outputs, seconds: float) -> Hit:
        """Store a build's outputs. If the root cannot take them, the hit's `problem` says why."""
        from kernelcache.store import eviction

        self.counters.build(action, seconds)
        untracked = outputs.inputs.untracked
        if self.notes.read("untracked", action.request) != untracked:
            self.notes.write("untracked", action.request, untracked)
        if why := untracked or self.tiers.distrust(self.store):
            return self._put_aside(action, outputs, seconds, why)
        try:
            self.flush()
            hit = store_outputs(self.store, action, outputs, seconds, self.settings.max_size)
            eviction.commit(self.store, hit.record, self.settings.max_size)
        except StoreError as error:
            return self._put_aside(action, outputs, seconds, str(error))
        except OSError as error:
            return self._put_aside(action, outputs, seconds, self.store.unwritable(error))
        self.stamps.save()
        self.add_to_tag(hit)
        if self.settings.remote_upload and (remote := self.tiers.remote(action)):
            remote.offer(hit.store, hit.record)
        return hit

    def usable(self, hit: Hit) -> Hit:
        """The hit, with files that a loader can map. Warns once if it could not be stored."""
        if hit.problem and hit.origin == "built":
            message = f"{hit.record.name} was built but not stored: {hit.problem}"
            self.warnings.once(hit.inputs.untracked or self.store.root, message)
        if not hit.store.noexec:
            return hit
        with suppress(StoreError, OSError):
            hit = hit.copied_into(self.tiers.temporary)
        if hit.store.noexec and any(b.suffix == ".so" for b in hit.record.files.values()):
            self.warnings.once("noexec", hit.store.noexec_advice())
        return hit

    def lock(self, action: Action) -> AbstractContextManager[None]:
        """The lock that a claim holds. It does nothing where the root cannot hold locks."""
        if self.tiers.distrust(self.store):
            return nullcontext()
        return locks.build_lock(self.store, action.key(Inputs()), action.label.name)

    def is_claimed(self, action: Action) -> bool:
        """Whether some thread or process is building it now."""
        return locks.is_held(self.store, action.key(Inputs()))

    def reason(self, action: Action, miss: Miss, limit: int | None = _RECORDS_COMPARED) -> str:
        """The fullest account of a miss, for which up to `limit` records are read."""
        return self._explainer.reason(action, miss, limit)

    @cached_property
    def _explainer(self) -> "Explainer":
        from kernelcache.cache.explanations import Explainer

        return Explainer(self.tiers)

    def report_miss(self, action: Action, miss: Miss, on_miss: str) -> None:
        """Count and log a miss. Raises if `on_miss` forbids a build, or a tool for it is absent."""
        label, tool, level = action.label, action.missing_tool, logging.DEBUG
        if label.kind == "kernel" and action.counted:
            level = logging.WARNING if on_miss == "warn" else logging.INFO
            untracked = self.notes.read("untracked", action.request)
            self.counters.miss(action, "untracked" if untracked else miss.category)
        if on_miss == "error" or tool or log.isEnabledFor(level):
            message = f"{label.name} ({label.target}) is not cached: {self.reason(action, miss)}"
            if on_miss == "error":
                raise CacheMiss(f"{message}; warm the cache first, or set on_miss to build")
            if tool:
                raise ToolchainError(f"{tool}\n{message}") from tool
            log.log(level, "%s", message)

    def flush(self) -> None:
        """Tell the store of recent uses, so that it does not evict what is in steady use."""
        for path, when_ns in self._recent_uses():
            self.store.touch(path, when_ns)
        self.counters.flush()

    @contextmanager
    def whole_root(self) -> Iterator[Store]:
        """The root, for work on all of its entries. Turns an OSError into a StoreError."""
        self.flush()
        store = self.tiers.root_for_upkeep()
        try:
            yield store
        except OSError as error:
            raise StoreError(f"cannot work on {store.root}: {error}") from error

    def add_to_tag(self, hit: Hit) -> None:
        """Under a tag, note that the program used this entry, even if it could not be stored."""
        tag = self.settings.tag
        if tag is None or hit.record.kind == "step" or self.tiers.distrust(self.store):
            return
        try:
            if self._tagged is None:
                self._tagged = tags.members(self.store, tag)
            if (member := Member.of(hit.record)) not in self._tagged:
                self._tagged.add(member)
                tags.add(self.store, tag, [member])
        except OSError as error:
            self.warnings.once(self.store.root, f"tag {tag}: {self.store.unwritable(error)}")

    def _build_folder(self, cleanup: ExitStack) -> Path:
        from kernelcache.base.scratch import Scratch, sweep_abandoned

        if not self._swept:
            self._swept = True
            sweep_abandoned()
        return cleanup.enter_context(Scratch()).path

    def _put_aside(self, action: Action, outputs: Outputs, seconds: float, why: str) -> Hit:
        # A step's files are needed only while its build folder lasts, and can be huge.
        beside = outputs.library.path.with_name("kc.unstored")
        store = Store(beside) if action.label.kind == "step" else self.tiers.temporary
        try:
            hit = store_outputs(store, action, outputs, seconds)
        except OSError as error:
            raise StoreError(f"cannot keep {action.label.name}: {error}; set TMPDIR") from error
        hit.problem = why
        self.add_to_tag(hit)
        return hit
