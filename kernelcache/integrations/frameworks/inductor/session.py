"""What one process's graphs and binaries share: the cache, the machine and Inductor's folder."""

import json
import os
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from kernelcache.base import host
from kernelcache.base.forks import KeyedLocks, cached_property
from kernelcache.base.hashes import digest
from kernelcache.cache.action import Label
from kernelcache.cache.build_cache import BuildCache
from kernelcache.default import default_cache
from kernelcache.errors import StoreError
from kernelcache.integrations.compilers import identify_compiler
from kernelcache.integrations.frameworks.inductor.snapshot import restore_snapshot
from kernelcache.integrations.keyed_files import KeyedFiles, own_folder
from kernelcache.manager import KernelCache
from kernelcache.store.files import Damaged
from kernelcache.store.records import LIBRARY

_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


class StandIn(NamedTuple):
    """What a machine with no compiler knows of the one that built its entries."""

    compiler: str
    answers: dict[str, Any]


class Session:
    def __init__(self, folders: Any, config: Any, cache: KernelCache | None) -> None:
        self._cache = cache
        self._folders = folders
        self._config = config
        self._starting = KeyedLocks()
        self._started = False
        self._toolchains: dict[tuple[str, ...], dict[str, str] | None] = {}
        self.compiling: set[int] = set()
        """The threads that are compiling a graph."""

    @property
    def builds(self) -> BuildCache:
        return (self._cache or default_cache()).builds

    @property
    def disabled(self) -> bool:
        return bool(self._config.force_disable_caches)

    @property
    def folder(self) -> Path:
        """Asked for each time, since a program such as vLLM moves it."""
        return Path(os.path.abspath(self._folders.cache_dir()))

    @property
    def toolchain(self) -> dict[str, str] | None:
        """None where there is no C++ compiler."""
        named = self._config.cpp.cxx
        names = tuple(filter(None, named if isinstance(named, list | tuple) else [named]))
        if names not in self._toolchains:
            if found := next(filter(shutil.which, names), None):
                found = identify_compiler(found, cache=self._cache) or {"compiler": found}
            self._toolchains[names] = found
        return self._toolchains[names]

    @cached_property
    def stand_in(self) -> StandIn:
        entry = self.entry("compiler", "", abi=self._cpu, any_compiler=True)
        if hit := entry.find():
            with suppress(Damaged, ValueError, TypeError, KeyError):
                answers = json.loads(hit.store.read_blob(hit.record.files[LIBRARY]))
                return StandIn(hit.record.abi["compiler"], dict(answers))
        return StandIn("none", {})

    @property
    def machine(self) -> dict[str, str]:
        """What decides the code that Inductor makes for the CPU, and is not in Inductor's keys."""
        toolchain = self.toolchain
        compiler = self.stand_in.compiler if toolchain is None else digest(toolchain)[:16]
        return {**self._cpu, "compiler": compiler}

    @cached_property
    def _cpu(self) -> dict[str, str]:
        limit = os.environ.get("ATEN_CPU_CAPABILITY", "")
        return {"instructions": host.instruction_set(), "ATEN_CPU_CAPABILITY": limit or "unset"}

    def entry(
        self, what: str, key: str, *, abi: dict[str, str] | None = None, any_compiler: bool = False
    ) -> KeyedFiles:
        """An entry that was stored with an empty `abi` has no CPU code, and fits any CPU."""
        if what == "graph":
            label = Label("torch.compile", "cpu" if abi is None else "gpu", "inductor")
        else:
            label = Label(f"torch.compile {what}", "cpu", "inductor", "support")
        abi = self.machine if abi is None else abi
        compatible: dict[str, Callable[[str], bool]] = {name: lambda v: not v for name in abi}
        compatible |= {"compiler": lambda _: True} if any_compiler else {}
        return KeyedFiles(self.builds, label, f"{release()}: {what} {key}", abi, compatible)

    def compile_fx(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._starting.hold(None):
            if not (self._started or self.disabled):
                self._started = True
                self._choose_folder()
                restore_snapshot(self.builds, self.toolchain, self.folder)
        return original(*args, **kwargs)

    def _choose_folder(self) -> None:
        """Leave Inductor's default folder, whose files may be of any CPU and compiler."""
        default, current = os.path.abspath(self._folders.default_cache_dir()), self.folder
        ours = current.name.startswith(f"{os.path.basename(default)}-kernelcache-")
        if ours or str(current) == default:
            try:
                folder = own_folder(self.builds, default, {**self.machine, "torch": release()})
                os.environ[_VARIABLE] = str(folder)
            except StoreError as error:
                advice = f"set {_VARIABLE} to a folder of yours"
                self.builds.warnings.once(_VARIABLE, f"{error}; {advice}")


def release() -> str:
    torch = sys.modules["torch"]
    return f"torch {torch.__version__} ({torch.version.git_version}) {sys.implementation.cache_tag}"
