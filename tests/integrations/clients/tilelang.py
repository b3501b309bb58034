# contract: {"needs": ["tilelang"], "marks": ["tilelang"]}
import tilelang
import tilelang.language as T
import torch


@T.prim_func
def add(A: T.Tensor((4,), "float32"), B: T.Tensor((4,), "float32")):
    with T.Kernel(1):
        for i in T.serial(4):
            B[i] = A[i] + 2


kernel = tilelang.compile(add, target="c", execution_backend="cython", out_idx=[1])
assert kernel(torch.ones(4)).tolist() == [3] * 4
print("added")
