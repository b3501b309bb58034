"""`run --verify`, against keys that have real holes."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from kernelcache.cache.comparison import compare
from tests.integrations.programs import Site, program
from tests.support import finish, need_program, write

# Each argument is NAME=CODE. The key has the name, and not the code.
TOY = """
    from kernelcache.integrations import FileGroup

    OPTIONS = {
        "pickled": {"pickles": True},
        "tuned": {"device": "H100"},
        "stamped": {"code": lambda files: {"line 1": files["code"].read_text().split()[0]}},
        "toolless": {"toolchain": None if os.environ.get("NO_COMPILER") else {"cc": "1"}},
    }
    given = []
    for name, code in (word.split("=") for word in sys.argv[1:]):
        group = FileGroup("toy", name, name=name, **OPTIONS.get(name, {}))
        if name == "timed":
            group.may_vary("it is timed")
        fits = (lambda files: files["code"].read_text() == code) if name == "checked" else None
        if not group.get(fits):
            if code == "fails":
                continue
            variant = code[0] if name == "guarded" else ""
            group.put({"code": code.encode(), "notes": b"none"}, variant=variant)
        given.append(group.get()["code"].read_text())
    report(given=given)
"""


def verify(site, *command, status=0, options=(), **variables):
    """Each entry's result by its name, and what was printed."""
    run = ("-m", "kernelcache", "run", "--verify", "--report", "report.json", *options, "--")
    done = finish(site.start(*run, *command, **variables), status)
    assert "Traceback" not in done.stderr, done.stderr
    site.log, site.verified = done.stderr, json.loads((site.folder / "report.json").read_text())
    return {row["name"]: row["result"] for row in site.verified["verified"]}, done.stdout


def contents(*folders):
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path / "ci")


@pytest.fixture
def toy(tmp_path):
    return program(tmp_path, TOY)


def test_each_kind_of_entry_gets_its_verdict_and_the_cache_stays_as_it_was(site, toy):
    cases = {
        "right": ("a", "a", "same"),
        "stale": ("a + b", "a - b", "differs"),
        "pickled": ("a", "a", "uncompared"),
        "tuned": ("1 ms", "2 ms", "uncompared"),
        "timed": ("a", "b", "uncompared"),
        "stamped": ("a Monday", "a Friday", "same"),
        "placed": ("in /home/ci/x.py", "in /srv/x.py", "uncompared"),
        "moved": ("a /home/ci/x.py", "b /srv/x.py", "differs"),
        "guarded": ("1a", "2b", "uncompared"),
        "broken": ("a", "fails", "uncompared"),
        "toolless": ("a", "b", "uncompared"),
        "checked": ("a", "b", None),
    }
    site.run(toy, *(f"{name}={case[0]}" for name, case in cases.items()), KERNELCACHE_TAG="t")
    before = contents(site.root)
    now = [*(f"{name}={case[1]}" for name, case in cases.items()), "new=a"]
    in_a_child = ("sh", "-c", '"$@"; true', "sh", sys.executable, toy, *now)
    variables = {"KERNELCACHE_ON_MISS": "error", "NO_COMPILER": 1}
    results, out = verify(site, *in_a_child, status=1, options=("--tag", "t"), **variables)
    assert results == {name: case[2] for name, case in cases.items() if case[2]}
    assert json.loads(out)["given"][1] == "a - b"
    assert contents(site.root) == before and not contents(site.temporary)
    assert "2 same, 2 different, 7 not compared" in site.log and "there is no compiler" in site.log

    told = r"differs: toy: stale \[\w+\]: code: `a \+ b` is now `a - b`; remove it with `(.*)`"
    site.cli(*shlex.split(re.search(told, site.log)[1])[1:], "--yes")
    assert site.run(toy, "stale=a - b", "right=b")["given"] == ["a - b", "a"]


def test_a_key_that_is_used_twice_is_compiled_twice(site, toy):
    site.run(toy, "f=a")
    assert verify(site, sys.executable, toy, "f=a", "f=b", "f=a", status=1)[0] == {"f": "differs"}


@pytest.mark.needs("obstore")
@pytest.mark.slow
def test_a_remote_is_read_and_never_written(site, toy, tmp_path):
    remote = {"KERNELCACHE_REMOTE": tmp_path / "remote", "KERNELCACHE_REMOTE_UPLOAD": 1}
    (tmp_path / "remote").mkdir()
    site.run(toy, "f=a", **remote)
    before, pod = contents(tmp_path / "remote"), Site(tmp_path / "pod", **remote)
    assert verify(pod, sys.executable, toy, "f=b", "g=a", status=1)[0] == {"f": "differs"}
    assert "it is in the remote" in pod.log
    assert contents(tmp_path / "remote") == before and not pod.root.exists()


def test_a_run_that_verifies_nothing_does_not_pass(site, toy):
    assert verify(site, sys.executable, toy, "f=a", status=1)[0] == {}
    assert "nothing was verified" in site.log
    verify(site, "sh", "-c", "exit 7", status=7)
    both = site.start("-m", "kernelcache", "run", "--verify", "--strict", "--", "true")
    assert "compiles everything" in finish(both, 2).stderr


