"""Three kernels, for two types each. None asks for Numba's own cache."""

import math

import numpy as np
from numba import cuda


@cuda.jit(device=True)
def gelu(x):
    return 0.5 * x * (1 + math.tanh(0.7978845608 * (x + 0.044715 * x**3)))


@cuda.jit
def matmul(a, b, c):
    row, column = cuda.grid(2)
    total = 0.0
    for inner in range(a.shape[1]):
        total += a[row, inner] * b[inner, column]
    c[row, column] = total


@cuda.jit
def activate(x):
    row, column = cuda.grid(2)
    x[row, column] = gelu(x[row, column])


@cuda.jit
def sum_rows(x, sums):
    row, column = cuda.grid(2)
    cuda.atomic.add(sums, row, x[row, column])


for dtype in (np.float32, np.float64):
    a, b = (np.random.default_rng(0).normal(size=(2, 256, 256)) / 4).astype(dtype)
    c, sums = cuda.device_array_like(a), cuda.to_device(np.zeros(256, dtype))
    grid = (16, 16), (16, 16)
    matmul[grid](cuda.to_device(a), cuda.to_device(b), c)
    activate[grid](c)
    sum_rows[grid](c, sums)
    y = a @ b
    expected = 0.5 * y * (1 + np.tanh(0.7978845608 * (y + 0.044715 * y**3)))
    assert np.allclose(sums.copy_to_host(), expected.sum(1), rtol=1e-3)
print("right", flush=True)
