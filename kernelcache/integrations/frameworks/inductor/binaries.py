"""What Inductor builds with the C++ compiler: kernels, and its trials of vector instructions."""

import json
import os
import re
import struct
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from kernelcache.base.scratch import Scratch
from kernelcache.cache.hit import Hit, Miss
from kernelcache.errors import StoreError, ToolchainError
from kernelcache.integrations.frameworks.inductor.session import Session
from kernelcache.store import files

Original = Callable[..., Any]

QUESTIONS = (
    "cpp_compiler_search",
    "get_compiler_version_info",
    "_is_apple_clang",
    "_is_gcc_version_less_than",
    "_is_intel_compiler",
)
"""The functions that run the compiler even when all is cached. Their answers are stored."""

# The name is a hash of the source and the command. A trial has no suffix before `.so`.
_KEYED = re.compile(r"(\w\w)/c\1\w{49}(?P<kernel>\.main|\.optimized)?\.(so|o)")


class Binaries:
    def __init__(self, session: Session, builders: Any) -> None:
        self._session = session
        self._target_of = builders.CppBuilder.get_target_file_path
        self._checked: set[str] = set()
        self._answers: dict[str, Any] = {}
        self._answers_stored: dict[str, Any] = {}

    def build(self, original: Original, /, builder: Any) -> None:
        """Inductor calls this for a binary that its folder lacks."""
        session, path = self._session, self._target_of(builder)
        if (keyed := self._keyed(path)) is None:
            self._need_compiler()
            original(builder)
            return
        builds, entry = session.builds, session.entry("binary", keyed[0])
        self._checked.add(path)
        self._store_answers()
        action = replace(entry.action, counted=True)
        with builds.claim(action) as found:
            if isinstance(found, Hit) and entry.restore(found, session.folder):
                return
            # Inductor takes an error in a trial for an instruction set that does not work.
            if keyed["kernel"] and not session.compiling:
                miss = Miss("new", "its graph is stored, but its C++ kernel is not")
                graph = replace(session.entry("graph", keyed[0]).action, counted=True)
                builds.report_miss(graph, miss, builds.settings.on_miss)
            self._need_compiler()
            started = time.monotonic()
            with builds.counters.building(action):
                original(builder)
            builds.counters.build(action, seconds := time.monotonic() - started)
            entry.put({keyed[0]: Path(path)}, seconds=seconds)

    def target(self, original: Original, /, builder: Any) -> Any:
        """Before Inductor uses a binary in its folder: mend it from the store, or else store it."""
        path, session = original(builder), self._session
        if path not in self._checked and (keyed := self._keyed(path)) and os.path.isfile(path):
            self._checked.add(path)
            self._store_answers()
            entry = session.entry("binary", keyed[0])
            # Inductor holds a trial's lock by now. A kernel's may be another rank's, or ours.
            lock = f"{session.folder}/locks/{os.path.basename(path).partition('.')[0]}.lock"
            if keyed["kernel"] and files.is_locked(lock):
                self._checked.discard(path)
            elif hit := entry.find():
                entry.restore(hit, session.folder)
            elif _is_whole(path):
                entry.put({keyed[0]: Path(path)})
            else:
                files.discard(path)  # A linker was killed, and Inductor would load what it left.
        return path

    def precompile(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        """Skipped for a cached graph, whose binary is stored. A header takes ten seconds."""
        wanted = self._session.compiling or self._session.disabled
        return original(*args, **kwargs) if wanted else None

    def ask(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        question = f"{original.__name__} {args!r} {kwargs!r}"
        session = self._session
        if session.toolchain is None and question in session.stand_in.answers:
            return session.stand_in.answers[question]
        answer = self._answers[question] = original(*args, **kwargs)
        return answer

    def _store_answers(self) -> None:
        answers = dict(self._answers)
        if answers == self._answers_stored or self._session.toolchain is None:
            return
        self._answers_stored, entry, before = answers, self._session.entry("compiler", ""), {}
        if hit := entry.find():
            with suppress(OSError, ValueError, TypeError):
                before = dict(json.loads(hit.library.path.read_bytes()))
        if answers.keys() - before.keys():
            with suppress(OSError, StoreError), Scratch() as scratch:  # Storing a binary warns.
                (path := scratch.path / "answers.json").write_text(json.dumps(before | answers))
                entry.put({path.name: path})

    def _keyed(self, path: str) -> re.Match[str] | None:
        keyed = None if self._session.disabled else _KEYED.fullmatch("/".join(path.split("/")[-2:]))
        return keyed if keyed and Path(path) == self._session.folder / keyed[0] else None

    def _need_compiler(self) -> None:
        if self._session.toolchain is None and self._session.stand_in.answers:
            raise ToolchainError(
                "torch.compile needs C++ code that is not cached, and there is no C++ compiler; "
                "warm the cache with this program, or install g++"
            )


def _is_whole(path: str) -> bool:
    """The linker writes in place, so a file can be cut short."""
    try:
        with open(path, "rb") as file:
            head, size = file.read(64), os.fstat(file.fileno()).st_size
    except OSError:
        return False
    if len(head) < 64 or not head.startswith(b"\x7fELF"):
        return sys.platform != "linux" and len(head) == 64
    # The table of sections comes last: e_shoff, e_shentsize and e_shnum.
    start, entry_size, entries = struct.unpack_from("=Q10xHH", head, 40)
    return bool(size >= start + entry_size * entries)
