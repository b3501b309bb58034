"""Streams and tensors, with real compilers, a driver that only records, and stand-in arrays."""

import pytest

import kernelcache as kc
from kernelcache.adapters.cuda import launcher
from kernelcache.adapters.shared_library.backend import BINDING_ABI
from tests.adapters.cuda.kernels import SCALE
from tests.support import need_program

pytestmark = [pytest.mark.slow, pytest.mark.needs("cuda", "torch")]

ARRAYS = """
        from types import SimpleNamespace as Fields
        import numpy as np
        from tests.adapters.cuda.kernels import SCALE
        from tests.adapters.shared_library.test_binding import OnlyDLPack

        class Foreign(OnlyDLPack):
            "Says that it is on cuda:0, and remembers which stream it was readied for."
            def __init__(self):
                super().__init__(np.ones(1, "f4"), device=2)
            def __dlpack_device__(self):
                return 2, 0
            def __dlpack__(self, stream=None, **options):
                self.stream = stream
                return super().__dlpack__()

        class Cupy(Foreign):
            data, dtype = Fields(ptr=64, device_id=0), np.dtype("f4")
            _c_contiguous, shape, strides = True, (1,), (4,)
            flags = property(lambda self: Fields(c_contiguous=self._c_contiguous))

        current = Fields(ptr=0)
        cuda = Fields(get_current_stream=lambda device: current)
        sys.modules["cupy"] = Fields(ndarray=Cupy, cuda=cuda, dtype=np.dtype)
"""


def test_a_host_function_gets_the_current_stream(on_gpus):
    need_program("nvcc")
    code = """
        import tvm_ffi
        source = '''
        #include <tvm/ffi/container/tensor.h>
        #include <tvm/ffi/extra/c_env_api.h>
        long seen() { return (long)TVMFFIEnvGetStream(kDLCUDA, 0); }
        long seen_with(tvm::ffi::Tensor) { return seen(); }
        long viewed(tvm::ffi::TensorView x) {
          long all = seen() * 100 + (long)x.data_ptr();
          for (int i = 0; i < x.ndim(); ++i) all = all * 100 + x.size(i) * 10 + x.stride(i);
          return (all * 10 + x.dtype().code) * 100 + x.dtype().bits;
        }
        '''
        module = kc.load(source, functions=["seen", "seen_with", "viewed"], target="cuda")
        x, other, gpu = Cupy(), Foreign(), tvm_ffi.device("cuda:0")
        print(module.seen_with(x), module.seen())
        current.ptr = 70
        print(module.seen_with(x), x.stream, module.seen(), tvm_ffi.get_raw_stream(gpu))
        grid = Cupy()
        grid.dtype, grid.shape, grid.strides = np.dtype("u2"), (3, 4), (2, 6)
        print(module.viewed(grid), hasattr(grid, "stream"), tvm_ffi.get_raw_stream(gpu))
        with tvm_ffi.use_raw_stream(gpu, 9):
            print(module.seen_with(x), x.stream, module.seen_with(other), other.stream)
            module.viewed(grid)
            print(grid.stream)
    """
    viewed = "70 64 31 43 1 16".replace(" ", "")  # Read in C, with no export.
    lines = ["0 0", "70 70 70 0", f"{viewed} False 0", "9 9 9 9", "9"]
    assert on_gpus("90", ARRAYS + code) == lines


@pytest.mark.parametrize("compiler", [None, "absent-c++"], ids=["native", "Python"])
def test_a_launch_readies_other_tensors_for_its_own_stream(on_gpus, compiler):
    code = """
        k = kc.load(SCALE, functions=["scale"], backend="nvrtc", target="cuda").scale
        other, readied = Foreign(), []
        for current.ptr, y, stream in [(0, other, None), (70, Cupy(), None), (70, other, 9)]:
            k(other, y, 1, 1, grid=1, block=1, stream=stream)
            readied.append(other.stream)
        assert readied == [1, 70, 9], readied  # DLPack spells the default stream 1.
    """
    launches = on_gpus("90", ARRAYS + code, CXX=compiler)
    assert [line.split("stream ")[1].split()[0] for line in launches] == ["0", "70", "9"]


@pytest.mark.parametrize("compiler", [None, "absent-c++"], ids=["native", "Python"])
def test_a_launch_refuses_tensors_with_no_data(on_gpus, compiler):
    code = """
        from tests.support import hollow
        source = "__global__ void k(const void* x) {}"
        k = kc.load(source, functions=["k"], backend="nvrtc", target="cuda").k
        print(hollow.accepted(lambda x: k(x, grid=1, block=1)))
    """
    assert on_gpus("90", code, CXX=compiler) == ["[]"]


def test_with_the_first_releases_launcher_python_launches(on_gpus):
    code = """
        from kernelcache.adapters.cuda import launcher
        launcher.SPEC = launcher.SPEC.replace(source='extern "C" void kernelcache_wrap() {}')
        k = kc.load(SCALE, functions=["scale"], backend="nvrtc", target="cuda").scale
        k(Cupy(), Cupy(), 2, 3, grid=4, block=5)
    """
    launch = "device 0 grid 4 1 1 block 5 1 1 shared 0 stream 0 args 64 64 2 3"
    assert on_gpus("90", ARRAYS + code) == [launch]


def test_the_launcher_keeps_the_key_that_the_first_release_gave_it(cache, root):
    """Or a machine with no compiler would not find the launcher that it was shipped."""
    cache.build(launcher.SPEC)
    request = "544648ae9948c5db26d299c39db9215716bd1bb80ab6c19f015686df050ddf4c"
    assert [path.name for path in root.glob("v1/records/*/*")] == [request]


@pytest.mark.parametrize(("version", "hit"), [(None, True), ("3", False)])
def test_an_image_must_have_a_binding_version_that_fits(monkeypatch, version, hit):
    spec = kc.KernelSpec(SCALE, functions=["scale"], backend="nvrtc", target="cuda:sm_90")
    with monkeypatch.context() as patch:
        if version:
            patch.setitem(BINDING_ABI, "binding", version)
        else:
            patch.delitem(BINDING_ABI, "binding")
        kc.KernelCache().build(spec)
    assert kc.KernelCache().explain(spec).hit == hit