def test_a_compiler_that_reads_what_no_key_has(site, tmp_path):
    """Through `kc.load` and the launcher."""
    hidden, gcc = write(tmp_path / "hidden", "1"), need_program("gcc")
    adding = f'case "$*" in *seven*|*kc.unit*) set -- -DN=$(cat {hidden}) "$@";; esac'
    wrapper = write(tmp_path / "bin/gcc", f'#!/bin/sh\n{adding}\nexec {gcc} "$@"\n')
    wrapper.chmod(0o755)
    code = f"""
        import subprocess
        import kernelcache as kc

        Path("seven.c").write_text("int seven(void) {{ return N; }}")
        kc.load(kc.KernelSpec(Path("seven.c"), name="seven", backend="ctypes"))
        launcher = Path(sys.executable).with_name("kernelcache-cc")
        subprocess.run([launcher, "{wrapper}", "-c", "seven.c", "-o", "seven.o"], check=True)
        report()
    """
    script, site.variables = program(tmp_path, code), {"CC": wrapper, "CXX": wrapper}
    site.run(script)
    pod = site.copy_to(tmp_path / "another pod")
    assert verify(pod, sys.executable, script)[0] == {"seven": "same", "seven.c": "same"}
    hidden.write_text("2")
    stale = {"seven": "differs", "seven.c": "differs"}
    assert verify(pod, sys.executable, script, status=1)[0] == stale
    assert "seven.o: its binary code differs" in pod.log


def test_objects_are_compared_by_their_code_and_what_it_calls(tmp_path):
    def built(folder, text):
        source = write(tmp_path / folder / f"{folder}.c", f"int f(void), g(void);\n{text}")
        subprocess.run([need_program("gcc"), "-g", "-c", source, "-o", tmp_path / "o"], check=True)
        return {folder: (tmp_path / "o").read_bytes()}

    stored = built("ci", "int h(void) { return f(); }")
    assert compare(stored, built("a_pod", "\nint h(void) { return f(); }")).result == "same"
    assert compare(stored, built("ci", "int h(void) { return g(); }")).result == "differs"


def stale_after_a_change(site, tmp_path, code):
    """The rows that differ on a pod, once FACTOR has changed."""
    site.run(script := program(site.folder, code), FACTOR=2)
    pod = site.copy_to(tmp_path / "pod")
    verify(pod, sys.executable, shutil.copy(script, pod.folder), status=1, FACTOR=3)
    return [row for row in pod.verified["verified"] if row["result"] == "differs"]


@pytest.mark.slow
@pytest.mark.needs("triton")
def test_triton_with_only_its_own_key(site, tmp_path):
    code = """
        import triton, triton.language as tl
        from triton.backends.compiler import GPUTarget
        from kernelcache.integrations.frameworks.triton import manager

        manager.values_of = lambda given: manager.Values()

        @triton.constexpr_function
        def factor():
            return int(os.environ["FACTOR"])

        @triton.jit
        def scale(x):
            tl.store(x, tl.load(x) * factor())

        source = triton.compiler.ASTSource(scale, {"x": "*fp32"})
        triton.compile(source, target=GPUTarget("cuda", 90, 32))
        report()
    """
    (row,) = stale_after_a_change(site, tmp_path, code)
    assert row["file"] == "scale.ttir" and re.search(r"2\.0.* is now .*3\.0", row["reason"])


@pytest.mark.slow
@pytest.mark.needs("numba")
def test_numba_with_a_key_that_lacks_a_global(site, tmp_path):
    code = """
        import numba, numpy as np
        from kernelcache.integrations.frameworks.numba import keys

        keys.parts = lambda *given: {"code": "any"}
        TABLE = np.arange(3.0) * int(os.environ["FACTOR"])
        report(value=numba.njit(lambda i: TABLE[i])(1))
    """
    assert [row["file"] for row in stale_after_a_change(site, tmp_path, code)] == ["LLVM IR"]


@pytest.mark.slow
@pytest.mark.needs("torch")
def test_a_backward_graph_with_only_torchs_own_key(site, tmp_path):
    code = """
        import torch, torch._inductor.config
        from kernelcache.integrations.frameworks.inductor.keys import Keys

        Keys.parts = lambda *given: {}
        torch._inductor.config.cpp.vec_isa_ok = True

        @torch.library.custom_op("toy::same", mutates_args=())
        def same(x: torch.Tensor) -> torch.Tensor:
            return x.clone()

        same.register_fake(torch.empty_like)
        # A product needs no C++ compiler.
        same.register_autograd(lambda _, g: g @ (g if os.environ["FACTOR"] == "2" else g.T))
        for os.environ["FACTOR"] in dict.fromkeys(["2", os.environ["FACTOR"]]):
            torch._dynamo.reset()  # What this process has compiled must not hide the second one.
            torch.compile(lambda x: same(x))(torch.ones(2, 2, requires_grad=True)).sum().backward()
        report()
    """
    (row,) = stale_after_a_change(site, tmp_path, code)
    assert "the backward graph" in row["file"]
