# contract: {"needs": ["sglang"], "marks": ["engines"]}
from pathlib import Path

from sglang.kernels.jit.utils.compile.loader import load_jit

(source := Path("seven.h").absolute()).write_text("inline int seven() { return 7; }")
module = load_jit("tiny", cpp_files=[str(source)], cpp_wrappers=[("seven", "seven")])
assert module.seven() == 7
print(module.seven())
