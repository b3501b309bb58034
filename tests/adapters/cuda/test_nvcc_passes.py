"""nvcc's passes, run side by side, against nvcc itself in the same folder."""

import ctypes
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

import kernelcache as kc
from kernelcache.adapters.cuda import nvcc, nvcc_passes
from kernelcache.adapters.shared_library import objects, precompiled
from tests.support import need_program, write

pytestmark = pytest.mark.slow
need_program("nvcc")

PRIVATE = """
namespace {
__device__ int counter;
template <class T> __global__ void add(T* x) { int unused; *x += ++counter; }
}
void run(float* x) { add<<<1, 1>>>(x); }
"""


@pytest.fixture
def plain(monkeypatch):
    """Has nvcc itself do each compile first. `same` says for each whether the objects are equal."""
    seen = SimpleNamespace(same=[], front_ends=0, view=Path.read_bytes)
    compile_, run = nvcc.NvccBuilder.compile, nvcc_passes.Passes.run

    def list_passes(space, command, path):
        seen.finished = space.run(command)
        seen.log = space.tidy(seen.finished.log)
        if not seen.finished.failure:
            (space.folder / objects.OBJECT).rename(space.folder / "plain.o")
        shutil.rmtree(kept := space.folder / nvcc_passes.KEPT)
        kept.mkdir()
        passes = nvcc_passes.list_passes(space, command, f"{space.folder.resolve()}/kc.unit.cu")
        assert passes
        return passes

    def compare(builder, space, source):
        built = compile_(builder, space, source)
        ours, theirs = map(seen.view, (built.library.path, space.folder / "plain.o"))
        seen.same.append(ours == theirs)
        assert built.log == seen.log
        return built

    def count(passes, words):
        seen.front_ends += words[0].endswith(("cicc", "cudafe++"))
        return run(passes, words)

    monkeypatch.setattr(nvcc, "list_passes", list_passes)
    monkeypatch.setattr(nvcc.NvccBuilder, "compile", compare)
    monkeypatch.setattr(nvcc_passes.Passes, "run", count)
    return seen


@pytest.mark.parametrize(
    ("before", "target", "flags", "front_ends"),
    [
        ("", "cuda:sm_80,sm_90", ["-t", "2", "-g", "-lineinfo", "-Xptxas=-w"], 3),
        # The device's front end finds another first symbol, and so another ID.
        ("#ifndef __CUDA_ARCH__\nvoid first() {}\n#endif", "cuda:sm_90", ["-rdc=true"], 3),
    ],
)
def test_the_object_and_the_warnings_are_nvccs(cache, plain, before, target, flags, front_ends):
    cache.build(kc.KernelSpec(before + PRIVATE, functions=["run"], target=target, flags=flags))
    assert plain.same == [True] and "unused" in plain.log and plain.front_ends == front_ends


@pytest.mark.parametrize(
    "fault",
    [
        '#include "missing.h"',
        "int x = missing;",
        "#ifdef __CUDA_ARCH__\nint x = missing;\n#endif",
        '__global__ void k() { asm volatile("missing;"); }',
        '__attribute__((error("missing"))) void bad();\nvoid f() { bad(); }',
    ],
)
def test_a_failure_of_any_pass_reads_as_nvccs(cache, plain, fault):
    with pytest.raises(kc.CompileError, match="missing") as raised:
        cache.build(kc.KernelSpec(PRIVATE + fault, target="cuda:sm_90"))
    assert raised.value.log == plain.log
    assert f"nvcc {plain.finished.failure}" in str(raised.value)


def test_the_host_pass_uses_a_precompiled_header_for_installed_headers_alone(
    cache, plain, precompiling_at_once, monkeypatch, tmp_path
):
    def symbols_and_device_code(path):
        listed = subprocess.check_output(["nm", "-S", "--extern-only", path], text=True)
        code = subprocess.check_output(["readelf", "-x", ".nv_fatbin", path])
        return {line[17:] for line in listed.splitlines()}, code

    used, compile_rest = [], precompiled.Header.compile_rest
    monkeypatch.setattr(
        precompiled.Header, "compile_rest", lambda *a: used.append(compile_rest(*a)) or used[-1]
    )
    monkeypatch.setattr(precompiled, "MOST_COUNTED", 3)
    plain.view = symbols_and_device_code
    source = f"""#include <string>
        #include <mine.h>
        {PRIVATE}
        extern "C" int digits() {{ return std::to_string(mine() * %d).size(); }}
    """
    for power in (1, 2, 3, 4):
        write(tmp_path / "include/mine.h", f"inline int mine() {{ return {10**power}; }}")
        fields = {"target": "cuda:sm_90", "include_dirs": [tmp_path / "include"], "flags": ["-g"]}
        library = cache.build(kc.KernelSpec(source % 10**power, **fields)).library_path
        assert ctypes.CDLL(library).digits() == 2 * power + 1
    assert plain.same == [True] * 4 and len(used) == 2 and all(used)


def test_private_names_do_not_depend_on_the_workspace(tmp_path):
    spec = kc.KernelSpec(PRIVATE, functions=["run"], target="cuda:sm_90")
    first, second = (kc.KernelCache(tmp_path / name).build(spec).library_path for name in "ab")
    assert first.read_bytes() == second.read_bytes()
