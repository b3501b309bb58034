# contract: {"needs": ["tvm_ffi"], "fixture": "cute_dsl"}
import cutlass
import numpy
from cutlass import cute


@cute.jit
def fill(out: cute.Tensor, *, x: cutlass.Int32):
    out[0] = x * 7


out = numpy.zeros(1, numpy.int32)
tensor = cute.runtime.make_fake_compact_tensor(
    cutlass.Int32, (1,), memspace=cutlass.AddressSpace.generic
)
cute.compile(fill, tensor, x=1, options="--enable-tvm-ffi")(out, x=6)
assert out[0] == 42
print(out)
