"""The tvm-ffi drop-in, against the real package."""

import ctypes
import inspect
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import kernelcache as kc
from kernelcache.compat import tvm_ffi as ours
from tests.integrations.programs import Site, program, truncate
from tests.support import CountingCompiler, need_program, run_python, write

pytestmark = [pytest.mark.slow, pytest.mark.oldest]

SCALE = """
void scale(tvm::ffi::TensorView x) {
  for (int i = 0; i < x.size(0); ++i) static_cast<float*>(x.data_ptr())[i] *= %d;
}
"""
# Without tvm-ffi's C++ headers, which take most of a compile.
LIGHT = """
#include <tvm/ffi/c_api.h>
#ifdef __cplusplus
extern "C"
#endif
int __tvm_ffi_value(void* self, const TVMFFIAny* args, int count, TVMFFIAny* result) {
  result->type_index = kTVMFFIInt;
  result->v_int64 = %s;
  return 0;
}
"""


@pytest.fixture(autouse=True)
def their_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_FFI_CACHE_DIR", str(tmp_path / "theirs"))
    return tmp_path / "theirs"


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    code = f"""
sys.modules["torch"] = None  # tvm-ffi would import it, for nothing.
import numpy as np
from tvm_ffi.cpp import load_inline
together()
module = load_inline("scale", cpp_sources={SCALE!r} % int(sys.argv[1]), functions="scale")
x = np.ones(2, np.float32)
module.scale(x)
report(x=x.tolist())
"""
    return program(tmp_path_factory.mktemp("program"), code)


@pytest.fixture(scope="module")
def warm(tmp_path_factory, script):
    compiler = CountingCompiler(tmp_path_factory.mktemp("bin"))
    site = Site(tmp_path_factory.mktemp("tvm"), CXX=compiler.path)
    site.results = site.run_together(8, script, 3)
    site.compiler, site.cold_compiles = compiler, compiler.compiles
    return site


def test_eight_cold_processes_compile_once(warm):
    assert warm.results == [{"x": [3, 3]}] * 8
    assert warm.cold_compiles == 1
    assert [(entry.name, entry.backend) for entry in warm.entries()] == [("scale", "tvm_ffi")]
    assert not (warm.home / ".cache").exists()
    assert all(line.startswith("waiting for process") for line in warm.log.splitlines())


def test_a_moved_store_hits(warm, script, tmp_path):
    assert warm.run_moved(tmp_path / "moved", script, 3) == {"x": [3, 3]}


def test_a_truncated_binary_is_rebuilt(warm, script, tmp_path):
    site, before = warm.copy_to(tmp_path / "damaged"), warm.compiler.compiles
    truncate(*site.entries())
    assert [site.run(script, 3) for _ in range(2)] == [{"x": [3, 3]}] * 2
    assert warm.compiler.compiles == before + 1


def test_later_kernels_share_one_precompiled_header(cxx, precompiling_at_once):
    for factor, own_include in enumerate(["", "#include <cmath>", "#include <vector>"], 2):
        sources = [own_include, SCALE % factor]
        module = ours.load_inline(f"k{factor}", cpp_sources=sources, functions=["scale"])
        module.scale(x := np.ones(1, np.float32))
        assert x[0] == factor
    assert sum("c++-header" in run for run in cxx.runs) == 1
    assert cxx.compiles == 4
    assert "c++-cpp-output" in [run for run in cxx.runs if " -c " in run][-1]


