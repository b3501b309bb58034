"""Making a precompiled header: in a build, or in a process of its own that outlives the program.

That process is no child of the program, and has its own session and none of the program's pipes.
So no `os.wait()`, shell, terminal or CI step waits for it. It stores the header as any build would,
so killing it loses only its work. It stops if the cache is deleted.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

from kernelcache.adapters.shared_library import instantiation
from kernelcache.adapters.steps import Step, Steps
from kernelcache.adapters.toolchain import processes
from kernelcache.base.forks import no_fork
from kernelcache.base.threads import Scope
from kernelcache.cache.action import Label, Library, Outputs
from kernelcache.cache.build_cache import BuildCache
from kernelcache.errors import CompileError, KernelCacheError
from kernelcache.settings import read_settings

UNUSABLE = {"by": [], "usable": False}
"""The note on an opening that is not to be tried again."""

_TEXT, _HEADER, _PLUGIN = "kc.opening.ii", "kc.opening.gch", "./kc.instantiate.so"
_START = """import json, sys
given = json.load(sys.stdin)
sys.path[:] = given["path"]
from kernelcache.adapters.shared_library.precompiler import Job
Job(**given["job"]).run_alone()"""
_IN_BACKGROUND = 'exec 3<&0; "$@" <&3 3<&- &'


@dataclass(eq=False, repr=False)
class Job:
    """All that it takes to precompile one opening, as JSON can hold it."""

    text: str
    compiler: list[str]
    flags: list[str]
    folder: str
    """The build folder that the flags name, which stands for the job's own."""
    environ: dict[str, str]
    memory: int
    label: dict[str, str]
    parts: dict[str, str]
    toolchain: dict[str, str]
    abi: dict[str, str]
    note: str
    """The name of the opening's note."""
    announce: tuple[str, str, object] | None = None
    """A note to write once the header is stored."""

    def step(self, builds: BuildCache) -> Step:
        return Step(
            label=Label(**self.label),
            parts=self.parts,
            toolchain=self.toolchain,
            abi=self.abi,
            build=lambda folder: self._precompile(builds, folder),
        )

    def run(self, steps: Steps) -> Outputs | None:
        """The stored header. After a failure, the opening is not tried again."""
        header, builds = None, steps.builds
        with suppress(KernelCacheError):
            header = steps.shared(self.step(builds), build=True)
        if header and self.announce:
            builds.notes.write(*self.announce)
        if not (header or Scope.current().cancelled or builds.store.absence()):
            builds.notes.write("openings", self.note, UNUSABLE)
        return header

    def start(self, steps: Steps) -> None:
        """Begin a process for it, which counts as one of this program's jobs. Raises OSError."""
        with tempfile.TemporaryFile("w+") as given:
            path = [os.path.abspath(folder) for folder in sys.path]
            given.write(json.dumps({"path": path, "job": asdict(self)}))
            given.seek(0)
            output = _detach(given, os.environ | steps.builds.settings.variables())
        capacity = Scope.current().capacity

        def wait() -> None:
            with capacity.slot(self.memory):
                while os.read(output, 4096):
                    pass
            os.close(output)

        steps.precompiling[self.note] = threading.Thread(
            target=wait, name="kernelcache", daemon=True
        )
        with suppress(RuntimeError):  # Python starts no thread while it exits.
            steps.precompiling[self.note].start()

    def run_alone(self) -> None:
        os.nice(10)
        builds, scope = BuildCache(read_settings({}, os.environ)), Scope()

        def stop_without_a_cache() -> None:
            while not builds.store.absence():
                time.sleep(1)
            scope.cancel()

        if not builds.store.absence():
            threading.Thread(target=stop_without_a_cache, daemon=True).start()
            scope.call(lambda: self.run(Steps(builds)))

    def _precompile(self, builds: BuildCache, folder: Path) -> Outputs:
        """The header has no inputs but its text, which is in its key."""

        def run(name: str, text: str, words: Sequence[str]) -> processes.Finished:
            try:
                (folder / name).write_bytes(text.encode("utf-8", "surrogateescape"))
            except OSError as error:
                raise processes.unwritable(error) from error
            return processes.run(
                [*self.compiler, *words, name],
                environ=self.environ,
                timeout=builds.settings.compile_timeout,
                cwd=folder,
                memory=self.memory,
            )

        words = [word.replace(self.folder, str(folder)) for word in self.flags]
        words += ["-fpreprocessed", "-x", "c++-header", "-c", "-o", _HEADER]
        if self.text.endswith(instantiation.PRAGMA):
            plugin = ["-shared", "-fPIC", "-o", _PLUGIN]
            run("kc.instantiate.cpp", instantiation.PLUGIN, plugin).check("building gcc's plugin")
            words.append(f"-fplugin={_PLUGIN}")
        finished = run(_TEXT, self.text, words)
        log = processes.readable(finished.check("precompiling headers"))
        if builds.store.absence():  # Storing would bring a deleted folder back.
            raise CompileError("the cache was deleted meanwhile")
        return Outputs(Library(folder / _HEADER), commands=[finished.command], log=log)


def _detach(given: IO[str], environ: dict[str, str]) -> int:
    """Start `_START` through a shell that ends at once. Returns a pipe that ends with it."""
    with no_fork:
        reading, writing = os.pipe()
        try:
            subprocess.run(
                ["/bin/sh", "-c", _IN_BACKGROUND, "sh", sys.executable, "-P", "-c", _START],
                env=environ,
                cwd="/",
                stdin=given,
                stdout=writing,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
                check=False,
            )
        except BaseException:
            os.close(reading)
            raise
        finally:
            os.close(writing)
    return reading


def can_start() -> bool:
    """False in a frozen program or an embedded Python, whose executable is no interpreter."""
    return os.path.basename(sys.executable or "").lower().startswith(("python", "pypy"))
