"""A library whose wheel holds its kernel, built. See docs/guides/ship-a-library.md."""

from functools import cache
from pathlib import Path

import kernelcache as kc


@cache
def module():
    return kc.load(Path(__file__).with_name("saxpy.cpp"), functions=["saxpy"])


def saxpy(a, x, y):
    """Add a * x to y, in place."""
    if x.shape != y.shape:
        raise ValueError(f"x has the shape {x.shape}, and y {y.shape}")
    module().saxpy(a, x, y, x.size)
