"""Where a command's time went: its events as nested spans, summed by phase or as a trace."""

import json
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from kernelcache.cache.events import PHASES, Event

_IMPLIED = {"hit": "loading", "miss": "loading", "build": "compiling"}
_MARKS = ("miss", "eager", "outside", "remote_error")
_MADE_BY = {"creator": "kernelcache"}


class Span(NamedTuple):
    start: int
    end: int
    """Both in microseconds."""
    phase: str
    """One of `PHASES`; or `waiting`, for a build that another thread is busy with."""
    event: Event


class Timeline:
    def __init__(self, events: Sequence[Event]) -> None:
        self._events = events
        by_thread: dict[tuple[int, int], list[Span]] = defaultdict(list)
        for event in events:
            phase = event.cause if event.what == "phase" else _IMPLIED.get(event.what)
            end, length = _microseconds(event.ended), _microseconds(event.seconds)
            if phase and length > 0:
                by_thread[event.process, event.thread].append(Span(end - length, end, phase, event))
        self._threads = [_nested(spans) for spans in by_thread.values()]

    def seconds(self) -> dict[str, float]:
        """Seconds by the clock. Threads that are busy at once share each moment equally."""
        steps: list[tuple[int, str, int]] = []
        for spans in self._threads:
            for start, end, phase in _innermost(spans):
                steps += [(start, phase, 1), (end, phase, -1)] if phase in PHASES else []
        busy, totals, last = dict.fromkeys(PHASES, 0), dict.fromkeys(PHASES, 0.0), 0
        for moment, phase, step in sorted(steps):
            if threads := sum(busy.values()):
                for each in PHASES:
                    totals[each] += (moment - last) * busy[each] / threads
            busy[phase] += step
            last = moment
        return {phase: round(total / 1e6, 3) for phase, total in totals.items()}

    def as_trace(self) -> str:
        """In the Trace Event format. It begins with what tells it from another tool's trace."""
        spans = [span for spans in self._threads for span in spans]
        marks = [event for event in self._events if event.what in _MARKS]
        zero = min([s.start for s in spans] + [_microseconds(e.ended) for e in marks], default=0)
        programs = {e.process: e.target for e in self._events if e.cause == "imports" and e.target}
        rows: list[dict[str, Any]] = [
            {"ph": "M", "name": "process_name", "pid": process, "args": {"name": name}}
            for process, name in programs.items()
        ]
        for start, end, phase, event in spans:
            rows.append({"ph": "X", "ts": start - zero, "dur": end - start, **_row(phase, event)})
        for event in marks:
            moment = _microseconds(event.ended) - zero
            rows.append({"ph": "i", "s": "t", "ts": moment, **_row(event.what, event)})
        return json.dumps({"otherData": _MADE_BY, "traceEvents": rows}) + "\n"


def is_trace(fields: dict[str, Any]) -> bool:
    """Whether `as_trace` wrote this."""
    return fields.get("otherData") == _MADE_BY


def _row(kind: str, event: Event) -> dict[str, Any]:
    details = {"framework": event.framework, "reason": event.reason}
    details |= {"from": event.cause} if event.what == "hit" else {}
    return {
        "name": f"{kind} {event.name}",
        "cat": kind,
        "pid": event.process,
        "tid": event.thread,
        "args": {name: text for name, text in details.items() if text},
    }


def _nested(spans: Iterable[Span]) -> list[Span]:
    """One thread's spans, each before those inside it. One that crosses a longer one is cut."""
    edges: list[int] = []
    found = []
    for span in sorted(spans, key=lambda span: span.start - span.end):
        crossed = edges[bisect_right(edges, span.start) : bisect_left(edges, span.end)]
        start, end = max(pairwise([span.start, *crossed, span.end]), key=lambda at: at[1] - at[0])
        insort(edges, start)
        insort(edges, end)
        found.append(span._replace(start=start, end=end))
    return sorted(found, key=lambda span: (span.start, -span.end))


def _innermost(spans: Sequence[Span]) -> Iterable[tuple[int, int, str]]:
    """Each stretch of a thread's time, with the phase of the innermost span around it."""
    around: list[Span] = []
    now = 0
    for span in [*spans, None]:
        while around and (span is None or around[-1].end <= span.start):
            yield now, (now := around[-1].end), around.pop().phase
        if span:
            if around:
                yield now, span.start, around[-1].phase
            now = span.start
            around.append(span)


def _microseconds(seconds: float) -> int:
    return round(seconds * 1e6)
