"""A library adapter: compiles an arithmetic expression in x and y to C, and stores the result."""

import ast
import ctypes
import subprocess
from pathlib import Path

import kernelcache as kc

OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}


def to_c(node: ast.expr) -> str:
    match node:
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            return f"({to_c(left)} {OPERATORS[type(op)]} {to_c(right)})"
        case ast.Name("x" | "y" as name):
            return name
        case ast.Constant(int() | float() as number):
            return repr(float(number))
    raise kc.SpecError(f"{ast.unparse(node)} is not arithmetic in x and y")


class ExpressionAdapter:
    name = "expression"
    targets = ("cpu",)

    def __init__(self) -> None:
        self.compiler = subprocess.check_output(["c++", "--version"], text=True).splitlines()[0]

    def identity(self, spec: kc.KernelSpec) -> dict[str, str]:
        return {"compiler": self.compiler, "emitter": "1"}

    def build(self, spec: kc.KernelSpec, workdir: Path) -> kc.Library:
        body = to_c(ast.parse(str(spec.source), mode="eval").body)
        (workdir / "f.c").write_text(f"double f(double x, double y) {{ return {body}; }}\n")
        command = ["c++", "-x", "c", "-O2", "-shared", "-fPIC", "f.c", "-o", "f.so"]
        subprocess.run(command, cwd=workdir, check=True)
        return kc.Library(workdir / "f.so")

    def load(self, library: kc.Library) -> object:
        prototype = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double, ctypes.c_double)
        return {"f": prototype(("f", ctypes.CDLL(library.path)))}


if __name__ == "__main__":
    cache = kc.KernelCache(adapters=[ExpressionAdapter()])
    module = cache.load(kc.KernelSpec("x * x + y / 2", backend="expression"))
    print(module.f(3, 4), module.cache_info.origin)
