"""Private build folders.

They are in the system's temporary folder, so that a full, read-only or cleared store cannot break
a build.
"""

import atexit
import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from kernelcache.errors import StoreError

_PREFIX = "kernelcache-build-"
# Well past the default compile timeout, so only a killed process's folder is this old and in need.
_ABANDONED_SECONDS = 2 * 86400
# `#include "../x.h"` in generated text is tried against the build folder first. At this depth it
# stays inside our private folder, rather than reaching one that anyone can write to.
_DEPTH = 4


class Scratch:
    """An empty folder, removed when the `with` block ends unless `keep` was called."""

    def __init__(self) -> None:
        try:
            self._top = os.path.realpath(tempfile.mkdtemp(prefix=_PREFIX))
            self.path = Path(self._top, *"_" * _DEPTH)
            self.path.mkdir(parents=True)
        except OSError as error:
            raise StoreError(f"cannot make a build folder: {error}; set TMPDIR") from error
        self._owner = os.getpid()
        self._kept = False

    def keep(self) -> None:
        """Leave the folder until the process ends, because something was loaded from it."""
        self._kept = True
        atexit.register(self._remove)

    def __enter__(self) -> "Scratch":
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._kept:
            self._remove()

    def _remove(self) -> None:
        if os.getpid() == self._owner:
            shutil.rmtree(self._top, ignore_errors=True)


def sweep_abandoned() -> None:
    """Remove the build folders that this user's killed processes left behind."""
    with suppress(OSError), os.scandir(tempfile.gettempdir()) as listing:
        for child in listing:
            if child.name.startswith(_PREFIX) and child.is_dir(follow_symlinks=False):
                status = child.stat(follow_symlinks=False)
                age = time.time() - status.st_mtime
                if status.st_uid == os.geteuid() and age > _ABANDONED_SECONDS:
                    shutil.rmtree(child.path, ignore_errors=True)
