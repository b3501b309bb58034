"""The torch_extension backend and the torch drop-in. Only one test pays for torch/extension.h."""

import inspect
import os

import pytest

import kernelcache as kc
from kernelcache.compat import torch as ours
from kernelcache.compat.shared import NotCached, take_architectures
from tests.integrations.programs import Site, program, truncate
from tests.support import CountingCompiler, need_program, run_python, write

pytestmark = [pytest.mark.slow, pytest.mark.needs("torch")]

MODULE = """
#include <Python.h>
#define JOINED(a, b) a##b
#define INIT(name) JOINED(PyInit_, name)
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "module", DOC, 0};
PyMODINIT_FUNC INIT(TORCH_EXTENSION_NAME)() { return PyModuleDef_Init(&definition); }
"""
OPERATOR = """
#include <torch/csrc/stable/library.h>
void twice(StableIValue* stack, uint64_t, uint64_t) { stack[0] *= 2; }
STABLE_TORCH_LIBRARY(NAMESPACE, m) { m.def("twice(int x) -> int"); }
STABLE_TORCH_LIBRARY_IMPL(NAMESPACE, CompositeExplicitAutograd, m) { m.impl("twice", &twice); }
"""


@pytest.fixture(autouse=True)
def their_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "theirs"))
    return tmp_path / "theirs"


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    code = f"""
from torch.utils.cpp_extension import load_inline
together()
source = '#define DOC "built"' + {MODULE!r}
module = load_inline("light", source, no_implicit_headers=True)
report(name=module.__name__, doc=module.__doc__)
"""
    return program(tmp_path_factory.mktemp("program"), code)


@pytest.fixture(scope="module")
def warm(tmp_path_factory, script):
    compiler = CountingCompiler(tmp_path_factory.mktemp("bin"))
    site = Site(tmp_path_factory.mktemp("torch"), CXX=compiler.path)
    site.results = site.run_together(8, script)
    site.compiler, site.cold_compiles = compiler, compiler.compiles
    return site


def test_eight_cold_processes_compile_once(warm):
    assert warm.results == [{"name": "light", "doc": "built"}] * 8
    assert warm.cold_compiles == 1
    assert [(e.name, e.backend) for e in warm.entries()] == [("light", "torch_extension")]
    left = [path.name for path in (warm.home / ".cache").rglob("*") if path.is_file()]
    assert sorted(left) == ["light.so", "main.cpp"]


def test_a_moved_store_hits(warm, script, tmp_path):
    assert warm.run_moved(tmp_path / "moved", script) == warm.results[0]


def test_a_truncated_binary_is_rebuilt(warm, script, tmp_path):
    site, before = warm.copy_to(tmp_path / "damaged"), warm.compiler.compiles
    truncate(*site.entries())
    assert site.run(script) == warm.results[0]
    assert warm.compiler.compiles == before + 1


def test_one_name_from_two_sources_and_the_precompiled_header(cxx, precompiling_at_once):
    import torch

    x = torch.arange(3.0)
    source = 'at::Tensor f(at::Tensor x) { TORCH_CHECK_INDEX(x.dim(), "flat"); return x * %d; }'
    first = ours.load_inline("heavy", source % 2, functions={"f": "Scales."})
    second = ours.load_inline("heavy", ["#include <map>", source % 3], functions=["f"])
    assert (first.f(x).tolist(), second.f(x).tolist()) == ([0, 2, 4], [0, 3, 6])
    assert "Scales." in first.f.__doc__
    with pytest.raises(IndexError, match="flat"):
        second.f(x[0])

    library = 'TORCH_LIBRARY(kc_heavy, m) { m.def("g", &f); }'
    third = ours.load_inline("other", [source % 4, library], is_python_module=False)
    assert os.path.isfile(third)
    assert torch.ops.kc_heavy.g(x).tolist() == [0, 4, 8]
    compiles = [run for run in cxx.runs if " -c " in run]
    assert ["c++-header" in run for run in compiles] == [False, True, False, False]
    assert all("c++-cpp-output" in run for run in compiles[2:])


def test_the_backend_binds_functions_and_operators(cache, tmp_path):
    # A stand-in for the heavy header, with the two things that the binding takes from it.
    write(
        tmp_path / "torch/extension.h",
        "#pragma once\n#include <pybind11/pybind11.h>\n"
        "namespace torch { template <class F> F wrap_pybind_function(F f) { return f; } }",
    )
    spec = kc.KernelSpec(
        [OPERATOR, "int add(int a, int b) { return a + b; }"],
        functions=["add"],
        backend="torch_extension",
        defines={"NAMESPACE": "kc_backend"},
        include_dirs=[tmp_path],
        flags=["-O0"],
    )
    module = cache.load(spec)
    assert module.add(2, 3) == module.unwrap().add(2, 3) == 5
    assert module["kc_backend::twice"](4) == module.twice(4) == 8
    assert "absent" not in module
    text = OPERATOR.replace("NAMESPACE", "kc_edited")
    assert cache.load(spec.replace(source=text, functions=())).twice(4) == 8
    with pytest.raises(kc.LoadError, match=r"TORCH_LIBRARY\(kc_edited\).*restart Python"):
        cache.load(spec.replace(source=text.replace("*= 2", "*= 3"), functions=()))


def test_building_does_not_import_torch():
    code = f"""
        spec = kc.KernelSpec({MODULE!r}, backend="torch_extension", defines={{"DOC": 0}})
        print(kc.default_cache().build(spec).backend, "torch" in sys.modules)
    """
    assert run_python(code).stdout == "torch_extension False\n"


