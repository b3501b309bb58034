"""Calling kernels: the light binding, tvm-ffi's own, and ctypes."""

import ctypes

import numpy as np
import pytest

import kernelcache as kc
from tests.support import AXPY, need_package, need_program

pytestmark = pytest.mark.oldest

COMMON = (
    AXPY
    + """
typedef short small;
double mix(small a, unsigned char b, bool c, float d) { return a + b + c + d; }
uint64_t same(uint64_t x) { return x; }
bool is_odd(long long x) { return x & 1; }
int first(const void* bytes, const char* text) { return *(const char*)bytes + text[0]; }
float last(const float values[], size_t n) { return values[n - 1]; }
"""
)
NAMES = ["axpy", "mix", "same", "is_odd", "first", "last"]
CXX_ONLY = """
#include <stdexcept>
using kernelcache::View;
void twice(View<const double> from, const View<double>& to) noexcept {
  for (long i = 0; i < to.size(0); ++i)
    for (long j = 0; j < to.size(-1); ++j) to(i, j) = 2 * from(i, j);
}
void narrow(const float* x, kernelcache::half* h, float* back, int n) {
  for (int i = 0; i < n; ++i) back[i] = h[i] = x[i];
}
void brain(const float* x, kernelcache::bfloat16* b, int n) {
  for (int i = 0; i < n; ++i) b[i] = x[i];
}
void fail(int how) { if (how) throw std::out_of_range("too far"); throw 7; }
namespace ops { template <class T> T add(T a, T b) { return a + b; } }
enum class Mode : char { a, b };
int mode(Mode m) { return m == Mode::b; }
"""
STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]


def load_with(tmp_path_factory, compiler, source, **fields):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", need_program(compiler))
        cache = kc.KernelCache(tmp_path_factory.mktemp("binding"))
    return cache.load(kc.KernelSpec(source, flags=STRICT, **fields))


@pytest.fixture(scope="module", params=["c++ k.cpp", "c++ k.c", "clang++ k.cpp", "clang++ k.c"])
def module(request, tmp_path_factory):
    compiler, name = request.param.split()
    source = kc.Source(name, "#include <stdbool.h>\n" + COMMON)
    return load_with(tmp_path_factory, compiler, source, functions=NAMES)


@pytest.fixture(scope="module", params=["c++", "clang++"])
def cxx_module(request, tmp_path_factory):
    names = ["twice", "narrow", "brain", "fail", "ops::add<int>", "mode"]
    return load_with(tmp_path_factory, request.param, CXX_ONLY, functions=names)


class OnlyDLPack:
    """Hides NumPy's buffer protocol, and can restate the export as other producers make it."""

    def __init__(self, array, device=1, offset=0):
        self.array, self.device, self.offset = array, device, offset

    def __dlpack__(self, **options):
        capsule = self.array.__dlpack__()
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_uint64.from_address(address).value -= self.offset
        ctypes.c_int32.from_address(address + 8).value = self.device
        ctypes.c_uint64.from_address(address + 40).value = self.offset
        return capsule


def read_only(array):
    return np.broadcast_to(array, array.shape)


@pytest.mark.parametrize("wrap", [np.asarray, read_only, lambda x: OnlyDLPack(x, offset=64)])
def test_tensors_of_each_kind_reach_the_kernel(module, wrap):
    x, y = np.arange(6, dtype="f4"), np.zeros(6, "f4")
    assert module.axpy(2, wrap(x[2:]), y[1:], 4) is None
    assert y.tolist() == [0, 4, 6, 8, 10, 0]
    assert module.last(wrap(x.reshape(2, 1, 3)), 6) == 5


def test_ptr_passes_any_strides_an_address_or_none(module):
    x, y = np.arange(6, dtype="f4"), np.zeros(2, "f4")
    module.axpy(1, kc.ptr(read_only(x[3::2])), kc.ptr(y.ctypes.data), np.True_)
    module.axpy(1, kc.ptr(None), y, 0)
    assert y.tolist() == [3, 0] and module.last(kc.ptr(x[::-1]), 1) == 5


