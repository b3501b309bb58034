"""Build locks. They only save duplicate work, so a lock that cannot be had is done without."""

import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from kernelcache.forking import no_fork
from kernelcache.store import files
from kernelcache.store.disk import Store
from kernelcache.store.files import Damaged

if TYPE_CHECKING:
    from filelock import BaseFileLock

log = logging.getLogger("kernelcache")

LOCK_NAME = re.compile(r"[0-9a-f]{64}\.(lock|owner)")

# A small kernel builds in 150 ms. Only longer builds are waited for through filelock, which looks
# every 50 ms, since each of its looks costs a hundred of ours.
_POLL_SECONDS = 0.01
# Long enough that ordinary builds pass in silence. Each later notice waits twice as long.
_FIRST_WARNING_SECONDS = 5.0
# Covers a small kernel's build. It is also what a killed builder's owner file costs, once.
_GIVE_WAY_SECONDS = 0.4


def give_way(store: Store, name: str) -> bool:
    """Call before `build_lock`. If another came first, allow it a short build and return True.

    Importing filelock takes a tenth of such a build, and a crowd that imports it starves the
    compiler. This excludes nobody.
    """
    owner = f"{store.locks}/{name}.owner"
    try:
        store.prepare()
        os.close(os.open(owner, os.O_WRONLY | os.O_CREAT | os.O_EXCL, files.FILE_MODE))
    except FileExistsError:
        deadline = time.monotonic() + _GIVE_WAY_SECONDS
        while os.access(owner, os.F_OK) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return True
    except OSError as error:
        log.debug("cannot announce a build in %s: %s", store.locks, error)
    return False


@contextmanager
def build_lock(store: Store, name: str, what: str) -> Iterator[bool]:
    """Wait, for as long as it takes, until no live process holds the lock `name` (a hash).

    Yields whether there was anyone to wait for.
    """
    base = f"{store.locks}/{name}"
    try:
        store.prepare()
        lock, waited = _acquire(base, what)
    except OSError as error:
        log.debug("building %s without a lock: %s", what, error)
        lock = None
    if lock is None:
        files.discard(f"{base}.owner")
        yield False
        return
    holder = os.getpid()
    try:
        with suppress(OSError):
            files.discard(f"{base}.owner")
            files.append(f"{base}.owner", f"process {holder} on {os.uname().nodename}".encode())
        yield waited
    finally:
        if os.getpid() == holder:
            # Removing the file can admit two holders, who then both look again and find the entry.
            files.discard(f"{base}.owner")
            files.discard(f"{base}.lock")
            with suppress(OSError):
                lock.release()


def _acquire(base: str, what: str) -> "tuple[BaseFileLock | None, bool]":
    with no_fork:
        import filelock

    # Marker files, filelock's fallback, would outlive a killed builder. Releases from before that
    # fallback lack the option, and raise NotImplementedError instead.
    options = {"fallback_to_soft": False} if hasattr(filelock.FileLock, "fallback_to_soft") else {}
    lock = filelock.FileLock(f"{base}.lock", thread_local=False, **options)  # type: ignore[arg-type]
    started, patience = time.monotonic(), 0.0
    while True:
        try:
            lock.acquire(timeout=patience)
        except filelock.Timeout:
            log.log(
                logging.WARNING if patience else logging.INFO,
                "waiting for %s to build %s (%.0f s so far)",
                _owner(base),
                what,
                time.monotonic() - started,
            )
            patience = patience * 2 or _FIRST_WARNING_SECONDS
        except NotImplementedError:
            return None, False
        else:
            return lock, patience > 0


def _owner(base: str) -> str:
    with suppress(OSError, Damaged):
        if owner := files.read(f"{base}.owner", 1024).decode(errors="replace"):
            return owner
    return "another process"
