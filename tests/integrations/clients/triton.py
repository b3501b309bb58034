# contract: {"needs": ["triton"], "marks": ["oldest"]}
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime.build import compile_module_from_src

LAUNCHER = """
#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "launcher", "launches", -1};
PyMODINIT_FUNC PyInit_launcher(void) { return PyModule_Create(&module); }
"""


@triton.jit
def double(x, N: tl.constexpr):
    at = x + tl.arange(0, N)
    tl.store(at, tl.load(at) * 2)


source = triton.compiler.ASTSource(double, {"x": "*fp32", "N": "constexpr"}, {"N": 64})
kernel = triton.compile(source, target=GPUTarget("cuda", 90, 32))
assert compile_module_from_src(LAUNCHER, "launcher").__doc__ == "launches"
assert ".entry double" in kernel.asm["ptx"] and kernel.kernel.startswith(b"\x7fELF")
print(kernel.name, kernel.metadata.num_warps)
