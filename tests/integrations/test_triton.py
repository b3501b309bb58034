"""Real Triton, compiling for a GPU that need not be here."""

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
kernel = compiled()
cubin = Path(triton_cache_dir(0), triton_hash_to_path_key(kernel.hash), "double.cubin")
report(same=cubin.read_bytes() == kernel.kernel)
"""
    script = program(tmp_path, KERNELS.replace('sys.modules["torch"] = None', "") + ending)
    site = warm.copy_to(tmp_path / "site")
    assert site.run(script, TRITON_CACHE_DIR=tmp_path / "triton") == {"same": True}


def test_autotune_results_are_stored(tmp_path):
    ending = """
from types import SimpleNamespace
triton.runtime.driver.set_active(
    SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32))
)
configs = [triton.Config({"N": size}) for size in (32, 64)]
tuner = triton.autotune(configs, key=[], do_bench=print, cache_results=True)(double)

def measure():
    tuner.configs_timings = {configs[0]: [2.0], configs[1]: [1.0]}
    tuner.cache[(1,)] = configs[1]

hit = tuner.check_disk_cache((1,), configs, measure)
report(hit=hit, best=tuner.cache[(1,)].kwargs["N"])
"""
    site, script = Site(tmp_path / "site"), program(tmp_path, KERNELS + ending)
    assert site.run(script) == {"hit": False, "best": 64}
    assert site.run_moved(tmp_path / "moved", script) == {"hit": True, "best": 64}
    assert [entry.name for entry in site.entries()] == ["double.autotune"]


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
