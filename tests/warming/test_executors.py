import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from contextlib import ExitStack

import pytest

import kernelcache as kc
from kernelcache.warming import executors
from tests.support import (
    CountingCompiler,
    finish,
    need_package,
    need_program,
    servers,
    wait_until,
    write,
)
from tests.support.shipping import echo, open_cache


class Elsewhere(Executor):
    """Runs each task with a cache of its own, and with the client's project out of sight."""

    def __init__(self, project, **variables):
        self.project = project
        self.variables = {"KERNELCACHE_DIR": project.with_name("worker"), **variables}
        self.tasks = []

    def submit(self, function, task):
        self.tasks.append(task)
        hidden = self.project.rename(self.project.with_name("hidden"))
        with pytest.MonkeyPatch.context() as patch:
            for name, value in self.variables.items():
                patch.setenv(name, str(value))
            (future := Future()).set_result(function(task))
        hidden.rename(self.project)
        return future


@pytest.fixture
def project(tmp_path):
    (tmp_path / "a project").mkdir()
    return tmp_path / "a project"


def kernel(source, **fields):
    return kc.KernelSpec(source, functions=["f"], backend="ctypes", **fields)


def test_headers_travel_by_every_route_and_nothing_else_does(project, cache, caplog):
    for name, text in {
        "src/f.cpp": '#include "beside.h"\n#include <deep/a.h>\n#include <flag.h>\n'
        '#if __has_include("maybe.h")\nint f() { return A + B + C + D + E; }\n#endif\n',
        "src/beside.h": '#include "../up.h"\n',
        "src/maybe.h": "",
        "up.h": "#define A 1\n",
        "include/deep/a.h": '#pragma once\n#include "b.h"\n',
        "include/deep/b.h": '#include "a.h"\n#define B 20\n',
        "include/unused.h": "",
        "flagged/flag.h": "#define C 300\n",
        "forced.h": '#include "forced2.h"\n#define D 4000\n',
        "forced2.h": "#define E 50000\n",
    }.items():
        write(project / name, text)
    flags = ["-isystem", project / "flagged", "-include", project / "forced.h"]
    spec = kernel(project / "src/f.cpp", include_dirs=[project / "include"], flags=flags)
    workers = Elsewhere(project)
    assert kc.warm(spec, cache=cache, executor=workers).built
    assert kc.warm(spec, cache=cache, executor=workers).cached
    (task,) = workers.tasks
    assert caplog.text == "" and not any("unused" in path for path in task.files)
    assert cache.load(spec).f() == 54321 and cache.stats.builds == 1


def test_a_computed_include_an_archive_and_a_hooks_text_travel(project, root, caplog):
    write(project / "g.c", "int g(void) { return 20; }")
    subprocess.run([need_program("cc"), "-fPIC", "-c", "g.c"], cwd=project, check=True)
    subprocess.run([need_program("ar"), "rcs", "libg.a", "g.o"], cwd=project, check=True)
    write(project / "arch/big.h", "#define A 1\n")
    source = (
        '#define S(x) #x\n#include S(big.h)\nextern "C" int g();\nint f() { return A + g() + H; }'
    )
    spec = kernel(source, include_dirs=[project / "arch"], link_flags=[f"-L{project}", "-lg"])
    cache = kc.KernelCache(root, hook=lambda text, target: f"#define H 300\n{text}")
    assert kc.warm(spec, cache=cache, executor=Elsewhere(project)).built and caplog.text == ""
    assert cache.load(spec).f() == 321 and cache.stats.builds == 1


def test_a_header_that_the_scan_cannot_see_means_a_local_build(project, cache, caplog):
    write(project / "features.h", "#include_next <features.h>\n#define SHADOWED\n")
    source = "#include <stdlib.h>\nint f() {\n#ifdef SHADOWED\nreturn 1;\n#endif\nreturn 0; }"
    spec = kernel(source, include_dirs=[project])
    assert kc.warm(spec, cache=cache, executor=Elsewhere(project)).built
    if sys.platform == "linux":
        assert "here, not on a worker" in caplog.text and cache.load(spec).f() == 1


def test_a_workers_error_has_the_clients_paths(project, cache):
    spec = kernel(write(project / "f.cpp", "\nint f() { return oops; }"))
    (failed,) = kc.warm(spec, cache=cache, executor=Elsewhere(project)).failed
    assert f"\n{project}/f.cpp:2:" in failed.detail


def test_a_worker_with_another_compiler_is_a_failure(project, cache, tmp_path):
    workers = Elsewhere(project, CXX=CountingCompiler(tmp_path / "bin").path)
    (failed,) = kc.warm(kernel("int f() { return 1; }"), cache=cache, executor=workers).failed
    assert "this machine would not load it" in failed.detail and "compiler" in failed.detail


