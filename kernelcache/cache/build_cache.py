"""`BuildCache`: find an action's outputs, or let exactly one caller build them.

    lookup        the root, then the layers, then the remote
    claim         a hit, or else the right to build, held under a lock
    get_or_build  claim, build, store, and use the files

Each of the last two tells the readers of `events` what happened. Locks only save duplicate work.
Correctness rests on the store's immutable files.
"""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from kernelcache.base.forks import cached_property
from kernelcache.base.messages import Warnings, show_log
from kernelcache.base.stamps import Stamps
from kernelcache.cache import building, events, journal
from kernelcache.cache.action import Action, Inputs, Outputs
from kernelcache.cache.counters import Counters
from kernelcache.cache.events import Event
from kernelcache.cache.hit import NEW, Hit, Miss, store_outputs, unstorable
from kernelcache.cache.tagging import Tagging
from kernelcache.cache.tiers import Tiers
from kernelcache.errors import CacheMiss, LoadError, StoreError, ToolchainError, Unloadable
from kernelcache.settings import Settings
from kernelcache.store import locks
from kernelcache.store.disk import Store
from kernelcache.store.files import Damaged
from kernelcache.store.holding import Holder
from kernelcache.store.records import LIBRARY

if TYPE_CHECKING:
    from kernelcache.cache.excuses import Excuses
    from kernelcache.cache.explanations import Explainer

log = logging.getLogger("kernelcache")

T = TypeVar("T")
Want = Callable[[Hit], bool]
"""Is offered each variant that fits, and says whether it takes it."""

# How many records one miss reads to find the nearest. The next miss goes on from there.
_RECORDS_COMPARED = 20_000


@dataclass(eq=False, repr=False)
class Claim:
    """The right to build an action. Others who claim it wait until the `with` block ends."""

    builds: "BuildCache"
    action: Action
    miss: Miss = NEW
    reason: str = ""
    started: float = field(default_factory=time.monotonic)

    def put(self, outputs: Outputs) -> Hit:
        return self.builds.put(self.action, outputs, time.monotonic() - self.started, self.reason)


