"""Real Triton, compiling for a GPU that need not be here."""

import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.integrations.programs import Site, program, truncate
from tests.support import need_package, write

pytestmark = [pytest.mark.slow, pytest.mark.oldest, pytest.mark.needs("triton")]

KERNELS = """
import hashlib
sys.modules["torch"] = None  # Triton does without it, and starts in a fraction of the time.
import triton, triton.language as tl
from triton.backends.compiler import GPUTarget

@triton.jit
def double(x, N: tl.constexpr):
    tl.static_assert(N > 0)
    at = x + tl.arange(0, N)
    tl.store(at, tl.load(at) * 2)

hits = []
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)

def compiled(size=64):
    source = triton.compiler.ASTSource(double, {"x": "*fp32", "N": "constexpr"}, {"N": size})
    return triton.compile(source, target=GPUTarget("cuda", 90, 32))
"""
LAUNCHER = """
from triton.runtime.build import compile_module_from_src

launcher = compile_module_from_src('''
#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "launcher", "launches", -1};
PyMODINIT_FUNC PyInit_launcher(void) { return PyModule_Create(&module); }
''', "launcher")
"""


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    ending = """
assert launcher.__doc__ == "launches"
assert ".entry double" in kernel.asm["ptx"]
assert all(map(os.path.isfile, kernel.metadata_group.values()))
report(hit=hits[0], cubin=hashlib.sha256(kernel.kernel).hexdigest())
"""
    code = f"{KERNELS}together()\nkernel = compiled()\n{LAUNCHER}{ending}"
    return program(tmp_path_factory.mktemp("program"), code)


@pytest.fixture(scope="module")
def warm(tmp_path_factory, script):
    log = (folder := tmp_path_factory.mktemp("cc")) / "log"
    compiler = write(folder / "cc", f'#!/bin/sh\necho >> "{log}"\nexec cc "$@"\n', 0o755)
    site = Site(tmp_path_factory.mktemp("triton"), CC=compiler)
    site.results = site.run_together(8, script)
    site.c_compiles = len(log.read_text())
    return site


def test_eight_cold_processes_compile_once(warm):
    assert sorted(result["hit"] for result in warm.results) == [False] + [True] * 7
    assert len({result["cubin"] for result in warm.results}) == 1
    assert warm.c_compiles == 1
    assert "kernelcache" not in warm.log


def test_kernels_are_listed_by_name_and_triton_keeps_no_copy(warm):
    listed = {(entry.name, entry.target, entry.backend) for entry in warm.entries()}
    assert listed == {("double", "cuda:sm_90", "triton"), ("launcher", "cpu", "triton")}
    assert not (warm.home / ".triton").exists()
    assert not list(warm.temporary.glob("kernelcache-*"))


def test_a_moved_store_hits(warm, script, tmp_path):
    result = warm.run_moved(tmp_path / "moved", script)
    assert result == {"hit": True, "cubin": warm.results[0]["cubin"]}


def test_truncated_binaries_are_rebuilt(warm, script, tmp_path):
    site = warm.copy_to(tmp_path / "damaged")
    for entry in site.entries():
        truncate(entry)
    assert site.run(script) == {"hit": False, "cubin": warm.results[0]["cubin"]}
    assert site.run(script, KERNELCACHE_ON_MISS="error")["hit"]


def test_a_failed_compile_leaves_nobody_waiting(tmp_path):
    ending = """
import threading
errors = []  # Each holds its frames, and with them Triton's cache manager.

def fail():
    try:
        compiled(0)
    except triton.CompilationError as error:
        errors.append(error)

for _ in range(2):
    thread = threading.Thread(target=fail, daemon=True)
    thread.start()
    thread.join(120)
report(failures=len(errors))
"""
    site = Site(tmp_path / "site")
    assert site.run(program(tmp_path, KERNELS + ending)) == {"failures": 2}
    assert site.entries() == []


def test_an_entry_evicted_as_it_is_read_is_compiled(warm, tmp_path):
    ending = """
from triton.compiler import compiler
import kernelcache as kc
made = compiler.CompiledKernel
compiler.CompiledKernel = lambda *args: (kc.default_cache().clear(), made(*args))[1]
report(name=compiled().name)
"""
    site = warm.copy_to(tmp_path / "site")
    assert site.run(program(tmp_path, KERNELS + ending)) == {"name": "double"}


