"""`run --strict` passes only if nothing compiled, and fails only if something did or may have."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

import pytest

import kernelcache
from tests.support import cli, environment, need_program, servers, unprivileged, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can watch processes")

RUN = [sys.executable, "-m", "kernelcache", "run"]
# A process can have one seccomp listener, so the inner `run` has to use ptrace, as under gVisor.
WAYS = {"seccomp": [], "ptrace": ["run", "--report", os.devnull, "--", *RUN[:-1]]}
COMPILING = {
    "make": "make -s make.o",
    "script": "./build",
    "substitution": 'x=$("$(echo g)cc" -c substitution.c)',
    "cleared": 'env -i "$(command -v gcc)" -S cleared.c',
    "c": "./starter",
    "renamed": "./other -c renamed.c",
    "response": "echo -c response.c > words; gcc @words",
    "thread": f"{sys.executable} thread.py",
}
IDLE = """
    gcc --version; gcc -v; gcc -dumpversion; gcc -march=native -Q --help=target; gcc -E c.c
    gcc -M c.c; gcc -fsyntax-only c.c; gcc -### -c c.c; echo gcc -c c.c; false && gcc -c c.c
    gcc -shared ready.o -o ready.so; make -s ready.o
"""


@pytest.fixture
def strict(tmp_path):
    """The lines of the report's `uncovered`, by which the status must go."""

    def strict(*words, way=(), status=None, **variables):
        report = tmp_path / "report.json"
        words = [*way, "run", "--strict", "--skip", "compilers", "--report", report, *words]
        done = subprocess.run(
            [*RUN[:-1], *words], cwd=tmp_path, env=environment(**variables), capture_output=True
        )
        found = json.loads(report.read_text())["uncovered"]
        assert done.returncode == (bool(found) if status is None else status), done.stderr
        return [f"{line['framework']}: {line['what']}" for line in found]

    return strict


@pytest.fixture
def project(tmp_path):
    for name in [*COMPILING, "ready"]:
        write(tmp_path / f"{name}.c", "int f(void) { return 1; }")
    write(tmp_path / "build", "#!/bin/sh\nexec cc -c script.c").chmod(0o755)
    write(tmp_path / "main.c", '#include <stdlib.h>\nint main() { return system("gcc -c c.c"); }')
    thread = "threading.Thread(target=os.system, args=['gcc -c thread.c']).start()"
    write(tmp_path / "thread.py", f"import os, threading; {thread}")
    (tmp_path / "other").symlink_to(os.path.realpath(need_program("gcc")))
    subprocess.run("gcc main.c -o starter && gcc -c ready.c", shell=True, cwd=tmp_path, check=True)  # noqa: S602
    need_program("make")


@pytest.mark.parametrize("way", WAYS)
def test_it_sees_the_compiles_that_strace_sees(strict, project, tmp_path, way):
    script = "\n".join([IDLE, *COMPILING.values()])
    log = tmp_path / "strace.log"
    witness = [need_program("strace"), "-fqq", "--trace=execve", "-s999", "-o", log]
    subprocess.run([*witness, "sh", "-c", script], cwd=tmp_path, capture_output=True, check=True)
    starts = [line for line in log.read_text().splitlines() if '/cc1"' in line]
    making = [line for line in starts if not re.search('"-E"|--help|-fsyntax-only', line)]
    compiled = sorted(re.search(r'"(\w+\.c)"', line)[1] for line in making)
    assert compiled == sorted(f"{name}.c" for name in COMPILING)
    (tmp_path / "make.o").unlink()
    found = strict("sh", "-c", script, way=WAYS[way])
    assert sorted(line.split()[-1] for line in found) == compiled
    assert strict("sh", "-c", IDLE, way=WAYS[way]) == []


@pytest.mark.parametrize("way", WAYS)
def test_a_daemon_outlives_the_watch_and_a_stop_lasts(strict, tmp_path, way):
    daemon = "while [ ! -e go ]; do sleep 0.05; done; env echo started > next; mv next done"
    stop = "sleep 60 & sleep 0.1; kill -STOP $!; sleep 0.2; ps=$(cat /proc/$!/stat); kill -9 $!"
    script = f"({daemon}) >/dev/null 2>&1 & {stop}; echo $ps | grep -q ') [Tt] '"
    assert strict("sh", "-c", script, way=WAYS[way]) == []
    (tmp_path / "go").touch()
    for _ in range(400):
        time.sleep(0 if (tmp_path / "done").exists() else 0.05)
    assert (tmp_path / "done").read_text() == "started\n"


def test_a_debugger_works_and_no_way_to_watch_is_a_failure(strict):
    tracer = [need_program("strace"), "-f", "-o", os.devnull]
    assert strict(*tracer, "true") == []
    way = ["run", "--report", os.devnull, "--", *tracer, *RUN[:-1]]
    (line,) = strict("true", way=way)
    assert "could not watch" in line and "neither seccomp nor ptrace" in line


def test_it_needs_no_privilege():
    with servers.another_users_folder() as home:
        write(home / "k.c", "")
        command = ["sh", "-c", "env -i PATH=/usr/bin /usr/bin/gcc -c k.c"]
        words = [*unprivileged(servers.NOBODY), *RUN, "--strict", *command]
        own = dict.fromkeys(("HOME", "TMPDIR", "XDG_CONFIG_HOME", "KERNELCACHE_DIR"), home)
        done = subprocess.run(words, cwd=home, env=environment(**own), capture_output=True)
        assert done.returncode == 1 and b"the command: gcc k.c" in done.stderr


