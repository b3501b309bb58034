"""A launch's options and pointers, and what sources may leave out. The driver only records."""

import os
import runpy

import pytest

import kernelcache as kc
from kernelcache.adapters.calls.codes import Code
from kernelcache.adapters.shared_library.backend import INCLUDE
from tests.adapters.cuda import kernels
from tests.adapters.cuda.test_streams import ARRAYS
from tests.support import REPOSITORY, need_program

pytestmark = [pytest.mark.slow, pytest.mark.needs("cuda")]

INTERFACE = """
        class Numba:
            def __init__(self, stream=None, address=256, read_only=False, **fields):
                self.__cuda_array_interface__ = {
                    "shape": (4,), "typestr": "<f4", "data": (address, read_only), "version": 3,
                    "stream": stream, **fields,
                }
        def attempt(call, *args, **options):
            try:
                call(*args, **options)
            except Exception as error:
                print(type(error).__name__, error, flush=True)
"""
SHAPE = "device 0 grid 4 1 1 block 1 1 1 shared 0"


@pytest.mark.parametrize("compiler", [None, "absent-c++"], ids=["native", "Python"])
def test_options_pointers_and_contexts(on_gpus, compiler):
    code = """
        import ctypes, pickle
        from kernelcache.adapters.cuda.kernels import DeviceKernel
        kernel = pickle.loads(pickle.dumps(kc.load(SCALE, backend="nvrtc", target="cuda").scale))
        def k(x, y, **options):
            attempt(kernel, x, y, 2, 3, **{"grid": 4, "block": 1, **options})
        x = Cupy()
        k(x, x, grid=(4, 0))
        k(x, x, cluster=3)
        k(Numba(7), Numba(8))
        k(Numba(7), x)
        k(kc.ptr(Numba(strides=(8,))), kc.ptr(2**63))
        k(Numba(strides=(8,)), x)
        k(x, Numba(read_only=True))
        k(kc.ptr(Numba(typestr="<i4")), x)
        k(kc.ptr(np.ones(1, "f4")), x)
        k(x, None)
        k(x, kc.ptr(-1))
        if "CXX" not in os.environ:
            del DeviceKernel.__call__  # The rest must not need it.
        k(x, x, cluster=2, cooperative=True, pdl=True, stream=9)
        k(kc.ptr(None), kc.ptr(512), cluster=None, pdl=False)
        driver = ctypes.CDLL("libcuda.so.1")
        for context in (64, 128):
            driver.cuCtxPushCurrent_v2(context)
            k(x, x)
            driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_long()))
        k(x, x)
    """
    assert on_gpus("90", ARRAYS + INTERFACE + code, CXX=compiler) == [
        "ValueError scale: grid=4 is not a multiple of cluster=3",
        f"after 8 on 7 {SHAPE} stream 7 args 256 256 2 3",
        f"after 7 on 0 {SHAPE} stream 0 args 256 64 2 3",
        f"{SHAPE} stream 0 args 256 {-(2**63)} 2 3",
        "ValueError scale: argument 1 must be contiguous; copy it, or pass kc.ptr(x)",
        "ValueError scale: argument 2 is read-only, but the parameter is not const",
        "TypeError scale: argument 1 must have dtype float32, got int32",
        "ValueError scale: argument 1 is in host memory that is not pinned; "
        "pin it, or move it to the GPU",
        "TypeError scale: argument 2 must be a tensor, got NoneType; "
        "kc.ptr(x) passes None or an address",
        "OverflowError scale: argument 2 is out of range for an address",
        f"cooperative 1 cluster 2 1 1 pdl 1 {SHAPE} stream 9 args 64 64 2 3",
        f"{SHAPE} stream 0 args 0 512 2 3",
        f"context 64 {SHAPE} stream 0 args 64 64 2 3",
        f"context 128 {SHAPE} stream 0 args 64 64 2 3",
        f"{SHAPE} stream 0 args 64 64 2 3",
    ]


@pytest.mark.parametrize("compiler", [None, "absent-c++"], ids=["native", "Python"])
def test_cupy_arrays_are_checked_and_give_their_devices_stream(on_gpus, compiler):
    code = """
        from kernelcache.adapters.cuda.kernels import DeviceKernel
        kernel = kc.load(SCALE, backend="nvrtc", target="cuda").scale
        def k(x, y, **options):
            attempt(kernel, x, y, 2, 3, grid=4, block=1, **options)
        def array(**fields):
            vars(made := Cupy()).update(fields)
            return made
        x, far = Cupy(), array(data=Fields(ptr=2**40, device_id=1))
        k(x, x)
        k(x, array(dtype=np.dtype("i4")))
        k(array(_c_contiguous=False), x)
        k(x, far)
        if "CXX" not in os.environ:
            del DeviceKernel.__call__, DeviceKernel.pointer  # The rest must not need them.
        cuda.streams = {0: 70, 1: 71}
        k(x, array(data=Fields(ptr=128, device_id=0)))
        k(far, far)
        k(kc.ptr(array(_c_contiguous=False)), x, stream=9)
    """
    streams = """
        cuda.streams = {0: 0, 1: 0}
        cuda.get_current_stream = lambda device: Fields(ptr=cuda.streams[device])
    """
    assert on_gpus("90,90", ARRAYS + INTERFACE + streams + code, CXX=compiler) == [
        f"{SHAPE} stream 0 args 64 64 2 3",
        "TypeError scale: argument 2 must have dtype float32, got int32",
        "ValueError scale: argument 1 must be contiguous; copy it, or pass kc.ptr(x)",
        "ValueError scale: the tensors are on different devices, [0, 1]",
        f"{SHAPE} stream 70 args 64 128 2 3",
        f"{SHAPE.replace('device 0', 'device 1')} stream 71 args {2**40} {2**40} 2 3",
        f"{SHAPE} stream 9 args 64 64 2 3",
    ]


