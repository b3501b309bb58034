"""Precompiling runs in the background, within the limit on jobs, and no program waits for it."""

import os
import shutil

import pytest

import kernelcache as kc
from kernelcache.adapters.shared_library import cxx
from tests.support import CountingCompiler, cli, finish, start_python, value_spec, wait_until

pytestmark = pytest.mark.gnu

PROGRAM = """
    from kernelcache.adapters.shared_library import cxx
    cxx._HEAVY_BYTES = 0
    for n in sys.argv[1:]:
        source = "#include <cstdio>\\nint f() { return %s; }" % n
        assert kc.load(source, functions=["f"], backend="ctypes").f() == int(n)
    import contextlib, os
    with contextlib.suppress(ChildProcessError):
        sys.exit(f"a child is left: {os.waitpid(-1, os.WNOHANG)}")
"""


@pytest.fixture
def gated(tmp_path, monkeypatch):
    """A compiler that writes its pid before it precompiles, and then waits for the file `go`."""
    wait = f"until [ -e {tmp_path}/go ]; do sleep 0.02; done"
    before = f'case "$*" in *c++-header*) echo $$ >{tmp_path}/p; mv {tmp_path}/p {tmp_path}/pid; {wait};; esac'  # noqa: E501
    # A kernel's compile lasts until its source has been looked at, as a heavy one would.
    before += '; case "$*" in *"c++ -c"*) sleep 0.5;; esac'
    compiler = CountingCompiler(tmp_path / "bin", before=before)
    monkeypatch.setenv("CXX", str(compiler.path))
    monkeypatch.setenv("MAX_JOBS", "2")
    monkeypatch.setattr(cxx, "_HEAVY_BYTES", 0)
    yield compiler
    (tmp_path / "go").touch()


def load(cache, *values):
    return [cache.load(value_spec(n, "#include <cstdio>")).f() for n in values]


def runs(compiler):
    """How many headers were precompiled, and how many kernels used one."""
    words = ("c++-header", "c++-cpp-output")
    return [sum(word in run for run in compiler.runs) for word in words]


def wait_for_the_process(cache):
    (thread,) = cache.planner.context.steps.precompiling.values()
    wait_until(lambda: not thread.is_alive(), "the end of the precompile")


def test_no_build_waits_for_the_header(gated, cache, tmp_path):
    assert load(cache, 1) == [1] and not cache.planner.context.steps.precompiling
    assert load(cache, 2, 3) == [2, 3]
    wait_until((tmp_path / "pid").exists, "the precompile")
    assert load(kc.KernelCache(), 4) == [4] and runs(gated) == [1, 0]
    (tmp_path / "go").touch()
    wait_for_the_process(cache)
    assert load(cache, 5) == [5] and runs(gated) == [1, 1]


def test_with_one_job_the_first_kernels_are_read_once(gated, cache, tmp_path, monkeypatch):
    monkeypatch.setenv("MAX_JOBS", "1")
    (tmp_path / "go").touch()
    assert load(cache, 1, 2, 3) == [1, 2, 3]
    assert not any("-E kc.unit.cpp" in run for run in gated.runs)
    assert load(cache, 4, 5) == [4, 5] and runs(gated) == [1, 1]
    assert not cache.planner.context.steps.precompiling


def test_deleting_the_cache_ends_the_work_for_it(gated, cache, root, tmp_path):
    load(cache, 1, 2)
    wait_until((tmp_path / "pid").exists, "the precompile")
    shutil.rmtree(root)
    wait_for_the_process(cache)
    assert not root.exists()
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_the_header_is_finished_after_the_program(gated, cache, tmp_path):
    for value in (1, 2):  # `finish` reads both pipes to their end.
        assert finish(start_python(PROGRAM, value)).stderr == ""
    wait_until((tmp_path / "pid").exists, "the precompile")
    (tmp_path / "go").touch()
    wait_until(lambda: "precompiled header" in cli("ls", "--all").stdout, "the header")
    assert load(cache, 3, 4) == [3, 4] and runs(gated) in ([1, 1], [1, 2])


def test_a_header_that_appears_while_the_compiler_runs_is_not_missed(tmp_path, monkeypatch):
    monkeypatch.setenv("MAX_JOBS", "2")
    late = tmp_path / "include/late.h"
    late.parent.mkdir()
    compiler = CountingCompiler(
        tmp_path / "bin", before=f"sleep 1; [ -e {tmp_path}/no ] || >{late}"
    )
    monkeypatch.setenv("CXX", str(compiler.path))
    source = "#include <cstdio>\nint v =\n#if __has_include(<late.h>)\n1 +\n#endif\n0;"
    spec = value_spec("v", source, include_dirs=[late.parent])
    assert kc.KernelCache().load(spec).f() == 1
    (tmp_path / "no").touch()
    late.unlink()
    assert kc.KernelCache().load(spec).f() == 0
