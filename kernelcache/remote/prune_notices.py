"""How a prune and a push of a tag keep from undoing each other, with no lock in the remote.

A prune puts a notice in `v1/prunes/` before it reads the tags. A push writes its tag before it
looks for notices. So either the prune sees the tag and spares its entries, or the push sees the
notice, waits, and puts back what the prune took.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from kernelcache.remote.causes import Unreachable
from kernelcache.remote.layout import Remote

log = logging.getLogger("kernelcache")

_FOLDER, _NOTICE = "v1/prunes", b"A prune is running.\n"
# A notice is renewed while its prune runs. A prune that could not renew it stops deleting, well
# before others take the notice for that of a killed prune; the margin is for their clocks.
_RENEW_SECONDS, _LAPSE_SECONDS, _DEAD_SECONDS = 10, 60, 180
_LONGEST_PAUSE_SECONDS = 3.2


@contextmanager
def announced(remote: Remote) -> Iterator[Callable[[str], None]]:
    """Yields the function with which a prune deletes an object."""
    transport, path = remote.transport, f"{_FOLDER}/{os.urandom(16).hex()}"
    ended, renewed = threading.Event(), time.time()
    transport.write(path, _NOTICE)

    def has_lapsed() -> bool:
        return time.time() - renewed > _LAPSE_SECONDS

    def renew() -> None:
        nonlocal renewed
        while not ended.wait(_RENEW_SECONDS):
            with suppress(Unreachable):
                started = time.time()
                transport.write(path, _NOTICE)
                renewed = renewed if has_lapsed() else started

    def delete(name: str) -> None:
        if has_lapsed():
            raise Unreachable("the prune was held up, and tags may have changed; run it again")
        transport.delete(name)

    (thread := threading.Thread(target=renew, daemon=True)).start()
    try:
        for name, stat in (transport.listing(_FOLDER) or {}).items():
            if stat.modified < time.time() - _DEAD_SECONDS:
                transport.delete(f"{_FOLDER}/{name}")
        yield delete
    finally:
        ended.set()
        thread.join()
        with suppress(Unreachable):
            transport.delete(path)


def wait(remote: Remote) -> None:
    """Return once the prunes that are running now have ended."""

    def running() -> set[str]:
        listed = remote.transport.listing(_FOLDER) or {}
        return {n for n, stat in listed.items() if stat.modified > time.time() - _DEAD_SECONDS}

    awaited, pause = running(), 0.1
    while awaited:
        time.sleep(pause)
        awaited &= running()
        if pause < _LONGEST_PAUSE_SECONDS and (pause := pause * 2) >= _LONGEST_PAUSE_SECONDS:
            log.warning("waiting for a prune of the remote to end")
