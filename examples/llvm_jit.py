"""An in-process adapter: llvmlite compiles LLVM IR into memory, so there is no file to store."""

import ctypes

import llvmlite
import llvmlite.binding as llvm

import kernelcache as kc

SQUARE = """
define double @square(double %x) {
  %y = fmul double %x, %x
  ret double %y
}
"""


class LlvmAdapter:
    """Every function in `functions` takes a double and returns one."""

    name = "llvm"
    targets = ("cpu",)

    def identity(self, spec: kc.KernelSpec) -> dict[str, str]:
        return {"llvmlite": llvmlite.__version__}

    def compile(self, spec: kc.KernelSpec) -> object:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_default_triple().create_target_machine()
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(spec.source)), machine)
        engine.finalize_object()
        prototype = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)
        functions = {name: prototype(engine.get_function_address(name)) for name in spec.functions}
        for function in functions.values():
            function.engine = engine  # The code lives as long as the engine does.
        return functions


if __name__ == "__main__":
    cache = kc.KernelCache(adapters=[LlvmAdapter()])
    spec = kc.KernelSpec(SQUARE, functions=["square"], backend="llvm")
    print(cache.load(spec).square(3), cache.load(spec) is cache.load(spec))