@pytest.mark.parametrize("name", ours.__all__)
@pytest.mark.servers
def test_signatures_are_the_originals(name):
    from torch.utils import cpp_extension

    def shape(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    mine, theirs = shape(getattr(ours, name)), shape(getattr(cpp_extension, name))
    assert mine[: len(theirs)] == theirs
    assert {name for name, _, _ in mine[len(theirs) :]} <= {*ours.LATER_PARAMETERS}


@pytest.mark.servers
def test_files_follow_their_headers_and_c_is_cxx(tmp_path):
    source = write(tmp_path / "m.c", '#include "doc.h"\nnamespace only_in_cxx {}' + MODULE)
    for doc in ("one", "two", "one"):
        write(tmp_path / "doc.h", f'#define DOC "{doc}"')
        assert ours.load("m", str(source), build_directory=str(tmp_path / "out")).__doc__ == doc
    assert kc.default_cache().stats.builds == 2
    assert os.listdir(tmp_path / "out") == ["m.so"]


@pytest.mark.servers
def test_the_path_of_operators_can_be_loaded_again(tmp_path):
    code = f"""
        import torch
        from kernelcache.compat.torch import load_inline
        folder = sys.argv[1]
        for space in "aabb":
            path = load_inline(
                "ops", {OPERATOR!r}, extra_cflags=["-DNAMESPACE=" + space], build_directory=folder,
                is_python_module=False, no_implicit_headers=True,
            )
            torch.ops.load_library(path)
            print(getattr(torch.ops, space).twice(2), path == folder + "/ops.so")
    """
    printed = run_python(code, tmp_path / "out").stdout
    assert printed.splitlines() == ["4 True"] * 4


@pytest.mark.servers
def test_the_build_folder_holds_the_library_that_is_loaded(tmp_path):
    need_program("ninja")
    code = f"""
    from torch.utils import cpp_extension
    folder = cpp_extension._get_build_directory("plugin", False)
    Path(folder, "beside.h").write_text("#define DOC TEXT")

    def load(text):
        source = '#include "beside.h"' + {MODULE!r}
        flags = [f"-DTEXT='\\"{{text}}\\"'", *(["-DSHELL=`echo 1`"] if text == "theirs" else [])]
        options = dict(extra_cflags=flags, no_implicit_headers=True)
        return cpp_extension.load_inline("plugin", source, **options)

    first = load("first")
    sys.path.append(folder)
    import plugin
    maps = [line for line in open("/proc/self/maps") if " r-xp " in line]
    copies = [line for line in maps if folder in line or os.environ["KERNELCACHE_DIR"] in line]
    docs = [module.__doc__ for module in (first, plugin, load("second"), load("theirs"))]
    report(docs=docs, copies=len(copies), file=first.__file__ == f"{{folder}}/plugin.so")
    """
    result = Site(tmp_path / "site").run(program(tmp_path, code))
    assert result == {"docs": ["first", "first", "second", "theirs"], "copies": 1, "file": True}


def test_variables_are_read_at_each_call(tmp_path, monkeypatch):
    def doc():
        source = '#include <doc.h>\n#ifdef __clang__\n#define DOC "clang"\n#endif' + MODULE
        return ours.load_inline("changing", source, no_implicit_headers=True).__doc__

    for text in ("one", "two", "one"):
        write(tmp_path / text / "doc.h", f'#ifndef __clang__\n#define DOC "{text}"\n#endif')
        monkeypatch.setenv("CPATH", str(tmp_path / text))
        assert doc() == text
    monkeypatch.setenv("CXX", need_program("clang++"))
    assert doc() == "clang"
    assert kc.default_cache().stats.builds == 3


def test_a_build_folder_that_cannot_be_made_is_done_without(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(write(tmp_path / "file", "") / "below"))
    source = '#define DOC "homeless"' + MODULE
    assert ours.load_inline("homeless", source, no_implicit_headers=True).__doc__ == "homeless"


def test_failures_have_the_originals_types(tmp_path):
    with pytest.raises(RuntimeError, match=r"main\.cpp:2"):
        ours.load_inline("m", "\nnot C++", no_implicit_headers=True)
    with pytest.raises(ImportError, match="is_python_module=False"):
        ours.load_inline("m", "", no_implicit_headers=True)
    with pytest.raises(ImportError, match="undefined symbol"):
        ours.load_inline("m", "int absent(); int x = absent();", no_implicit_headers=True)


def test_a_program_is_built_by_the_original(tmp_path):
    need_program("ninja")
    source = write(tmp_path / "main.cpp", "int main() {}")
    built = ours.load(
        "kc_main", str(source), build_directory=str(tmp_path), is_python_module=False,
        is_standalone=True,
    )  # fmt: skip
    assert os.access(built, os.X_OK)
    assert list(kc.default_cache().entries()) == []


def test_cuda_builds_and_loads_without_a_gpu(monkeypatch):
    need_program("nvcc")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0;9.0+PTX")
    module = ours.load_inline(
        "light_cuda",
        "const char* doc();\n#define DOC doc()" + MODULE,
        "__global__ void k() {}\nconst char* doc() { return DOC; }",
        extra_cuda_cflags=["-O2", "-DDOC='\"nvcc\"'"],
        no_implicit_headers=True,
    )
    assert module.__doc__ == "nvcc"
    assert [e.target for e in kc.default_cache().entries()] == ["cuda:sm_80,sm_90,compute_90"]


def test_architecture_flags_become_the_target():
    words = ["-O3", "-gencode", "arch=compute_90a,code=sm_90a", "-arch=sm_80"]
    archs, rest = take_architectures(words)
    assert (set(archs), rest) == ({"sm_90a", "sm_80", "compute_80"}, ["-O3"])
    for flag in ("-arch=native", "-gencode=arch=compute_80,code=sm_86"):
        with pytest.raises(NotCached):
            take_architectures([flag])
