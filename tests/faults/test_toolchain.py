"""Stale toolchains, other machines, and no compiler at all."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

import kernelcache as kc
from kernelcache.base import host, stamps
from tests.support import LOAD_VALUE, need_program, run_python, value_spec, write

WHICH = "#ifdef __clang__\n#define VALUE 2\n#else\n#define VALUE 1\n#endif"


def fresh(spec):
    module = kc.KernelCache().load(spec)
    return module.f(), module.cache_info.origin


def script(path, text):
    return str(write(path, f"#!/bin/sh\n{text}\n", 0o755))


def test_a_wrapper_whose_text_variable_or_sourced_file_changes(tmp_path, monkeypatch):
    options = write(tmp_path / "options.sh", "B=10")
    text = f'. {options}\nexec c++ -DVALUE=$((%d + $A + $B)) "$@"'
    monkeypatch.setenv("CXX", script(tmp_path / "cxx", text % 100))
    monkeypatch.setenv("A", "1")
    assert [fresh(value_spec()) for _ in range(2)] == [(111, "built"), (111, "disk")]
    script(tmp_path / "cxx", text % 200)
    assert fresh(value_spec()) == (211, "built")
    monkeypatch.setenv("A", "2")
    assert fresh(value_spec()) == (212, "built")
    write(options, "B=20")
    assert fresh(value_spec()) == (222, "built")


@pytest.mark.parametrize("call", ["{}/real/c++", "c++", '"$(dirname "$0")/real/c++"', "{}/middle"])
@pytest.mark.gnu
def test_the_compiler_behind_a_wrapper_is_replaced(tmp_path, monkeypatch, call):
    gcc, clang, real = need_program("g++"), need_program("clang++"), tmp_path / "real/c++"
    real.parent.mkdir()
    real.symlink_to(gcc)
    script(tmp_path / "middle", f'exec {real} "$@"')
    monkeypatch.setenv("PATH", f"{real.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("CXX", script(tmp_path / "cxx", f'exec {call.format(tmp_path)} "$@"'))
    spec = value_spec(before=WHICH)
    assert fresh(spec) == (1, "built")
    real.unlink()
    real.symlink_to(clang)
    assert "compiler: g++" in str(kc.KernelCache().explain(spec))
    assert fresh(spec) == (2, "built")


def test_a_compiler_that_is_replaced_under_a_cache_builds_under_its_own_name(tmp_path, monkeypatch):
    def install(value):
        monkeypatch.setenv("CXX", script(tmp_path / "cxx", f'exec c++ -DVALUE={value} "$@"'))

    install(1)
    cache, spec = kc.KernelCache(), value_spec(salt="later")
    assert cache.load(value_spec()).f() == 1
    install(2)
    assert cache.load(spec).f() == cache.load(value_spec(name="again")).f() == 2
    assert fresh(spec) == (2, "disk")
    install(1)
    assert fresh(spec) == (1, "built")


@pytest.mark.slow
def test_ccache_in_front_cannot_serve_a_shadowed_header(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", f"{need_program('ccache')} c++")
    monkeypatch.setenv("CCACHE_DIR", str(tmp_path / "ccache"))
    spec = value_spec(before="#include <v.h>", include_dirs=[tmp_path / "a", tmp_path / "b"])
    for value, folder in enumerate("ba"):
        write(tmp_path / folder / "v.h", f"#define VALUE {value}")
        assert [fresh(spec), fresh(spec)] == [(value, "built"), (value, "disk")]


@pytest.mark.parametrize("name", ["CPATH", "CPLUS_INCLUDE_PATH"])
def test_a_search_variable_changes(tmp_path, monkeypatch, name):
    spec = value_spec(
        before="#if __has_include(<v.h>)\n#include <v.h>\n#else\n#define VALUE 0\n#endif"
    )
    assert fresh(spec) == (0, "built")
    for value in (1, 2):
        monkeypatch.setenv(
            name, str(write(tmp_path / f"d{value}/v.h", f"#define VALUE {value}").parent)
        )
        assert fresh(spec) == (value, "built")


@pytest.mark.gnu
def test_a_symlink_to_the_compiler_hits(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", need_program("g++"))
    assert fresh(value_spec(1)) == (1, "built")
    (tmp_path / "my c++").symlink_to(need_program("g++"))
    monkeypatch.setenv("CXX", str(tmp_path / "my c++"))
    assert fresh(value_spec(1)) == (1, "disk")


@pytest.mark.slow
@pytest.mark.gnu
def test_a_reinstall_elsewhere_hits_until_a_part_of_it_changes(tmp_path, monkeypatch):
    driver = Path(need_program("g++")).resolve()
    asked = subprocess.check_output([driver, "-print-prog-name=cc1plus"], text=True)
    backend, prefix = Path(asked.strip()), driver.parents[1]
    old, new = tmp_path / "old", tmp_path / "new"
    shutil.copytree(backend.parent, old / backend.parent.relative_to(prefix))
    (old / "bin").mkdir()
    shutil.copy(driver, old / "bin/g++")
    spec = value_spec(1, "#include <stddef.h>")
    monkeypatch.setenv("CXX", str(old / "bin/g++"))
    assert fresh(spec) == (1, "built")
    old.rename(new)
    monkeypatch.setenv("CXX", str(new / "bin/g++"))
    assert fresh(spec) == (1, "disk")
    for part, reason in [("include/stddef.h", "stddef.h changed"), ("cc1plus", "programs changed")]:
        with open(new / backend.parent.relative_to(prefix) / part, "a") as file:
            file.write("\n")
        assert reason in str(kc.KernelCache().explain(spec))


@pytest.mark.parametrize("fields", [{"target": "cpu:native"}, {"flags": ["-march=native"]}])
@pytest.mark.parametrize("path", [os.environ["PATH"], ""], ids=["compiler", "no compiler"])
def test_native_code_from_another_cpu_is_never_loaded(monkeypatch, fields, path):
    spec = value_spec(1, **fields)
    fresh(spec)
    monkeypatch.setenv("PATH", path)
    assert kc.KernelCache().explain(spec).hit
    monkeypatch.setattr(host, "cpu_identity", lambda: "0" * 16)
    assert "built for another machine: cpu" in str(kc.KernelCache().explain(spec))


def test_a_level_that_this_cpu_lacks_builds_but_does_not_load(cache, monkeypatch):
    if os.uname().machine != "x86_64":
        pytest.skip("an x86-64 CPU is absent")
    monkeypatch.setattr(host, "_cpuinfo", lambda: {"flags": "sse2"})
    cache.build(spec := value_spec(1, target="cpu:x86-64-v3"))
    with pytest.raises(kc.LoadError, match=r"lacks .*avx2"):
        cache.load(spec)


def test_with_no_compiler_a_fitting_entry_hits(tmp_path, monkeypatch):
    header = write(tmp_path / "v.h", "#include <stdio.h>\n#define VALUE 1")
    spec = value_spec(before="#include <v.h>", include_dirs=[tmp_path], backend="tvm_ffi")
    fresh(spec)
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    assert fresh(spec) == (1, "disk")
    with monkeypatch.context() as older:
        older.setattr(host, "_libc", lambda: "glibc 2.1")
        assert "another machine: libc" in str(kc.KernelCache().explain(spec))
    write(header, "#define VALUE 2")
    with pytest.raises(kc.ToolchainError, match=r"(?s)install g\+\+.*header v.h changed"):
        fresh(spec)


def test_a_hit_starts_no_process_and_takes_no_lock():
    run_python(LOAD_VALUE, 1)
    watch = """
