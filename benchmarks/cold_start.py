"""Whole programs, from the start of the process to the first right result.

Each starts cold, on a warm machine with its framework's defaults, and in a fresh pod that downloads
its tag from a signed folder remote. The programs in `programs/` know nothing of kernelcache.
Each prints `right` after its check, and some print `loaded SECONDS` after each load of a module.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from benchmarks import vllm_start
from benchmarks.harness import Row, Unavailable, medians
from kernelcache.adapters import platforms

ROUNDS = int(os.environ.get("KC_BENCH_ROUNDS", 3))
COLD, WARM, STRICT = "a cold start", "its own warm cache", "`--strict`"
WARM_LOAD = "a warm machine"


class Program(NamedTuple):
    title: str
    packages: str
    needs_gpu: bool = True


PROGRAMS = {
    "eager_torch": Program("Eager torch: special functions, complex, cuDNN attention", "torch"),
    "triton_tuning": Program("Triton, three kernels that autotune", "torch"),
    "numba_cpu": Program("Numba on the CPU, k-means", "numba", needs_gpu=False),
    "numba_gpu": Program("Numba on CUDA, six kernels", "numba_cuda"),
    "triton_matmul": Program("Triton, autotuned matmul", "torch triton"),
    "compiled_llama": Program("torch.compile, small Llama", "torch transformers"),
    "cuda_extension": Program("torch CUDA extension", "torch"),
    "flashinfer_decode": Program("FlashInfer, decode and RMSNorm", "torch flashinfer"),
    "cupy_filters": Program("CuPy, image filters", "cupy scipy"),
    "jax_gradient": Program("JAX, a gradient", "jax jax_plugins"),
    "vllm": Program("vllm serve", "vllm"),
}
_KERNELCACHE = [sys.executable, "-m", "kernelcache"]
_SETTINGS = (
    *("KERNELCACHE_", "XDG_", "TRITON_", "TORCH", "FLASHINFER_", "CUPY_", "JAX_", "NUMBA_"),
    *("CUDA_CACHE_", "PYTORCH_KERNEL_", "PYTHONDONTWRITEBYTECODE"),
)


class Failed(Exception):
    """A program gave no right result."""


class Machine:
    """A home folder and a temporary folder, which hold every cache."""

    def __init__(self, home: Path, program: str, **variables: Path) -> None:
        self.home, self._program = home, program
        self.status = 0
        """That of the last start."""
        (home / "tmp").mkdir(parents=True)
        self._variables = {n: v for n, v in os.environ.items() if not n.startswith(_SETTINGS)}
        # Or JAX would take the memory of the programs that start beside it.
        self._variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        given = {"HOME": home, "TMPDIR": home / "tmp", **variables}
        self._variables |= {name: str(path) for name, path in given.items()}

    def kernelcache(self, *words: object) -> None:
        command = [*_KERNELCACHE, *map(str, words)]
        done = subprocess.run(command, env=self._variables, capture_output=True, text=True)
        if done.returncode:
            raise Failed(f"{command} exited with {done.returncode}:\n{done.stderr}")

    def start(self, *options: str) -> list[float]:
        """The seconds to the result, and those of the first load if it tells them.

        With `options`, it starts under `kernelcache run`.
        """
        command = [*_KERNELCACHE, "run", *options, "--"] if options else []
        command += [sys.executable, str(Path(__file__).parent / f"programs/{self._program}.py")]
        with open(log := self.home / "log", "w") as errors:
            started = time.perf_counter()
            with subprocess.Popen(
                command, env=self._variables, stdout=subprocess.PIPE, stderr=errors
            ) as process:
                lines = [(line, time.perf_counter() - started) for line in process.stdout]
        times = [seconds for line, seconds in lines if line == b"right\n"]
        loads = [float(line.split()[1]) for line, _ in lines if line.startswith(b"loaded ")]
        if not times or (process.returncode and "--strict" not in options):
            raise Failed(f"{command} exited with {process.returncode}:\n{log.read_text()[-3000:]}")
        self.status = process.returncode
        return [times[0], *loads[:1]]


class Fleet:
    """One program's machines, and their remote."""

    def __init__(self, folder: Path, program: str) -> None:
        self._folder, self._program = folder, program
        self._remote, self._key = folder / "remote", folder / "ci.key"
        self._remote.mkdir(parents=True)
        self.own = Machine(folder / "own", program)

    def publish(self) -> None:
        """What CI does. Its folder then moves, so that no pod can use it."""
        Machine(self._folder / "keys", self._program).kernelcache("keygen", self._key)
        ci = self._machine("ci", KERNELCACHE_SIGNING_KEY=self._key)
        ci.start("--tag", "app")
        ci.kernelcache("push", "--tag", "app")
        ci.home.rename(self._folder / "gone")

    def pod(self, name: str) -> Machine:
        return self._machine(name, KERNELCACHE_TRUSTED_KEYS=Path(f"{self._key}.pub"))

    def compiles(self) -> int:
        """What a pod under `--strict` is seen to compile."""
        pod, file = self.pod("strict"), self._folder / "report.json"
        pod.start("--tag", "app", "--strict", "--report", str(file))
        if not pod.status:
            return 0
        print((pod.home / "log").read_text()[-3000:], file=sys.stderr)
        report = json.loads(file.read_text())
        return max(1, len(report["misses"]) + len(report["uncovered"]))

    def _machine(self, name: str, **variables: Path) -> Machine:
        variables["KERNELCACHE_REMOTE"] = self._remote
        return Machine(self._folder / name, self._program, **variables)


