# contract: {"needs": ["cffi", "setuptools"], "framework": "launcher"}
import sys
import tempfile

import cffi

ffi = cffi.FFI()
ffi.cdef("int twice(int);")
# Debug information holds TMPDIR, which these machines do not share.
ffi.set_source("_twice", "int twice(int x) { return 2 * x; }", extra_compile_args=["-g0"])
with tempfile.TemporaryDirectory() as folder:
    ffi.compile(tmpdir=folder)
    sys.path.insert(0, folder)
    import _twice

assert _twice.lib.twice(21) == 42
print("twice")
