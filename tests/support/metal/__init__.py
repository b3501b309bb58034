"""Doubles of `torch.mps`, `xcrun`, PyObjC and MLX that execute Metal source on Linux."""
