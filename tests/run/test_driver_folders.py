"""The integration `cuda_driver`, with a stand-in driver and made-up files; and once on a GPU."""

import fcntl
import json
import os
import signal
import struct
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest

from kernelcache.integrations.registry import child_variables
from kernelcache.run.driver_folders import _notes_access, _starts_with_imports
from kernelcache.run.driver_snapshots import is_whole
from tests.support import absent, cli, environment, need_package, wait_until, write

# Does as the driver and the jiterator do: reads a file by its name, or compiles and writes it.
JIT = """
import os, pathlib, sys
for name in sys.argv[1:]:
    is_drivers = "/" in name
    usual = "~/.nv/ComputeCache" if is_drivers else "~/.cache/torch/kernels"
    variable = "CUDA_CACHE_PATH" if is_drivers else "PYTORCH_KERNEL_CACHE_PATH"
    path = pathlib.Path(os.environ.get(variable, usual), name).expanduser()
    try:
        assert path.read_text() == name
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
        print(name)
    if is_drivers:
        (path.parents[2] / "index").write_text(str(os.getpid()))
"""
CUBIN = b"\x7fELF".ljust(32, b"\0") + struct.pack("<QQ6xHHHH2x", 128, 64, 56, 1, 64, 1) + bytes(120)


class Machine:
    def __init__(self, home, **variables):
        self.home, self.script = home, write(home / "jit.py", JIT)
        self.variables = {"HOME": home, "KERNELCACHE_DIR": home / "cache", **variables}

    def __call__(self, *words, status=0, **variables):
        return cli(*words, status=status, **self.variables | variables)

    def compiled(self, names, *options, **more):
        done = self("run", *options, sys.executable, self.script, *names.split(), **more)
        return " ".join(done.stdout.split())


@pytest.fixture
def machines(fake_driver, tmp_path, monkeypatch):
    for name in ("XDG_CACHE_HOME", "CUDA_CACHE_PATH", "PYTORCH_KERNEL_CACHE_PATH"):
        monkeypatch.delenv(name, raising=False)
    shared = {"LD_LIBRARY_PATH": fake_driver, "FAKE_GPUS": "90"}
    return (Machine(tmp_path / f"home{number}", **shared) for number in count())


@pytest.fixture
def remote(tmp_path, monkeypatch):
    need_package("obstore")
    (tmp_path / "remote").mkdir()
    monkeypatch.setenv("KERNELCACHE_REMOTE", str(tmp_path / "remote"))


@pytest.mark.slow
def test_a_pod_gets_both_folders_for_its_driver(machines, remote, tmp_path):
    ci, report, tag = next(machines), tmp_path / "report.json", ("--tag", "model")
    assert ci.compiled("0/0/a gamma", *tag, "--strict", status=1) == "0/0/a gamma"
    assert ci.compiled("0/0/a 1/0/b", *tag, "--report", report) == "1/0/b"
    (miss,) = json.loads(report.read_text())["misses"]
    assert miss["reason"] == "the CUDA driver wrote 1 file; the snapshot lacks 1/0/b"
    assert len(json.loads(ci("ls", "--json").stdout)) == 2
    ci("push", *tag)
    other = next(machines)  # Its snapshot is merged with the first.
    assert other.compiled("2/0/c", *tag, KERNELCACHE_REMOTE="") == "2/0/c"
    other("push", *tag)

    pod = next(machines)
    assert pod.compiled("0/0/a 1/0/b 2/0/c gamma", *tag, "--strict", "--report", report) == ""
    assert json.loads(report.read_text())["frameworks"]["cuda_driver"]["hits"] == 2
    assert not (pod.home / ".nv").exists()
    newer = next(machines)
    assert newer.compiled("0/0/a gamma", *tag, "--report", report, FAKE_DRIVER=98000) == "0/0/a"
    assert "built for another machine: driver" in report.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("named", [False, True])
def test_a_tag_takes_from_a_warm_machine_only_what_it_uses(machines, remote, tmp_path, named):
    if not _notes_access(tmp_path):
        absent("a filesystem with times of access")
    warm = next(machines)
    own = warm.home / ("mine" if named else ".nv/ComputeCache")
    warm.variables |= {"CUDA_CACHE_PATH": own} if named else {}
    for name in ("0/0/used", "0/0/private"):
        write(own / name, name).read_text()
    assert warm.compiled("1/1/lent 1/1/unused", "--tag", "old") == "1/1/lent 1/1/unused"
    assert (own / "1/1/lent").exists() == named
    assert warm.compiled("0/0/used 1/1/lent", "--tag", "new", "--strict") == ""
    warm("push", "--tag", "new")

    pod, folder = next(machines), tmp_path / "named"
    pod.variables |= {"CUDA_CACHE_PATH": folder} if named else {}
    names = "0/0/used 0/0/private 1/1/lent 1/1/unused"
    assert pod.compiled(names, "--tag", "new") == "0/0/private 1/1/unused"
    assert (folder / "0/0/used").exists() == named


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_server_keeps_its_whole_files(machines, number):
    server = next(machines)
    whole, half = server.home / "whole", server.home / "half"
    whole.write_bytes(CUBIN), half.write_bytes(CUBIN[:-1])
    script = 'cp "$0" "$1" "$PYTORCH_KERNEL_CACHE_PATH"; echo; exec sleep 600'
    command = [sys.executable, "-m", "kernelcache", "run", "sh", "-c", script, whole, half]
    options = {"env": environment(**server.variables), "stdout": subprocess.PIPE}
    with subprocess.Popen(command, process_group=0, **options) as process:
        process.stdout.readline()
        if number == signal.SIGKILL:
            wait_until(lambda: json.loads(server("ls", "--json").stdout), "the snapshot")
        os.killpg(process.pid, number)
    assert server("run", "sh", "-c", 'ls "$PYTORCH_KERNEL_CACHE_PATH"').stdout == "whole\n"


