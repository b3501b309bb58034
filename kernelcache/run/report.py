"""What a command hit and compiled, summed from its events, and the file that it is written to."""

import json
import os
import stat
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import TextIO

from kernelcache.cache.events import Event
from kernelcache.errors import SpecError, StoreError

_NAMES_SHOWN = 5


@dataclass
class Tally:
    hits: int = 0
    misses: int = 0
    builds: int = 0
    support_builds: int = 0
    build_seconds: float = 0
    saved_seconds: float = 0
    compiled: list[str] = field(default_factory=list)
    """The names of what was missed or built. A build that fails or is killed shows as a miss."""

    @classmethod
    def of(cls, events: list[Event]) -> "Tally":
        count = Counter((event.kind, event.what) for event in events)
        built = [e.seconds for e in events if (e.kind, e.what) == ("kernel", "build")]
        return cls(
            hits=count["kernel", "hit"],
            misses=count["kernel", "miss"],
            builds=len(built),
            support_builds=count["support", "build"],
            build_seconds=round(sum(built), 3),
            saved_seconds=round(sum(event.saved for event in events), 3),
            compiled=sorted({event.name for event in events if event.what != "hit"}),
        )


class Report:
    def __init__(self, events: Iterable[Event]) -> None:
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

    def as_json(self) -> str:
        report = {
            "frameworks": {name: asdict(tally) for name, tally in self.frameworks.items()},
            "misses": [
                {"framework": framework, "name": name, "reason": reason}
                for framework, name, reason in self._misses
            ],
            "uncovered": [
                {"framework": framework, "what": what, "advice": advice, "count": count}
                for (framework, what, advice), count in self._outside.items()
            ],
        }
        return json.dumps(report, indent=2) + "\n"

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
    """Opened before the command starts, so a wrong path fails early and no old report stays."""

    def __init__(self, path: str) -> None:
        self._path = os.path.realpath(path)
        self._stream = self._open(path)
        self._is_plain = _is_plain(self._stream)

    def write(self, report: Report) -> None:
        try:
            # The command may have removed or replaced a plain file.
            with self._open(self._path) if self._is_plain else self._stream as file:
                file.write(report.as_json())
        except OSError as error:
            raise StoreError(f"cannot write the report {self._path}: {error.strerror}") from None

    @staticmethod
    def _open(path: str) -> TextIO:
        try:
            if os.path.isfile(path) and not (_is_ours(os.stat(path)) or _holds_report(path)):
                raise SpecError(f"{path} is not a report, so --report will not overwrite it")
            file = open(path, "a", encoding="utf-8")  # noqa: SIM115
            if _is_plain(file):
                file.truncate(0)
            return file
        except OSError as error:
            raise StoreError(f"cannot write the report {path}: {error.strerror}") from None


def _is_ours(status: os.stat_result) -> bool:
    """Whether it is standard output or error, which a shell may have sent to a log."""
    return any(os.path.samestat(status, os.fstat(stream)) for stream in (1, 2))


def _is_plain(file: TextIO) -> bool:
    return stat.S_ISREG((status := os.fstat(file.fileno())).st_mode) and not _is_ours(status)


def _holds_report(path: str) -> bool:
    """An empty file counts, since `mktemp` and a killed `run` leave one."""
    with open(path, "rb") as file, suppress(ValueError):
        if b"{" not in (start := file.read(8)):
            return not start
        fields = json.loads(start + file.read())
        return isinstance(fields, dict) and fields.keys() >= {"frameworks", "uncovered"}
    return False
