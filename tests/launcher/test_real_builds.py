"""nvcc, DeepGEMM's command line and headers, and a CMake project."""

import importlib.util
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import cli, environment, need_program, write

pytestmark = pytest.mark.slow

# What DeepGEMM 0.2.5 generates for one kernel, and the flags that it passes with JIT_PTXAS_VERBOSE.
DEEPGEMM_SOURCE = """
#include <deep_gemm/impls/smxx_layout.cuh>
using namespace deep_gemm;
static void __instantiate_kernel() {
    auto ptr = reinterpret_cast<void*>(&transpose_fp32<512, 64, 32, 32>);
}
__global__ void checked(int n) { DG_DEVICE_ASSERT(n > 0); }
"""
DEEPGEMM_FLAGS = (
    "--gpu-architecture=sm_90a -O3 --compiler-options=-O3 --ptxas-options=--verbose "
    "--ptxas-options=--register-usage-level=10 -std=c++20 --compiler-options=-fPIC "
    "--compiler-options=-fconcepts --expt-relaxed-constexpr --expt-extended-lambda "
    "--diag-suppress=39,161,174,177,186,940 "
    "--compiler-options=-Wno-deprecated-declarations,-Wno-abi"
)


@pytest.fixture(autouse=True)
def nvcc():
    return need_program("nvcc")


@pytest.mark.needs("deep_gemm")
def test_deepgemm_hits_from_another_folder_and_with_no_nvcc(launch, tmp_path):
    installed = Path(importlib.util.find_spec("deep_gemm").origin).with_name("include")
    moved = shutil.copytree(installed, tmp_path / "moved")

    def build(name, include, status=0, **variables):
        folder = write(tmp_path / name / "kernel.cu", DEEPGEMM_SOURCE).parent
        script = (
            f"$DG_JIT_NVCC_COMPILER --version && cd {folder} && $DG_JIT_NVCC_COMPILER "
            f"{folder}/kernel.cu --cubin --output-file {folder}/kernel.cubin {DEEPGEMM_FLAGS} "
            f"--include-path {include} 2>&1"
        )
        said = cli("run", "--", "/bin/sh", "-c", script, status=status, **variables).stdout
        return said, b"" if status else (folder / "kernel.cubin").read_bytes()

    said, cubin = first = build("first", installed)
    assert "release" in said and "0 bytes spill stores" in said
    assert b"transpose_fp32" in cubin and str(tmp_path).encode() not in cubin
    assert build("second", moved) == build("third", moved) == first
    assert launch.counts == (1, 2)

    cli("export", tmp_path / "kernels.kcb")
    server = {"KERNELCACHE_DIR": tmp_path / "server", "KERNELCACHE_ON_MISS": "error"}
    cli("import", tmp_path / "kernels.kcb", **server)
    assert build("fourth", moved, CUDA_HOME=tmp_path, **server) == first
    with open(moved / "cutlass/cutlass.h", "a") as header:
        header.write("// An edit that DeepGEMM's own key does not see.\n")
    assert "cutlass.h changed" in build("fifth", moved, status=1, **server)[0]


def test_nvcc_sees_each_pass_and_its_variables(launch, tmp_path, nvcc):
    write(tmp_path / "host.h", "#define HOST 1\n")
    write(tmp_path / "device.h", "#define DEVICE 1\n")
    source = """
        #ifndef __CUDA_ARCH__
        #include "host.h"
        #elif __CUDA_ARCH__ == 800
        #include "device.h"
        #endif
        __global__ void k(int* p) { *p = 1; }
    """
    write(tmp_path / "k.cu", source)
    archs = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in (80, 90)]

    def refusal(**variables):
        words = ("-c", "k.cu", *archs)
        options = {"program": "kernelcache-nvcc", "cwd": tmp_path, "KERNELCACHE_ON_MISS": "error"}
        return launch(*words, status=1, **options, **variables).stderr

    for _ in range(2):
        assert launch(nvcc, "-c", "k.cu", *archs, cwd=tmp_path).stderr == ""
    assert launch.counts == (1, 1)
    assert "-DX" in refusal(NVCC_APPEND_FLAGS="-DX")
    assert "PTXAS_FLAGS" in refusal(PTXAS_FLAGS="-O0")
    for name in ("host.h", "device.h", "cuda_runtime.h"):
        before = path.read_text() if (path := tmp_path / name).exists() else ""
        write(path, "// Changed.\n")
        assert name in refusal()
        write(path, before)


