"""The binding's runtime is compiled once, and the usual call needs no `tvm_ffi` package."""

import os
import re
import shutil
import subprocess

import numpy as np
import pytest

import kernelcache as kc
from kernelcache.adapters.shared_library import backend
from tests.support import AXPY, need_program, run_python, write

pytestmark = pytest.mark.oldest

MORE = """
double total(kernelcache::View<const double> x) {
  double sum = 0;
  for (long i = 0; i < x.size(0); ++i)
    for (long j = 0; j < x.size(1); ++j) sum = sum * 2 + x(i, j);
  return sum;
}
double mix(short a, unsigned long b, bool c, float d) { return a + b + c + d; }
uint64_t negate(uint64_t x) { return -x; }
void fail() { throw "no good"; }
"""
NAMES = ["axpy", "total", "mix", "negate", "fail"]


def returning(value, **fields):
    return kc.KernelSpec(f"int f() {{ return {value}; }}", functions=["f"], **fields)


def test_one_runtime_serves_every_kernel_and_is_no_entry(cxx, root, tmp_path):
    forced = write(tmp_path / "forced.h", "int defined_here() { return 3; }")
    specs = [
        returning(1),
        returning("N", defines={"N": 2, "count": "?"}, include_dirs=[tmp_path]),
        returning("defined_here()", flags=["-O1", "-fno-rtti", "-include", str(forced)]),
    ]
    assert [kc.KernelCache().load(spec).f() for spec in specs] == [1, 2, 3]
    assert cxx.compiles == 1 + len(specs)
    assert len(kc.KernelCache().entries(internal=True)) == len(specs)


def test_a_kept_runtime_gives_the_same_library_and_inputs(tmp_path):
    kept, fresh = kc.KernelCache(tmp_path / "kept"), kc.KernelCache(tmp_path / "fresh")
    kept.build(returning(1))
    one, other = (cache.build(returning(2)) for cache in (kept, fresh))
    assert (one.key, one.library_path.name) == (other.key, other.library_path.name)


def test_an_edit_to_the_runtime_reaches_new_kernels_and_rebuilds_none(tmp_path, monkeypatch):
    monkeypatch.setattr(
        backend, "INCLUDE", str(shutil.copytree(backend.INCLUDE, tmp_path / "ours"))
    )
    kc.KernelCache().build(returning(1))
    header = tmp_path / "ours/kernelcache/arguments.h"
    header.write_text(header.read_text().replace('"takes %d', '"wants %d'))
    for value, verb in ((1, "takes"), (2, "wants")):
        with pytest.raises(TypeError, match=f"{verb} 0 arguments"):
            kc.KernelCache().load(returning(value)).f(1)


@pytest.mark.gnu
def test_a_kernel_with_no_exceptions_needs_no_cxx_library(monkeypatch):
    monkeypatch.setenv("CXX", need_program("gcc"))
    assert kc.KernelCache().load(returning(4, flags=["-fno-exceptions"])).f() == 4


def test_a_damaged_runtime_is_compiled_again(root):
    kc.KernelCache().build(returning(1))
    (note,) = root.glob("v1/local/runtime-*")
    note.write_bytes(note.read_bytes().replace(b"AAAA", b"AAAB"))
    assert kc.KernelCache().load(returning(2)).f() == 2


@pytest.mark.gnu
def test_the_standard_headers_may_be_in_the_kernels_own_folders(root, monkeypatch):
    compiler = need_program("g++")
    asked = [compiler, "-E", "-v", "-xc++", os.devnull]
    listed = subprocess.run(asked, capture_output=True, text=True, check=True).stderr
    first, *others = re.findall(r"(?m)^ (/\S*/c\+\+\S*)$", listed)
    monkeypatch.setenv("CXX", f"{compiler} -nostdinc++")
    spec = returning(1, include_dirs=[first], flags=[f"-I{folder}" for folder in others])
    assert kc.KernelCache().load(spec).f() == 1
    assert kc.KernelCache().load(spec).cache_info.origin == "disk"


@pytest.mark.gnu
def test_a_c_source_builds_as_strict_c99(cache):
    source, flags = kc.Source("k.c", "int f(int x) { return x; }"), ["-std=c99", "-pedantic-errors"]
    assert cache.load(kc.KernelSpec(source, functions=["f"], flags=flags)).f(2) == 2


