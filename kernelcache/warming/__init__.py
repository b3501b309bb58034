"""Building many kernels ahead of time."""
