"""What each Python does for `driver_folders.py`: wait for the restore, and tell if it moves them.

Like `import_hook.py`, this file is loaded by its path in any Python. The restore holds the file
`lock`, which lists the folders' variables. `hook` is the `Watcher` of `import_hook.py`.
"""

import fcntl
import os
import sys
from importlib.machinery import ExtensionFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FRAMEWORKS = ("torch", "jax", "cupy")
_SLOW_IMPORTS = (*_FRAMEWORKS, "numpy")


def _is_restored(lock: str, flags: int) -> bool:
    try:
        with open(lock, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | flags)
    except OSError as error:  # Or that run has ended.
        return not isinstance(error, BlockingIOError)
    return True


def wait_for_restore(lock: str, hook: "Any") -> None:
    """The way to the driver leads through an extension module, ctypes or another program.

    So each of those waits. Importing one of `_SLOW_IMPORTS` compiles nothing, and need not.
    """
    if _is_restored(lock, fcntl.LOCK_NB):
        return

    def wait(*_: object) -> None:
        _is_restored(lock, 0)

    def guard(owner: "Any", name: str, is_harmless: "Any" = lambda *_: False) -> None:
        function = getattr(owner, name)

        def guarded(*arguments: "Any", **options: "Any") -> "Any":
            specs = [getattr(sys.modules.get(each), "__spec__", None) for each in _SLOW_IMPORTS]
            if not (is_harmless(*arguments) or any(getattr(s, "_initializing", 0) for s in specs)):
                wait()
            return function(*arguments, **options)

        guarded.__wrapped__ = function  # type: ignore[attr-defined]
        guarded.__module__, guarded.__qualname__ = owner.__name__, name  # As pickle finds it.
        setattr(owner, name, guarded)

    standard = getattr(sys, "stdlib_module_names", ())
    guard(ExtensionFileLoader, "create_module", lambda loader, *_: loader.name in standard)
    for name in ("system", "execv", "execve", "posix_spawn", "posix_spawnp"):
        if hasattr(os, name):
            guard(os, name)
    hook.when_imported("ctypes", lambda ctypes: guard(ctypes, "_dlopen"))
    hook.when_imported("subprocess", lambda module: guard(module.Popen, "_execute_child"))
    # Last, so that the integrations' own imports go on beside the restore too.
    hook.kernelcache_pending += [["", framework, wait] for framework in _FRAMEWORKS]


def watch_variables(lock: str, hook: "Any") -> None:
    """Each row of `lock` is `NAME=VALUE` or `NAME!=VALUE`, and must stay true."""
    try:
        with open(lock, "rb") as file:
            expected = dict(os.fsdecode(row).split("=", 1) for row in file.read().split(b"\0")[:-1])
    except OSError:
        return

    def check(name: str, value: str) -> None:
        if expected.get(name, value) != value or expected.get(name + "!") == value:
            why = "the command changed " + name
            hook.compiles.unwatched("cuda_driver", why, "set that variable before `run`")

    def putenv(name: "Any", value: "Any", put: "Any" = os.putenv) -> None:
        put(name, value)
        check(os.fsdecode(name), os.fsdecode(value))

    os.putenv = putenv
    for name in (each.rstrip("!") for each in expected):
        check(name, os.environ.get(name, ""))
