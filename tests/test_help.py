"""What a kernel tells its author: its signature, and its compiler's warnings."""

import inspect
import pydoc

import pytest

import kernelcache as kc
from kernelcache.adapters.cuda.kernels import DeviceKernel
from kernelcache.adapters.signatures import signature_of
from kernelcache.base.stamps import Watch

SOURCE = """
#define BOTH int a, int b
void copy(const float* in /* , not this */, float* out, long) {}
int macro(BOTH) { return a + b; }
#if 0
int branch(int a) { return a; }
#else
int branch(int a, int b) { return a; }
#endif
"""


@pytest.mark.parametrize("backend", ["tvm_ffi", "ctypes"])
def test_a_kernel_shows_its_parameters_or_admits_to_doubt(cache, backend, caplog):
    module = cache.load(
        kc.KernelSpec(SOURCE, functions=["copy", "macro", "branch"], backend=backend)
    )
    declared = "(in_: const float*, out: float*, arg3: long, /)"
    assert str(inspect.signature(module.copy)) == declared
    assert f"copy{declared}" in pydoc.plain(pydoc.render_doc(module.copy))
    assert {str(inspect.signature(each)) for each in (module.macro, module.branch)} == {"(*args)"}
    assert not caplog.text


def test_a_cuda_signature_has_the_launch_options_and_no_stream_that_is_filled_in(cache):
    source = "__global__ void k(float* x, int block) {}\nvoid run(int n, cudaStream_t s) {}"
    spec = kc.KernelSpec(source, functions=["k", "run"], target="cuda:sm_80")
    request, launch = cache.planner.request(spec, Watch()), object.__new__(DeviceKernel)
    shown = str(signature_of(request, "k", launch))
    assert shown.startswith("(x: float*, block_: int, /, *, grid=None, block=None, shared=0")
    assert str(signature_of(request, "run", None)) == "(n: int, /)"


def test_the_compilers_warnings_are_shown_by_the_build_alone(root, caplog):
    spec = kc.KernelSpec("int f() { int idle; return 1; }", functions=["f"], flags=["-Wall"])
    for _ in range(2):
        assert kc.KernelCache(root).load(spec).f() == 1
    (said,) = caplog.records
    assert said.levelname == "WARNING" and "unused variable" in said.message
    assert said.message.count("warning:") == 1
