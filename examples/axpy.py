"""Loads a C++ kernel twice, runs it on NumPy arrays, and says where it came from each time."""

import time

import numpy as np

import kernelcache as kc

SOURCE = """
void axpy(float a, const float* x, float* y, long n) {
  for (long i = 0; i < n; ++i) y[i] += a * x[i];
}
"""

x, y = np.arange(4, dtype=np.float32), np.zeros(4, dtype=np.float32)
stats = kc.default_cache().stats
for _ in range(2):
    started = time.perf_counter()
    module = kc.load(SOURCE, functions=["axpy"])
    milliseconds = (time.perf_counter() - started) * 1000
    module.axpy(2.0, x, y, len(x))
    how = "memory hit" if stats.memory_hits else "disk hit" if stats.disk_hits else "cold build"
    print(f"  {how:<10} {milliseconds:9.3f} ms   y = {y}")
