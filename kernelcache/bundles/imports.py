"""Taking a bundle or an image into a cache."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from kernelcache.bundles import archive, is_image, layers
from kernelcache.bundles.archive import Arrival
from kernelcache.bundles.compatibility import Fitter
from kernelcache.errors import StoreError
from kernelcache.manager import KernelCache
from kernelcache.remote.envelope import Refused, TrustPolicy
from kernelcache.store.files import Damaged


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


def merge_into(
    cache: KernelCache,
    source: archive.Readable,
    policy: TrustPolicy,
    name: str,
    report: Callable[[Arrival], None],
    reader: type[archive.Members] = archive.Members,
) -> None:
    builds = cache.builds
    if objection := builds.tiers.distrust(builds.store):
        raise StoreError(f"cannot import {name}: {objection}")
    builds.flush()
    try:
        archive.merge(source, builds.store, policy, cache.settings.max_size, report, reader)
    except Damaged as error:
        raise StoreError(
            f"{name} is damaged: {error}; nothing was imported, so copy or export it again"
        ) from None
    except archive.Evicted as error:
        raise StoreError(
            f"{name}: {error}; import it again, or raise max_size (KERNELCACHE_MAX_SIZE)"
        ) from None
    except (Refused, StoreError) as error:
        raise StoreError(f"nothing was imported from {name}: {error}") from None
    except OSError as error:
        raise StoreError(builds.store.unwritable(error)) from None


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