def test_a_cubin_is_nvccs_own_and_compressed_device_code_keeps_its_path(launch, tmp_path, nvcc):
    plain = write(tmp_path / "k.cu", "__global__ void k(const char** p) { *p = __FILE__; }")
    (theirs := tmp_path / "theirs").mkdir()
    launch(nvcc, "-cubin", "-MMD", plain, cwd=tmp_path)
    subprocess.run([nvcc, "-cubin", "-MMD", plain], cwd=theirs, check=True)
    for name in ("k.cubin", "k.d"):
        assert (tmp_path / name).read_bytes() == (theirs / name).read_bytes()

    old, new = (write(tmp_path / name / "k.cu", plain.read_text()) for name in ("old", "new"))
    launch(nvcc, "-c", old, cwd=tmp_path)
    done = launch(nvcc, "-c", new, cwd=tmp_path, status=1, KERNELCACHE_ON_MISS="error")
    assert str(old.parent) in done.stderr


def test_relocatable_objects_of_one_text_can_be_linked_together(launch, tmp_path, nvcc):
    text = "namespace { __global__ void k() {} struct A { A() { k<<<1, 1>>>(); } } a; }"
    objects = [tmp_path / name for name in ("one/k.o", "two/k.o", "two/again.o")]
    for output in (*objects, objects[0]):
        folder = write(output.with_name("k.cu"), text).parent
        launch(nvcc, "-dc", "k.cu", "-MMD", "-o", output.name, cwd=folder)
        assert output.with_suffix(".d").read_text().startswith(f"{output.name} : k.cu")
    assert launch.counts == (3, 1)
    main = write(tmp_path / "main.cpp", "int main() {}")
    subprocess.run([nvcc, *objects, main, "-o", tmp_path / "main"], check=True)


def test_an_nvcc_that_is_the_launcher_is_an_error(launch, tmp_path):
    (launch.folder / "nvcc").symlink_to("kernelcache-nvcc")
    done = launch("-h", program="nvcc", cwd=tmp_path, status=1, CUDA_HOME=None, CUDA_PATH=None)
    assert "set KERNELCACHE_NVCC" in done.stderr


def test_a_cmake_project_hits_after_a_move_and_ninja_still_sees_edits(launch, tmp_path):
    cmake, ninja = need_program("cmake"), need_program("ninja")
    files = {
        "CMakeLists.txt": """cmake_minimum_required(VERSION 3.20)
            set(CMAKE_CUDA_ARCHITECTURES 80)
            set(CMAKE_CXX_COMPILER_WORKS 1)
            set(CMAKE_CUDA_COMPILER_WORKS 1)
            project(demo CXX CUDA)
            add_executable(demo main.cpp kernel.cu)
            target_include_directories(demo PRIVATE include)
        """,
        "include/value.h": "#define VALUE 3\n",
        "main.cpp": '#include "value.h"\nint g();\nint main() { return 10 * VALUE + g(); }\n',
        "kernel.cu": '#include "value.h"\n__global__ void k() {}\nint g() { return VALUE; }\n',
    }
    variables = {f"CMAKE_{name}_COMPILER_LAUNCHER": "kernelcache-cc" for name in ("CXX", "CUDA")}

    def run(*words):
        done = subprocess.run(words, env=environment(**variables), capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def build(folder):
        before = launch.counts
        run(ninja, "-C", folder / "build")
        assert "no work to do" in run(ninja, "-C", folder / "build")
        builds, hits = (now - then for now, then in zip(launch.counts, before, strict=True))
        return builds, hits, subprocess.run([folder / "build/demo"]).returncode

    old, new = tmp_path / "old", tmp_path / "new"
    for folder, expected in ((old, (2, 0, 33)), (new, (0, 2, 33))):
        for name, text in files.items():
            write(folder / name, text)
        run(cmake, "-GNinja", "-DCMAKE_BUILD_TYPE=Release", "-S", folder, "-B", folder / "build")
        assert build(folder) == expected
    write(new / "include/value.h", "#define VALUE 4\n")
    assert build(new) == (2, 0, 44)


def test_makes_nvcc_compiles_and_links_once_under_run(launch, tmp_path):
    need_program("make")
    write(tmp_path / "a.cu", "__global__ void k() {}\nint g();\nint main() { return g(); }\n")
    write(tmp_path / "Makefile", "all:\n\tnvcc a.cu g.o -o program\n")
    for value, counts in ((3, (1, 0)), (3, (1, 1)), (4, (2, 1))):
        write(tmp_path / "g.cpp", f"int g() {{ return {value}; }}")
        subprocess.run(["g++", "-c", "g.cpp"], cwd=tmp_path, check=True)
        cli("run", "--", "make", "-C", tmp_path)
        assert (subprocess.run([tmp_path / "program"]).returncode, launch.counts) == (value, counts)
        (tmp_path / "program").unlink()
