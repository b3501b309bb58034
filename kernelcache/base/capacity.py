"""How many compilers may run at once, by `MAX_JOBS`, the usable cores and the free memory."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kernelcache.base.host import usable_cores

GIB = 1024**3

# Version 2 of cgroups, then version 1: the limit, the use, and the part of it that can be freed.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file "),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file "),
)


def cores() -> int:
    """A container sees all of its host's cores, but may use only its quota."""
    try:
        from loky import cpu_count
    except RuntimeError:  # It cannot be imported once the main thread has ended.
        return usable_cores()
    return int(cpu_count())


def free_memory(system: Path = Path("/")) -> int:
    try:
        free = _field(system / "proc/meminfo", "MemAvailable:") * 1024
    except (OSError, ValueError):
        # macOS keeps nearly all memory in use, and gives it up on demand.
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    for group in _control_groups(system):
        for *names, inactive in _MEMORY_FILES:
            with suppress(OSError, ValueError):
                limit, used = (int((group / name).read_text()) for name in names)
                free = min(free, limit - used + _field(group / "memory.stat", inactive))
    return free


def _field(path: Path, start: str) -> int:
    lines = (line for line in path.read_text().splitlines() if line.startswith(start))
    return int(next(lines, "- -").split()[1])


def _control_groups(system: Path) -> Iterator[Path]:
    """This process's memory cgroups and those above them, any of which can set a limit."""
    with suppress(OSError, ValueError):
        for line in (system / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                top, own = system / "sys/fs/cgroup" / controllers, Path(name.lstrip("/"))
                yield from (top / folder for folder in (own, *own.parents))


class Capacity:
    """Limits how many compilers run at once. One may always run.

    The limit is `jobs` or else `MAX_JOBS`. With neither, the cores and the free memory set it.
    """

    def __init__(self, jobs: int | None = None, free: Callable[[], int] = free_memory) -> None:
        self._jobs = jobs
        self._free = free
        self.reset()

    def reset(self) -> None:
        self._budget = 0
        self._running: list[int] = []
        self._changed = threading.Condition()

    def width(self) -> int:
        return self._stated() or cores()

    def has_room(self, count: int, memory: int) -> bool:
        """Whether `count` more compilers, of `memory` bytes each, could start now."""
        with self._changed:
            running = list(self._running)
        fits = bool(self._stated()) or sum(running) + count * memory <= self._free()
        return fits and len(running) + count <= self.width()

    @contextmanager
    def slot(self, memory: int) -> Iterator[None]:
        """Wait until a compiler that may take `memory` bytes fits beside those that run."""
        with self._changed:
            self._changed.wait_for(lambda: self._admits(memory))
            self._running.append(memory)
        try:
            yield
        finally:
            with self._changed:
                self._running.remove(memory)
                self._changed.notify_all()

    def _stated(self) -> int:
        variable = os.environ.get("MAX_JOBS", "").strip()
        return self._jobs or (int(variable) if variable.isdecimal() else 0)

    def _admits(self, memory: int) -> bool:
        if not self._running:
            self._budget = 0
            return True
        if self._stated() or len(self._running) >= cores():
            return len(self._running) < self.width()
        # Compilers that have just begun do not show in the free memory yet; hence the budget too.
        free = self._free()
        self._budget = self._budget or free
        return sum(self._running) + memory <= self._budget and memory <= free


process_capacity = Capacity()
"""Shared by all caches of a process, since they share its cores and memory."""

os.register_at_fork(after_in_child=process_capacity.reset)
