"""Both backends on a real GPU, against torch's results."""

import ctypes
import importlib
import os
import shutil
import threading

import pytest

import kernelcache as kc
from kernelcache.adapters import platforms
from tests.adapters.cuda import kernels
from tests.support import REPOSITORY, need_package, run_python

if platforms.find("cuda").devices()[0].startswith("cuda: none"):
    pytest.skip("an NVIDIA GPU is absent", allow_module_level=True)
need_package("torch")
torch = importlib.import_module("torch")

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    cache = kc.KernelCache(tmp_path_factory.mktemp("gpu"))
    return lambda source, *functions, **fields: cache.load(
        kc.KernelSpec(source, functions=functions, **{"target": "cuda", **fields})
    )


@pytest.fixture(scope="module")
def device_scale(load):
    return load(kernels.SCALE, "scale", backend="nvrtc").scale


@pytest.fixture(params=["tvm_ffi", "nvrtc", "nvrtc from Python"])
def scale(request, load, device_scale, monkeypatch):
    """`scale(x, y, a)` by each way of launching."""
    if request.param == "tvm_ffi":
        run = load(kernels.SCALE_HOST, "run", "too_wide").run
        return lambda x, y, a: run(x, y, a, len(x))
    kernel = device_scale
    if request.param.endswith("Python"):
        monkeypatch.setenv("CXX", "/no/compiler")
        kernel = kc.load(kernels.SCALE, functions=["scale"], target="cuda", backend="nvrtc").scale
    assert (type(kernel.call) is type(len)) == (request.param == "nvrtc")
    return lambda x, y, a: kernel(x, y, a, len(x), grid=(len(x) + 255) // 256, block=256)


def test_elementwise_on_slices(scale):
    x, y = torch.randn(1000, device="cuda"), torch.zeros(1000, device="cuda")
    scale(x[100:700], y[300:900], 2.5)
    torch.testing.assert_close(y[300:900], x[100:700] * 2.5)
    assert not y[:300].any() and not y[900:].any()


def test_wrong_tensors_are_refused(scale):
    x = torch.ones(8, device="cuda")
    with pytest.raises(TypeError, match=r"argument 2 .*float32, got float16"):
        scale(x, x.half(), 1)
    with pytest.raises(ValueError, match=r"argument 1 .*CUDA device"):
        scale(x.cpu(), x, 1)
    with pytest.raises(ValueError, match=r"argument 1 .*contiguous"):
        scale(x[::2], x, 1)
    with pytest.raises(TypeError, match=r"argument 3 .*number"):
        scale(x, x, x)


def test_a_side_stream_orders_the_launch(scale):
    x, y = torch.zeros(256, device="cuda"), torch.zeros(256, device="cuda")
    scale(x, y, 1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # On any other stream, the kernel would run before the fill.
        x.fill_(3)
        scale(x, y, 2)
    torch.cuda.synchronize()
    assert (y == 6).all()


def test_graph_capture(scale):
    x, y = torch.ones(256, device="cuda"), torch.zeros(256, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        scale(x, y, 2)
    assert not y.any()
    x.fill_(5)
    graph.replay()
    assert (y == 10).all()


def test_a_thread_that_has_never_used_cuda(scale):
    x, y = torch.ones(256, device="cuda"), torch.zeros(256, device="cuda")
    thread = threading.Thread(target=scale, args=(x, y, 4))
    thread.start()
    thread.join()
    assert (y == 4).all()


def test_cupy_arrays(scale):
    need_package("cupy")
    import cupy

    x, y = cupy.arange(300, dtype="float32"), cupy.zeros(300, dtype="float32")
    scale(x[10:], y[:290], 2)
    assert (y[:290] == x[10:] * 2).all()
    scale(x, y, 3)
    assert (y == x * 3).all()
    with pytest.raises(ValueError, match="contiguous"):
        scale(x[::2], y[:150], 1)


def test_a_view_of_a_cupy_array_has_its_shape_and_strides(load):
    need_package("cupy")
    import cupy

    source = """
        using View = kernelcache::View<short>;
        __global__ void k(View x) { x(blockIdx.x, threadIdx.x) = blockIdx.x * 10 + threadIdx.x; }
        void run(View x, cudaStream_t s) { k<<<x.size(0), x.size(1), 0, s>>>(x); }
    """
    whole = cupy.zeros((4, 3), dtype="int16")
    load(source, "run").run(whole.T[:0:-1, 1::2])
    assert whole.tolist() == [[0, 0, 0], [0, 10, 0], [0, 0, 0], [0, 11, 1]]


def test_tensors_whose_memory_is_not_their_value_are_refused(scale, load):
    from tests.support import hollow

    source = "__global__ void k(const void* x) {}\n"
    kernel = load(source, "k", backend="nvrtc").k
    assert hollow.accepted(lambda x: kernel(x, grid=1, block=1), "cuda") == []
    assert hollow.accepted(load("void run(const void* x) {}", "run").run, "cuda") == []
    x = torch.ones(8, device="cuda")
    with pytest.raises(ValueError, match="argument 1 is a negative view"):
        scale(torch._neg_view(x), x, 1)


def test_cupy_graph_capture(scale):
    """A launch on any stream but CuPy's current one would fail, or run at once."""
    need_package("cupy")
    import cupy

    x, y = cupy.ones(256, dtype="float32"), cupy.zeros(256, dtype="float32")
    scale(x, x, 1)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as side:
        side.begin_capture()
        scale(x, y, 2)
        graph = side.end_capture()
        cupy.cuda.Device().synchronize()
        assert not y.any()
        graph.launch()
        assert (y == 2).all()


def test_the_stream_that_a_host_function_gets(load):
    need_package("cupy")
    import cupy
    import tvm_ffi

    source = """
        #include <tvm/ffi/container/tensor.h>
        #include <tvm/ffi/extra/c_env_api.h>
        long of_view(tvm::ffi::TensorView) { return (long)TVMFFIEnvGetStream(kDLCUDA, 0); }
        long of_two(const float*, const float*, cudaStream_t s) { return (long)s; }
        long of_none(cudaStream_t s) { return (long)s; }
    """
    module = load(source, "of_view", "of_two", "of_none")
    c, t = cupy.ones(1, dtype="float32"), torch.ones(1, device="cuda")

    def seen():
        assert module.of_view(t) == module.of_two(t, t) == torch.cuda.current_stream().cuda_stream
        return [module.of_two(c, c), module.of_two(t, t), module.of_two(c, t), module.of_none()]

    ours, theirs = cupy.cuda.Stream(non_blocking=True), torch.cuda.Stream()
    a, b = ours.ptr, theirs.cuda_stream
    assert seen() == [0, 0, 0, 0]
    with ours:
        assert seen() == [a, 0, 0, a]
        with torch.cuda.stream(theirs):
            assert seen() == [a, b, b, b]
        with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda:0"), b):
            assert seen() == [b, 0, 0, b]
    with torch.cuda.stream(theirs):
        assert seen() == [0, b, b, b]


@pytest.mark.parametrize("kind", ["torch", "handle"])
def test_an_explicit_stream(device_scale, kind):
    x, y, side = torch.zeros(32, device="cuda"), torch.zeros(32, device="cuda"), torch.cuda.Stream()
    device_scale(x, y, 1, 32, grid=1, block=32)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        x.fill_(1)
    device_scale(
        x, y, 7, 32, grid=1, block=32, stream=side if kind == "torch" else side.cuda_stream
    )
    torch.cuda.synchronize()
    assert (y == 7).all()


def test_a_launch_error_is_an_exception(load, device_scale):
    y = torch.zeros(8, device="cuda")
    with pytest.raises(RuntimeError, match=r"scale: .*block=\(4096, 1, 1\).*invalid"):
        device_scale(y, y, 1, 8, grid=1, block=4096)
    with pytest.raises(RuntimeError, match=r"too_wide: invalid"):
        load(kernels.SCALE_HOST, "run", "too_wide").too_wide(y)
    with pytest.raises(ValueError, match="more than this GPU has"):
        device_scale(y, y, 1, 8, grid=1, block=8, shared=1 << 20)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("float", torch.float32), ("__half", torch.float16), ("__nv_bfloat16", torch.bfloat16)],
)
def test_softmax_templates(load, name, dtype):
    names = ("float", "__half", "__nv_bfloat16")
    x = torch.randn(7, 30_000, device="cuda", dtype=dtype)  # A row takes 120 KB of shared memory.
    y = torch.empty_like(x)
    module = load(kernels.SOFTMAX, *(f"ops::softmax<{each}>" for each in names), backend="nvrtc")
    module[f"ops::softmax<{name}>"](x, y, 30_000, grid=7, block=32, shared=120_000)
    torch.testing.assert_close(y, x.softmax(1))

    x = x[:, :500].contiguous()
    y = torch.empty_like(x)
    load(kernels.SOFTMAX_HOST, *(f"run<{each}>" for each in names))[f"run<{name}>"](x, y)
    torch.testing.assert_close(y, x.softmax(1))


def test_tensor_core_gemm(load):
    a, b = (torch.randn(shape, device="cuda").half() for shape in ((64, 128), (128, 96)))
    by_driver, by_host = torch.zeros(2, 64, 96, device="cuda")
    load(kernels.GEMM, "gemm", backend="nvrtc").gemm(
        a, b, by_driver, 96, 128, grid=(6, 4), block=32
    )
    load(kernels.GEMM_HOST, "run").run(a, b, by_host, 64, 96, 128)
    for result in (by_driver, by_host):
        torch.testing.assert_close(result, a.float() @ b.float(), atol=1e-3, rtol=1e-3)


def test_cutlass(load):
    need_package("cutlass_library")
    fields = {"include_dirs": [kernels.cutlass_headers()]}
    x = torch.randn(128, device="cuda")
    by_driver, by_host = torch.zeros(2, 128, device="cuda", dtype=torch.half)
    module = load(kernels.CUTLASS, "narrow", backend="nvrtc", flags=["-default-device"], **fields)
    module.narrow(x, by_driver, grid=1, block=32)
    load(kernels.CUTLASS_HOST, "run", **fields).run(x, by_host, 128)
    assert torch.equal(by_driver, x.half()) and torch.equal(by_host, x.half())


def test_scalars_of_every_width_and_a_struct(load):
    source = """#include <cuda_fp16.h>
    struct Pair { int first; float second; };
    __global__ void k(double* out, signed char a, unsigned long long b, __half c, bool d, Pair e) {
      out[0] = a, out[1] = b, out[2] = float(c), out[3] = d, out[4] = e.first, out[5] = e.second;
    }"""

    class Pair(ctypes.Structure):
        _fields_ = (("first", ctypes.c_int), ("second", ctypes.c_float))

    kernel, out = load(source, "k", backend="nvrtc").k, torch.zeros(6, device="cuda").double()
    kernel(out, -5, 2**63, 1.5, True, Pair(7, 0.25), grid=1, block=1)
    assert out.tolist() == [-5, 2**63, 1.5, 1, 7, 0.25]
    with pytest.raises(OverflowError, match="argument 2 is out of range for int8"):
        kernel(out, 128, 0, 0, True, Pair(), grid=1, block=1)


def test_ptx_and_a_foreign_architecture(load):
    x = torch.ones(8, device="cuda")
    module = load(kernels.SCALE, "scale", backend="nvrtc", target="cuda:compute_80")
    module.scale(x, x, 3, 8, grid=1, block=8)
    assert module.cache_info.library_path.suffix == ".ptx" and (x == 3).all()
    foreign = "cuda:sm_90" if torch.cuda.get_device_capability()[0] != 9 else "cuda:sm_80"
    with pytest.raises(kc.LoadError, match="does not run on this machine"):
        load(kernels.SCALE, "scale", backend="nvrtc", target=foreign)


def test_a_cache_built_without_a_gpu_runs_with_no_compiler(root):
    """KC_TESTS_PREBUILT may name a root that another machine warmed; see `kernels`."""
    if torch.cuda.get_device_capability() not in ((8, 0), (9, 0)):
        pytest.skip("an A100 or Hopper GPU is absent")
    if prebuilt := os.environ.get("KC_TESTS_PREBUILT"):
        shutil.copytree(prebuilt, root)
    else:
        warm = "import runpy; runpy.run_module('tests.adapters.cuda.kernels', run_name='__main__')"
        run_python(warm, root, cwd=REPOSITORY, CUDA_VISIBLE_DEVICES="")
    run_python(
        """
        import torch
        from tests.adapters.cuda.kernels import shipped
        host, device = map(kc.KernelCache(on_miss="error").load, shipped("cuda"))
        x = torch.ones(8, device="cuda")
        host.run(x, x, 2, 8)
        device.scale(x, x, 3, 8, grid=1, block=8)
        assert (x == 6).all() and type(device.scale.call) is type(len)
        assert host.cache_info.target == device.cache_info.target == "cuda:sm_80,sm_90a"
        """,
        cwd=REPOSITORY,
        PATH="",
        CXX=None,
        CUDA_HOME=None,
    )
