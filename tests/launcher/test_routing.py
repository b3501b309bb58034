"""Under `run`, the compilers that a program starts go through the launcher, unnoticed."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support import environment, need_program, write

STARTS = """
import os, shutil, subprocess
gcc = shutil.which("gcc")
subprocess.run(["gcc", "-c", "listed.c"], check=True)
subprocess.run([gcc, "-c", "absolute.c"], check=True, env={"PATH": os.environ["PATH"]})
subprocess.run(f"{gcc} -c shell.c && true", shell=True, check=True)
assert not os.system("cd . && cc -shared -fPIC system.c -o system.so")
subprocess.run(["make", "-s", "made.o"], check=True)
subprocess.run("./script", check=True, env=dict(os.environ))
"""
NAMES = ["absolute.c", "listed.c", "made.c", "script.c", "shell.c", "system.c"]

OBSERVES = """
import os, pickle, shutil, subprocess
assert pickle.loads(pickle.dumps(os.system)) is os.system
print(os.environ["PATH"], shutil.which("gcc"), shutil.which("clang-0"))
for command in (
    ["gcc", "--version"], ["gcc", "-c", "bad.c"], ["gcc", "warns.c"], ["gcc", "-c", "absent.c"],
    ["gcc", "unlinked.c"], ["which", "gcc"], "which -a gcc", "gcc -v", "gcc -c bad.c", "./a.out",
    "command -v clang-0", "clang-0 -c bad.c", ["clang-0", "-c", "bad.c"], "gcc -E - < warns.c",
):
    try:
        print(subprocess.run(command, shell=isinstance(command, str), capture_output=True))
    except OSError as error:
        print(repr(error), error.filename)
"""

IN_TEMPORARY = """
import os, subprocess, sys, tempfile
folder = tempfile.mkdtemp()
source = tempfile.mkstemp(".c", dir=folder)[1]
open(source, "w").write("#include <assert.h>\\n" + sys.argv[1])
subprocess.run(["gcc", "-g", source, "-o", "program"], cwd=folder, check=True)
said = subprocess.run([f"{folder}/program"], capture_output=True, text=True)
assert source in said.stdout + said.stderr, said
debug = subprocess.check_output(["readelf", "-ws", "-wi", "-s", f"{folder}/program"], text=True)
assert folder in debug
for other in {*os.listdir(tempfile.gettempdir())} - {os.path.basename(folder)}:
    assert other not in debug
"""


@pytest.fixture
def run(tmp_path):
    """Returns the finished `run`, with the launcher's `tally` and the `uncovered` lines."""
    need_program("gcc")

    def run(*words, status=0, **variables):
        start = [sys.executable, "-m", "kernelcache", "run", "--report", "report.json"]
        done = subprocess.run(
            [*start, *words], cwd=tmp_path, env=environment(**variables), capture_output=True
        )
        assert done.returncode == status, done.stderr
        report = json.loads((tmp_path / "report.json").read_text())
        done.tally, done.uncovered = report["frameworks"].get("launcher"), report["uncovered"]
        return done

    return run


def test_each_way_to_start_a_compiler_is_cached(run, tmp_path):
    need_program("make")
    for name in NAMES:
        write(tmp_path / name, "int f(void) { return 1; }")
    write(tmp_path / "script", "#!/bin/sh\ngcc -c script.c\n", 0o755)
    program = write(tmp_path / "program.py", STARTS)
    cold = run(sys.executable, program)
    assert (cold.tally["compiled"], cold.tally["builds"], cold.uncovered) == (NAMES, 6, [])
    (tmp_path / "made.o").unlink()
    assert run("--strict", "sh", "-c", f"{sys.executable} program.py").tally["hits"] == 6
    assert run("--strict", "gcc", "-c", "listed.c").tally["hits"] == 1
    skipped = run("--skip", "compilers", "./script")
    assert (skipped.tally, len(skipped.uncovered)) == (None, 1)


def test_the_program_observes_the_same(run, tmp_path):
    write(tmp_path / "bad.c", "int f(void) { return x; }")
    write(tmp_path / "warns.c", '#warning "this"\nint main(void) { return 7; }')
    write(tmp_path / "unlinked.c", "int g(void); int main(void) { return g(); }")
    command = [sys.executable, write(tmp_path / "program.py", OBSERVES)]
    bare = subprocess.check_output(command, cwd=tmp_path, env=environment())
    for hits in (0, 1):
        ours = run("sh", "-c", '"$@"', "sh", *command)
        temporary = re.compile(rb"/cc\w{6}\.o")
        assert temporary.sub(b"", ours.stdout) == temporary.sub(b"", bare)
        assert ours.tally["hits"] == hits


def test_a_recorded_path_works_after_the_run(run, tmp_path, root):
    write(tmp_path / "a.c", "")
    write(tmp_path / "CMakeLists.txt", "project(a C)\nadd_library(a a.c)")
    cmake = need_program("cmake")
    found = run("sh", "-c", "cmake -B build >&2 && command -v gcc").stdout.strip()
    subprocess.run([found, "-c", "a.c"], cwd=tmp_path, env={"PATH": os.defpath}, check=True)
    assert (tmp_path / "a.o").exists()
    shutil.rmtree(root)
    subprocess.run([cmake, "--build", "build"], cwd=tmp_path, check=True, capture_output=True)


@pytest.mark.parametrize(("option", "after_a_miss"), [("--coverage", 0), ("-include absent.h", 1)])
def test_a_compile_that_is_passed_on_counts_once(run, tmp_path, option, after_a_miss):
    write(tmp_path / "a.c", "")
    done = run("--strict", "sh", "-c", f"gcc {option} -c a.c; true", status=1)
    misses = done.tally["misses"] if done.tally else 0
    assert (misses, len(done.uncovered)) == (after_a_miss, 1 - after_a_miss)


@pytest.mark.parametrize(
    ("source", "hits"),
    [
        ("int main(void) { assert(0); }", 1),
        ("int puts(const char*); int main(void) { puts(__FILE__); }", 0),
    ],
    ids=["assertion", "the program's own use"],
)
def test_random_temporary_names(run, tmp_path, source, hits):
    (temporary := tmp_path / "scratch").mkdir()
    command = [sys.executable, write(tmp_path / "program.py", IN_TEMPORARY), source]
    assert run(*command, TMPDIR=temporary).tally["builds"] == 1
    assert run(*command, TMPDIR=temporary).tally["hits"] == hits


def test_our_own_builds_are_left_alone_and_keep_their_keys(run, tmp_path):
    load = "import kernelcache as kc; kc.load('extern \"C\" void f() {}', backend='ctypes')"
    command = [sys.executable, write(tmp_path / "program.py", load)]
    assert run("sh", "-c", '"$@"', "sh", *command).tally is None
    subprocess.run(command, env=environment(KERNELCACHE_ON_MISS="error"), check=True)
    # Without the start-up module, Python still has the stand-ins on its PATH.
    script = 'env -u KERNELCACHE_INTEGRATIONS -u PYTHONPATH "$@"'
    run("sh", "-c", script, "sh", *command, KERNELCACHE_ON_MISS="error")