def test_a_workers_build_joins_the_clients_tag(project, root):
    cache = kc.KernelCache(root, tag="t")
    report = kc.warm(kernel("int f() { return 1; }"), cache=cache, executor=Elsewhere(project))
    assert [member.key for member in cache.builds.tiers.tagged("t")] == [report.built[0].key]


def test_an_adapter_passed_as_an_argument_builds_here(project, root):
    workers = Elsewhere(project)
    assert kc.warm(echo(), cache=open_cache(root), executor=workers).built and not workers.tasks


@pytest.mark.parametrize(
    ("end", "message"),
    [(Future.cancel, "cancelled"), (lambda f: f.set_exception(MemoryError()), "MemoryError")],
)
def test_a_lost_task_fails_its_kernel(end, message):
    class Losing(Executor):
        def submit(self, function, task):
            end(future := Future())
            return future

    assert message in kc.warm(kernel("int f();"), executor=Losing()).failed[0].detail


@pytest.mark.slow
def test_a_result_lost_with_its_scheduler_is_not_awaited():
    need_package("distributed")
    with (
        servers.another_users_folder() as home,
        ExitStack() as running,
        executors.dask_executor(
            running.enter_context(servers.dask_cluster(home, workers=0)).address
        ) as executor,
    ):

        def strand(function, task):
            running.close()
            return Future()

        executor.submit = strand
        specs = [kernel(f"int f() {{ return {n}; }}") for n in range(2)]
        report = kc.warm(specs, executor=executor, jobs=1)
    assert ["scheduler is lost" in failed.detail for failed in report.failed] == [True, True]


def test_a_process_pool_builds_into_the_clients_cache(root, tmp_path):
    cache = kc.KernelCache(tmp_path / "other", on_miss="error")
    specs = [kernel(f"int f() {{ return {n}; }}") for n in range(3)]
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        assert len(kc.warm(specs, cache=cache, executor=pool).built) == 3
    assert [cache.load(spec).f() for spec in specs] == [0, 1, 2] and not root.exists()


@pytest.mark.slow
def test_dask_finishes_with_a_worker_killed_midway(project, root, monkeypatch):
    write(project / "include/base.h", "#define BASE 100\n")
    source = write(project / "f.cpp", "#include <base.h>\nint f() { return BASE + N; }\n")
    fields = 'source = "f.cpp"\nfunctions = "f"\nbackend = "ctypes"\ninclude_dirs = "include"'
    manifest = write(project / "k.toml", f"[[kernel]]\n{fields}\nmatrix.N = [0, 1, 2, 3, 4, 5]")
    project.chmod(0o700)  # The workers are another user's, so they cannot read it.

    with servers.another_users_folder() as home:
        # Each compile waits until the test has killed a worker that is in the middle of one.
        held = f'touch "$HOME/busy"; until [ -e {home}/go ] || [ ! -e {home} ]; do sleep 0.1; done'
        compiler = CountingCompiler(home / "bin", before=held)
        (home / "bin").chmod(0o777)
        with servers.dask_cluster(home, CXX=compiler.path) as cluster:
            monkeypatch.delenv("CXX", raising=False)
            monkeypatch.setenv("PATH", "")
            client = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "kernelcache",
                    "warm",
                    manifest,
                    "--scheduler",
                    cluster.address,
                ],
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            doomed, survivor = cluster.workers
            wait_until(lambda: (doomed.folder / "busy").exists() or client.poll(), "a build")
            os.kill(doomed.process.pid, signal.SIGKILL)
            (home / "go").touch()
            assert finish(client).stdout.endswith("6 built, 0 cached, 0 failed, 0 memory-only\n")
            assert len(list(survivor.folder.glob("cache/v1/records/*/*/*"))) == 6

    cache = kc.KernelCache(root, on_miss="error")
    specs = [kernel(source, include_dirs=[project / "include"], defines={"N": n}) for n in range(6)]
    assert [cache.load(spec).f() for spec in specs] == list(range(100, 106))


@pytest.mark.slow
@pytest.mark.parametrize(
    "form, why", [("{}:{}", "Timed out"), ("tpc://{}:{}", "scheme"), ("{}", "port")]
)
def test_an_absent_scheduler_is_named(monkeypatch, form, why):
    need_package("distributed")
    monkeypatch.setattr(executors, "_CONNECT_SECONDS", 0.2)
    address = form.format(servers.HOST, *servers.free_ports(1))
    with (
        pytest.raises(kc.SpecError, match=f"cannot reach a Dask scheduler at {address} .*{why}"),
        executors.dask_executor(address),
    ):
        pass
