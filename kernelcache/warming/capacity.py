"""How many builds this machine can take at once, by its cores and its free memory."""

import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kernelcache.host import usable_cores
from kernelcache.plan import Label

_GIB = 1024**3


def expected_memory(label: Label) -> int:
    """A generous guess at one build's peak, which torch's headers and nvcc's passes raise."""
    if label.backend == "torch_extension":
        return 3 * _GIB
    return 2 * _GIB if label.target.startswith("cuda") else _GIB // 2


def cores(system: Path = Path("/")) -> int:
    """A container sees all of its host's cores, but may use only its quota."""
    count = usable_cores()
    for group in _control_groups(system):
        with suppress(OSError, ValueError):  # Absent, or "max".
            quota, period = map(int, (group / "cpu.max").read_text().split())
            count = min(count, math.ceil(quota / period))
    return count


def free_memory(system: Path = Path("/")) -> int:
    try:
        free = _field(system / "proc/meminfo", "MemAvailable:") * 1024
    except (
        OSError,
        ValueError,
    ):  # macOS keeps nearly all memory in use, and gives it up on demand.
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    for group in _control_groups(system):
        with suppress(OSError, ValueError):
            limit, used = (int((group / f"memory.{n}").read_text()) for n in ("max", "current"))
            free = min(free, limit - used + _field(group / "memory.stat", "inactive_file "))
    return free


def _field(path: Path, start: str) -> int:
    lines = (line for line in path.read_text().splitlines() if line.startswith(start))
    return int(next(lines, "- -").split()[1])


def _control_groups(system: Path) -> list[Path]:
    """This process's cgroup (version 2) and those above it, any of which can set a limit."""
    try:
        lines = (system / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    own = Path(next((line[3:].lstrip("/") for line in lines if line.startswith("0::")), ""))
    return [system / "sys/fs/cgroup" / folder for folder in (own, *own.parents)]


class Capacity:
    """One build may always run. A number of `jobs` is taken at its word, whatever the memory."""

    def __init__(self, jobs: int | None, free: Callable[[], int] = free_memory) -> None:
        self.width = jobs or cores()
        self._free = None if jobs else free
        self._budget = 0
        self._running: list[int] = []
        self._changed = threading.Condition()

    @contextmanager
    def slot(self, memory: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._admits(memory))
            self._running.append(memory)
        try:
            yield
        finally:
            with self._changed:
                self._running.remove(memory)
                self._changed.notify_all()

    def _admits(self, memory: int) -> bool:
        if self._free is None or len(self._running) >= self.width:
            return len(self._running) < self.width
        if not self._running:
            self._budget = self._free()
            return True
        # Builds that have just begun do not show in the free memory yet; hence the budget too.
        return sum(self._running) + memory <= self._budget and memory <= self._free()