def test_without_the_watch_python_still_tells(strict, tmp_path):
    write(tmp_path / "k.c", "")
    off = ["--skip", "process_watch", "--allow", "process_watch"]
    code = "import subprocess; subprocess.run(['gcc', '-c', 'k.c'])"
    assert strict(*off, "true", status=0) != []
    assert "<string>: gcc k.c" in strict(*off, sys.executable, "-c", code)


def test_a_build_that_stores_nothing_is_still_a_compile(strict, tmp_path):
    write(tmp_path / "k.c", "not C")
    code = """import subprocess; from kernelcache.integrations import FileGroup
with FileGroup("myjit", "a", kind="support").claim(): subprocess.run(["gcc", "-c", "k.c"])"""
    assert strict(sys.executable, "-c", code) == ["myjit: gcc k.c"]


def test_a_named_compile_may_be_allowed(strict, tmp_path):
    write(tmp_path / "probe.c", "")
    write(tmp_path / "pkg.py", "import subprocess; subprocess.run('gcc -c probe.c', shell=True)")
    command = [sys.executable, "-c", "import pkg"]
    for name, status in {"pkg": 0, "pkg: gcc probe.c": 0, "*probe.c": 0, "gcc k.c": 1}.items():
        assert strict("--allow", name, *command, status=status) == ["pkg: gcc probe.c"]
    assert "needs --strict" in cli("run", "--allow", "pkg", "true", status=2).stderr


def test_each_python_is_reached_or_named(strict, tmp_path):
    for name in ("with", "bare"):
        venv.create(tmp_path / name, symlinks=True)
    (site,) = (tmp_path / "with/lib").glob("*/site-packages")
    package = Path(kernelcache.__file__).parent
    (site / "kernelcache").symlink_to(package)
    shutil.copy(package / "run/startup/kernelcache.pth", site)
    write(site / "a.pth", f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    write(site / "triton.py", "__version__ = '1.0'")
    write(tmp_path / "tracer/sitecustomize.py", "import sys; sys.traced = True")
    hooked = "import sys; (_,) = [f for f in sys.meta_path if hasattr(f, 'kernelcache_pending')]"
    script = f"""
        with/bin/python -I -c "{hooked}" && with/bin/python -Ec "{hooked}" &&
        PYTHONPATH=tracer with/bin/python -c "{hooked}; sys.traced" &&
        bare/bin/python -W ignore -c pass -S && bare/bin/python -I --version"""
    assert strict("sh", "-c", script) == []
    script = """
        with/bin/python -Sc 1; env -i with/bin/python -c 2; bare/bin/python -X dev -I -c 3
        with/bin/python -I -c 'import triton'; bare/bin/python -c 'import jax'"""
    write(tmp_path / "jax/__init__.py", "from jax._src import compiler, compilation_cache")
    write(tmp_path / "jax/_src/compiler.py", "")
    write(tmp_path / "jax/_src/compilation_cache.py", "")
    found = "\n".join(strict("sh", "-c", script, PYTHONPATH=None))
    for why in ("1`.*with -S", "2`.*environment", "3`.*PYTHONPATH", "older", "cannot import"):
        assert re.search(why, found), found
    plain = [tmp_path / "with/bin/python", "-c", "import sys; print(sys.meta_path)"]
    assert "kernelcache_hook" not in subprocess.check_output(plain, env=environment(), text=True)


def test_a_skipped_framework_is_not_watched_once_it_is_imported(strict, tmp_path):
    write(tmp_path / "triton.py", "")
    assert strict("--skip", "triton", sys.executable, "-c", "") == []
    found = strict("--skip", "triton", sys.executable, "-c", "import triton")
    assert found == ["triton: could not watch it, because it is skipped"]


NVRTC = """
import ctypes
from cuda.bindings import nvrtc
source = b"__global__ void k() {}"
nvrtc.nvrtcVersion()
library = ctypes.CDLL("libnvrtc.so.13")
function, program = library.nvrtcCompileProgram, ctypes.c_void_p()
function.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p]
library.nvrtcCreateProgram(ctypes.byref(program), source, b"k.cu", 0, None, None)
"""
NVRTC_CALLS = """
assert function(program, 0, None) == 0
_, program = nvrtc.nvrtcCreateProgram(source, b"k", 0, [], [])
assert nvrtc.nvrtcCompileProgram(program, 0, []) == (0,)
"""


@pytest.mark.slow
@pytest.mark.needs("cuda.bindings")
def test_nvrtc_counts_when_it_is_called_and_not_when_it_is_loaded(strict, tmp_path):
    assert strict(sys.executable, "-c", NVRTC) == []
    found = strict(sys.executable, "-c", NVRTC + NVRTC_CALLS)
    assert found == ["<string>: NVRTC compiled a program"]
    assert json.loads((tmp_path / "report.json").read_text())["uncovered"][0]["count"] == 2


TUNERS = """
import contextlib, importlib
from kernelcache.run.compile_watch import _SEAMS
for module in {}:
    holder, name = _SEAMS[module][0].split(".")
    with contextlib.suppress(TypeError):  # Timing needs a GPU.
        getattr(getattr(importlib.import_module(module), holder), name)()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "modules",
    [
        pytest.param(["tilelang.autotuner.tuner"], marks=pytest.mark.tilelang),
        pytest.param(
            ["torch._inductor.runtime.triton_heuristics", "flashinfer.autotuner"],
            marks=pytest.mark.needs("torch", "flashinfer"),
        ),
    ],
)
def test_the_autotuners_still_have_the_functions_that_are_watched(strict, modules):
    found = strict(sys.executable, "-c", TUNERS.format(modules))
    assert ["timed a kernel" in line for line in found] == [True] * len(modules)
