"""Counts of hits and misses: of one cache object, and of all processes that share a root."""

from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from kernelcache.cache import journal
from kernelcache.cache.action import Action
from kernelcache.store.notes import LocalNotes


@dataclass
class Stats:
    memory_hits: int = 0
    disk_hits: int = 0
    remote_hits: int = 0
    builds: int = 0


class Counters:
    """Counts kernels in `stats`, in the root, and in the journal of a `run` that keeps one.

    Memory hits are written to the root with the next event.
    """

    def __init__(self, notes: LocalNotes) -> None:
        self.stats = Stats()
        self._notes = notes
        self._memory_hits_written = 0
        self._uses_disk = False

    def hit(self, action: Action, origin: str, build_seconds: float) -> None:
        if not action.counted or action.label.kind != "kernel":
            return
        if origin == "remote":
            self.stats.remote_hits += 1
        else:
            self.stats.disk_hits += 1
        self._write({f"{origin}_hits": 1, "saved_ms": round(build_seconds * 1000)})
        _note("hit", action, build_seconds)

    def miss(self, action: Action, category: str) -> None:
        self._write({f"miss.{category}": 1})
        _note("miss", action, 0)

    def building(self, action: Action) -> AbstractContextManager[None]:
        """Marks the compilers that this thread starts as the action's own, until `build`."""
        return journal.building(action.request) if action.counted else nullcontext()

    def build(self, action: Action, seconds: float) -> None:
        journal.built(action.request)
        if action.counted and action.label.kind == "kernel":
            self.stats.builds += 1
            self._write({"builds": 1, "built_ms": round(seconds * 1000)})
            _note("build", action, seconds)
        elif action.counted and action.label.kind == "support":
            _note("support_build", action, seconds)

    def build_in_memory(self, action: Action) -> None:
        """For a backend that stores nothing, and so leaves the root alone."""
        self.stats.builds += 1
        _note("build", action, 0)

    def flush(self) -> None:
        if self._uses_disk and self.stats.memory_hits > self._memory_hits_written:
            self._write({})

    def _write(self, events: dict[str, int]) -> None:
        self._uses_disk = True
        if (unwritten := self.stats.memory_hits - self._memory_hits_written) > 0:
            self._memory_hits_written += unwritten
            events["memory_hits"] = unwritten
        self._notes.count(events)


def _note(event: str, action: Action, seconds: float) -> None:
    journal.note(event, framework=action.label.backend, name=action.label.name, seconds=seconds)


def summarize(totals: Counter[str]) -> dict[str, object]:
    """The shared totals, as `kernelcache stats --json` shows them."""
    misses = {
        n.removeprefix("miss."): c for n, c in sorted(totals.items()) if n.startswith("miss.")
    }
    return {
        **{name: totals[name] for name in ("memory_hits", "disk_hits", "remote_hits", "builds")},
        "misses": sum(misses.values()),
        "misses_by_reason": misses,
        "build_seconds": totals["built_ms"] / 1000,
        "saved_seconds": totals["saved_ms"] / 1000,
    }
