"""Timing a process's imports, and Python's compiling of the modules that have no bytecode.

Like `import_hook.py`, this file is loaded by its path in any Python, and imports no kernelcache.
"""

import _thread
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# Shorter imports get no event. One inside another is told only to give the timeline some detail.
_OUTERMOST_SECONDS, _INNER_SECONDS = 0.0005, 0.05
# By hand, since importing json would delay every start.
_LINE = (
    '{"what": "%s", "framework": "python", "name": "%s", "target": "%s", "kind": "note", '
    '"cause": "%s", "seconds": %f, "ended": %f, "process": %d, "thread": %d}\n'
)


def watch(append: "Callable[[bytes], None]") -> None:
    machinery: Any = sys.modules["_frozen_importlib"]
    loader: Any = sys.modules["_frozen_importlib_external"].SourceLoader
    to_code, thread = loader.source_to_code, getattr(_thread, "get_native_id", os.getpid)
    clock, own = time.monotonic, _thread._local()  # noqa: SLF001
    compiled: dict[str, float] = {}

    def tell(what: str, name: str, cause: str, seconds: float) -> None:
        words = getattr(sys, "argv", None) or ["python"]
        program = os.path.basename(str(words[0]).replace("/__main__.py", ""))
        texts = _escaped(name), _escaped(program if program[:1] not in "-" else "python"), cause
        line = _LINE % (what, *texts, seconds, time.time(), os.getpid(), thread())
        append(line.encode("utf-8", "replace"))

    # Python holds one around each import. A wrapper of the import itself would stay on the stack,
    # where it would shift the line that a module's warnings point to.
    class Lock(machinery._ModuleLockManager):  # type: ignore[misc]  # noqa: SLF001
        def __enter__(self) -> None:
            self.started, self.is_inner = clock(), getattr(own, "is_importing", False)
            super().__enter__()
            own.is_importing = True

        def __exit__(self, *error: object) -> None:
            super().__exit__(*error)
            own.is_importing, seconds = self.is_inner, clock() - self.started
            if seconds >= (_INNER_SECONDS if self.is_inner else _OUTERMOST_SECONDS):
                tell("phase", self._name, "imports", seconds)
                for folder in list(compiled):
                    tell("bytecode", folder, "", compiled.pop(folder, 0))

    def source_to_code(
        self: "Any", data: "Any", path: "Any", *more: "Any", **named: "Any"
    ) -> "Any":
        started = clock()
        code = to_code(self, data, path, *more, **named)
        if getattr(own, "is_importing", False):
            folder, file = os.path.split(str(path))
            for _ in range(getattr(self, "name", "").count(".") + (file == "__init__.py")):
                folder = os.path.dirname(folder)
            compiled[folder] = compiled.get(folder, 0) + clock() - started
        return code

    if hasattr(to_code.__code__, "replace"):  # Python leaves that file's frames out of tracebacks.
        hidden = to_code.__code__.co_filename
        source_to_code.__code__ = source_to_code.__code__.replace(co_filename=hidden)
    machinery._ModuleLockManager, loader.source_to_code = Lock, source_to_code  # noqa: SLF001


def _escaped(text: str) -> str:
    return "".join(c if c >= " " and c not in '"\\' else f"\\u{ord(c):04x}" for c in text)
