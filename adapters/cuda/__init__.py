"""The CUDA backends: nvcc with tvm-ffi, and NVRTC with the driver."""
