"""`run --report`, `run --strict`, and the warning about a compile outside the cache."""

import json
import signal
import subprocess
import sys

import pytest

from kernelcache.run.compile_watch import compile_by
from tests.support import cli, need_program, run_python, write

JIT = """
import os, subprocess, sys
from kernelcache.integrations import FileGroup
def jit(key):
    group = FileGroup("myjit", key, name=key)
    if group.get() is None:
        subprocess.run(["c++", "-c", "-xc++", "-", "-o", os.devnull], input=b"", check=True)
        group.put({"k": b""})
"""
GXX = "import subprocess; subprocess.run(['c++', '-c', 'k.cpp'], check=True)"
RUN = [sys.executable, "-m", "kernelcache", "run"]


@pytest.fixture
def run(tmp_path):
    def run(code, *options, status=0, **variables):
        words = ["run", "--report", "report.json", *options, "--", sys.executable, "-c", code]
        done = cli(*words, status=status, cwd=tmp_path, **variables)
        return json.loads((tmp_path / "report.json").read_text()), done.stderr

    write(tmp_path / "k.cpp", "int f() { return 1; }")
    return run


def counts(report):
    return {n: (t["hits"], t["misses"], t["builds"]) for n, t in report["frameworks"].items()}


def test_counts_cover_every_process_and_survive_a_kill(run):
    code = f"""{JIT}
jit("a")
subprocess.run([sys.executable, "-c", {JIT!r} + "jit('a'); jit('b'); os.kill(os.getpid(), 9)"])
import kernelcache as kc
kc.load('extern "C" int f() {{ return 1; }}', functions=["f"], backend="ctypes")
"""
    report, log = run(code, "--strict", status=1)
    assert counts(report) == {"myjit": (1, 2, 2), "ctypes": (0, 1, 1)}
    assert report["uncovered"] == [] and "myjit: a, b" in log
    report, log = run(code + "\n", "--strict")
    assert counts(report) == {"myjit": (3, 0, 0), "ctypes": (1, 0, 0)} and log == ""


def test_a_command_that_is_killed_while_it_compiles_is_reported(run):
    code = JIT + "FileGroup('myjit', 'a').get(); os.kill(os.getpid(), 15)"
    report, log = run(code, "--strict", status=1)
    assert counts(report) == {"myjit": (0, 1, 0)} and "myjit: a" in log
    assert [miss["name"] for miss in report["misses"] if miss["reason"]] == ["a"]
    run(code, status=-signal.SIGTERM)


def test_a_compiler_outside_the_cache_is_listed_and_fails_strict(run):
    code = f"{JIT}\njit('a'); {GXX}; os.system('c++ -c k.cpp')"
    report, log = run(code, "--strict", "--skip", "compilers", status=1)
    assert [line["what"] for line in report["uncovered"]] == ["c++ k.cpp"] * 2
    assert "put kernelcache-cc before" in log


def test_the_command_itself_may_be_a_compiler(run, tmp_path):
    done = cli("run", "--strict", "--skip=compilers", "c++", "-c", "k.cpp", cwd=tmp_path, status=1)
    assert "the command: c++ k.cpp" in done.stderr


def test_a_table_and_a_run_inside_another(tmp_path):
    inner = [*RUN, "--report", "-", sys.executable, "-c", JIT + "jit('a')"]
    lines = cli("run", "--report", "-", "--", *inner).stdout.splitlines()
    assert [line.split() for line in lines if line.startswith("myjit")] == [
        ["myjit", "0", "1", "1"]
    ] * 2


def test_on_miss_warns_of_an_uncovered_compile(tmp_path):
    write(tmp_path / "k.cpp", "")
    words = ["run", "--skip", "compilers", "--", sys.executable, "-c", GXX]
    assert cli(*words, cwd=tmp_path).stderr == ""
    write(tmp_path / "config/kernelcache/config.toml", "on_miss = 'error'")
    done = cli(*words, cwd=tmp_path)
    assert "compiled outside kernelcache: c++ k.cpp" in done.stderr
    code = f"kc.integrations.install(); {GXX}"
    assert "c++ k.cpp" in run_python(code, cwd=tmp_path, KERNELCACHE_ON_MISS="warn").stderr