def _chosen(names: tuple[str, ...]) -> Iterator[str]:
    if unknown := set(names) - PROGRAMS.keys():
        raise Unavailable(f"there is no program {min(unknown)}; valid: {', '.join(PROGRAMS)}")
    has_gpu = not platforms.find("cuda").devices()[0].startswith("cuda: none")
    for name in dict.fromkeys(names or PROGRAMS):
        program = PROGRAMS[name]
        missing = [package for package in program.packages.split() if not find_spec(package)]
        if missing := missing + ["an NVIDIA GPU"] * (program.needs_gpu and not has_gpu):
            print(f"{program.title} is left out, for want of {', '.join(missing)}")
        else:
            yield name


def _compile_bytecode(packages: set[str]) -> None:
    """As pip does. The first starts write that of the packages that these ones import."""
    folders = [path for name in packages for path in find_spec(name).submodule_search_locations]
    subprocess.run([sys.executable, "-m", "compileall", "-qqj0", *folders], check=False)


def run(folder: Path, *names: str) -> Iterator[Row]:
    chosen, failed = list(_chosen(names)), []
    _compile_bytecode({"kernelcache", *" ".join(PROGRAMS[n].packages for n in chosen).split()})
    fleets = {name: Fleet(folder / name, name) for name in chosen if name != "vllm"}

    def prepare(fleet: Fleet) -> int:
        fleet.publish()
        return fleet.compiles()

    with ThreadPoolExecutor(2 * len(PROGRAMS)) as pool:  # Of these, only cold starts are timed.
        colds = {name: pool.submit(fleet.own.start) for name, fleet in fleets.items()}
        checks = {name: pool.submit(prepare, fleet) for name, fleet in fleets.items()}
    for name, fleet in fleets.items():
        title = PROGRAMS[name].title
        try:
            (cold, *_), compiles = colds[name].result(), checks[name].result()
            fleet.own.start()  # Triton's second start compiles again, in another folder.
            rounds = [
                (fleet.own.start(), fleet.pod(f"pod{number}").start("--tag", "app"))
                for number in range(ROUNDS)
            ]
        except Failed as error:  # The others' minutes of compiling are not to be lost.
            print(error, file=sys.stderr)
            failed.append(name)
            continue
        (warm, *warm_load), (pod, *pod_load) = map(medians, zip(*rounds, strict=True))
        yield Row(title, pod, WARM, warm)
        yield Row(title, pod, COLD, cold)
        yield Row(title, compiles, STRICT, 0, unit="")
        if pod_load:
            yield Row(f"{title}: a pod's first load", *pod_load, WARM_LOAD, *warm_load)
    if "vllm" in chosen:
        (folder / "vllm").mkdir()
        yield from vllm_start.run(folder / "vllm")
    if failed:
        raise Failed(f"no figures for {', '.join(failed)}")
