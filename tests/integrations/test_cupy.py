"""Real CuPy and NVRTC, compiling for a GPU that need not be here."""

import importlib.util
import os

import pytest

from tests.integrations.programs import Site, program
from tests.support import need_program, write

pytestmark = [pytest.mark.slow, pytest.mark.needs("cupy")]

KERNELS = """
import hashlib, types
from cupy._core import core
from cupy.cuda import compiler
import kernelcache as kc

class Module:
    "In place of the one that the driver would load."
    def load(self, image):
        self.image = image
    def _set_mapping(self, mapping):
        self.mapping = mapping

compiler.function = types.SimpleNamespace(Module=Module)
compiler._get_arch_for_options_for_nvrtc = lambda arch: ("-arch=compute_90", "ptx")

def compiled(source, *options, **more):
    options = core.assemble_cupy_compiler_options(options)
    return compiler._compile_module_with_cache(source, options, arch="90", **more)

SOURCE = '''#include <cupy/complex.cuh>
#include "value.h"
extern "C" __global__ void fill(int* x) { *x = VALUE; }'''

def value(*options, **more):
    image = compiled(SOURCE, "-I" + os.path.abspath("early"), "-I late", *options, **more).image
    (found,) = [n for n in (12345, 23456, 34567) if b"%d;" % n in image]
    return found

def finish(**values):
    report(builds=kc.default_cache().stats.builds, **values)
"""


def with_header(site):
    write(site.folder / "late/value.h", '#include "inner.h"')
    write(site.folder / "late/inner.h", "#define VALUE 12345")
    return site


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    return program(
        tmp_path_factory.mktemp("program"), KERNELS + "together()\nfinish(value=value())"
    )


@pytest.fixture(scope="module")
def warm(tmp_path_factory, script):
    site = with_header(Site(tmp_path_factory.mktemp("cupy")))
    site.results = site.run_together(3, script)
    return site


def test_cold_processes_compile_once(warm):
    assert [result["value"] for result in warm.results] == [12345] * 3
    assert sum(result["builds"] for result in warm.results) == 1
    assert [(e.name, e.target, e.backend) for e in warm.entries()] == [
        ("fill", "cuda:sm_90", "cupy")
    ]
    assert not list(warm.home.rglob("*.cubin"))


def test_a_bundle_serves_another_installation_and_project(warm, script, tmp_path):
    site = with_header(Site(tmp_path / "site"))
    (site.folder / "cupy").symlink_to(os.path.dirname(importlib.util.find_spec("cupy").origin))
    warm.cli("export", tmp_path / "bundle")
    site.cli("import", tmp_path / "bundle")
    ending = "assert core.__file__.startswith(os.getcwd())\nfinish(value=value())"
    moved = program(site.folder, KERNELS + ending)
    assert site.run(moved, KERNELCACHE_ON_MISS="error") == {"builds": 0, "value": 12345}


def test_an_edited_or_hidden_header_is_a_miss(warm, tmp_path):
    ending = """
values = [value()]
compiled(SOURCE + " ", "-I" + os.path.abspath("early"), "-I late")  # Its walk must not be reused.
Path("late/inner.h").write_text("#define VALUE 23456")
values.append(value())
Path("early").mkdir()
Path("early/value.h").write_text("#define VALUE 34567")
values += [value(), value()]
finish(values=values)
"""
    site = with_header(warm.copy_to(tmp_path / "site"))
    result = site.run(program(tmp_path, KERNELS + ending))
    assert result == {"builds": 3, "values": [12345, 23456, 34567, 34567]}


def test_a_reused_walk_of_the_headers_gives_the_same_entry(warm, tmp_path):
    ending = """
from kernelcache.adapters.toolchain import headers
walks, walk = [], headers.trace_headers
headers.trace_headers = lambda *args: walks.append(walk(*args))
compiled(SOURCE.replace("fill", "other"), "-I" + os.path.abspath("early"), "-I late")
finish(value=value(), walks=len(walks))
"""
    site = with_header(Site(tmp_path / "site"))
    result = site.run(program(tmp_path, KERNELS + ending))
    assert result == {"builds": 2, "value": 12345, "walks": 1}
    assert [entry.key for entry in site.entries("fill")] == [entry.key for entry in warm.entries()]


def test_failures_templates_and_nvcc(tmp_path):
    need_program("nvcc")
    ending = """
import cupy, threading
errors = []

def fail():
    try:
        compiled("not CUDA")
    except compiler.CompileException as error:
        errors.append(error)

for _ in range(2):  # The second would wait for ever on a lock that the first had kept.
    (thread := threading.Thread(target=fail, daemon=True)).start()
    thread.join(120)
template = "template <class T> __global__ void k(T*) {}"
names = [compiled(template, name_expressions=["k<int>"]).mapping for _ in range(2)]
images = []
for number in (1, 1, 2):
    Path("forced.h").write_text(f"#define VALUE {number}")
    forced = ("--pre-include", os.path.abspath("forced.h"))
    kernel = "__global__ void f(int* x) { *x = VALUE; }"
    images.append(compiled(kernel, *forced, backend="nvcc").image)
for number in (3, 4):
    cupy._environment._nvcc_path = f"nvcc -DVALUE={number}"  # As the variable NVCC sets it.
    images.append(compiled(kernel, backend="nvcc").image)
assert images[-1] != images[-2]
finish(failures=len(errors), names=names, same=[image == images[0] for image in images])
"""
    assert Site(tmp_path / "site").run(program(tmp_path, KERNELS + ending)) == {
        "builds": 5,
        "failures": 2,
        "names": [{"k<int>": "_Z1kIiEvPT_"}] * 2,
        "same": [True, True, False, False, False],
    }