def test_no_start_of_a_jiterators_file_is_whole():
    for content in (CUBIN, b"//\n// Generated by NVIDIA NVVM Compiler\n\0"):
        assert [n for n in range(len(content) + 1) if is_whole(content[:n])] == [len(content)]


def test_nvrtc_in_a_counted_build_is_not_counted_again(machines, tmp_path):
    machine, report = next(machines), tmp_path / "report.json"
    code = f"""if True:
        from kernelcache.integrations import FileGroup
        with (group := FileGroup("myjit", "key")).claim():
            exec({JIT!r})
            group.put({{"a": b""}})"""
    machine("run", "--report", report, sys.executable, "-c", code, "0/0/a")
    assert list(json.loads(report.read_text())["frameworks"]) == ["myjit"]
    assert machine.compiled("0/0/a", "--strict") == ""


def test_what_is_off_is_left_alone_and_fails_strict(machines):
    machine, show = next(machines), ("sh", "-c", 'echo "$CUDA_CACHE_PATH"')
    done = machine("run", "--strict", *show, CUDA_CACHE_DISABLE=1, status=1)
    assert "could not watch the CUDA driver, because CUDA_CACHE_DISABLE is 1" in done.stderr
    skipped = machine("run", "--strict", "--skip", "cuda_driver", *show, status=1)
    assert "cuda_driver: could not watch it" in skipped.stderr
    no_driver = machine("run", "--strict", *show, FAKE_DRIVER=0)
    assert done.stdout == skipped.stdout == no_driver.stdout == "\n"

    code = "import os; os.environ['CUDA_CACHE_DISABLE'] = '%d'"
    machine("run", "--strict", sys.executable, "-c", code % 0)
    for command in (
        [sys.executable, "-c", code % 1],
        ["env", "CUDA_CACHE_PATH=elsewhere", sys.executable, "-c", "pass"],
    ):
        assert (
            "the command changed CUDA_CACHE_"
            in machine("run", "--strict", *command, status=1).stderr
        )


@pytest.mark.skipif(sys.platform != "linux", reason="/proc is absent")
@pytest.mark.parametrize(
    "step",
    [
        "import ctypes; print(flush=True); ctypes.CDLL('libm.so.6')",
        "import numpy; print(flush=True); import pydantic_core",
        "import subprocess; print(flush=True); subprocess.run('true')",
        "import pickle; print(flush=True); pickle.loads(pickle.dumps(os.system))('true')",
        "import jax",
    ],
)
def test_a_python_imports_beside_the_restore_and_waits_before_the_driver(tmp_path, step):
    write(tmp_path / "jax.py", "import pydantic_core; print(flush=True)")
    with open(tmp_path / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        environ = environment(**child_variables({}, ["jax"]), KERNELCACHE_RESTORING=lock.name)
        command = [sys.executable, "-c", f"import os; {step}; os.stat('restored')"]
        process = subprocess.Popen(command, env=environ, cwd=tmp_path, stdout=subprocess.PIPE)
        process.stdout.readline()
        waits = f"-> FLOCK ADVISORY READ {process.pid} "
        wait_until(lambda: waits in " ".join(Path("/proc/locks").read_text().split()), "its wait")
        (tmp_path / "restored").touch()
    assert (process.communicate()[0], process.returncode) == (b"", 0)


def test_only_a_python_with_our_start_up_module_starts_before_the_restore(tmp_path):
    serve = str(write(tmp_path / "serve", "#!/usr/bin/env python3\nfrom vllm import main", 0o755))
    python = sys.executable
    for command in ([serve], [python, "-u", serve], [python, "-c", "import os, torch"]):
        assert _starts_with_imports(command)
    for command in (["sh", serve], [python, "-S", serve], [python, "-c", "import os"], [python]):
        assert not _starts_with_imports(command)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.needs("torch")
def test_a_pod_of_eager_torch_compiles_nothing(remote, tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    code = """if True:
        import torch
        x = torch.rand(64) + 1
        assert torch.allclose(torch.special.i1(x.cuda()).cpu(), torch.special.i1(x))"""
    ci, pod = (Machine(tmp_path / name) for name in ("ci", "pod"))
    run = ("run", "--tag", "eager", "--strict", sys.executable, "-c", code)
    assert "torch's jiterator wrote 1 file" in ci(*run, status=1).stderr
    ci("push", "--tag", "eager")
    pod(*run)
