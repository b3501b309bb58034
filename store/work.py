"""Giving a framework a folder to work in. `work_folders` has their layout and their removal."""

import atexit
import errno
import itertools
import sys
from contextlib import suppress
from pathlib import Path

from kernelcache.store import eviction, files
from kernelcache.store.disk import Store
from kernelcache.store.work_folders import WorkFolder, folders, stem_for

_held: set[str] = set()


def open_folder(store: Store, name: str, max_size: int = sys.maxsize) -> Path:
    """This user's working folder of that name, which stays until this process and its forks end.

    Processes that ask for one name share a folder, until `clear` gives later ones an empty one.
    It is measured now and at exit, and the store is then kept within `max_size`. Raises OSError.
    """
    if store.top != store.root:
        # A path through /proc dies with this process, and frameworks write paths into their files.
        raise OSError(errno.EPERM, "other users could redirect a path into it", store.root)
    store.prepare()
    files.make_folders(store.work)
    stem = stem_for(name)
    existing = [each for each in folders(store) if each.name.startswith(stem)]
    if ours := [each for each in existing if each.path in _held and each.is_usable()]:
        return Path(ours[0].path)
    for folder in existing:  # Its last user may have been killed before it could measure.
        _account(store, folder, max_size)
    fresh = (WorkFolder(store, f"{stem}{number}") for number in itertools.count())
    folder = next(each for each in itertools.chain(existing, fresh) if each.hold())
    _held.add(folder.path)
    atexit.register(_account, store, folder, max_size)
    return Path(folder.path)


def _account(store: Store, folder: WorkFolder, max_size: int) -> None:
    with suppress(OSError):
        if grown := folder.growth():
            eviction.account(store, grown, max_size)
