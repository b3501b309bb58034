"""What `run --verify` found: one verdict for each stored entry that would have hit."""

from collections import Counter
from collections.abc import Sequence

from kernelcache.cache.comparison import DIFFERS, RESULTS, SAME, UNCOMPARED
from kernelcache.cache.events import Event
from kernelcache.cache.verifier import DUE

_SHOWN = 20


class Verdicts:
    def __init__(self, events: Sequence[Event]) -> None:
        told = [((e.entry[0], e.entry[1]), e) for e in events if e.what == "verify" and e.entry]
        self._rebuilt = {request for (request, _), event in told if event.cause != DUE}
        self._is_whole = not any((e.what, e.framework) == ("outside", "unknown") for e in events)
        worst = {
            entry: event
            for entry, event in sorted(told, key=lambda row: (DUE, *RESULTS).index(row[1].cause))
            if event.cause != DUE or entry[0] not in self._rebuilt
        }
        self.rows = [
            {
                "framework": event.framework,
                "name": event.name,
                "key": key,
                "result": UNCOMPARED if event.cause == DUE else event.cause,
                "file": event.target,
                "reason": event.reason or "it was not built again" * (event.cause == DUE),
            }
            for (_, key), event in worst.items()
        ]

    def failure(self) -> str | None:
        if any(row["result"] == DIFFERS for row in self.rows):
            return "the cache would give other code than a compile does"
        if not self._is_whole:
            return "verdicts were lost, since TMPDIR was full or was cleaned"
        if not self._rebuilt:
            why = "could be built again" if self.rows else "would hit; warm the cache first"
            return f"nothing was verified, since no entry {why}"
        return None

    def lines(self) -> list[str]:
        count = Counter(row["result"] for row in self.rows)
        totals = f"{count[SAME]} same, {count[DIFFERS]} different, {count[UNCOMPARED]} not compared"
        lines = [f"kernelcache: --verify: {totals}"]
        for result, label in ((UNCOMPARED, "not compared"), (DIFFERS, "differs")):
            rows = [row for row in self.rows if row["result"] == result]
            for row in rows[:_SHOWN]:
                entry = f"{row['name']} [{row['key'][:12]}]".removesuffix(" []")
                words = (label, row["framework"], entry, row["file"], row["reason"])
                lines.append("  " + ": ".join(filter(None, words)))
            if len(rows) > _SHOWN:
                lines.append(f"  {len(rows) - _SHOWN} more, which --report FILE lists")
        failure = self.failure()
        return [*lines, f"kernelcache: error: {failure}"] if failure else lines
