"""Keeping a blob's content for this process, whatever becomes of its entry.

A held blob is a hard link `tmp/OWNER.held.*`, which takes no space. The owner locks `tmp/OWNER.tmp`
for as long as it or a fork of it lives.
"""

import atexit
import fcntl
import os
import re
from contextlib import suppress
from pathlib import Path

from kernelcache.base.forks import cached_property
from kernelcache.store import files
from kernelcache.store.disk import Store
from kernelcache.store.records import Blob

_HELD = re.compile(r"[0-9a-f]{32}\.held\..+")


class Holder:
    def __init__(self, store: Store) -> None:
        self._store = store

    def hold(self, blob: Blob) -> Path:
        """Raises Damaged if it is gone. Where no link can be made, this is the blob's own path."""
        path = self._store.path_for_loading(blob)
        try:
            # A damaged blob is replaced by a new file, so the name alone would find the old one.
            name = f"{self._owner}.held.{path.stat().st_ino}.{blob.name}"
            with suppress(FileExistsError):
                os.link(path, f"{self._store.staging}/{name}")
        except OSError as error:
            if path.exists():
                return path
            raise blob.unreadable(error) from None
        return path.parents[2] / os.path.basename(self._store.staging) / name

    @cached_property
    def _owner(self) -> str:
        self._store.prepare()
        self._sweep()
        owner = os.urandom(16).hex()
        lock = os.open(f"{self._store.staging}/{owner}.tmp", os.O_RDWR | os.O_CREAT, 0o644)
        with suppress(OSError):  # Without locks, the links last until somebody sweeps.
            fcntl.flock(lock, fcntl.LOCK_EX)
        atexit.register(self._sweep)
        atexit.register(os.close, lock)
        return owner

    def _sweep(self) -> None:
        """Remove the links of the processes that have ended."""
        links: dict[str, list[str]] = {}
        with suppress(OSError):
            for link in files.children(self._store.staging, _HELD):
                links.setdefault(f"{link.path.rpartition('.held.')[0]}.tmp", []).append(link.path)
        for lock, paths in links.items():
            if not files.is_locked(lock):
                for path in [*paths, lock]:
                    files.discard(path)