def test_inductor_finds_a_cubin_in_tritons_own_folder(warm, tmp_path):
    need_package("torch")
    ending = """
from torch._inductor.runtime.runtime_utils import triton_cache_dir, triton_hash_to_path_key
__name__ = "torch._inductor.stand_in"  # Inductor itself compiles only on a GPU.

@triton.jit
def fill(x):
    tl.store(x, settings.VALUE)

kernels, settings = [compiled()], type(sys)("settings")
for settings.VALUE in (1, 2):  # Triton gives these two one hash.
    source = triton.compiler.ASTSource(fill, {"x": "*i32"})
    kernels.append(triton.compile(source, target=GPUTarget("cuda", 90, 32)))
cubins = [
    Path(triton_cache_dir(0), triton_hash_to_path_key(k.hash), f"{k.name}.cubin").read_bytes()
    for k in kernels
]
report(same=cubins == [kernel.kernel for kernel in kernels] and len(set(cubins)) == 3)
"""
    script = program(tmp_path, KERNELS.replace('sys.modules["torch"] = None', "") + ending)
    site = warm.copy_to(tmp_path / "site")
    assert site.run(script, TRITON_CACHE_DIR=tmp_path / "triton") == {"same": True}


def test_a_launcher_hits_with_triton_and_the_driver_in_other_folders(tmp_path):
    code = """
    sys.modules["torch"] = None
    sys.path.insert(0, sys.argv[1])
    sys.setdlopenflags(os.RTLD_LAZY)  # The driver here has no functions.
    from triton.backends.nvidia import driver
    driver.CudaUtils()
    report(moved=driver.dirname.startswith(sys.argv[1]))
    """
    for folder in ("first", "second"):
        library = write(tmp_path / folder / "libcuda.so.1", "")
        link = ["cc", "-shared", "-Wl,-soname,libcuda.so.1", "-xc", os.devnull, "-o", library]
        subprocess.run(link, check=True)
    installed = Path(importlib.util.find_spec("triton").origin).parent
    big = shutil.ignore_patterns("bin", "cupti*", "include")

    def copy(source, target):  # Triton resolves links to its Python files.
        (shutil.copy if source.endswith(".py") else os.symlink)(source, target)

    shutil.copytree(installed, tmp_path / "second/triton", ignore=big, copy_function=copy)
    site, script = Site(tmp_path / "site"), program(tmp_path, code)
    for folder, on_miss in [(tmp_path / "first", "build"), (tmp_path / "second", "error")]:
        variables = {"TRITON_LIBCUDA_PATH": folder, "LD_LIBRARY_PATH": folder}
        result = site.run(script, folder, KERNELCACHE_ON_MISS=on_miss, **variables)
        assert result == {"moved": on_miss == "error"}


def test_a_c_library_is_built_again_for_its_own_headers_and_flags(tmp_path):
    code = """
    from triton.runtime.build import compile_module_from_src

    source = '''
    #include <Python.h>
    #include "words.h"
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, "own", FIRST SECOND, -1};
    PyMODINIT_FUNC PyInit_own(void) { return PyModule_Create(&module); }
    '''
    flags = [f'-DSECOND="{sys.argv[2]}"']
    own = compile_module_from_src(source, "own", include_dirs=[sys.argv[1]], ccflags=flags)
    report(words=own.__doc__)
    """
    site, script = Site(tmp_path / "site"), program(tmp_path, code)
    for first, second, on_miss in [("a", "x", "build"), ("a", "x", "error"), ("bb", "x", "build")]:
        folder = write(tmp_path / "include/words.h", f'#define FIRST "{first}"').parent
        found = site.run(script, folder, second, KERNELCACHE_ON_MISS=on_miss)
        assert found == {"words": first + second}
    assert site.run(script, folder, "y") == {"words": "bby"}


def test_a_miss_says_which_argument_differs(warm, tmp_path):
    error = warm.copy_to(tmp_path / "site").fail(program(tmp_path, KERNELS + "compiled(128)"))
    assert "constexpr N: 64 became 128" in error


@pytest.mark.parametrize(
    ("variables", "warnings"),
    [
        ({"TRITON_CACHE_MANAGER": "triton.runtime.cache:FileCacheManager"}, 1),
        ({"TRITON_KERNEL_OVERRIDE": "1"}, 0),
    ],
)
def test_another_manager_and_overridden_kernels_stay_out(tmp_path, variables, warnings):
    site = Site(tmp_path / "site", **variables)
    assert site.run(program(tmp_path, KERNELS + "report(name=compiled().name)"))
    assert site.log.count("kernelcache leaves") == warnings
    assert site.entries() == []
    assert list(site.home.rglob("double.cubin"))


def test_a_manager_whose_module_is_the_first_to_import_triton(tmp_path):
    code = """
    sys.modules["torch"] = None
    from triton.runtime.cache import FileCacheManager
    class Mine(FileCacheManager): pass
    """
    program(tmp_path, code, "mine.py")
    site = Site(tmp_path / "site", TRITON_CACHE_MANAGER="mine:Mine")
    assert site.run(program(tmp_path, "import mine; report()")) == {}
    assert "TRITON_CACHE_MANAGER already names mine:Mine" in site.log
