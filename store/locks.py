"""Build locks. They only save duplicate work, so a lock that cannot be had is done without.

`NAME.lock` is the lock, which filelock manages. `NAME.owner` tells waiters who holds it.
"""

import logging
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from kernelcache.store import files
from kernelcache.store.disk import Store
from kernelcache.store.files import Damaged

if TYPE_CHECKING:
    from filelock import BaseFileLock

log = logging.getLogger("kernelcache")

LOCK_NAME = re.compile(r"[0-9a-f]{64}\.(lock|owner)")

_POLL_SECONDS = 0.03
# Ordinary builds pass before the first warning. Each later warning waits twice as long.
_FIRST_NOTICE_SECONDS, _FIRST_WARNING_SECONDS = 0.1, 5.0

_this_thread = threading.local()
"""Has an attribute for each lock that this thread holds, whichever cache object took it."""


@contextmanager
def build_lock(store: Store, name: str, what: str) -> Iterator[None]:
    """Wait, for as long as it takes, until no other thread or process holds the lock `name`."""
    base, held, holder = f"{store.locks}/{name}", vars(_this_thread), os.getpid()
    if (lock := None if base in held else _acquire(store, base, what)) is None:
        yield
        return
    try:
        held[base] = True
        with suppress(OSError):
            files.discard(f"{base}.owner")
            files.append(f"{base}.owner", f"process {holder} on {os.uname().nodename}".encode())
        yield
    finally:
        del held[base]
        if os.getpid() == holder:
            # Removing the file can admit two holders, who then both look again and find the entry.
            files.discard(f"{base}.owner")
            files.discard(f"{base}.lock")
            with suppress(OSError):
                lock.release()


def is_held(store: Store, name: str) -> bool:
    return files.is_locked(f"{store.locks}/{name}.lock")


def _acquire(store: Store, base: str, what: str) -> "BaseFileLock | None":
    import filelock

    # Marker files, filelock's fallback, would outlive a killed builder. Releases from before that
    # fallback lack the option, and raise NotImplementedError instead.
    options: dict[str, Any] = {}
    if hasattr(filelock.FileLock, "fallback_to_soft"):
        options["fallback_to_soft"] = False
    with suppress(OSError):
        store.prepare()
        options |= {"mode": files.FILE_MODE} if files.is_for_group(store.locks) else {}
    lock = filelock.FileLock(f"{base}.lock", thread_local=False, **options)
    started, patience = time.monotonic(), _FIRST_NOTICE_SECONDS
    while True:
        try:
            store.prepare()
            lock.acquire(timeout=patience, poll_interval=_POLL_SECONDS)
        except filelock.Timeout:
            level = logging.INFO if patience < _FIRST_WARNING_SECONDS else logging.WARNING
            message = "waiting for %s to build %s (over %.0f s so far)"
            log.log(level, message, _owner(base), what, time.monotonic() - started)
            patience = max(patience * 2, _FIRST_WARNING_SECONDS)
        except (OSError, NotImplementedError) as error:
            log.debug("building %s without a lock: %s", what, error)
            return None
        else:
            return lock


def _owner(base: str) -> str:
    with suppress(OSError, Damaged):
        if owner := files.read(f"{base}.owner", 1024).decode(errors="replace"):
            return owner
    return "another process"
