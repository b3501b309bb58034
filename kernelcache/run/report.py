"""What a command hit and compiled, summed from its events, and the file that it is written to."""

import json
import os
import shlex
import stat
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, TextIO

from kernelcache.cache.counters import BuildTime
from kernelcache.cache.events import Event
from kernelcache.errors import SpecError, StoreError
from kernelcache.run.timeline import Timeline, is_trace
from kernelcache.run.verdicts import Verdicts

_NAMES_SHOWN, _REASONS_SHOWN = 5, 20
_BYTECODE_SECONDS_WORTH_CURING = 0.5


@dataclass
class Tally:
    hits: int = 0
    misses: int = 0
    builds: int = 0
    support_builds: int = 0
    eager: int = 0
    build_seconds: float = 0
    saved_seconds: float = 0
    compiled: list[str] = field(default_factory=list)
    """The names of what was missed or built. A build that fails or is killed shows as a miss."""

    @classmethod
    def of(cls, events: list[Event]) -> "Tally":
        count = Counter((event.kind, event.what) for event in events)
        clocks: dict[int, BuildTime] = defaultdict(BuildTime)
        built = [clocks[event.process].add(event) for event in events if event.what == "build"]
        return cls(
            hits=count["kernel", "hit"],
            misses=count["kernel", "miss"],
            builds=count["kernel", "build"],
            support_builds=count["support", "build"],
            eager=count["kernel", "eager"],
            build_seconds=round(sum(built), 3),
            saved_seconds=round(sum(event.saved for event in events), 3),
            compiled=sorted({event.name for event in events if event.what != "hit"}),
        )


class Report:
    def __init__(self, events: Iterable[Event]) -> None:
        self._events = events = list(events)
        counted: dict[str, list[Event]] = defaultdict(list)
        self._outside: Counter[tuple[str, str, str]] = Counter()
        self._misses: dict[tuple[str, str, str], None] = {}
        for event in events:
            about = (event.framework, event.name, event.reason)
            if event.what == "outside":
                self._outside[about] += 1
            elif event.kind == "kernel" or (event.kind, event.what) == ("support", "build"):
                counted[event.framework].append(event)
                if event.what == "miss":
                    self._misses[about] = None
        self.frameworks = {name: Tally.of(counted[name]) for name in sorted(counted)}
        for name, tally in self.frameworks.items():
            if not tally.misses:  # Then no kernel's miss explains the builds of what kernels need.
                built = (e for e in counted[name] if e.what == "build" and e.kind == "support")
                self._misses |= {(name, e.name, e.reason): None for e in built if e.reason}

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline(self._events)

    @cached_property
    def verdicts(self) -> Verdicts:
        return Verdicts(self._events)

    def bytecode(self) -> dict[str, Any]:
        """The part of the imports in which Python compiled modules, and the cure if it matters."""
        by_folder: dict[str, float] = defaultdict(float)
        for event in self._events:
            if event.what == "bytecode":
                by_folder[event.name] += event.seconds
        total, advice = sum(by_folder.values()), None
        if total >= _BYTECODE_SECONDS_WORTH_CURING:
            folders = sorted(name for name, seconds in by_folder.items() if seconds > total / 20)
            command = shlex.join(["python", "-m", "compileall", "-qj0", *folders])
            advice = f"run `{command}` when you build the image"
        return {"seconds": round(total, 3), "advice": advice}

    def as_json(self) -> str:
        report = {
            "frameworks": {name: asdict(tally) for name, tally in self.frameworks.items()},
            "misses": [
                {"framework": framework, "name": name, "reason": reason}
                for framework, name, reason in self._misses
            ],
            "seconds": self.timeline.seconds(),
            "bytecode": self.bytecode(),
            "uncovered": [
                {"framework": framework, "what": what, "advice": advice, "count": count}
                for (framework, what, advice), count in self._outside.items()
            ],
            "verified": self.verdicts.rows,
        }
        return json.dumps(report, indent=2) + "\n"

    def reasons(self) -> list[str]:
        """A line for each of the first misses."""
        lines = [f"{framework}: {name}: {reason}" for framework, name, reason in self._misses]
        rest = len(lines) - _REASONS_SHOWN
        return lines[:_REASONS_SHOWN] + [f"{rest} more, which --report FILE lists"] * (rest > 0)

    def uncovered(self) -> list[str]:
        """A line for each compile outside the cache."""
        return [
            f"{framework}: {what}{f' ({count} times)' * (count > 1)}; {advice}"
            for (framework, what, advice), count in self._outside.items()
        ]

    def complaints(self) -> list[str]:
        """The lines that fail `--strict`."""
        lines = []
        for name, tally in self.frameworks.items():
            if tally.compiled:
                rest = len(tally.compiled) - _NAMES_SHOWN
                shown = ", ".join(tally.compiled[:_NAMES_SHOWN]) + f" and {rest} more" * (rest > 0)
                lines.append(f"{name}: {shown}; warm the cache with this command first")
                reasons = [f"  {n}: {why}" for each, n, why in self._misses if each == name]
                lines += reasons[:_NAMES_SHOWN]
        return lines + self.uncovered()


class ReportFile:
    """Opened before the command starts, so a wrong path fails early and no old report stays.

    `kind` is `report` or `trace`, as the option is named.
    """

    def __init__(self, path: str, kind: str = "report") -> None:
        self._path, self._kind = os.path.realpath(path), kind
        self._stream = self._open(path)
        self._is_plain = _is_plain(self._stream)

    def write(self, report: Report) -> None:
        try:
            # The command may have removed or replaced a plain file.
            with self._open(self._path) if self._is_plain else self._stream as file:
                file.write(
                    report.timeline.as_trace() if self._kind == "trace" else report.as_json()
                )
        except OSError as error:
            raise self._unwritable(self._path, error) from None

    def _unwritable(self, path: str, error: OSError) -> StoreError:
        return StoreError(f"cannot write the {self._kind} {path}: {error.strerror}")

    def _open(self, path: str) -> TextIO:
        kind, is_kind = self._kind, is_trace if self._kind == "trace" else _is_report
        try:
            if os.path.isfile(path) and not (_is_ours(os.stat(path)) or _holds(path, is_kind)):
                raise SpecError(f"{path} is not a {kind} that run wrote, so it is left as it is")
            file = open(path, "a", encoding="utf-8")  # noqa: SIM115
            if _is_plain(file):
                file.truncate(0)
            return file
        except OSError as error:
            raise self._unwritable(path, error) from None


def _is_ours(status: os.stat_result) -> bool:
    """Whether it is standard output or error, which a shell may have sent to a log."""
    return any(os.path.samestat(status, os.fstat(stream)) for stream in (1, 2))


def _is_plain(file: TextIO) -> bool:
    return stat.S_ISREG((status := os.fstat(file.fileno())).st_mode) and not _is_ours(status)


def _is_report(fields: dict[str, Any]) -> bool:
    return fields.keys() >= {"frameworks", "uncovered"}


def _holds(path: str, is_kind: Callable[[dict[str, Any]], bool]) -> bool:
    """An empty file counts, since `mktemp` and a killed `run` leave one."""
    with open(path, "rb") as file, suppress(ValueError):
        if b"{" not in (start := file.read(8)):
            return not start
        fields = json.loads(start + file.read())
        return isinstance(fields, dict) and is_kind(fields)
    return False
