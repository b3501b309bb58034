"""Precompiling runs in the background, within the limit on jobs, and ends with the program."""

import os
import shutil

import pytest

import kernelcache as kc
from kernelcache.adapters.shared_library import precompiled
from tests.support import CountingCompiler, finish, start_python, value_spec, wait_until

pytestmark = pytest.mark.gnu

PROGRAM = """
    from kernelcache.adapters.shared_library import precompiled
    precompiled._HEAVY_BYTES = 0
    for n in sys.argv[2:]:
        source = "#include <cstdio>\\nint f() { return %s; }" % n
        assert kc.load(source, functions=["f"], backend="ctypes").f() == int(n)
    while not os.path.exists(sys.argv[1]):
        __import__("time").sleep(0.01)
    print("done", flush=True)
"""


@pytest.fixture
def gated(tmp_path, monkeypatch):
    """A compiler that writes its pid before it precompiles, and then waits for the file `go`."""
    wait = f"until [ -e {tmp_path}/go ]; do sleep 0.02; done"
    before = f'case "$*" in *c++-header*) echo $$ >{tmp_path}/p; mv {tmp_path}/p {tmp_path}/pid; {wait};; esac'  # noqa: E501
    compiler = CountingCompiler(tmp_path / "bin", before=before)
    monkeypatch.setenv("CXX", str(compiler.path))
    monkeypatch.setenv("MAX_JOBS", "2")
    monkeypatch.setattr(precompiled, "_HEAVY_BYTES", 0)
    yield compiler
    (tmp_path / "go").touch()


def load(cache, *values):
    return [cache.load(value_spec(n, "#include <cstdio>")).f() for n in values]


def runs(compiler):
    """How many headers were precompiled, and how many kernels used one."""
    words = ("c++-header", "c++-cpp-output")
    return [sum(word in run for run in compiler.runs) for word in words]


def finish_background(cache, tmp_path):
    (tmp_path / "go").touch()
    (job,) = cache.planner.context.steps.in_background.values()
    job.future.result()


def test_no_build_waits_for_the_header(gated, cache, tmp_path):
    assert load(cache, 1, 2, 3) == [1, 2, 3]
    wait_until((tmp_path / "pid").exists, "the precompile")
    assert load(kc.KernelCache(), 4) == [4] and runs(gated) == [1, 0]
    finish_background(cache, tmp_path)
    assert load(cache, 5) == [5] and runs(gated) == [1, 1]


def test_with_one_job_the_third_kernel_precompiles(gated, cache, tmp_path, monkeypatch):
    monkeypatch.setenv("MAX_JOBS", "1")
    (tmp_path / "go").touch()
    assert load(cache, 1, 2) == [1, 2] and runs(gated) == [0, 0]
    assert load(cache, 3) == [3] and runs(gated) == [1, 1]
    assert not cache.planner.context.steps.in_background


def test_a_deleted_cache_is_not_brought_back(gated, cache, root, tmp_path):
    load(cache, 1, 2)
    wait_until((tmp_path / "pid").exists, "the precompile")
    shutil.rmtree(root)
    finish_background(cache, tmp_path)
    assert not root.exists()


def test_a_program_stops_a_first_try_and_finishes_a_second(gated, cache, tmp_path):
    pid = tmp_path / "pid"
    assert finish(start_python(PROGRAM, pid, 1, 2)).stderr == ""
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid.read_text()), 0)

    pid.unlink()
    third = start_python(PROGRAM, pid, 3)
    assert third.stdout.readline() == "done\n"
    assert "finishing a precompiled header" in third.stderr.readline()
    (tmp_path / "go").touch()
    finish(third)
    assert load(cache, 4) == [4] and runs(gated) == [2, 1]
