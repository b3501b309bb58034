# contract: {"needs": ["warp"]}
import warp as wp


@wp.kernel
def double(x: wp.array(dtype=float)):
    x[wp.tid()] *= 2.0


x = wp.array([1.0, 2.0], dtype=float, device="cpu")
wp.launch(double, 2, [x], device="cpu")
assert x.numpy().tolist() == [2.0, 4.0]
print(x)
