"""What one process's graphs and binaries share: the cache, the machine and Inductor's folder."""

import json
import os
import re
import shutil
import sys
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch._inductor import config
from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

from kernelcache.integrations import (
    Cache,
    FileGroup,
    digest,
    identify_compiler,
    this_machine,
    working_folder,
)

_RELEASE = f"torch {torch.__version__} ({torch.version.git_version}) {sys.implementation.cache_tag}"
_OURS = re.compile(r"/work/inductor-[0-9a-f]{16}[^/]*$")


class Answers(NamedTuple):
    """What a compiler said to `--version` and the like, for a machine that has none."""

    compiler: str
    by_question: dict[str, Any]


class Session:
    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self._started = False
        self._toolchains: dict[tuple[str, ...], dict[str, str] | None] = {}
        self.compiling: list[object] = []
        """The graphs that are being compiled, by any thread."""

    @property
    def disabled(self) -> bool:
        return bool(config.force_disable_caches)

    @property
    def folder(self) -> Path:
        """Asked for each time, since a program such as vLLM moves it."""
        return Path(os.path.abspath(cache_dir()))

    @property
    def toolchain(self) -> dict[str, str] | None:
        """None where there is no C++ compiler."""
        named = config.cpp.cxx
        names = tuple(filter(None, named if isinstance(named, list | tuple) else [named]))
        if names not in self._toolchains:
            if found := next(filter(shutil.which, names), None):
                found = identify_compiler(found, cache=self.cache) or {"compiler": found}
            self._toolchains[names] = found
        return self._toolchains[names]

    @cached_property
    def answers(self) -> Answers:
        """Those of this machine's compiler, or else of any, as they are stored."""
        known = self.toolchain and digest(self.toolchain)[:16]
        files = self.group("compiler", "", machine={**_cpu(), "compiler": known}).peek()
        if not files:
            return Answers("none", {})
        return Answers(files.machine["compiler"], json.loads(files["answers.json"].read_bytes()))

    @property
    def machine(self) -> dict[str, str]:
        """What decides the code that Inductor makes for the CPU, and is not in Inductor's keys."""
        toolchain = self.toolchain
        compiler = self.answers.compiler if toolchain is None else digest(toolchain)[:16]
        return {**_cpu(), "compiler": compiler}

    def group(self, what: str, key: str, parts: Mapping[str, str] = {}, **more: Any) -> FileGroup:
        more = {"name": f"torch.compile {what}", "kind": "note", "cache": self.cache, **more}
        if more.get("about") and self.toolchain:  # The machine has only a digest of it.
            more["about"] = {**more["about"], "C++ compiler": self.toolchain.get("compiler", "")}
        more["machine"] = more.get("machine") or self.machine
        more["keyed"] = ["torch", "python", *more.get("keyed", ["compiler"])]
        return FileGroup("inductor", {"key": f"{_RELEASE}: {what} {key}", **parts}, **more)

    def start(self) -> None:
        """Leave Inductor's default folder, which `clear` and `max_size` know nothing of."""
        if not (self._started or self.disabled):
            current = str(self.folder)
            if _OURS.search(current) or current == os.path.abspath(default_cache_dir()):
                folder = working_folder("inductor", {**self.machine, "torch": _RELEASE}, self.cache)
                os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
            self._started = True


def _cpu() -> dict[str, str]:
    limit = os.environ.get("ATEN_CPU_CAPABILITY") or "unset"
    return {**this_machine("instructions"), "ATEN_CPU_CAPABILITY": limit}
