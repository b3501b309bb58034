"""One small kernel, y = x + number, with pointers and with TensorView."""

LOOP = "for (long i = 0; i < n; ++i) y[i] = x[i] + %d;"
PLAIN = "void add(const float* x, float* y, long n) {\n  " + LOOP + "\n}"
VIEW = (
    """void add(tvm::ffi::TensorView from, tvm::ffi::TensorView to, long n) {
  auto *x = static_cast<float*>(from.data_ptr()), *y = static_cast<float*>(to.data_ptr());
  """
    + LOOP
    + "\n}"
)
VIEW_INCLUDES = "".join(
    f"#include <tvm/ffi/{name}.h>\n"
    for name in ("container/tensor", "dtype", "error", "extra/c_env_api", "function")
)


def check(add: object, number: int) -> None:
    import numpy as np

    x, y = np.ones(8, np.float32), np.zeros(8, np.float32)
    add(x, y, 8)
    assert (y == 1 + number).all()
