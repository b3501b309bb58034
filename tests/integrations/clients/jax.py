# contract: {"needs": ["jax"]}
import jax
import numpy as np

jax.config.update("jax_platforms", "cpu")
gradient = np.asarray(jax.jit(jax.grad(lambda x: (x**3).sum()))(np.arange(3, dtype="float32")))
assert gradient.tolist() == [0, 3, 12]
print(gradient)
