"""What came of warming."""

from dataclasses import dataclass, field

from kernelcache.spec import KernelSpec

STATUSES = ("built", "cached", "failed", "memory-only")


@dataclass(frozen=True)
class Outcome:
    spec: KernelSpec = field(repr=False)
    name: str
    target: str
    backend: str
    status: str
    """One of `STATUSES`; or `missing`, where nothing was to be built."""
    key: str | None = None
    detail: str = ""
    """Why it failed or is missing."""
    origin: str | None = None
    """`built`, `disk` or `remote`."""
    uploaded: bool = False
    seconds: float = 0.0


@dataclass(frozen=True)
class Report:
    outcomes: list[Outcome]
    """In the order in which they were asked for."""

    @property
    def built(self) -> list[Outcome]:
        return self.having("built")

    @property
    def cached(self) -> list[Outcome]:
        return self.having("cached")

    @property
    def failed(self) -> list[Outcome]:
        return self.having("failed")

    @property
    def memory_only(self) -> list[Outcome]:
        return self.having("memory-only")

    @property
    def ok(self) -> bool:
        return not self.failed

    def having(self, status: str) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status == status]

    def __str__(self) -> str:
        return ", ".join(f"{len(self.having(status)):,} {status}" for status in STATUSES)
