"""Noting each file of code that a process runs or reads, to which a snapshot is bound.

Like `import_hook.py`, this file is loaded by its path in any Python, and imports no kernelcache.
A file is noted before it runs, so a signal that kills the process loses nothing.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_SOURCES = (
    ".py",
    ".pyx",
    ".c",
    ".cc",
    ".cpp",
    ".h",
    ".hpp",
    ".cu",
    ".cuh",
    ".ptx",
    ".cl",
    ".metal",
)


def watch(append: "Callable[[bytes], None]") -> None:
    """A note is the file's ctime in nanoseconds (-1 for a write), a space, its path and NUL."""
    seen = set()

    def note(event: str, arguments: "Any") -> None:
        if event == "exec":  # Of a script or a module, however it was found.
            path = getattr(arguments[0], "co_filename", None)
        elif event == "import":  # It names a file only for an extension module.
            path = arguments[1]
        elif event == "open" and str(arguments[0]).endswith(_SOURCES):
            path = arguments[0]
        else:
            return
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if path and (path, writes) not in seen:
            seen.add((path, writes))
            if writes or os.path.isfile(path):
                changed = -1 if writes else os.stat(path).st_ctime_ns
                append(b"%d %s\0" % (changed, os.fsencode(os.path.abspath(path))))

    sys.addaudithook(note)
