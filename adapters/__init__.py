"""The backends. Each is imported only when it is asked for, and none knows the store."""

BUILT_IN = {
    ("cpu", "tvm_ffi"): "kernelcache.adapters.tvm:TvmFfi",
    ("cpu", "ctypes"): "kernelcache.adapters.ctypes_backend:Ctypes",
    ("cpu", "torch_extension"): "kernelcache.adapters.torch_extension:TorchExtension",
    ("cuda", "tvm_ffi"): "kernelcache.adapters.tvm:TvmFfi",
    ("cuda", "nvrtc"): "kernelcache.adapters.cuda.nvrtc:Nvrtc",
    ("cuda", "torch_extension"): "kernelcache.adapters.torch_extension:TorchExtension",
    ("metal", "torch"): "kernelcache.adapters.metal.backends:Torch",
    ("metal", "metallib"): "kernelcache.adapters.metal.backends:Metallib",
    ("metal", "tvm_ffi"): "kernelcache.adapters.metal.backends:TvmFfi",
}

AUTO = {"cpu": "tvm_ffi", "cuda": "tvm_ffi", "metal": "torch"}
