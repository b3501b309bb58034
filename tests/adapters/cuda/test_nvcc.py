"""Real nvcc, with no GPU."""

import shutil
import subprocess

import pytest

import kernelcache as kc
from tests.adapters.cuda import kernels
from tests.support import CountingCompiler, cli_json, need_program, write

pytestmark = pytest.mark.slow
NVCC = need_program("nvcc")


def spec(source=kernels.SCALE_HOST, functions=("run",), target="cuda:sm_90", **fields):
    return kc.KernelSpec(source, functions=functions, target=target, **fields)


def test_one_library_for_several_architectures_hits_on_any_of_them(cache, on_gpus):
    cache.build(spec(target="cuda:sm_80,sm_90a,sm_100f,compute_90"))
    (command, _) = cli_json("inspect", "run")["commands"]
    assert sum(word.startswith("-gencode") for word in command) == 4
    code = """
        import numpy as np
        from tests.adapters.cuda.kernels import SCALE_HOST
        spec = kc.KernelSpec(SCALE_HOST, functions=["run"], target="cuda")
        if (explained := kc.default_cache().explain(spec)).hit:
            try:
                kc.load(spec).run(np.ones(1, "f4"), np.ones(1, "f4"), 1, 1)
            except ValueError as error:
                print(error)
        else:
            print(explained)
    """
    assert on_gpus("120", code, PATH="") == [
        "run: argument 1 (x) must be on a CUDA device, and is not; kc.ptr(x) passes pinned memory"
    ]
    assert "built for another machine: arch" in on_gpus("75", code)[0]


def test_headers_of_the_host_pass_and_of_each_device_pass_are_inputs(cache, tmp_path):
    source = """
        #if !defined(__CUDA_ARCH__)
        #include "host.h"
        #elif __CUDA_ARCH__ == 800
        #include "ampere.h"
        #else
        #include "hopper.h"
        #endif
        __global__ void k() {}
        void run() { k<<<1, 1>>>(); }
    """
    early, late = tmp_path / "early $x", tmp_path / "láte"
    names = ("host.h", "ampere.h", "hopper.h")
    for name in names:
        write(late / name, "")
    wanted = spec(source, target="cuda:sm_80,sm_90", include_dirs=[early, late])
    cache.build(wanted)
    for name in names:
        write(late / name, "// edited")
        assert f"header {name} changed" in str(cache.explain(wanted))
        write(late / name, "")
        write(early / name, "")
        assert f"new header {name}" in str(cache.explain(wanted))
        shutil.rmtree(early)
    assert cache.explain(wanted).hit


def test_the_toolchain_is_nvcc_its_variables_and_the_host_compiler(tmp_path, monkeypatch):
    nvcc = CountingCompiler(tmp_path / "toolkit/bin", real=NVCC, name="nvcc")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "toolkit"))
    kc.KernelCache().build(spec())
    runs = len(nvcc.runs)
    assert nvcc.compiles == 1 and kc.KernelCache().explain(spec()).hit and len(nvcc.runs) == runs

    for name, value, reason in [
        ("NVCC_APPEND_FLAGS", "-DX=1", "NVCC_APPEND_FLAGS: -DX=1 was added"),
        ("NVCC_PREPEND_FLAGS", "-G", "NVCC_PREPEND_FLAGS: -G was added"),
        ("CXX", need_program("clang++"), "compiler: g++"),
        ("NVCC_CCBIN", need_program("clang++"), "compiler: g++"),
    ]:
        with monkeypatch.context() as changed:
            changed.setenv(name, value)
            assert reason in str(kc.KernelCache().explain(spec()))
    write(nvcc.path, nvcc.path.read_text() + "# edited\n")
    assert "nvcc programs changed" in str(kc.KernelCache().explain(spec()))


def test_the_device_link_follows_any_flag_and_reads_static_libraries(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        write(tmp_path / f"{name}.cu", f"__device__ int {name}() {{ return 1; }}")
        flags = ["-arch=sm_90", "-Xcompiler=-fPIC", "-rdc=true", "-lib"]
        subprocess.run([NVCC, *flags, f"{name}.cu", "-o", f"lib{name}.a"], check=True)
    source = "__device__ int a(), b();\n__global__ void k(int* x) { *x = a() + b(); }"
    fields = {"flags": ["--device-c"], "link_flags": ["liba.a", "-L.", "-lb", "-lm"]}
    library = kc.KernelCache().build(spec(source, (), **fields)).library_path
    assert b"LinkedBinary" not in subprocess.check_output(["nm", "-Du", library])


def test_host_and_device_sources_with_separate_compilation(cache):
    sources = [
        kc.Source("twice.cu", "__device__ float twice(float x) { return x * FACTOR; }"),
        kc.Source(
            "k.cu",
            "__device__ float twice(float);\n__global__ void k(float* x) { *x = twice(*x); }\n"
            "const char* text = TEXT;\nvoid go(float* x) { k<<<1, 1>>>(x); }",
        ),
        kc.Source("main.cpp", "void go(float*);\nvoid run(float* x) { go(x); }"),
    ]
    text = "a, $(touch pwned) `b`"
    defines = {"FACTOR": 2, "TEXT": f'"{text}"'}
    entry = cache.build(
        spec(
            sources,
            flags=["-rdc=true", "-Xcompiler", "-Wall", "-lineinfo", "-Wdefault-stream-launch"],
            defines=defines,
        )
    )
    assert text.encode() in entry.library_path.read_bytes()
    symbols = subprocess.run(
        ["nm", "-D", entry.library_path], capture_output=True, text=True
    ).stdout
    assert "T __tvm_ffi_run" in symbols


@pytest.mark.parametrize(
    "source", [kernels.SCALE, "#define KERNEL __global__ void\nKERNEL scale(float*) {}"]
)
def test_naming_a_device_kernel_points_to_nvrtc(cache, source):
    with pytest.raises(kc.SpecError, match=r"__global__.*backend='nvrtc'"):
        cache.build(spec(source, ["scale"]))


def test_a_host_function_may_share_its_name_with_a_kernel_of_another_namespace(cache):
    source = """
        #define KERNEL __global__ void
        namespace dev { __global__ void add(float*) {} KERNEL hidden(float*) {} }
        namespace ops { void add(float* x) { dev::add<<<1, 1>>>(x); } }
    """
    assert cache.build(spec(source, ["ops::add"])).library_path.exists()
    with pytest.raises(kc.SpecError, match="dev::hidden is a __global__"):
        cache.build(spec(source, ["dev::hidden"]))


@pytest.mark.parametrize(
    ("flag", "advice"), [("-arch=sm_80", "in the target"), ("-Xptxas=$(true)", "to a shell")]
)
def test_flags_that_nvcc_must_not_get(cache, flag, advice):
    with pytest.raises(kc.SpecError, match=advice):
        cache.build(spec(flags=[flag]))


def test_a_compile_error_has_the_users_line(cache):
    with pytest.raises(kc.CompileError, match=r"(?m)^kernel.cu\(2\).*missing"):
        cache.build(spec("void run() {\n  missing();\n}"))


def test_without_nvcc_the_error_says_how_to_get_one(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(kc.ToolchainError, match=r"CUDA_HOME is .* no bin/nvcc"):
        kc.KernelCache().build(spec())
