"""Real TileLang: C kernels are run, and CUDA kernels are compiled and loaded without a GPU."""

import pytest

from tests.integrations.programs import Site, program
from tests.support import CountingCompiler, need_package, need_program, write

pytestmark = [pytest.mark.slow, pytest.mark.tilelang]

KERNELS = """
import inspect, torch, tilelang, tilelang.language as T
import kernelcache as kc

C = {"target": "c", "execution_backend": "cython", "out_idx": [1]}

def adder(step):
    @T.prim_func
    def add(A: T.Tensor((4,), "float32"), B: T.Tensor((4,), "float32")):
        with T.Kernel(1):
            for i in T.serial(4):
                B[i] = A[i] + step
    return add

def result(kernel):
    return kernel(torch.ones(4))[0].item()

def finish(**values):
    stats = kc.default_cache().stats
    report(builds=stats.builds, hits=stats.disk_hits, **values)
"""


class LinkingCompiler(CountingCompiler):
    @property
    def compiles(self):
        """TileLang compiles and links in one run."""
        return sum("-shared" in run and "-###" not in run for run in self.runs)


@pytest.fixture(scope="module", autouse=True)
def tilelang_is_here():
    """Not at import: the other environments collect this file too."""
    need_package("tilelang")


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    ending = "together()\nfinish(value=result(tilelang.compile(adder(2), **C)))"
    return program(tmp_path_factory.mktemp("program"), KERNELS + ending)


@pytest.fixture(scope="module")
def warm(tmp_path_factory, script):
    compiler = LinkingCompiler(tmp_path_factory.mktemp("bin"))
    site = Site(tmp_path_factory.mktemp("tilelang"), CXX=compiler.path)
    site.results = site.run_together(4, script)
    site.compiler, site.cold_compiles = compiler, compiler.compiles
    return site


@pytest.mark.servers
def test_cold_processes_compile_once(warm):
    assert [result["value"] for result in warm.results] == [3] * 4
    assert sum(result["builds"] for result in warm.results) == warm.cold_compiles == 1
    assert [(e.name, e.target, e.backend) for e in warm.entries()] == [("add", "cpu", "tilelang")]
    assert not list(warm.home.rglob("kernel_lib.so"))


def test_a_moved_store_hits_even_with_no_compiler(warm, script, tmp_path):
    result = warm.run_moved(tmp_path / "moved", script, CXX="/no/compiler")
    assert result == {"builds": 0, "hits": 1, "value": 3}


def test_headers_variables_and_callbacks_are_not_overlooked(tmp_path):
    ending = """
import shutil, tvm_ffi

@T.prim_func
def shift(A: T.Tensor((4,), "float32"), B: T.Tensor((4,), "float32")):
    with T.Kernel(1):
        for i in T.serial(4):
            B[i] = T.call_extern("float32", "shifted", A[i])

def attempt(step):
    Path("shift.h").write_text(f'extern "C" float shifted(float x) {{ return x + {step}; }}')
    tilelang.cache._dispatch_map["cython"]._memory_cache.clear()
    value = result(tilelang.compile(shift, compile_flags=["-include", "shift.h"], **C))
    return [value, kc.default_cache().stats.builds]

seen = [attempt(1), attempt(100), attempt(1)]
os.environ.update(TILELANG_EMIT_LINE_DIRECTIVES="1", TL_API_KEY="not-for-pods")
seen.append(attempt(1))
sys.modules["tilelang.env"].TILELANG_TEMPLATE_PATH = "templates"
shutil.copytree(os.environ["TL_TEMPLATE_PATH"] + "/tl_templates", "templates/tl_templates")
with open("templates/tl_templates/cpp/common.h", "a") as header:
    header.write("// Patched.")
seen.append(attempt(1))
tvm_ffi.register_global_func("tilelang_callback_c_host_postproc", lambda code, target: code)
report(seen=[*seen, attempt(1)])
"""
    site = Site(tmp_path / "site")
    seen = site.run(program(tmp_path, KERNELS + ending))["seen"]
    assert seen == [[2, 1], [101, 2], [2, 2], [2, 3], [2, 4], [2, 5]]
    assert not any(b"not-for-pods" in path.read_bytes() for path in site.root.rglob("*.json"))
    assert "registered as tilelang_callback_c_host_postproc" in site.log


def test_another_compiler_rebuilds(warm, script, tmp_path):
    other = write(tmp_path / "c++", warm.compiler.path.read_text() + "# edited\n", 0o755)
    site = warm.copy_to(tmp_path / "site")
    assert site.run(script, CXX=other) == {"builds": 1, "hits": 0, "value": 3}


def test_both_kinds_of_par_compile_after_install(warm, tmp_path):
    ending = """
if __name__ == "__main__":
    from kernelcache.integrations import install
    install()
    threads = tilelang.par_compile([adder(2), adder(3)], **C)
    has_workers = "executor" in inspect.signature(tilelang.par_compile).parameters
    workers = {"executor": "process"} if has_workers else {}
    processes = tilelang.par_compile([adder(3), adder(4)], **C, **workers)
    finish(values=[result(kernel) for kernel in threads + processes], workers=has_workers)
"""
    site = warm.copy_to(tmp_path / "site")
    result = site.run(program(tmp_path, KERNELS + ending), plain=True)
    builds = 1 if result.pop("workers") else 2  # A worker process builds the last.
    assert result == {"builds": builds, "hits": 1, "values": [3, 4, 4, 5]}
    assert len(site.entries()) == 3
    assert not list(site.home.rglob("kernel_lib.so"))


@pytest.mark.servers
def test_a_dynamic_shape_survives_the_store(tmp_path):
    ending = """
n = T.dynamic("n")

@T.prim_func
def copy(A: T.Tensor((n, 2), "float32"), B: T.Tensor((n, 2), "float32")):
    with T.Kernel(1):
        for i in T.serial(n):
            B[i, 0] = A[i, 1]

first, second = tilelang.compile(copy, **C).params
finish(shape=list(map(str, first.shape)), one=first.shape[0].same_as(second.shape[0]))
"""
    site, script = Site(tmp_path / "site"), program(tmp_path, KERNELS + ending)
    expected = {"shape": ["n", "2"], "one": True}
    assert site.run(script) == {"builds": 1, "hits": 0, **expected}
    assert site.run(script) == {"builds": 0, "hits": 1, **expected}


@pytest.mark.servers
def test_cuda_is_stored_and_metal_is_left_alone(tmp_path):
    need_program("nvcc")
    ending = """
@T.prim_func
def twice(A: T.Tensor((32,), "float32"), B: T.Tensor((32,), "float32")):
    with T.Kernel(1, threads=32):
        for i in T.Parallel(32):
            B[i] = A[i] * 2

kernel = tilelang.compile(
    twice, target={"kind": "cuda", "arch": "sm_90"}, execution_backend="tvm_ffi"
)
metal = tilelang.cache._dispatch_map["torch"]
finish(cuda="__global__" in kernel.get_kernel_source(), metal=type(metal).__name__)
"""
    site, script = Site(tmp_path / "site"), program(tmp_path, KERNELS + ending)
    expected = {"cuda": True, "metal": "TorchKernelCache"}
    assert site.run(script) == {"builds": 1, "hits": 0, **expected}
    assert site.run_moved(tmp_path / "moved", script) == {"builds": 0, "hits": 1, **expected}
    assert [(entry.name, entry.target) for entry in site.entries()] == [("twice", "cuda:sm_90")]
    assert not [path for path in site.home.rglob("*") if path.suffix in (".cubin", ".so")]
