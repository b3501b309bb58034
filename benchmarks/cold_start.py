"""A server's start on a GPU: cold, from its own warm cache, and on a new machine with a bundle."""

import os
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from benchmarks.harness import Row, Unavailable, medians
from kernelcache.adapters import platforms

ROUNDS = 3
PROGRAMS = {
    "triton_matmul": ("Triton, autotuned matmul", "torch triton"),
    "compiled_llama": ("torch.compile, small Llama", "torch transformers"),
    "cuda_extension": ("torch CUDA extension", "torch"),
    "flashinfer_decode": ("FlashInfer, decode and RMSNorm", "torch flashinfer"),
    "cupy_filters": ("CuPy, image filters", "cupy scipy"),
    "jax_gradient": ("JAX, a gradient", "jax jax_plugins"),
}
_KERNELCACHE = [sys.executable, "-m", "kernelcache"]
_SETTINGS = ("KERNELCACHE_", "XDG_", "TRITON_", "TORCH", "FLASHINFER_", "CUPY_", "JAX_")

Process = subprocess.Popen[str]


class Machine:
    """A home folder and a temporary folder, which hold every cache."""

    def __init__(self, folder: Path, program: str) -> None:
        self.folder, self.program = folder, program
        (folder / "tmp").mkdir(parents=True)
        self.variables = {n: v for n, v in os.environ.items() if not n.startswith(_SETTINGS)} | {
            "HOME": str(folder),
            "TMPDIR": str(folder / "tmp"),
            "KERNELCACHE_TRUST_PICKLES": "1",
            "TRITON_CACHE_AUTOTUNING": "1",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }

    def kernelcache(self, *words: object) -> None:
        command = [*_KERNELCACHE, *map(str, words)]
        subprocess.run(command, env=self.variables, check=True, stdout=subprocess.DEVNULL)

    def start(self, *before: str, **variables: str) -> Process:
        command = [*before, sys.executable, "-P", str(Path(__file__).with_name("servers.py"))]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        environ = self.variables | variables
        return subprocess.Popen([*command, self.program], env=environ, text=True, **pipes)

    def start_alone(self) -> Process:
        """JAX has no cache until it is given one, and keeps only slow compiles unless told."""
        return self.start(
            JAX_COMPILATION_CACHE_DIR=str(self.folder / "jax"),
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
        )

    def start_with(self, bundle: Path) -> Process:
        self.kernelcache("import", bundle)
        return self.start(*_KERNELCACHE, "run", "--strict", "--")


def _wait_for_imports(processes: Iterable[Process]) -> None:
    for process in processes:
        for line in process.stdout:
            if line == "ready\n":
                break


def _seconds(process: Process) -> float:
    out = process.communicate("\n")[0]
    if process.returncode:
        raise RuntimeError(f"{process.args!r} exited with {process.returncode}:\n{out}")
    return float(re.findall(r"seconds: (\S+)", out)[-1])


def run(folder: Path) -> Iterator[Row]:
    if platforms.find("cuda").devices()[0].startswith("cuda: none"):
        raise Unavailable("there is no NVIDIA GPU")
    names = []
    for name, (title, packages) in PROGRAMS.items():
        if missing := [package for package in packages.split() if find_spec(package) is None]:
            print(f"{title} is left out: {', '.join(missing)} is not installed")
        else:
            names.append(name)
    own = {name: Machine(folder / name / "own", name) for name in names}

    def make_bundle(name: str) -> None:
        machine = Machine(folder / name / "builder", name)
        _seconds(machine.start(*_KERNELCACHE, "run", "--"))
        machine.kernelcache("export", folder / name / "bundle")
        machine.folder.rename(folder / name / "gone")

    def start_pair(name: str, number: int) -> list[Process]:
        fresh = Machine(folder / name / f"new{number}", name)
        return [own[name].start_alone(), fresh.start_with(folder / name / "bundle")]

    times: dict[str, list[list[float]]] = {name: [] for name in names}
    with ThreadPoolExecutor(2 * len(PROGRAMS)) as pool:
        bundles = pool.map(make_bundle, names)
        cold = list(pool.map(lambda name: _seconds(own[name].start_alone()), names))
        list(bundles)
        for number in range(ROUNDS):  # All import together; then each works with the others idle.
            pairs = list(pool.map(start_pair, names, [number] * len(names)))
            _wait_for_imports(process for pair in pairs for process in pair)
            for name, pair in zip(names, pairs, strict=True):
                times[name].append(list(map(_seconds, pair)))

    for name, unprepared in zip(names, cold, strict=True):
        theirs, ours = medians(times[name])
        goal = theirs / max(1.15 * theirs, theirs + 0.3)
        yield Row(PROGRAMS[name][0], ours, "its own warm cache", theirs, goal)
        yield Row(PROGRAMS[name][0], ours, "a cold start", unprepared)
