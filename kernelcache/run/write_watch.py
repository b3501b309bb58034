"""Marking each file of a kept folder from when Python opens it for writing until it is closed.

A mark that stays shows a file whose writer was killed, or failed. Like `import_hook.py`, this file
is loaded by its path in any Python, and imports no kernelcache.
"""

import gc
import io
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def watch(marks: str) -> None:
    """`marks/folders` lists the kept folders. A mark is a folder `marks/PATH`."""
    with open(os.path.join(marks, "folders"), "rb") as listing:
        folders = tuple(map(os.fsdecode, listing.read().split(b"\0")[:-1]))

    def note(event: str, arguments: "Any") -> None:
        if event != "open" or arguments[1] is None:  # os.open has no mode, and makes no object.
            return
        name, _, flags = arguments
        if not flags & (os.O_WRONLY | os.O_RDWR) or flags & os.O_APPEND:  # A log is never whole.
            return
        try:
            path = os.path.realpath(
                f"/dev/fd/{name}" if isinstance(name, int) else os.fsdecode(name)
            )
            if not path.startswith(folders):
                return
            keeps_content = os.path.exists(path) and not flags & os.O_TRUNC
            if keeps_content and (flags & os.O_EXCL or os.path.exists(marks + path)):
                return
            if (file := _being_opened()) is not None:
                os.makedirs(marks + path, exist_ok=True)
                _unmark_at_close(file, marks + path)
        except OSError:  # `run` has ended, or the current folder is gone.
            pass

    sys.addaudithook(note)


def _being_opened() -> "Any":
    """The hook is not given the object. To replace `open` instead would show in every program."""
    for generation in range(3):
        for each in reversed(gc.get_objects(generation)):
            if type(each) is io.FileIO and each.closed and not vars(each):
                return each
    return None


def _unmark_at_close(file: "Any", mark: str) -> None:
    # Bound now, since Python's exit may close the file after it has emptied the modules.
    handled, pid, remove = sys.exc_info, os.getpid, os.rmdir
    opener, no_new_error = pid(), (id(None), id(handled()[1]))

    def close() -> None:
        file.__dict__.pop("close", None)
        file.close()
        if pid() == opener and id(handled()[1]) in no_new_error:  # A fork closes only its copy.
            try:
                remove(mark)
            except OSError:
                return

    file.close = close
