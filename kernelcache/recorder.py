"""Writing a recording: one line of JSON for each distinct spec that any process asked for.

format    1
folder    where the recording was; `cwd` and every other path is relative to it
source    a list of {"text"}, {"name", "text", "folder"} or {"path", "text"}; the text of a file
          stands in for it where it is gone
roots     the folder that each `kc.argN` in the flags stands for
the rest  KernelSpec's fields, where they are not the default; the target as it was resolved
"""

import codecs
import errno
import fcntl
import json
import os
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from kernelcache.adapters.spec_paths import split_flags
from kernelcache.adapters.toolchain.flags import Flags
from kernelcache.adapters.toolchain.texts import read_text
from kernelcache.base.forks import KeyedLocks
from kernelcache.base.messages import Warnings
from kernelcache.base.text import from_utf8
from kernelcache.cache.action import Action
from kernelcache.errors import SpecError
from kernelcache.spec import KernelSpec, Source

FORMAT = 1
_START = b'{"format": '


class Recorder:
    def __init__(self, path: Path, warnings: Warnings) -> None:
        self._path = path
        self._warnings = warnings
        self._noted: set[object] = set()
        self._lines: set[bytes] = set()
        self._read_so_far = (0, 0)
        self._writing = KeyedLocks()

    def note(self, spec: KernelSpec, plan: Action | None, cwd: str) -> None:
        """Never raises. `plan` is None for a spec that cannot be planned on this machine."""
        seen = (spec, plan and (plan.request, plan.label.target), cwd)
        if seen in self._noted:
            return
        try:
            line = describe(
                spec, plan.label.target if plan else spec.target, self._path.parent, cwd
            )
            with self._writing.hold(None):
                self._append(json.dumps(line).encode() + b"\n")
        except ValueError:  # A path with a NUL in it, which the caller is about to hear of.
            return
        except OSError as error:
            self._warnings.once(
                str(self._path),
                f"cannot record to {self._path} ({error.strerror}); "
                "set record (KERNELCACHE_RECORD) to a writable file",
            )
        self._noted.add(seen)

    def _append(self, line: bytes) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with open(self._path, "a+b", buffering=0) as file:
            # Without the lock, one appending write still keeps lines whole on a local disk.
            with suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
            try:
                torn = self._catch_up(file.fileno())
                if sha256(line.rstrip()).digest() not in self._lines:
                    unwritten = b"\n" * torn + line
                    while unwritten:
                        unwritten = unwritten[file.write(unwritten) :]
            finally:
                with suppress(OSError):  # Closing is not enough: a fork may have a copy.
                    fcntl.flock(file, fcntl.LOCK_UN)

    def _catch_up(self, descriptor: int) -> bool:
        """Learn what others wrote. Returns whether a killed writer left the last line unended."""
        status = os.fstat(descriptor)
        inode, offset = self._read_so_far
        if inode != status.st_ino or offset > status.st_size:
            self._lines, offset = set(), 0
        last = b"\n"
        if offset < status.st_size:
            with open(descriptor, "rb", closefd=False) as file:
                file.seek(offset)
                for last in file:
                    if text := last.removeprefix(codecs.BOM_UTF8).strip():
                        if not (self._lines or _is_recorded(text)):
                            raise OSError(errno.EEXIST, "it holds something other than a recording")
                        self._lines.add(sha256(text).digest())
                    offset += len(last) if last.endswith(b"\n") else 0
        self._read_so_far = (status.st_ino, offset)
        return not last.endswith(b"\n")


def _is_recorded(line: bytes) -> bool:
    """Whether a recorder wrote the line, or began to. A line `{` begins some other JSON file."""
    try:
        fields = json.loads(from_utf8(line))
    except (ValueError, RecursionError):
        return line != b"{" and _START.startswith(line[: len(_START)])
    return isinstance(fields, dict) and {"cwd", "source"} <= fields.keys()


def describe(spec: KernelSpec, target: str | None, folder: Path, cwd: str) -> dict[str, Any]:
    base = os.path.realpath(folder)

    def relative(path: str | Path) -> str:
        # Only a source's folder is resolved, since the name of a linked file is part of its key.
        return os.path.relpath(os.path.realpath(path), base)

    def source(item: str | Path | Source) -> dict[str, str]:
        if isinstance(item, str):
            return {"text": item}
        if isinstance(item, Source):
            beside = {"folder": relative(item.folder)} if item.folder else {}
            return {"name": item.name, "text": item.text, **beside}
        found = {"path": os.path.normpath(os.path.join(relative(item.parent), item.name))}
        with suppress(SpecError):
            found["text"] = read_text(item)
        return found

    try:
        flags = split_flags(spec, cwd)
    except SpecError:
        flags = Flags(list(spec.flags), list(spec.link_flags))
    line = {
        "format": FORMAT,
        "name": spec.name,
        "functions": spec.functions,
        "target": target,
        "backend": spec.backend != "auto" and spec.backend,
        "flags": flags.compile,
        "link_flags": flags.link,
        "defines": dict(spec.defines),
        "include_dirs": list(map(relative, spec.include_dirs)),
        "roots": {name: relative(path) for name, path in flags.roots.items()},
        "salt": spec.salt,
        "folder": base,
        "cwd": relative(cwd),
        "source": list(map(source, spec.sources)),
    }
    return {name: value for name, value in line.items() if value}