class OldNumPy:
    """Before 2.1, NumPy knows only the older DLPack, which cannot export a read-only array."""

    def __init__(self, array):
        self.array = read_only(array)
        self.__array_interface__ = self.array.__array_interface__

    def __dlpack__(self, *, stream=None):
        return self.array.__dlpack__()


@pytest.mark.parametrize("backend", ["tvm_ffi", "ctypes"])
def test_a_read_only_array_of_an_old_numpy(cache, backend):
    axpy = cache.load(kc.KernelSpec(AXPY, functions=["axpy"], backend=backend)).axpy
    x, y = np.arange(4, dtype="f4"), np.zeros(2, "f4")
    axpy(1, OldNumPy(x[2:]), y, 2)
    axpy(1, kc.ptr(OldNumPy(x[1::2])), kc.ptr(y), 2)
    axpy(1, kc.ptr(None), kc.ptr(y.ctypes.data), 0)
    assert y.tolist() == [3, 5]
    for args, message in [((x, OldNumPy(y)), "read-only"), ((OldNumPy(x[::2]), y), r"kc\.ptr")]:
        with pytest.raises((ValueError, ctypes.ArgumentError), match=message):
            axpy(1, *args, 1)


def test_a_kernel_is_no_method_of_a_class_that_holds_it(module):
    assert type("Layer", (), {"is_odd": module.is_odd})().is_odd(3)


def test_scalars_and_results(module):
    assert module.mix(-32768, 255, True, np.float32(0.5)) == -32511.5
    assert module.is_odd(np.int64(3)) is True and module.is_odd(-(2**63)) is False
    assert [module.same(x) for x in (0, 2**63 - 1, 2**64 - 1)] == [0, 2**63 - 1, 2**64 - 1]
    assert module.first(np.array([3], "i1"), "A") == 68
    assert module.first(np.array([1], "i8"), "A string too long to be held inline") == 66


X = np.zeros(4, "f4")


@pytest.mark.parametrize(
    ("name", "args", "error", "message"),
    [
        ("axpy", (1, X, X), TypeError, "axpy: takes 4 arguments, got 3"),
        ("axpy", (1, X, X, 1, 1), TypeError, "axpy: takes 4 arguments, got 5"),
        (
            "axpy",
            (1, X.astype("f8"), X, 1),
            TypeError,
            r"2 \(x\) must have dtype float32, got float64",
        ),
        ("axpy", (1, X, X.view("i4"), 1), TypeError, r"3 \(y\) must have dtype float32, got int32"),
        ("axpy", (1, X.astype(">f4"), X, 1), TypeError, "axpy: argument 2 cannot be passed"),
        ("axpy", (1, X[::2], X, 1), ValueError, r"axpy: argument 2 \(x\) must be contiguous"),
        ("axpy", (1, X, read_only(X), 1), ValueError, r"axpy: argument 3 \(y\) is read-only"),
        ("axpy", (1, OnlyDLPack(X, device=2), X, 1), ValueError, r"2 \(x\) must be on the CPU"),
        ("axpy", (1, None, X, 1), TypeError, r"2 \(x\) must be a tensor, got None; kc\.ptr"),
        ("axpy", (1, kc.ptr(X.view("i4")), X, 1), TypeError, "2 must have dtype float32, got int"),
        ("axpy", (1, X, kc.ptr(read_only(X)), 1), ValueError, "argument 3 is read-only"),
        ("axpy", (1, kc.ptr(OnlyDLPack(X, device=2)), X, 1), ValueError, "2 must be on the CPU"),
        ("axpy", (1, kc.ptr("x"), X, 1), TypeError, "takes a tensor, an address or None, got str"),
        ("axpy", (1, kc.ptr(2), X, 1), ValueError, r"2 \(x\) is not aligned"),
        ("axpy", (kc.ptr(1), X, X, 1), TypeError, "argument 1 is not a pointer"),
        ("axpy", (1, X, X, 1, kc.ptr(X)), TypeError, "axpy: takes 4 arguments, got 5"),
        ("axpy", (1, [1.0], X, 1), TypeError, r"2 \(x\) must be a tensor"),
        ("axpy", (X, X, X, 1), TypeError, r"1 \(a\) must be a number .* got a tensor"),
        ("axpy", (1, X, X, 1.0), TypeError, r"4 \(n\) must be a number of type int64, got a float"),
        ("axpy", (1, X, X, 2**63), OverflowError, r"4 \(n\) is out of range for int64"),
        (
            "mix",
            (32768, 0, 0, 0),
            OverflowError,
            r"mix: argument 1 \(a\) is out of range for int16",
        ),
        ("mix", (0, -1, 0, 0), OverflowError, r"2 \(b\) is out of range for uint8"),
        ("mix", (0, 256, 0, 0), OverflowError, r"2 \(b\) is out of range for uint8"),
        ("mix", (0, 0, 2, 0), OverflowError, r"3 \(c\) is out of range for bool"),
        ("same", (-1,), OverflowError, "out of range for uint64"),
        ("same", (2**64,), OverflowError, "out of range for uint64"),
    ],
)
def test_a_wrong_argument_is_named(module, name, args, error, message):
    with pytest.raises(error, match=message):
        module[name](*args)


