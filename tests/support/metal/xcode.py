"""An `xcrun` for PATH that logs its runs: the double, or on a Mac a wrapper of the real one."""

import json
import shlex
import sys

from tests.support import write
from tests.support.metal.compiler import HERE


class Xcode:
    def __init__(self, folder, compiler=None):
        self.folder = folder
        self.log = folder / "log"
        self._installed = {"metal": "32023.864", "sdk": "26.0", "darwin": 25, "lost_bytes": 0}
        command = ["/usr/bin/xcrun"]
        if compiler:
            self.install()
            program = [sys.executable, "-SB", f"{HERE}/xcrun_program.py"]
            command = [*program, compiler.gxx, compiler.folder, str(folder)]
        script = (
            f"printf '%s\\n' \"$*\" >> {shlex.quote(str(self.log))}\nexec {shlex.join(command)}"
        )
        self.path = write(folder / "bin/xcrun", f'#!/bin/sh\n{script} "$@"\n', 0o755)

    def install(self, **changes):
        """Update the double in place. `metal=None` removes the toolchain."""
        self._installed |= changes
        write(self.folder / "Contents/version.plist", json.dumps(self._installed))

    @property
    def runs(self):
        return self.log.read_text().splitlines() if self.log.exists() else []

    @property
    def compiles(self):
        return [run for run in self.runs if " -c " in run]
