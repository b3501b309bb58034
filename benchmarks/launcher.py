"""The compiler launcher on an nvcc compile, against sccache."""

import importlib.util
import os
import re
import shutil
import subprocess
import sysconfig
import time
import venv
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from benchmarks.harness import Row, Unavailable, timed

ROUNDS = 11
SOURCE = """
#include <cuda_fp16.h>
#include "scale.h"
__global__ void scale(half* x) { x[threadIdx.x] *= half(SCALE); }
void run(half* x) { scale<<<1, 32>>>(x); }
"""


def run(folder: Path) -> Iterator[Row]:
    nvcc, sccache = shutil.which("nvcc"), shutil.which("sccache")
    if not (nvcc and sccache):
        raise Unavailable("nvcc or sccache is not installed")
    launcher = _plain_install(folder / "environment")
    env = {n: v for n, v in os.environ.items() if not n.startswith(("KERNELCACHE_", "PYTHONPATH"))}
    env |= {
        "KERNELCACHE_DIR": str(folder / "ours"),
        "SCCACHE_DIR": str(folder / "theirs"),
        "SCCACHE_SERVER_UDS": str(folder / "socket"),
    }
    projects = [folder / f"project{number}" for number in range(ROUNDS + 1)]
    for project in projects:
        project.mkdir()
        (project / "scale.cu").write_text(SOURCE)
        (project / "scale.h").write_text("#define SCALE 2\n")
    time.sleep(2)  # A younger file has no stamp yet.

    with _server(sccache, env):

        def build(before: Sequence[object], project: Path, **more: str) -> float:
            (output := folder / "scale.o").unlink(missing_ok=True)
            words = [nvcc, "-O3", "-arch=sm_90", "-c", project / "scale.cu", "-o", output]
            with timed(times := []):
                subprocess.run([*before, *words], env=env | more, cwd=folder, check=True)
            assert b"_Z3runP6__half" in output.read_bytes()
            return times[0]

        for before in ([launcher], [sccache]):  # Each gets to know the compiler.
            build(before, projects[0])
        misses, compiles = [], []
        for number in range(3):
            (projects[0] / "scale.h").write_text(f"#define SCALE {4 - number}.0\n")
            misses.append(build([launcher], projects[0]))
            compiles.append(build([], projects[0]))
        (projects[0] / "scale.h").write_text("#define SCALE 2\n")
        for before in ([launcher], [sccache]):
            build(before, projects[0])
        time.sleep(2)
        build([launcher], projects[0], KERNELCACHE_ON_MISS="error")
        rounds = [
            (
                build([launcher], moved, KERNELCACHE_ON_MISS="error"),
                build([sccache], projects[0]),
            )
            for moved in projects[1:]
        ]

    ours, theirs, miss, alone = map(median, (*zip(*rounds, strict=True), misses, compiles))
    yield Row("Launcher hit", ours, "sccache's hit", theirs)
    yield Row("Launcher miss", miss, "nvcc alone (floor)", alone)


def _plain_install(folder: Path) -> Path:
    """The launcher, in a new environment. An editable install would slow Python's start."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    for name in ("kernelcache", "filelock", "platformdirs", "loky", "cloudpickle"):
        (packages / name).symlink_to(Path(importlib.util.find_spec(name).origin).parent)
    python, launcher = folder / "bin/python", folder / "bin/kernelcache-cc"
    launcher.write_text(
        f"#!{python}\nimport sys\nfrom kernelcache.launcher.main import cc\nsys.exit(cc())\n"
    )
    launcher.chmod(0o755)
    return launcher


@contextmanager
def _server(sccache: str, env: Mapping[str, str]) -> Iterator[None]:
    """Runs sccache's server."""
    in_foreground = {"SCCACHE_START_SERVER": "1", "SCCACHE_NO_DAEMON": "1"}
    with subprocess.Popen([sccache], env={**env, **in_foreground}) as server:
        try:
            while not os.path.exists(env["SCCACHE_SERVER_UDS"]):
                if server.poll() is not None:
                    raise Unavailable("sccache's server does not start")
                time.sleep(0.01)
            yield
            statistics = subprocess.check_output([sccache, "--show-stats"], env=env, text=True)
            hits = re.search(r"Cache hits \(CUDA\) +(\d+)", statistics)
            assert hits and int(hits[1]) >= ROUNDS, statistics
        finally:
            server.terminate()