def test_views_templates_and_enums(cxx_module):
    x, y = np.arange(12.0).reshape(3, 4), np.zeros((4, 6))
    cxx_module.twice(x.T, y[:, ::2])
    assert (y[:, ::2] == 2 * x.T).all() and not y[:, 1::2].any()
    assert cxx_module["ops::add<int>"](2, 3) == 5 and cxx_module.mode(1) == 1


def test_half_rounds_as_numpy_does(cxx_module):
    exact = np.arange(0x7C01, dtype="u2").view("f2").astype("f4")
    x = np.concatenate(
        [exact, -exact, (exact[:-2] + exact[1:-1]) / 2, np.float32([65520, 1e9, 1e-9])]
    )
    half, back = np.empty_like(x, "f2"), np.empty_like(x)
    cxx_module.narrow(x, half, back, len(x))
    with np.errstate(over="ignore"):
        assert (half == x.astype("f2")).all() and (back == half).all()


def test_an_exception_reaches_python(cxx_module):
    with pytest.raises(RuntimeError, match="fail: too far"):
        cxx_module.fail(1)
    with pytest.raises(RuntimeError, match="no std::exception"):
        cxx_module.fail(0)


@pytest.mark.slow
def test_torch_tensors(module, cxx_module):
    need_package("torch")
    import torch

    x, y = torch.randn(8, requires_grad=True), torch.zeros(8)
    module.axpy(1, x[2:], y[:6], 6)
    assert torch.equal(y[:6], x[2:])
    brain = torch.empty(8, dtype=torch.bfloat16)
    cxx_module.brain(x, brain, 8)
    assert torch.equal(brain, x.bfloat16())
    with pytest.raises(TypeError, match="bfloat16, got float16"):
        cxx_module.brain(x, brain.half(), 8)
    with pytest.raises(ValueError, match="contiguous"):
        module.axpy(1, x[::2], y, 4)
    assert module.last(kc.ptr(x[3::2]), 3) == x[5]
    with pytest.raises(TypeError, match="argument 1 must have dtype float32, got bfloat16"):
        module.last(kc.ptr(brain), 1)
    with pytest.raises(ValueError, match="argument 1 is a negative view"):
        module.last(kc.ptr(torch._neg_view(x)), 1)
    with pytest.raises((ValueError, BufferError, RuntimeError, TypeError)):
        module.axpy(1, x.to("meta"), y, 8)