def test_which_commands_compile():
    compiling = {
        "x86_64-linux-gnu-g++-12 -shared a.cc -o a.so": "a.cc",
        "clang-14 -cc1 -emit-obj -main-file-name a.c -o a.o src/a.c": "a.c",
        "nvcc -cubin k.cu": "k.cu",
        "ptxas-blackwell /tmp/tempfile-1 -o k.cubin": "",
    }
    idle = ["g++ a.o -o a", "gcc -Wl,-t -lm", "nvcc --dryrun k.cu", "ptxas -V", "ccache gcc a.c"]
    for line in [*compiling, *idle]:
        found = compile_by(line.split()[0], line.split()[1:])
        assert (found and found[0]) == compiling.get(line)


@pytest.mark.slow
def test_ninja_counts_only_when_it_builds(run, tmp_path):
    write(tmp_path / "b/build.ninja", "rule c\n command = c++ -c $in\nbuild k.o: c ../k.cpp\n")
    code = f"import subprocess; subprocess.run([{need_program('ninja')!r}, '-C', 'b'], check=True)"
    outside = run(code, "--strict", "--skip", "compilers", status=1)[0]["uncovered"]
    assert "c++ k.cpp" in outside[0]["what"]
    assert run(code, "--strict")[0]["uncovered"] == []


def test_the_growth_of_a_known_folder_shows_a_compile(run, tmp_path):
    write(tmp_path / "quack.py", "")
    write(tmp_path / "own/old.o", "")
    variables = {"QUACK_CACHE_DIR": tmp_path / "own", "KERNELCACHE_ON_MISS": "warn"}
    assert run("import quack", "--strict", **variables)[0]["uncovered"] == []
    code = "import quack, os, time; time.sleep(0.05); open('own/new.o', 'w').close()"
    report, log = run(code + "; os.kill(os.getpid(), 9)", status=-9, **variables)
    assert report["uncovered"][0]["what"].startswith("1 new file in")
    plain = cli("run", "--", sys.executable, "-c", code, cwd=tmp_path, **variables)
    assert "--folder QUACK_CACHE_DIR" in log and "--folder QUACK_CACHE_DIR" in plain.stderr


def test_status_input_and_wrong_calls(tmp_path):
    done = cli("run", "--strict", "sh", "-c", "read a; echo $a; exit 7", status=7, stdin="typed\n")
    assert done.stdout == "typed\n"
    assert "cannot run absent" in cli("run", "--strict", "absent", status=127).stderr
    done = cli("run", "--report", tmp_path / "no/r.json", "echo", "ran", status=1)
    assert "cannot write the report" in done.stderr and done.stdout == ""
    assert (
        "--report: expected one argument"
        in cli("run", "--report", "--", "true", status=2, cwd=tmp_path).stderr
    )


def test_a_report_replaces_only_a_report(tmp_path):
    for text in ("#!/bin/sh\n", '{"name": "model"}'):
        script = write(tmp_path / "start", text)
        assert "is not a report" in cli("run", "--report", script, "true", status=2).stderr
        assert script.read_text() == text
    script.write_text("")
    for command in ("true", "true", f"rm {script}"):
        cli("run", "--report", script, "sh", "-c", command)
        assert json.loads(script.read_text())["frameworks"] == {}
    with open(write(tmp_path / "log", "earlier\n"), "a") as log:
        subprocess.run([*RUN, "--report", "/dev/stdout", "echo", "ran"], stdout=log, check=True)
    assert (tmp_path / "log").read_text().startswith("earlier\nran\n{")


def test_a_lost_journal_fails_strict_and_keeps_a_failure():
    for status in (0, 3):
        script = f'rm "$KERNELCACHE_JOURNAL"; exit {status}'
        assert "was lost" in cli("run", "--strict", "sh", "-c", script, status=status or 1).stderr