class BuildCache:
    """`recent_uses` gives the records that were used without asking this cache, and when."""

    def __init__(
        self, settings: Settings, recent_uses: Callable[[], Iterable[tuple[str, int]]] = tuple
    ) -> None:
        if settings.verbose:
            show_log()
        self.warnings = Warnings()
        self._find, self._keep = self._search, self._store
        if folder := journal.verifying_in():
            from kernelcache.cache.verifier import Verifier

            verifier = Verifier(settings, folder, self.warnings, self._search, self._store)
            settings, self._find, self._keep = verifier.settings, verifier.search, verifier.store
        self.settings = settings
        self.tiers = Tiers(settings, self.warnings, self.emit)
        self.store, self.notes = self.tiers.root, self.tiers.notes
        self.stamps: Stamps = self.tiers.stamps
        self._counters = Counters(self.notes)
        self.stats = self._counters.stats
        logged = partial(events.write_to_log, settings.on_miss)
        self.readers: list[events.Reader] = [self._counters.read, journal.write, logged]
        if settings.tag is not None:
            self.readers.append(Tagging(settings.tag, self.tiers, self.warnings).read)
        self._recent_uses = recent_uses
        self._holder = Holder(self.store)
        self._swept = False

    def lookup(self, action: Action, *, download: bool = True) -> Hit | Miss:
        """Emits nothing. Without `download`, a remote entry's files stay where they are."""
        return self.tiers.find(action, download=download)

    def peek(self, action: Action, want: Want) -> Hit | None:
        """A hit as `claim` finds it, but a miss is no event."""
        started = time.monotonic()
        if isinstance(found := self._find(action, want, None), Miss):
            return None
        with self._using(action, found, started):
            return found

    @contextmanager
    def claim(
        self, action: Action, on_miss: str = "build", want: Want = bool
    ) -> Iterator[Hit | Claim]:
        """Yields a hit, or else a claim. A thread may claim an action again inside its own claim.

        A miss raises CacheMiss if `on_miss` is `error`, and ToolchainError if a tool is missing.
        """
        started = time.monotonic()
        with ExitStack() as held:
            found = self._find(action, want, partial(self._wait, action, on_miss, held))
            if isinstance(found, Miss):
                reason = self._missed(action, found, on_miss, started)
                with building.until_end(action.request) if action.counted else nullcontext():
                    yield Claim(self, action, found, reason)
                return
        with self._using(action, found, started):
            yield found

    def _search(self, action: Action, want: Want, wait: Callable[[], None] | None) -> Hit | Miss:
        """With `wait`, a miss on this machine calls it, and then looks everywhere."""
        if action.untracked:
            return unstorable(action.untracked)
        if wait:
            if isinstance(found := _first_wanted(self.tiers.find_locally, action, want), Hit):
                return found
            wait()
        return _first_wanted(self.lookup, action, want)

    def _wait(self, action: Action, on_miss: str, held: ExitStack) -> None:
        # The remote is asked under the lock too, so that ranks share one download.
        if (on_miss != "error" and not action.missing_tool) or self.tiers.remote(action):
            with journal.phase("waiting", action.label.backend, action.label.name):
                held.enter_context(self.lock(action))

    @contextmanager
    def _using(self, action: Action, hit: Hit, started: float) -> Iterator[None]:
        if hit.store is self.store:  # Layers are never written.
            self.store.touch(self.store.record_path(hit.record))
        if self.tiers.was_prefetched(hit):
            hit.origin = "remote"
        yield
        seconds, saved = time.monotonic() - started, hit.record.seconds
        self._emit("hit", action, hit, cause=hit.origin, seconds=seconds, saved=saved)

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
            return self.use_built(action, outputs, hit, use)

    def put(self, action: Action, outputs: Outputs, seconds: float, reason: str = "") -> Hit:
        """Store a build's outputs. If the root cannot take them, the hit's `problem` says why."""
        hit, ended = None, time.time()
        try:
            hit = self._keep(action, outputs, seconds)
            return hit
        finally:
            self.built(action, seconds, hit, reason=reason, ended=ended)

    def use_built(self, action: Action, outputs: Outputs, hit: Hit, use: Callable[[Hit], T]) -> T:
        """What `use` makes of the hit that `put` gave; or of a copy, if that is evicted already."""
        with suppress(Damaged):
            return use(hit)
        why = "it was removed as soon as it was stored"
        return use(self._put_aside(action, outputs, hit.record.seconds, why))

    def built(self, action: Action, seconds: float, hit: Hit | None = None, **more: Any) -> None:
        """Tell of a build that has ended. `put` does so itself."""
        building.end(action.request)
        self._emit("build", action, hit, seconds=seconds, **more)

    def left_uncompiled(self, action: Action) -> None:
        """Tell that no build follows a miss."""
        building.end(action.request)
        self._emit("eager", action)

    def remember_untracked(self, action: Action, why: str | None) -> None:
        """So that its next miss can say why it was not stored."""
        if self.notes.read("untracked", action.request) != why:
            self.notes.write("untracked", action.request, why)

    def _store(self, action: Action, outputs: Outputs, seconds: float) -> Hit:
        from kernelcache.store import eviction

        self.remember_untracked(action, untracked := action.untracked or outputs.inputs.untracked)
        if why := untracked or self.tiers.distrust(self.store):
            return self._put_aside(action, outputs, seconds, why)
        try:
            self.flush()
            hit = store_outputs(self.store, action, outputs, seconds, self.settings.max_size)
            hit.record = replace(hit.record, warmed=self.settings.on_miss != "error")
            eviction.commit(self.store, hit.record, self.settings.max_size)
        except StoreError as error:
            return self._put_aside(action, outputs, seconds, str(error))
        except OSError as error:
            return self._put_aside(action, outputs, seconds, self.store.unwritable(error))
        self.stamps.save()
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

    def paths(self, hit: Hit, *, held: bool) -> dict[str, Path]:
        """A usable hit's files. `held` ones outlast an eviction. Raises Damaged."""
        hit = self.usable(hit)
        # Nothing of ours evicts from a layer or from the temporary store.
        path = self._holder.hold if held and hit.store is self.store else hit.store.path_for_loading
        return {name: path(blob) for name, blob in hit.record.files.items()}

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
        return self._explainer.reason(action, self._unstorable(action) or miss, limit)

    def _unstorable(self, action: Action) -> Miss | None:
        why = action.untracked or self.notes.read("untracked", action.request)
        return unstorable(why) if why else None

    @cached_property
    def _explainer(self) -> "Explainer":
        from kernelcache.cache.explanations import Explainer

        return Explainer(self.tiers)

    @cached_property
    def _excuses(self) -> "Excuses":
        from kernelcache.cache.excuses import Excuses

        return Excuses(self.settings, self.tiers, self.warnings)

    def _missed(self, action: Action, miss: Miss, on_miss: str, started: float) -> str:
        """Returns the reason. Raises if `on_miss` forbids a build, or a tool for it is absent."""
        miss = self._unstorable(action) or miss
        label, tool, (cause, reason) = action.label, action.missing_tool, miss
        logged = log.isEnabledFor(events.level_of("miss", action.kind, on_miss))
        reported = action.kind in ("kernel", "support") and journal.paths()
        if on_miss == "error" or tool or logged or reported:  # The full reason takes time.
            reason = self._explainer.reason(action, miss, _RECORDS_COMPARED)
        self._emit("miss", action, cause=cause, reason=reason, seconds=time.monotonic() - started)
        message = f"{label.name} ({label.target}) is not cached: {reason}"
        if on_miss == "error" and (tool or not self._excuses.cover(action, miss, reason)):
            raise CacheMiss(f"{message}; warm the cache first, or set on_miss to build")
        if tool:
            raise ToolchainError(f"{tool}\n{message}") from tool
        return reason

    def emit(self, event: Event) -> None:
        for read in self.readers:
            read(event)

    def emit_late(self, event: Event) -> None:
        """For what shows only after a command's end, when `on_miss=error` can only warn."""
        self.emit(event)
        if event.what == "miss" and self.settings.on_miss == "error":
            events.write_to_log("warn", event)

    def _emit(self, what: str, action: Action, hit: Hit | None = None, **fields: Any) -> None:
        label, entry = action.label, (hit.record.request, hit.record.key) if hit else None
        fields |= {"target": label.target, "kind": action.kind, "entry": entry}
        self.emit(Event(what, label.backend, label.name, **fields))

    def flush(self) -> None:
        """Tell the store of recent uses, so that it does not evict what is in steady use."""
        for path, when_ns in self._recent_uses():
            self.store.touch(path, when_ns)
        self._counters.flush()

    @contextmanager
    def whole_root(self) -> Iterator[Store]:
        """The root, for work on all of its entries. Turns an OSError into a StoreError."""
        self.flush()
        store = self.tiers.root_for_upkeep()
        try:
            yield store
        except OSError as error:
            raise StoreError(f"cannot work on {store.root}: {error}") from error

    def _build_folder(self, cleanup: ExitStack) -> Path:
        from kernelcache.base.scratch import Scratch, sweep_abandoned

        if not self._swept:
            self._swept = True
            sweep_abandoned()
        return cleanup.enter_context(Scratch()).path

    def _put_aside(self, action: Action, outputs: Outputs, seconds: float, why: str) -> Hit:
        """Keep a build's files outside the root, until exit."""
        # A step's files are needed only while its build folder lasts, and can be huge.
        beside = outputs.library.path.with_name("kc.unstored")
        store = Store(beside) if action.label.kind == "step" else self.tiers.temporary
        try:
            hit = store_outputs(store, action, outputs, seconds)
        except OSError as error:
            raise StoreError(f"cannot keep {action.label.name}: {error}; set TMPDIR") from error
        hit.problem = why
        return hit


def _first_wanted(find: Callable[[Action], Hit | Miss], action: Action, want: Want) -> Hit | Miss:
    while isinstance(found := find(action), Hit) and not want(found):
        action.passed_over.add(found.record.key)
    return found
