"""The compiler launcher: `kernelcache-cc COMPILER ARG...` and `kernelcache-nvcc ARG...`."""
