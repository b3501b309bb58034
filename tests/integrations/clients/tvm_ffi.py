# contract: {"needs": ["tvm_ffi"]}
import tvm_ffi.cpp

module = tvm_ffi.cpp.load_inline("seven", cpp_sources="int f() { return 7; }", functions=["f"])
assert module.f() == 7
print("seven")
