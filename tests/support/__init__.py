"""What the tests share. Real processes and real compilers; nothing here is in the wheel."""

import importlib.util
import json
import os
import shlex
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import kernelcache as kc

REPOSITORY = Path(__file__).resolve().parents[2]
AXPY = """
void axpy(float a, const float* x, float* y, long n) {
  for (long i = 0; i < n; ++i) y[i] += a * x[i];
}
"""


def absent(what):
    """Skip for want of software. CI installs all of it, so there it is a failure."""
    if os.environ.get("KC_TESTS_REQUIRE_ALL"):
        pytest.fail(f"{what} is absent")
    pytest.skip(f"{what} is absent", allow_module_level=True)


def need_program(name):
    return shutil.which(name) or absent(f"the program {name}")


def need_package(*names):
    """Does not import them."""
    for name in names:
        if importlib.util.find_spec(name) is None:
            absent(f"the package {name}")


def unprivileged(user):
    """A command prefix. Root ignores modes, so it drops to `user`, who may still read Python."""
    if os.geteuid() != 0:
        return []
    reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    return [
        need_program("setpriv"),
        f"--reuid={user}",
        f"--regid={user}",
        "--clear-groups",
        *reading,
    ]


def environment(**changes):
    """This process's variables, with changes; None removes one."""
    merged = {**os.environ, **changes}
    return {name: str(value) for name, value in merged.items() if value is not None}


def start_python(code, *args, prefix=(), cwd=None, **variables):
    """A new process that has `kc`, `Path`, `json`, `os` and `sys` imported."""
    program = "import json, os, sys\nfrom pathlib import Path\nimport kernelcache as kc\n"
    return subprocess.Popen(
        [*prefix, sys.executable, "-c", program + textwrap.dedent(code), *map(str, args)],
        env=environment(**variables),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, status=0):
    out, err = process.communicate()
    assert process.returncode == status, f"exit {process.returncode}\n{out}\n{err}"
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run_python(code, *args, **options):
    return finish(start_python(code, *args, **options))


def cli(*args, status=0, stdin="", cwd=None, **variables):
    done = subprocess.run(
        [sys.executable, "-m", "kernelcache", *map(str, args)],
        env=environment(**variables),
        cwd=cwd,
        input=stdin,
        capture_output=True,
        text=True,
    )
    assert done.returncode == status, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def cli_json(*args, **options):
    return json.loads(cli(*args, "--json", **options).stdout)


def write(path, text, mode=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    if mode is not None:
        path.chmod(mode)
    return path


def wait_until(condition, what):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)


class CountingCompiler:
    """A wrapper script that logs each run. `before` and `after` are shell, run around compiles."""

    def __init__(self, folder, real=None, before=":", after=":", name="counting-c++"):
        real = real or shutil.which("g++") or need_program("clang++")
        self.log = folder / f"{name}.log"
        self.path = write(
            folder / name,
            f"""#!/bin/sh
printf '%s\\n' "$*" >> {shlex.quote(str(self.log))}
case " $* " in *" --dryrun "*) ;; *" -c "*)
  {before}
  {shlex.quote(str(real))} "$@" || exit
  {after}
  exit 0 ;;
esac
exec {shlex.quote(str(real))} "$@"
""",
            0o755,
        )

    @property
    def runs(self):
        return self.log.read_text().splitlines() if self.log.exists() else []

    @property
    def compiles(self):
        return sum(" -c " in f" {run} " and "--dryrun" not in run for run in self.runs)


def value_spec(value="VALUE", before="", **fields):
    """The quickest real kernel: `f()` returns `value`."""
    source = f'{before}\nextern "C" int f() {{ return {value}; }}\n'
    return kc.KernelSpec(source, **{"functions": ["f"], "backend": "ctypes", **fields})


LOAD_VALUE = """
source = f'extern "C" int f() {{ return {sys.argv[1]}; }}'
module = kc.load(source, functions=["f"], backend="ctypes")
print(module.f(), module.cache_info.origin)
"""


class BytesAdapter:
    """A library adapter with no compiler, for tests of the store that need many entries."""

    name = "bytes"
    targets = ("cpu",)

    def __init__(self, size=0, version="1", metadata=None):
        self.size, self.version, self.metadata = size, version, metadata or {}

    def identity(self, spec):
        return {"version": self.version}

    def build(self, spec, workdir):
        (workdir / "out.bin").write_text(spec.source.ljust(self.size))
        return kc.Library(workdir / "out.bin", metadata=self.metadata)

    def load(self, library):
        return {"text": library.path.read_text().rstrip()}


def bytes_spec(text):
    return kc.KernelSpec(str(text), backend="bytes", name=str(text))
