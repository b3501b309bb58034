"""What Inductor builds with the C++ compiler: kernels, and its trials of vector instructions."""

import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from kernelcache.errors import ToolchainError
from kernelcache.integrations import FileGroup, Files, fingerprint
from kernelcache.integrations.frameworks.inductor.session import Session
from kernelcache.integrations.patches import Original, arguments

QUESTIONS = (
    "cpp_compiler_search",
    "get_compiler_version_info",
    "_compiler_version_string",
    "_is_apple_clang",
    "_is_gcc_version_less_than",
    "_is_intel_compiler",
)
"""The functions that run the compiler even when all is cached. Their answers are stored."""

# The name is a hash of the source and the command. A trial has no suffix before `.so`.
_KEYED = re.compile(r"(\w\w)/(?P<hash>c\1\w{49})(?P<end>(?P<kernel>\.main|\.optimized)?\.(so|o))")


class Binaries:
    def __init__(self, session: Session, builder: Any) -> None:
        self._session = session
        self._target_of, self._build = builder.get_target_file_path, builder.build
        self._checked: set[str] = set()
        self._portable: dict[str, str] = {}
        self._about: dict[str, dict[str, str]] = {}
        self._answers: dict[str, Any] = {}

    def write(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        """Inductor hashes a source with its command. Ours is the same but for where Python is."""
        name, path = result = original(*args, **kwargs)
        if path.endswith((".main.cpp", ".optimized.cpp")):
            given = arguments(original, *args, **kwargs)
            command = given["extra"].replace(f"{os.path.dirname(torch.__file__)}/", "<torch>/")
            for prefix in (sys.prefix, sys.base_prefix):
                command = command.replace(f"{prefix}/", "<python>/")
            self._portable[name] = fingerprint([given["content"], command])
            self._about[name] = {"source": fingerprint(given["content"]), "C++ flags": command}
        return result

    def build(self, original: Original, /, builder: Any) -> None:
        self._restore_or_compile(builder, path := self._target_of(builder))
        self._checked.add(path)

    def target(self, original: Original, /, builder: Any) -> Any:
        """Inductor would load any file that lies there, even what a killed linker left."""
        path = original(builder)
        if path not in self._checked and self._keyed(path) and os.path.isfile(path):
            builder.build()
        return path

    def precompile(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        """Skipped for a cached graph, whose binary is stored. A header takes ten seconds."""
        wanted = self._session.compiling or self._session.disabled
        return original(*args, **kwargs) if wanted else None

    def ask(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        question, session = f"{original.__name__} {args!r} {kwargs!r}", self._session
        if session.toolchain is None and question in session.answers.by_question:
            return session.answers.by_question[question]
        answer = self._answers[question] = original(*args, **kwargs)
        return answer

    def _restore_or_compile(self, builder: Any, path: str) -> None:
        session = self._session
        if (keyed := self._keyed(path)) is None:
            group = session.group("header or package", path, kind="support")
            group.refuse("Inductor has no key for it")
            with group.claim():
                self._compile(builder, group, {})
            return
        self._store_answers()
        portable = self._portable.get(keyed["hash"])
        key = f"{portable}{keyed['end']}" if portable else keyed[0]
        # Release 0.2 stored a kernel under Inductor's name for it.
        for known_as in dict.fromkeys([key, keyed[0]]):
            if session.group("binary", known_as, kind="support").peek(_copier(path)):
                return
        # A kernel that is missing from a stored graph is a compile in its own right.
        kind = "kernel" if keyed["kernel"] and not session.compiling else "support"
        name = "the C++ kernel of a stored graph" if kind == "kernel" else "torch.compile binary"
        about = self._about.get(keyed["hash"]) or {"the folder of torch": torch.__path__[0]}
        group = session.group("binary", key, kind=kind, name=name, about=about)
        with group.claim(_copier(path)) as files:
            if files is None:
                self._compile(builder, group, {keyed[0]: Path(path)})

    def _compile(self, builder: Any, group: FileGroup, files: dict[str, Path]) -> None:
        if self._session.toolchain is None and self._session.answers.by_question:
            raise ToolchainError(
                "torch.compile needs C++ code that is not cached, and there is no C++ compiler; "
                "warm the cache with this program, or install g++"
            )
        self._build(builder)
        group.try_put(files)

    def _store_answers(self) -> None:
        if self._session.toolchain is not None:
            stored, answers = self._session.answers.by_question, dict(self._answers)
            if answers.keys() - stored.keys():
                stored.update(answers)
                group = self._session.group("compiler", "", code=lambda files: {})
                group.try_put({"answers.json": json.dumps(stored).encode()})

    def _keyed(self, path: str) -> re.Match[str] | None:
        keyed = None if self._session.disabled else _KEYED.fullmatch("/".join(path.split("/")[-2:]))
        return keyed if keyed and Path(path) == self._session.folder / keyed[0] else None


def _copier(path: str) -> Callable[[Files], bool]:
    def copy(files: Files) -> bool:
        files.copy_as(path)
        return True

    return copy
