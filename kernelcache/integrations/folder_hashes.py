"""A framework's own hash of its files, which a machine need work out only once."""

import os
from collections.abc import Callable

from kernelcache.base.hashes import digest
from kernelcache.base.stamps import Watch
from kernelcache.default import default_cache
from kernelcache.manager import KernelCache


def folder_hash(folder: str, compute: Callable[[], str], cache: KernelCache | None = None) -> str:
    """What `compute` returns, or has returned since the last change to any file below `folder`.

    `compute` must depend on nothing else, and each folder can have only one such function.
    """
    notes, stamps = (cache or default_cache()).builds.notes, _stamps(folder)
    if stamps and (known := notes.read("folder-hash", folder)) and known[0] == stamps:
        return str(known[1])
    result = compute()
    if stamps and stamps == _stamps(folder):
        notes.write("folder-hash", folder, [stamps, result])
    return result


def _stamps(folder: str) -> str | None:
    """None while a file is too young for its stamp to vouch for it."""
    watch = Watch()
    for parent, children, names in os.walk(folder, followlinks=True):
        children[:] = set(children) - {"__pycache__"}
        for name in names:
            watch.add(f"{parent}/{name}")
    stamps = {path: str(stamp) for path, stamp in sorted(watch.stamps.items())}
    return digest(stamps) if watch.reliable else None
