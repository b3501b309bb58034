"""Doubles of `torch.mps`, `xcrun`, PyObjC and MLX that execute Metal source on Linux.

Like a real queue, they hold work back until it is waited for. They fail on a buffer handle with an
offset added to it, a value of the wrong width, an unset function constant, or an unknown selector
or flag. On a Mac, `pytest -m metal` uses the real GPU and toolchain instead.
"""
