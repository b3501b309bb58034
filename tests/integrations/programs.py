"""Running an unchanged program under `kernelcache run`, as a user would."""

import json
import os
import shutil
import subprocess
import sys
import textwrap

import kernelcache as kc
from tests.support import finish, write

RUN = ("-m", "kernelcache", "run", "--", sys.executable)


class Site:
    """One machine: a store, and its own home and temporary folders for frameworks' caches."""

    def __init__(self, folder, **variables):
        self.folder = folder
        self.root = folder / "store"
        self.home = folder / "home"
        self.temporary = folder / "tmp"
        self.variables = variables
        for path in (self.home, self.temporary):
            path.mkdir(parents=True)

    def start(self, *words, **variables):
        """Start Python with these arguments."""
        ours = ("KERNELCACHE_", "TRITON_", "TILELANG_", "TORCH", "TVM_FFI_", "XDG_")
        ours += ("CUPY_", "FLASHINFER_", "JAX_", "NUMBA_")
        environ = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(ours) or name.endswith("_PATH")  # Where Triton's tools are.
        }
        environ |= {"KERNELCACHE_DIR": self.root, "HOME": self.home, "TMPDIR": self.temporary}
        return subprocess.Popen(
            [sys.executable, *map(str, words)],
            env={name: str(v) for name, v in (environ | self.variables | variables).items()},
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def cli(self, *words, **variables):
        return finish(self.start("-m", "kernelcache", *words, **variables))

    def run(self, program, *args, plain=False, **variables):
        """What the program's last line says, as JSON. Its standard error is kept in `log`."""
        return self._result(self.start(*(() if plain else RUN), program, *args, **variables))

    def fail(self, program):
        """The error of a run that is forbidden to build, and must."""
        return finish(self.start(*RUN, program, KERNELCACHE_ON_MISS="error"), status=1).stderr

    def run_together(self, count, program, *args):
        """The program calls `together()` between its imports and its compile."""
        gate = self.folder / "gate"
        gate.mkdir()
        command = (*RUN, program, *args)
        started = [self.start(*command, GATE=gate, RANKS=count) for _ in range(count)]
        return [self._result(process) for process in started]

    def _result(self, process):
        done = finish(process)
        self.log = done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    def entries(self, name=None):
        return [
            entry for entry in kc.KernelCache(self.root).entries() if name in (None, entry.name)
        ]

    def copy_to(self, folder):
        """Another machine that has only the store."""
        other = Site(folder, **self.variables)
        shutil.copytree(self.root, other.root)
        return other

    def run_moved(self, folder, program, *args, **variables):
        """Run from a copy of the store, forbidden to build, while the original is not there."""
        other = self.copy_to(folder)
        hidden = self.folder.rename(self.folder.with_name(self.folder.name + ".hidden"))
        try:
            return other.run(program, *args, KERNELCACHE_ON_MISS="error", **variables)
        finally:
            hidden.rename(self.folder)


_PRELUDE = """\
import json, os, sys, time
from pathlib import Path

def together():
    if gate := os.environ.get("GATE"):
        Path(gate, str(os.getpid())).touch()
        deadline = time.monotonic() + 400
        while len(os.listdir(gate)) < int(os.environ["RANKS"]) and time.monotonic() < deadline:
            time.sleep(0.02)

def report(**values):
    print(json.dumps(values))
"""


def program(folder, code, name="program.py"):
    """A script that has `json`, `os`, `sys`, `Path`, `together` and `report`."""
    return write(folder / name, _PRELUDE + textwrap.dedent(code))


def truncate(entry):
    os.truncate(entry.library_path, entry.library_path.stat().st_size // 2)
