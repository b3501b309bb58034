"""The misses that an upgrade alone causes, and that `explain --tag` cannot foresee.

An older release left some compiles to their frameworks, so a cache that it warmed lacks them. It
also left parts out of some keys, and only today's request shows which. Such a miss does not stop a
program that runs with `on_miss=error`, until this release has warmed the cache for that work.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

from kernelcache.migrations.weak_keys import weakness
from kernelcache.store.records import Record

_ADDED_SINCE_0_1 = {
    *("cupy", "flashinfer", "inductor", "jax", "launcher", "triton tuning"),
    *("cute", "flashinfer tuning", "numba", "sglang", "vllm", "warp"),
}
FRAMEWORKS = {"triton", *(work.partition(" ")[0] for work in _ADDED_SINCE_0_1)}
"""The only backends that have such misses."""


class Request(Protocol):
    """What is read of an `Action`."""

    @property
    def parts(self) -> Mapping[str, str]: ...
    @property
    def toolchain(self) -> Mapping[str, str]: ...
    @property
    def abi(self) -> Mapping[str, str]: ...
    @property
    def untracked(self) -> str | None: ...
    @property
    def obstacle(self) -> Callable[[Record], str | None]: ...


def is_gap(backend: str, name: str, request: Request, records: Iterable[Record]) -> bool:
    """Whether the older release that stored some of `records` would have let this request pass."""
    kernels = [r for r in records if r.kind == "kernel" and "snapshot" not in r.parts]
    if all(record.warmed is not None for record in kernels):
        return False
    work = _work(backend, name)
    alike = [record for record in kernels if _work(record.backend, record.name) == work]
    old = [record for record in alike if record.warmed is None and not weakness(record)]
    if backend == "launcher":  # Its older entries are of the commands that named it, not of all.
        old = [record for record in old if record.name == name]
    if request.untracked:  # Warming cannot help, and an older release may have let it pass.
        return True
    if any(record.warmed for record in alike):
        return False
    if not old:
        return work in _ADDED_SINCE_0_1
    return any(_asks_more(request, record) for record in old)


def _work(backend: str, name: str) -> str:
    is_tuning = name.endswith(".autotune") or " tuning(" in name
    return f"{backend} tuning" if is_tuning else backend


def _asks_more(request: Request, record: Record) -> bool:
    """Whether it has parts or tools that the record lacks, or a migration turns the record down."""
    if record.parts != request.parts:
        return record.parts.keys() < request.parts.keys()
    # torch.compile's entries have a digest of the toolchain, which cannot show what was added.
    digest = record.abi.get("compiler")
    return bool(
        record.toolchain.items() < request.toolchain.items()
        or (digest and digest != request.abi.get("compiler"))
        or request.obstacle(record)
    )
