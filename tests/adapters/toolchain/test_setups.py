"""Toolchains as people set them up."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kernelcache as kc
from tests.support import need_program, run_python, value_spec, write

INSTALLED = value_spec(before="#include <installed.h>")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux")


@pytest.fixture(autouse=True)
def no_environment(monkeypatch):
    for name in ("CPPFLAGS", "CXXFLAGS", "CFLAGS", "LDFLAGS", "CONDA_PREFIX"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("CXXFLAGS", "-march=nonsense -isystem '{}/include' -I/usr/include"),
        ("CPPFLAGS", "-DVALUE=0 '-I{}/include'"),
        ("CONDA_PREFIX", "{}"),
    ],
)
def test_an_environments_headers_are_found_and_keyed(tmp_path, monkeypatch, name, value):
    prefix = tmp_path / "my env"
    monkeypatch.setenv(name, value.format(prefix))
    for number in (7, 8):
        write(prefix / "include/installed.h", f"#include <cstdlib>\n#define VALUE {number}\n")
        assert kc.KernelCache().load(INSTALLED).f() == number
    monkeypatch.setenv(name, value.format(prefix.rename(tmp_path / "moved")))
    assert kc.KernelCache().explain(INSTALLED).hit
    monkeypatch.delenv(name)
    assert "environment folders" in str(kc.KernelCache().explain(INSTALLED))
    monkeypatch.setenv("CXX", "absent-c++")
    assert kc.KernelCache().explain(INSTALLED).hit


@pytest.mark.parametrize(
    ("name", "value"),
    [("CPPFLAGS", "-I/absent -I{}"), ("CXXFLAGS", "-isystem {}"), ("CXX", "c++ -I{}")],
)
def test_ones_own_header_behind_a_variable_is_checked_at_every_load(
    tmp_path, monkeypatch, name, value
):
    header = write(tmp_path / "own/installed.h", "")
    monkeypatch.setenv(name, value.format(header.parent))
    cache = kc.KernelCache()
    for number in (1, 2):
        write(header, f"#define VALUE {number}")
        assert cache.load(INSTALLED).f() == number
    monkeypatch.setenv("PATH", "")
    write(header, "#define VALUE 1")
    assert kc.KernelCache().load(INSTALLED).f() == 1
    write(header, "#define VALUE 3")
    with pytest.raises(kc.ToolchainError, match=r"installed\.h changed"):
        kc.KernelCache().load(INSTALLED)


def test_a_conda_environment_with_no_compiler_shadows_no_system_header(tmp_path, monkeypatch):
    write(tmp_path / "env/include/limits.h", "#error of the environment\n")
    write(tmp_path / "env/include/errno.h", "#error of the environment\n")
    monkeypatch.setenv("CONDA_PREFIX", str(tmp_path / "env"))
    assert kc.load(value_spec("EPERM", "#include <errno.h>\n#include <limits.h>")).f() == 1


def test_an_environments_libraries_are_found_and_keyed(tmp_path, monkeypatch):
    monkeypatch.setenv("LDFLAGS", f"-Wl,--nonsense -L{tmp_path}/lib")
    spec = value_spec("g()", "int g();", link_flags=["-linstalled"])
    for number in (7, 8):
        source = write(tmp_path / "lib/g.cpp", f"int g() {{ return {number}; }}")
        for command in (["c++", "-fPIC", "-c", source], ["ar", "rcs", "libinstalled.a", "g.o"]):
            subprocess.run(command, cwd=source.parent, check=True)
        assert kc.KernelCache().load(spec).f() == number


def test_a_variable_that_cannot_be_split_is_named(monkeypatch):
    monkeypatch.setenv("CXXFLAGS", "-I'open")
    with pytest.raises(kc.ToolchainError, match="cannot split CXXFLAGS"):
        kc.load(value_spec(1))
    monkeypatch.delenv("CXXFLAGS")
    assert kc.load(value_spec(1)).f() == 1


@linux_only
def test_a_preloaded_sanitizer_stays_out_of_the_compiler(tmp_path):
    compiler = need_program("g++")
    runtime = subprocess.check_output([compiler, "-print-file-name=libasan.so"], text=True).strip()
    seen = tmp_path / "seen"
    script = f'#!/bin/sh\necho "$LD_PRELOAD" >{seen}\nexec {compiler} "$@"\n'
    code = """
        spec = kc.KernelSpec("int f() { return 7; }", functions=["f"], backend="ctypes")
        print(kc.load(spec, flags=["-fsanitize=address"]).f(), flush=True)
        os._exit(0)  # Python's own leaks would be reported.
    """
    variables = {"LD_PRELOAD": f"{runtime} libm.so.6", "ASAN_OPTIONS": None}
    assert run_python(code, CXX=write(tmp_path / "cxx", script, 0o755), **variables).stdout == "7\n"
    assert seen.read_text() == "libm.so.6\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiler", "target"), [("g++", "cpu"), ("clang++", "cpu"), ("g++", "cuda:sm_90")]
)
def test_gdb_finds_the_sources_from_anywhere_and_in_a_moved_project(
    tmp_path, monkeypatch, compiler, target
):
    need_program("nvcc" if target != "cpu" else compiler)
    project, name = tmp_path / "project", "kernels/k.cpp" if target == "cpu" else "kernels/k.cu"
    write(project / name, '#include "near.h"\n#include <far.h>\nint f() { return g() + h(); }\n')
    write(project / "kernels/near.h", "int g() { return 71; }\n")
    write(tmp_path / "outside/far.h", "int h() { return 72; }\n")
    monkeypatch.setenv("CXX", need_program(compiler))
    monkeypatch.chdir(project)
    fields = {"flags": ["-g", "-O0"], "include_dirs": [tmp_path / "outside"], "target": target}
    spec = kc.KernelSpec(Path(name), functions=["f"], **fields)
    library = kc.KernelCache().build(spec).library_path

    def check(folder):
        command = [need_program("gdb"), "-nx", "-batch", "-iex", "set debuginfod enabled off"]
        command += [word for function in "fgh" for word in ("-ex", f"list {function}")]
        done = subprocess.run([*command, library], cwd=folder, capture_output=True, text=True)
        for text in ("g() + h()", "return 71", "return 72"):
            assert text in done.stdout, done.stderr

    check("/")
    monkeypatch.chdir(project.rename(tmp_path / "moved"))
    assert kc.KernelCache().explain(spec.replace(source=Path(name))).hit
    check(os.getcwd())


@pytest.mark.parametrize("remedy", ["install", "CXX"])
def test_a_compiler_is_found_after_a_failure(tmp_path, monkeypatch, remedy):
    real = {name: shutil.which(name) for name in ("c++", "as", "ld")}
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(folder))
    cache = kc.KernelCache()
    ask = cache.load if remedy == "install" else cache.build
    with pytest.raises(kc.ToolchainError, match="no C\\+\\+ compiler"):
        ask(value_spec(7))
    if remedy == "CXX":
        monkeypatch.setenv("CXX", real.pop("c++"))
    for name, path in real.items():
        (folder / name).symlink_to(path)
    ask(value_spec(7))
    assert cache.load(value_spec(7)).f() == 7
