"""Who may use a root, where its owner's umask is not to decide."""

import os
import stat
from contextlib import suppress

from kernelcache.store import files


def close_to_others(top: str, base: str) -> None:
    """Close one folder: `top`, or `base` in a root that is another user's, as a volume is."""
    with suppress(OSError):
        folder = top if os.stat(top).st_uid == os.geteuid() else base
        if (mode := os.stat(folder).st_mode) & 0o077:
            os.chmod(folder, mode & ~0o077)


def open_to_group(top: str, base: str, work: str) -> None:
    """If the group may write to `top`, give it this user's files in `base`, and all later ones."""
    with suppress(OSError):
        root, own = os.stat(top), os.stat(base)
        ours = os.geteuid() in (0, own.st_uid)
        if root.st_mode & stat.S_IWGRP and ours and not files.is_for_group(base):
            _give_tree(base, root.st_gid, work)


def _give_tree(folder: str, group: int, work: str) -> None:
    """The folder comes last, so that the next process finishes what a killed one began."""
    with suppress(OSError), os.scandir(folder) as listing:
        for child in listing:
            if child.is_file(follow_symlinks=False):
                _give(child.path, group)
            elif child.is_dir(follow_symlinks=False) and folder != work:
                _give_tree(child.path, group, work)
    _give(folder, group)


def _give(path: str, group: int) -> None:
    with suppress(OSError):
        os.chown(path, -1, group)
        files.give_to_group(path)
