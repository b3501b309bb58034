"""Holding a Python back from the CUDA driver until `run` has restored the driver's cache.

Like `import_hook.py`, this file is loaded by its path in any Python. The way to the driver leads
through an extension module, ctypes or another program, so each of those waits. Importing one of
`_SLOW_IMPORTS` compiles nothing, so the restore may go on beside it.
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


def install(lock: str, hook: "Any") -> None:
    """The restore holds the file `lock`. `hook` is the `Watcher` of `import_hook.py`."""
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
