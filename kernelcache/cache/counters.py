"""Counts of hits and misses: of one cache object, and of all processes that share a root."""

from collections import Counter
from dataclasses import dataclass

from kernelcache.cache.events import Event
from kernelcache.store.notes import LocalNotes


@dataclass
class Stats:
    memory_hits: int = 0
    disk_hits: int = 0
    remote_hits: int = 0
    builds: int = 0


class Counters:
    """Counts kernels in `stats` and in the root.

    A memory hit is too quick for an event. The manager adds it to `stats`, and it is written to the
    root with the next event.
    """

    def __init__(self, notes: LocalNotes) -> None:
        self.stats = Stats()
        self._notes = notes
        self._memory_hits_written = 0
        self._uses_disk = False

    def read(self, event: Event) -> None:
        if event.what == "remote_error":
            self._write({"remote_errors": 1})
        if event.kind != "kernel":
            return
        if event.what == "hit":
            self.stats.remote_hits += event.cause == "remote"
            self.stats.disk_hits += event.cause == "disk"
            self._write({f"{event.cause}_hits": 1, "saved_ms": round(event.saved * 1000)})
        elif event.what == "miss":
            self._write({f"miss.{event.cause}": 1})
        elif event.what == "build":
            self.stats.builds += 1
            if event.cause != "memory":  # A backend that stores nothing leaves the root alone.
                self._write({"builds": 1, "built_ms": round(event.seconds * 1000)})

    def flush(self) -> None:
        if self._uses_disk and self.stats.memory_hits > self._memory_hits_written:
            self._write({})

    def _write(self, events: dict[str, int]) -> None:
        self._uses_disk = True
        if (unwritten := self.stats.memory_hits - self._memory_hits_written) > 0:
            self._memory_hits_written += unwritten
            events["memory_hits"] = unwritten
        self._notes.count(events)


def summarize(totals: Counter[str]) -> dict[str, object]:
    """The shared totals, as `kernelcache stats --json` shows them."""
    misses = {
        n.removeprefix("miss."): c for n, c in sorted(totals.items()) if n.startswith("miss.")
    }
    return {
        **{name: totals[name] for name in ("memory_hits", "disk_hits", "remote_hits", "builds")},
        "misses": sum(misses.values()),
        "misses_by_reason": misses,
        "remote_errors": totals["remote_errors"],
        "build_seconds": totals["built_ms"] / 1000,
        "saved_seconds": totals["saved_ms"] / 1000,
    }