@pytest.mark.gnu
def test_calls_on_numpy_import_neither_tvm_ffi_nor_torch():
    code = """
        import numpy as np
        module = kc.load(sys.argv[1], functions=sys.argv[2:])
        x, y = np.ones(4, np.float32), np.zeros(4, np.float32)
        x.flags.writeable = False
        module.axpy(np.float32(2), x, y, np.int64(4))
        print(y.sum(), module.total(np.arange(4.0).reshape(2, 2).T), module.negate(1))
        for call in (lambda: module.axpy(1, y, x, 4), lambda: module.negate(-1), module.fail):
            try:
                call()
            except Exception as error:
                print(type(error).__name__)
        print(sorted({"tvm_ffi", "torch"} & {*sys.modules}))
        kc.default_cache().clear()
        print(type(module.unwrap()).__module__, module.unwrap().mix(1, 2, True, 4))
    """
    assert run_python(code, AXPY + MORE, *NAMES).stdout.split("\n") == [
        f"8.0 13.0 {2**64 - 1}",
        *("ValueError", "OverflowError", "RuntimeError", "[]", "tvm_ffi.module 8.0", ""),
    ]


def outcome(function, args):
    try:
        return function(*args)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        return type(error), str(error)


def test_a_direct_call_does_what_one_through_tvm_ffi_does(cache, monkeypatch):
    spec = kc.KernelSpec(AXPY + MORE, functions=NAMES)
    direct = cache.load(spec)
    kernels = {name: direct[name] for name in NAMES}
    monkeypatch.setattr("kernelcache.adapters.calls.tvm_library.TvmLibrary.direct", lambda *_: None)
    plain = kc.KernelCache().load(spec)

    grid, x = np.arange(24.0).reshape(4, 6), np.ones(4, np.float32)
    frozen, packed = np.broadcast_to(x, 4), np.zeros((2, 2), "f8,u1")["f0"]
    views = [grid, grid.T, grid[::-1, 1::2], grid[:0], grid[:1, ::3], grid.astype(np.float32).T]
    views += [np.broadcast_to(grid[0], (3, 6)), np.zeros((2,) * 9).T, packed, grid.astype(">f8")]
    kinds = "bool int8 uint8 int16 int32 uint32 int64 uint64 float16 float32 float64 complex64"
    scalars = [np.dtype(kind).type(3) for kind in kinds.split()]
    scalars += [np.uint64(2**63), np.int8(-1), np.array(3), np.datetime64(3, "s"), b"3"]
    calls = [("total", view) for view in views] + [("fail",), ("negate", 1), ("negate", 0)]
    calls += [
        ("axpy", 1, frozen, x.copy(), 4),
        ("axpy", 1, x, frozen, 4),
        ("axpy", 1, x[::2], x, 2),
    ]
    for scalar in scalars:
        calls += [("mix", *(scalar if i == at else 1 for i in range(4))) for at in range(4)]
    for name, *args in calls:
        assert outcome(kernels[name], args) == outcome(plain[name], args), (name, args)


@pytest.mark.gnu
@pytest.mark.parametrize("way", ["flag", "wrapper", "archive"])
def test_code_for_link_time_optimization_still_links(tmp_path, monkeypatch, way):
    compiler = need_program("g++")
    source, fields = "int g() { return 6; } int f() { return g(); }", {}
    if way == "flag":
        fields["flags"] = ["-flto"]
    elif way == "wrapper":
        script = f'#!/bin/sh\ncase " $* " in *" -c "*) lto=-flto;; esac\nexec {compiler} $lto "$@"'
        compiler = write(tmp_path / "cxx", script, 0o755)
    else:
        write(tmp_path / "g.cpp", "int g() { return 6; }")
        subprocess.run([compiler, "-flto", "-fPIC", "-c", "g.cpp"], cwd=tmp_path, check=True)
        subprocess.run([need_program("gcc-ar"), "rc", "libg.a", "g.o"], cwd=tmp_path, check=True)
        source = "int g(); int f() { return g(); }"
        fields["link_flags"] = [f"-L{tmp_path}", "-lg"]
    monkeypatch.setenv("CXX", str(compiler))
    assert kc.KernelCache().load(kc.KernelSpec(source, functions=["f"], **fields)).f() == 6