def test_a_source_with_tvm_ffi_headers_gets_both_bindings(cache):
    source = """
        #include <tvm/ffi/container/tensor.h>
        #include <tvm/ffi/string.h>
        tvm::ffi::String shape(tvm::ffi::TensorView x, tvm::ffi::String unit) {
          return std::to_string(x.size(0)) + std::string(unit);
        }
        float head(const float* x) {
          if (*x < 0) TVM_FFI_THROW(IndexError) << "negative";
          return *x;
        }
    """
    module = cache.load(kc.KernelSpec(source, functions=["shape", "head"]))
    assert module.shape(X, " rows") == "4 rows" and module.head(X + 2) == 2
    with pytest.raises(IndexError, match="negative"):
        module.head(X - 1)
    with pytest.raises(ValueError, match="shape: argument 1 is read-only"):
        module.shape(read_only(X), "")


def test_the_users_macros_and_names_do_not_disturb_the_binding(cache):
    source = "#define size 3\n#define shape 4\nT step(T x) { return x + size + shape + data + N; }"
    fields = {
        "defines": {"T": "int", "data": 5, "N": 6},
        "flags": ["-std=c++11", "-fvisibility=hidden"],
    }
    assert cache.load(kc.KernelSpec(source, functions=["step"], **fields)).step(1) == 19


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("struct S {}; void f(S) {}", "cannot bind f: parameters must be"),
        (kc.Source("k.c", "struct S { int x; }; void f(struct S* s) {}"), "cannot bind f"),
        ("void g() {}", r"\bf\b.* declared|undeclared identifier 'f'"),
    ],
)
def test_what_cannot_be_bound_fails_the_build(cache, source, message):
    with pytest.raises(kc.CompileError, match=message):
        cache.load(kc.KernelSpec(source, functions=["f"]))


@pytest.mark.parametrize("name", ["k.c", "k.cpp"])
def test_ctypes_functions_have_their_real_types(cache, name):
    source = kc.Source(name, "#include <stdbool.h>\n" + COMMON)
    module = cache.load(kc.KernelSpec(source, functions=NAMES, backend="ctypes"))
    x, y = np.ones(2, "f4"), (ctypes.c_float * 2)()
    module.axpy(1.5, x, y, 2)
    module.axpy(ctypes.c_float(1), x.ctypes.data, y, ctypes.c_long(1))
    assert list(y) == [2.5, 1.5] and module.same(2**64 - 1) == 2**64 - 1
    assert module.mix(1, 2, True, 0.5) == 4.5 and isinstance(module.unwrap(), ctypes.CDLL)
    for args, message in [
        ((1, x.astype("f8"), y, 1), "argument 2.*axpy needs dtype float32"),
        ((1, x, read_only(x), 1), "argument 3.*writable"),
        ((1, x, y, 2**63), "argument 4.*out of range"),
    ]:
        with pytest.raises(ctypes.ArgumentError, match=message):
            module.axpy(*args)


@pytest.mark.parametrize("backend", ["tvm_ffi", "ctypes"])
def test_a_numpy_bool_is_a_bool(cache, backend):
    source = "int count(bool a, const float* x) { static int calls; return calls += a * x[0]; }"
    count = cache.load(kc.KernelSpec(source, functions=["count"], backend=backend)).count
    x = np.ones(1, np.float32)
    assert (count(np.True_, x), count(np.False_, x)) == (1, 1)
    x.flags.writeable = False
    assert count(np.True_, x) == 2


@pytest.mark.parametrize(
    ("source", "advised"),
    [
        ("int g() { return 1; }", True),
        ("int f(int a) { return a; } float f(float a) { return a; }", True),
        ("int f() { return nothing; }", False),
    ],
)
def test_a_name_that_cannot_be_bound_gets_advice(cache, source, advised):
    with pytest.raises(kc.CompileError) as caught:
        cache.build(kc.KernelSpec(source, functions=["f"]))
    assert ("each name in functions" in str(caught.value)) == advised


def test_ctypes_refuses_extra_arguments(cache):
    source = "int none() { return 1; }\nint first(const int* x) { return *x; }"
    module = cache.load(kc.KernelSpec(source, functions=["none", "first"], backend="ctypes"))
    x = np.ones(1, "i4")
    assert module.none() == module.first(x) == 1
    for call in (lambda: module.none(1), lambda: module.first(x, 1)):
        with pytest.raises(TypeError, match="given"):
            call()
