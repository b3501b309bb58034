import jax
import numpy as np

assert jax.devices()[0].platform == "gpu"
x, w = np.random.default_rng(0).normal(size=(2, 512, 512)).astype(np.float32) / 16
gradient = jax.jit(jax.grad(lambda w, x: (jax.numpy.tanh(x @ w) ** 2).sum()))(w, x)
y = np.tanh(x @ w)
assert np.allclose(gradient, x.T @ (2 * y * (1 - y * y)), atol=0.01)
print("right", flush=True)
