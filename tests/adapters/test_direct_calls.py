"""Functions with tvm-ffi's types that direct.h calls must do what they do through tvm-ffi."""

import ctypes
import struct

import numpy as np
import pytest

import kernelcache as kc
from kernelcache.adapters.backends import tvm
from kernelcache.adapters.calls import dlpack

pytestmark = [pytest.mark.slow, pytest.mark.oldest, pytest.mark.gnu]

SOURCE = """
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/optional.h>
using namespace tvm::ffi;
double seen(const TensorView& x, Optional<TensorView> y, bool flag, float a) {
  if (a < 0) TVM_FFI_THROW(IndexError) << "negative";
  double sum = x.dtype().bits + (y.has_value() ? y.value().ndim() : -1) + flag + a;
  for (int axis = 0; axis < x.ndim(); ++axis)
    sum = sum * 100 + x.size(axis) * 10 + (x.size(axis) > 1 && x.numel() ? x.stride(axis) : 0);
  return sum + (x.numel() ? *(const char*)((char*)x.data_ptr() + x.byte_offset()) : 0);
}
long scratch(TensorView x) {
  return Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, x.shape(), x.dtype(), x.device()).numel();
}
long owned(Tensor x) { return x.numel(); }
Shape shape(TensorView x) { return x.shape(); }
uint64_t wide(long x) { return x; }
"""
DIRECT, OTHERS = ["seen", "scratch"], ["owned", "shape", "wide"]


def outcome(function, args):
    try:
        return function(*args)
    except (IndexError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        return type(error), str(error)


@pytest.mark.needs("torch")
def test_a_function_that_only_borrows_is_called_directly_with_the_same_result(cache, monkeypatch):
    import torch

    through_tvm_ffi, call = [], tvm._Function.call
    monkeypatch.setattr(
        tvm._Function, "call", lambda *args: through_tvm_ffi.append(args[0]._name) or call(*args)
    )
    spec = kc.KernelSpec(SOURCE, functions=DIRECT + OTHERS)
    module = cache.load(spec)
    calls = []
    for x in (torch.arange(24, dtype=torch.int8).view(4, 6), np.arange(24.0).reshape(4, 6)):
        calls += [("seen", view, None, True, 2) for view in (x, x.T, x[1:, ::2], x[:0], x[2:3])]
        calls += [("seen", x, x[0], 0, np.float32(0.5)), ("seen", x, x, 1, -1), ("seen", x)]
        calls += [("scratch", x), ("owned", x), ("shape", x)]  # NumPy has no allocator to give.
    calls += [("seen", np.broadcast_to(x, x.shape), None, 0, 0), ("wide", -1), ("wide", 1)]
    outcomes = [outcome(module[name], args) for name, *args in calls]
    assert set(through_tvm_ffi) == set(OTHERS) and module.scratch(torch.ones(3)) == 3
    with pytest.raises(IndexError, match=r"(?s)negative.*line 7, in .*seen"):
        module.seen(x, x, 1, -1)

    monkeypatch.setattr(tvm.TvmLibrary, "direct", lambda *_: None)
    plain = kc.KernelCache().load(spec)
    assert outcomes == [outcome(plain[name], args) for name, *args in calls]


def test_a_call_runs_on_the_stream_of_its_first_device_and_puts_the_outer_one_back(cache):
    import tvm_ffi

    @ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
    def view(tensor, out):
        ctypes.memmove(out, struct.pack("P2i32x", 64, dlpack.CUDA, tensor.device), 48)
        return 0

    @ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p))
    def current_stream(kind, device, out):
        out[0] = 70 + device
        return 0

    functions = [ctypes.cast(each, ctypes.c_void_p).value for each in (view, current_stream)]
    api = ctypes.create_string_buffer(struct.pack("2I32x2P", 1, 0, *functions))

    class OnGpu:
        __dlpack_c_exchange_api__ = dlpack._new_capsule(api, b"dlpack_exchange_api", None)

        def __init__(self, device):
            self.device = device

    source = """
        #include <tvm/ffi/container/tensor.h>
        #include <tvm/ffi/extra/c_env_api.h>
        long seen(tvm::ffi::TensorView, tvm::ffi::TensorView, int device) {
          return (long)TVMFFIEnvGetStream(kDLCUDA, device);
        }
    """
    seen = cache.load(kc.KernelSpec(source, functions=["seen"])).seen
    assert [seen(OnGpu(1), OnGpu(0), device) for device in (0, 1)] == [0, 71]
    with tvm_ffi.use_raw_stream(gpu := tvm_ffi.device("cuda:0"), 9):
        assert seen(np.ones(1), OnGpu(0), 0) == 70 and tvm_ffi.get_raw_stream(gpu) == 9
        with pytest.raises(TypeError):
            seen(OnGpu(0), 1, 0)
        assert tvm_ffi.get_raw_stream(gpu) == 9