def test_a_host_function_takes_the_array_interface_with_its_strides_and_stream(on_gpus):
    need_program("nvcc")
    code = """
        source = '''
        #include <tvm/ffi/container/tensor.h>
        #include <tvm/ffi/extra/c_env_api.h>
        long seen(tvm::ffi::TensorView x) {
          const long stream = (long)TVMFFIEnvGetStream(kDLCUDA, 0);
          return stream * 10000 + (long)x.data_ptr() * 10 + x.stride(0);
        }
        '''
        seen = kc.load(source, functions=["seen"], target="cuda").seen
        print(seen(Numba(7, strides=(12,))))
        attempt(seen, Numba(read_only=True))
        attempt(seen, kc.ptr(None))
    """
    assert on_gpus("90", ARRAYS + INTERFACE + code) == [
        "72563",
        "ValueError seen: argument 1 is read-only, but the parameter is not const",
        "TypeError seen: argument 1 is not a pointer to data, so it cannot be kc.ptr",
    ]


def described(cache, source, target="cuda:sm_90", **fields):
    """Each kernel's parameter codes."""
    hit = cache.store(cache.plan(kc.KernelSpec(source, target=target, backend="nvrtc", **fields)))
    (found,) = hit.library.metadata["kernels"].values()
    return {name: list(map(Code, kernel["codes"])) for name, kernel in found.items()}


@pytest.mark.parametrize("target", ["cuda:sm_90", "cuda:sm_120", "cuda:compute_90"])
def test_extern_c_kernels_need_no_functions(cache, target):
    source = """
        #define KERNEL(name) extern "C" __global__ void name(int)
        extern "C" __global__ void __launch_bounds__(32) plain() {}
        extern "C" { __global__ void in_block(float*, int) {} }
        KERNEL(by_macro) {}
        #if 0
        extern "C" __global__ void left_out() {}
        #endif
        __global__ void mangled() {}
        extern "C" __device__ __noinline__ void helper() {}
    """
    counts = {name: len(codes) for name, codes in described(cache, source, target).items()}
    assert counts == {"plain": 0, "in_block": 2, "by_macro": 1}


def test_fp8_volatile_and_large_parameters_are_described(cache):
    found = described(cache, kernels.LAUNCHES)
    assert found["last"][0].size == 32000 and found["late"][0].dtype == "int32"
    accepts = found["widen"][0].accepts
    assert accepts("float8_e4m3fn") and accepts("uint8") and not accepts("float8_e5m2")


@pytest.mark.parametrize("order", [0, 1, -1], ids=["alone", "before libcu++", "after libcu++"])
def test_the_c_headers_work(cache, order):
    ours = "".join(f"#include <{name}>\n" for name in sorted(os.listdir(f"{INCLUDE}/nvrtc")))
    theirs = "".join(f"#include <cuda/std/c{name}>\n" for name in ("stdint", "float", "math"))
    source = "".join([ours, theirs][::order] if order else [ours])
    source += """
        struct Pair { int8_t a; std::uint64_t b; };
        static_assert(offsetof(Pair, b) == 8 && sizeof(uintptr_t) == 8 && INT32_MAX == 2147483647);
        static_assert(INT64_MIN < 0 && UINT64_MAX + 1 == 0 && 1 + FLT_EPSILON > 1);
        extern "C" __global__ void k(float* y, int64_t n) {
          assert(y != NULL);
          *y = n ? std::sqrt(*y) * M_PI : *y ? -INFINITY : NAN;
        }
    """
    assert described(cache, source)["k"][1].dtype == "int64"


def test_wgmma_needs_the_native_target_and_the_error_says_so(cache, on_gpus):
    source = runpy.run_path(REPOSITORY / "examples/hopper_gemm.py")["SOURCE"]
    with pytest.raises(kc.CompileError, match="target='cuda:native' or 'cuda:sm_90a'"):
        described(cache, source)
    assert [code.size for code in described(cache, source, "cuda:sm_90a")["gemm"][:2]] == [128] * 2

    described(cache, kernels.SCALE)  # It runs on that GPU, but lacks its own features.
    code = """
        from tests.adapters.cuda.kernels import SCALE
        print(kc.load(SCALE, backend="nvrtc", target="cuda:native").cache_info.target)
    """
    assert on_gpus("90", code) == ["cuda:sm_90a"]


@pytest.mark.parametrize(("gpu", "chosen"), [("100", "a"), ("103", "f")])
def test_the_most_specific_image_is_loaded(on_gpus, gpu, chosen):
    code = """
        source = "#ifdef __CUDA_ARCH_SPECIFIC__\\n#define k a\\n#else\\n#define k f\\n#endif\\n"
        source += 'extern "C" __global__ void k() {}'
        module = kc.load(source, backend="nvrtc", target="cuda:sm_100a,sm_100f")
        print(module[sys.argv[1]].prepare(0, 0))  # Raises unless the chosen image has it.
    """
    assert len(on_gpus(gpu, code, chosen, CXX="absent-c++")) == 1
