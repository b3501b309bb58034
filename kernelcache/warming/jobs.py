"""The kernels to warm, and building them for other targets than their own."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from kernelcache.adapters import platforms, targets
from kernelcache.adapters.interface import MemoryPlan, Plan
from kernelcache.base.stamps import Watch
from kernelcache.errors import SpecError
from kernelcache.manager import KernelCache
from kernelcache.spec import KernelSpec

log = logging.getLogger("kernelcache")


@dataclass(frozen=True)
class Job:
    spec: KernelSpec
    where: str = ""
    """The file and entry that asked for it, for errors."""
    variant: str = ""
    """What tells it from others of its name, such as `BLOCK=64`."""
    problem: str | None = None
    """Why it cannot be built. This fails the one kernel, and not its whole file."""

    @property
    def label(self) -> str:
        spec = self.spec
        name = spec.name or ", ".join(spec.functions) or getattr(spec.sources[0], "name", "kernel")
        return f"{name} [{self.variant}]" if self.variant else name

    def plan(self, cache: KernelCache) -> Plan | MemoryPlan:
        try:
            if self.problem:
                raise SpecError(self.problem)
            return cache.planner.plan(self.spec, Watch())
        except SpecError as error:
            raise SpecError(f"{self.where}: {error}" if self.where else str(error)) from None


def retargeted(jobs: Iterable[Job], wanted: Sequence[str]) -> list[Job]:
    """Build each kernel for those of `wanted` that are of its kind, if any. Drops duplicates."""
    by_kind: dict[str, list[str]] = {}
    for text in wanted:
        by_kind.setdefault(targets.parse(text).kind, []).append(text)
    found: dict[KernelSpec, Job] = {}
    unused = set(by_kind)
    for job in jobs:
        kind = _kind(job.spec) if by_kind else ""
        unused.discard(kind)
        for spec in [job.spec.replace(target=t) for t in by_kind.get(kind, ())] or [job.spec]:
            found.setdefault(spec, replace(job, spec=spec))
    for kind in sorted(unused):
        text = by_kind[kind][0]
        # Going on after a typo would build for the old GPU, and report success.
        if not platforms.find(kind).backends:
            raise SpecError(
                f"no kernel is for the target {text!r}; write it like {targets.examples()}"
            )
        log.warning("target %s changes nothing: no kernel is for %s", text, kind)
    return list(found.values())


def parse_shard(text: str) -> tuple[int, int]:
    index, _, count = (part.strip() for part in text.partition("/"))
    if not (index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count)):
        raise ValueError(f"{text!r} is not a shard; write I/N with I from 1 to N, such as 2/4")
    return int(index), int(count)


def _kind(spec: KernelSpec) -> str:
    if spec.target:
        return targets.parse(spec.target.partition(":")[0]).kind
    return targets.kind_by_suffix(spec)