@pytest.mark.parametrize("name", ours.__all__)
def test_signatures_are_the_originals(name):
    import tvm_ffi.cpp

    def shape(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    assert shape(getattr(ours, name)) == shape(getattr(tvm_ffi.cpp, name))


def test_doc_strings_cubins_flags_and_the_build_directory(tmp_path):
    import tvm_ffi

    write(tmp_path / "build/beside.h", "#define BESIDE 1000")
    source = """
    #include "beside.h"
    extern "C" const unsigned char __tvm_ffi__cubin_k[], __tvm_ffi__cubin_k_end[];
    int last() { return __tvm_ffi__cubin_k_end[-1] + BESIDE + A + sizeof(B); }
    int size() { return __tvm_ffi__cubin_k_end - __tvm_ffi__cubin_k; }
    long standard() { return __cplusplus; }
    """
    doc = 'The "last"\nbyte\\'
    options = {
        "cpp_sources": source,
        "functions": {"last": doc, "size": "", "standard": ""},
        "extra_cflags": ["-DTVM_FFI_DLL_EXPORT_INCLUDE_METADATA=1", "-DA=100 '-DB=\"a b\"'"],
        "embed_cubin": {"k": bytes(range(256)) * 9 + b"\7"},
        "build_directory": str(tmp_path / "build"),
    }
    module = ours.load_inline("k", **options)
    assert isinstance(module, tvm_ffi.Module)
    assert (module.last(), module.size()) == (1111, 2305)
    assert module.get_function_doc("last") == doc
    assert ours.build_inline("k", **options, output="named.so") == str(tmp_path / "build/named.so")
    assert {"main.cpp", "k.so", "named.so"} <= set(os.listdir(tmp_path / "build"))
    assert kc.default_cache().stats.builds == 1

    need_program("ninja")
    theirs = tvm_ffi.cpp.load_inline("k", **options)
    assert (theirs.last(), theirs.size(), theirs.standard()) == (1111, 2305, module.standard())


def test_each_name_has_static_variables_of_its_own(tmp_path):
    source = str(write(tmp_path / "k.cc", "static int calls;" + LIGHT % "++calls"))
    assert [ours.load(name, sources=source).value() for name in "aabba"] == [1, 2, 1, 2, 3]
    assert kc.default_cache().stats.builds == 1


def test_files_follow_their_headers(tmp_path):
    source = write(tmp_path / "k.cc", '#include "n.h"' + LIGHT % "N")
    for number in (1, 2, 1):
        write(tmp_path / "include/n.h", f"#define N {number}")
        module = ours.load("k", sources=str(source), extra_include_paths=[tmp_path / "include"])
        assert module.value() == number
    assert kc.default_cache().stats.builds == 2


def test_build_gives_a_path_and_heeds_on_miss(tmp_path, monkeypatch, their_cache):
    import tvm_ffi

    files = [str(write(tmp_path / "k.c", LIGHT % 5))]
    built = Path(ours.build("k", sources=files))
    assert (built.name, built.parents[1]) == ("k.so", their_cache)
    assert tvm_ffi.load_module(str(built)).value() == 5
    named = Path(ours.build("k", cpp_files=files, output="other.so"))
    assert (named.name, named.parents[1]) == ("other.so", their_cache)
    assert ours.load("k", sources=files, keep_module_alive=False).value() == 5
    assert kc.default_cache().stats.builds == 1

    monkeypatch.setattr("kernelcache.default._made", [kc.KernelCache(on_miss="error")])
    with pytest.raises(kc.CacheMiss):
        ours.build("k", sources=files, extra_cflags=["-O1"])


def test_an_object_is_built_by_the_original_and_linked_by_us(tmp_path, their_cache):
    need_program("ninja")
    helper = write(tmp_path / "helper.c", "int helper(void) { return 8; }")
    built = ours.build("helper", sources=[str(helper)], output="helper.o")
    assert Path(built).is_relative_to(their_cache)
    assert list(kc.default_cache().entries()) == []
    source = write(tmp_path / "k.c", "int helper(void);" + LIGHT % "helper()")
    assert ours.load("k", sources=[str(source), built]).value() == 8


def test_a_symbol_may_come_from_a_library_that_is_loaded_already(tmp_path):
    provider = write(tmp_path / "p.c", "int provided_elsewhere(void) { return 9; }")
    ctypes.CDLL(ours.build("p", sources=str(provider)), os.RTLD_GLOBAL)
    user = write(tmp_path / "k.c", "int provided_elsewhere(void);" + LIGHT % "provided_elsewhere()")
    assert ours.load("k", sources=str(user)).value() == 9


def test_a_failed_build_is_a_runtime_error_as_well(tmp_path):
    with pytest.raises(RuntimeError, match=r"k\.cc:2") as caught:
        ours.load("k", sources=str(write(tmp_path / "k.cc", "\nnot C++")))
    assert isinstance(caught.value, kc.CompileError)


def test_a_call_that_goes_to_the_original_warns_once(tmp_path):
    need_program("ninja")
    code = f"""
    sys.modules["torch"] = None
    from tvm_ffi.cpp import load
    source = {str(write(tmp_path / "k.c", LIGHT % "N"))!r}
    report(value=load("k", sources=source, extra_cflags=["-DN=`echo 6`"]).value())
    """
    site = Site(tmp_path / "site", KERNELCACHE_ON_MISS="warn")
    assert site.run(program(tmp_path, code)) == {"value": 6}
    assert site.log.count("kernelcache leaves this call") == 1


def test_cuda_takes_its_architectures_from_the_variable(tmp_path, monkeypatch):
    need_program("nvcc")
    monkeypatch.setenv("TVM_FFI_CUDA_ARCH_LIST", "9.0a")
    source = write(tmp_path / "k.cu", "__global__ void k(int* x) { *x = N; }" + LIGHT % "N")
    assert ours.load("k", cuda_files=str(source), extra_cuda_cflags=["-DN=4"]).value() == 4
    assert [entry.target for entry in kc.default_cache().entries()] == ["cuda:sm_90a"]
    assert kc.default_cache().stats.builds == 1


def test_a_program_with_its_own_device_link_is_left_to_the_original(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TVM_FFI_CUDA_ARCH_LIST", "8.0")
    source = str(write(tmp_path / "k.cu", "__global__ void k() {}"))
    for words in (["-dc", source, "-o", "k.o"], ["-dlink", "k.o", "-o", "linked.o"]):
        subprocess.run([need_program("nvcc"), "-arch=sm_80", *words], check=True)
    monkeypatch.setattr("tvm_ffi.cpp.build", lambda name, **options: "the original's")
    flags = {"extra_cuda_cflags": ["-rdc=true"], "extra_ldflags": ["linked.o"]}
    assert ours.build("k", cuda_files=source, **flags) == "the original's"


@pytest.mark.parametrize("listed", ["9.0", None])
def test_a_cuda_module_loads_without_opening_the_driver(tmp_path, listed):
    need_program("nvcc")
    driver = write(tmp_path / "driver.c", "int cuInit(unsigned flags) { __builtin_trap(); }")
    subprocess.run(["cc", "-shared", driver, "-o", tmp_path / "libcuda.so.1"], check=True)
    write(tmp_path / "nvidia-smi", "#!/bin/sh\necho 9.0; echo 8.0", 0o755)
    code = """
        sys.modules["torch"] = None
        from kernelcache.compat.tvm_ffi import load
        print(load("k", sources=sys.argv[1]).value(), "libcuda" in open("/proc/self/maps").read())
    """
    done = run_python(
        code,
        write(tmp_path / "k.cu", "__global__ void k() {}" + LIGHT % 4),
        TVM_FFI_CUDA_ARCH_LIST=listed,
        LD_LIBRARY_PATH=tmp_path,
        PATH=f"{tmp_path}:{os.environ['PATH']}",
    )
    assert done.stdout == "4 False\n"
    assert [entry.target for entry in kc.default_cache().entries()] == ["cuda:sm_90"]


def test_c_is_compiled_by_cc_as_it_is_at_each_call(tmp_path, monkeypatch):
    need_program("ninja")
    source = write(
        tmp_path / "k.c", "#ifndef __clang__\n#define __clang__ 0\n#endif" + LIGHT % "__clang__"
    )
    monkeypatch.setenv("CXX", need_program("g++"))
    for compiler, by_clang in [("gcc", 0), ("clang", 1)]:
        monkeypatch.setenv("CC", need_program(compiler))
        assert ours.load("k", sources=str(source)).value() == by_clang
    assert len(list(kc.default_cache().entries())) == 1


def test_a_build_directory_is_filled_again_after_a_clear(tmp_path):
    for folder in ("first", "second"):
        ours.load_inline(
            "one",
            cpp_sources="int f() { return 1; }",
            functions="f",
            build_directory=tmp_path / folder,
        )
        assert (tmp_path / folder / "one.so").is_file()
        kc.KernelCache().clear()
