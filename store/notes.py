"""`local/`: stamps, toolchain probes and counters. Losing any of it costs time and nothing else."""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from hashlib import sha256
from typing import Any

from kernelcache.base.hashes import to_bytes
from kernelcache.store import files
from kernelcache.store.disk import Store
from kernelcache.store.files import Damaged

_MAX_NOTE_BYTES = 64 * 1024**2
# About 500 events; summing them takes under a millisecond.
_FOLD_COUNTERS_AT = 16 * 1024
_COUNT = rb"([a-z0-9_.]+)=(\d{1,18})(?=\s)"


class LocalNotes:
    """Never raises. `allowed` says whether the root may be read and written at all."""

    def __init__(self, store: Store, max_size: int, allowed: Callable[[], bool]) -> None:
        self._store = store
        self._max_size = max_size
        self._allowed = allowed
        self._counters = f"{store.local}/counters"

    def read(self, topic: str, name: str) -> Any:
        if self._allowed():
            with suppress(OSError, Damaged):
                return files.unseal(files.read(self._path(topic, name), _MAX_NOTE_BYTES))
        return None

    def write(self, topic: str, name: str, value: Any) -> None:
        from kernelcache.store import eviction

        if self._allowed():
            with suppress(OSError):
                self._store.prepare()
                data = files.seal(value)
                files.write_atomically(self._path(topic, name), [data], self._store.staging)
                eviction.account_note(self._store, len(data), self._max_size)

    def take(self, topic: str, name: str) -> bool:
        """Remove a note. Of all who try, one gets True."""
        if self._allowed():
            with suppress(OSError):
                os.unlink(self._path(topic, name))
                return True
        return False

    def count(self, events: Mapping[str, int]) -> None:
        """Add to the totals that all processes share: one appended line, and no lock."""
        if self._allowed():
            with suppress(OSError):
                if self._append(events) > _FOLD_COUNTERS_AT:
                    self._fold()

    def totals(self) -> Counter[str]:
        return _sum(self._counters)

    def reset_totals(self) -> None:
        files.discard(self._counters)

    def _append(self, events: Mapping[str, int]) -> int:
        line = " ".join([f"{name}={count}" for name, count in events.items()]) + "\n"
        return files.append(self._counters, line.encode())

    def _fold(self) -> None:
        # The rename gives the old lines to one process. A line appended during it can be lost.
        taken = f"{self._store.staging}/{os.urandom(16).hex()}.tmp"
        os.replace(self._counters, taken)
        self._append(_sum(taken))
        files.discard(taken)

    def _path(self, topic: str, name: str) -> str:
        return f"{self._store.local}/{topic}-{sha256(to_bytes(name)).hexdigest()[:32]}.json"


def _sum(path: str) -> Counter[str]:
    totals: Counter[str] = Counter()
    with suppress(OSError, Damaged):
        for name, count in re.findall(_COUNT, files.read(path, _MAX_NOTE_BYTES)):
            totals[name.decode()] += int(count)
    return totals
