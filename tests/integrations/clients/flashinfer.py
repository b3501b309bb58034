# contract: {"needs": ["flashinfer", "torch"], "fixture": "flashinfer_toolkit"}
import ctypes
from pathlib import Path

from flashinfer.jit import gen_jit_spec

(source := Path("host.cpp")).write_text('extern "C" int seven() { return 7; }')
spec = gen_jit_spec("tiny", [source])
spec.build_and_load()
assert ctypes.CDLL(spec.get_library_path()).seven() == 7
print(spec.name)