events = ("subprocess.Popen", "os.fork", "os.posix_spawn", "os.exec", "fcntl.flock")
sys.addaudithook(lambda event, args: event in events and print(event))
"""
    assert run_python(watch + LOAD_VALUE, 1).stdout == "1 disk\n"


def test_each_new_cache_checks_system_headers_behind_kept_stamps(tmp_path, monkeypatch):
    monkeypatch.setattr(stamps, "SETTLE_NS", 20_000_000)
    early, late = tmp_path / "early", tmp_path / "late"
    monkeypatch.setenv("CXX", script(tmp_path / "cxx", f'exec c++ -I{early} -I{late} "$@"'))
    early.mkdir()
    for name in "abc":
        write(late / f"{name}.h", "")
    spec = value_spec(before="".join(f"#include <{name}.h>\n" for name in "vabc"))
    for folder, value in [(late, 1), (late, 2), (early, 3)]:
        write(folder / "v.h", f"#define VALUE {value}")
        assert fresh(spec) == (value, "built")
        time.sleep(0.05)
        assert fresh(spec) == fresh(spec) == (value, "disk")
    assert len(list(tmp_path.glob("cache/v1/local/watched-*"))) == 3


@pytest.mark.parametrize(
    "wrapper",
    [
        '. "$(dirname "$0")/options"; exec c++ $X "$@"',
        '. $(dirname $0)/options; exec c++ $X "$@"',
        'exec c++ $(cat "${0%/*}"/options | cut -c3-) "$@"',
        None,
    ],
)
def test_a_file_of_options_behind_the_command(tmp_path, monkeypatch, wrapper):
    command = script(tmp_path / "cxx", wrapper) if wrapper else f"c++ @{tmp_path}/options"
    monkeypatch.setenv("CXX", command)
    for value in (1, 2):
        write(tmp_path / "options", f"{'X=' if wrapper else ''}-DVALUE={value}\n")
        assert [fresh(value_spec()) for _ in range(2)] == [(value, "built"), (value, "disk")]
