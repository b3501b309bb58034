# contract: {"needs": ["cupy"]}
from types import SimpleNamespace

from cupy._core import core
from cupy.cuda import compiler

# There need be no GPU: the image is printed in place of being loaded.
images = []
compiler.function = SimpleNamespace(
    Module=lambda: SimpleNamespace(load=images.append, _set_mapping=id)
)
compiler._get_arch_for_options_for_nvrtc = lambda arch: ("-arch=compute_90", "ptx")

source = '#include <cupy/complex.cuh>\nextern "C" __global__ void fill(int* x) { *x = 12345; }'
compiler._compile_module_with_cache(source, core.assemble_cupy_compiler_options(()), arch="90")
assert b"12345;" in images[0]
print(len(images[0]))
