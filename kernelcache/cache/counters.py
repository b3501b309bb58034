"""Counts of hits and misses: of one cache object, and of all processes that share a root."""

import re
from collections import Counter
from dataclasses import dataclass

from kernelcache.base.forks import KeyedLocks
from kernelcache.cache.events import Event
from kernelcache.store.notes import LocalNotes


@dataclass
class Stats:
    """The counts of one cache object."""

    memory_hits: int = 0
    disk_hits: int = 0
    remote_hits: int = 0
    builds: int = 0


class BuildTime:
    """The time in which one process had a build running. A graph's build holds its kernels'."""

    def __init__(self) -> None:
        self._spans: list[tuple[float, float]] = []
        """In order, and apart from each other."""
        self._adding = KeyedLocks()

    def add(self, build: Event) -> float:
        """The build's seconds that have not been counted yet."""
        start, end, counted = build.ended - build.seconds, build.ended, 0.0
        with self._adding.hold(None):
            later = []
            while self._spans and self._spans[-1][1] > start:
                if (span := self._spans.pop())[0] > end:
                    later.append(span)
                else:
                    start, end = min(start, span[0]), max(end, span[1])
                    counted += span[1] - span[0]
            self._spans += [(start, end), *reversed(later)]
        return max(end - start - counted, 0)


class Counters:
    """Counts kernels in `stats` and in the root.

    A memory hit is too quick for an event. The manager adds it to `stats`, and it is written to the
    root with the next event.
    """

    def __init__(self, notes: LocalNotes) -> None:
        self.stats = Stats()
        self._notes = notes
        self._build_time = BuildTime()
        self._memory_hits_written = 0
        self._uses_disk = False

    def read(self, event: Event) -> None:
        if event.what == "remote_error":
            self._write({"remote_errors": 1})
        if (event.what, event.kind) == ("build", "support"):
            self._write({"support_builds": 1, "built_ms": self._built_ms(event)})
        if event.kind != "kernel":
            return
        if event.what == "hit":
            self.stats.remote_hits += event.cause == "remote"
            self.stats.disk_hits += event.cause == "disk"
            self._write({f"{event.cause}_hits": 1, "saved_ms": round(event.saved * 1000)})
        elif event.what == "miss":
            by_framework = f"missed.{event.cause}.{label_of(event.framework)}"
            self._write({f"miss.{event.cause}": 1, by_framework: 1})
        elif event.what == "eager":
            self._write({"eager": 1})
        elif event.what == "build":
            self.stats.builds += 1
            if event.cause != "memory":  # A backend that stores nothing leaves the root alone.
                self._write({"builds": 1, "built_ms": self._built_ms(event)})

    def flush(self) -> None:
        if self._uses_disk and self.stats.memory_hits > self._memory_hits_written:
            self._write({})

    def _built_ms(self, build: Event) -> int:
        return round(self._build_time.add(build) * 1000)

    def _write(self, events: dict[str, int]) -> None:
        self._uses_disk = True
        if (unwritten := self.stats.memory_hits - self._memory_hits_written) > 0:
            self._memory_hits_written += unwritten
            events["memory_hits"] = unwritten
        self._notes.count(events)


def label_of(framework: str) -> str:
    return re.sub("[^a-z0-9]", "_", framework.lower())


def summarize(totals: Counter[str]) -> dict[str, object]:
    """The shared totals, as `kernelcache stats --json` shows them.

    A miss that was counted without its framework, as in release 0.2, has the framework `unknown`.
    """
    misses = {
        n.removeprefix("miss."): c for n, c in sorted(totals.items()) if n.startswith("miss.")
    }
    by_framework: dict[str, dict[str, int]] = {}
    for cause, count in misses.items():
        start = f"missed.{cause}."
        named = {n.removeprefix(start): c for n, c in totals.items() if n.startswith(start)}
        unnamed = Counter(unknown=count - sum(named.values()))
        for framework, share in (Counter(named) + unnamed).items():
            by_framework.setdefault(framework, {})[cause] = share
    counts = ("memory_hits", "disk_hits", "remote_hits", "builds", "support_builds", "eager")
    return {
        **{name: totals[name] for name in counts},
        "misses": sum(misses.values()),
        "misses_by_reason": misses,
        "misses_by_framework": dict(sorted(by_framework.items())),
        "remote_errors": totals["remote_errors"],
        "build_seconds": totals["built_ms"] / 1000,
        "saved_seconds": totals["saved_ms"] / 1000,
    }
