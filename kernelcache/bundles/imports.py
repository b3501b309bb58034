"""Taking a bundle or an image into a cache."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from kernelcache.bundles import archive, is_image, layers
from kernelcache.bundles.compatibility import Fitter
from kernelcache.bundles.merging import Arrival, merge_into
from kernelcache.errors import StoreError
from kernelcache.manager import KernelCache
from kernelcache.remote.trust import TrustPolicy


class Imported(NamedTuple):
    key: str
    name: str
    target: str
    backend: str
    kind: str
    action: str
    """`added`, `present` or `skipped`."""
    fits: bool | None
    """Whether this machine would load it; None where only its own framework can tell."""
    note: str


def import_bundle(
    cache: KernelCache,
    path: str | os.PathLike[str],
    progress: Callable[[float], None] | None = None,
) -> list[Imported]:
    """`-` is standard input. Raises StoreError, having added nothing, for a bad bundle."""
    policy, fitter, rows = TrustPolicy.of(cache.settings), Fitter(cache), []

    def report(arrival: Arrival) -> None:
        record, action, note = arrival
        fits, note = (False, note) if action == "skipped" else fitter.judge(record)
        label = (record.name, record.target, record.backend, record.kind)
        rows.append(Imported(record.key, *label, action, fits, note))

    reader = layers.Members if is_image(path) else archive.Members
    with ExitStack() as cleanup:
        try:
            source, size = _open(path, cleanup)
        except (OSError, StoreError) as error:
            raise StoreError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
        merge_into(cache, _Metered(source, size, progress), policy, str(path), report, reader)
    return rows


def _open(path: str | os.PathLike[str], cleanup: ExitStack) -> tuple[archive.Readable, int]:
    if is_image(path):
        from kernelcache.bundles import images

        return cleanup.enter_context(images.pulled(str(path)))
    file = sys.stdin.buffer if path == "-" else cleanup.enter_context(open(path, "rb"))  # noqa: SIM115
    return file, os.fstat(file.fileno()).st_size


class _Metered:
    def __init__(
        self, source: archive.Readable, size: int, progress: Callable[[float], None] | None
    ) -> None:
        self._source = source
        self._progress = progress
        self._size = size
        self._done = 0

    def read(self, size: int = -1, /) -> bytes:
        data = self._source.read(size)
        self._done += len(data)
        if self._progress is not None and self._size:
            self._progress(min(self._done / self._size, 1))
        return data
