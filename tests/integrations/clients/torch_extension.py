# contract: {"needs": ["torch"]}
import ctypes

from torch.utils.cpp_extension import load_inline

source = 'extern "C" int seven() { return 7; }'
path = load_inline("seven", source, is_python_module=False, no_implicit_headers=True)
assert ctypes.CDLL(path).seven() == 7
print("seven")
