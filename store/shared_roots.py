"""Using a root that others can write to, such as a Kubernetes emptyDir of mode 0777.

Each user keeps a store of their own in `ROOT/user-UID`. Unless the root is sticky, anyone could
swap that folder for another after it was checked. So it is opened once, and from then on reached
through the open descriptor, which Linux shows under /proc.
"""

import functools
import os
import stat
from contextlib import suppress

from kernelcache.store.disk import Store


def is_shared(root: str) -> bool:
    try:
        status = os.stat(root)
    except OSError:
        return False
    others_write = status.st_mode & (stat.S_IWOTH | stat.S_IWGRP)
    return bool(others_write) or status.st_uid not in (0, os.geteuid())


def store_of_user(root: str, user: int, *, create: bool = False) -> Store | None:
    """None unless that user's folder exists, and only they could have written it."""
    folder = os.path.join(root, f"user-{user}")
    with suppress(OSError):
        if create:
            with suppress(FileExistsError):
                os.mkdir(folder, 0o755)
        top = os.stat(root)
        descriptor = _opened(folder, os.lstat(folder).st_ino)
        status = os.fstat(descriptor)
        if status.st_uid != user or status.st_mode & (stat.S_IWOTH | stat.S_IWGRP):
            return None
        if top.st_mode & stat.S_ISVTX and top.st_uid in (0, os.geteuid()):
            return Store(folder)
        if os.path.samestat(status, os.stat(pinned := f"/proc/self/fd/{descriptor}")):
            return Store(folder, reached_by=pinned)
    return None


@functools.cache
def _opened(folder: str, inode: int) -> int:
    """It stays open, since loaded libraries and paths that were handed out lead through it."""
    return os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
