"""Numba's CUDA kernels: on a real GPU, and with real compilers for a device that is not there."""

import json

import pytest

from tests.integrations.programs import Site, program
from tests.integrations.test_numba import serve

pytestmark = [pytest.mark.slow, pytest.mark.needs("numba", "numba_cuda")]

KERNELS = """
import numba, numba_cuda, numpy as np
from numba import cuda

print("numba", numba.__version__, "numba-cuda", numba_cuda.__version__, file=sys.stderr)
STEP, TABLE = int(os.environ["STEP"]), np.array([10, 20], dtype="int32")

@cuda.jit(device=True)
def stepped(x): return x + STEP

@cuda.jit(cache=True)
def add(out): out[cuda.grid(1)] = stepped(TABLE[cuda.grid(1)])

@cuda.jit("void(int32[::1])", fastmath=True)
def swap(out):
    shared = cuda.shared.array(2, numba.int32)
    shared[cuda.threadIdx.x] = out[cuda.threadIdx.x]
    cuda.syncthreads()
    out[cuda.threadIdx.x] = shared[1 - cuda.threadIdx.x]
"""
LAUNCH = """
out = cuda.to_device(np.zeros(2, dtype="int32"))
add[1, 2](out)
swap[1, 2](out)
assert add.get_regs_per_thread()
report(results=out.copy_to_host().tolist())
"""
NO_DEVICE = """
import _numba_cuda_redirector  # Its .pth file is not read where environments are stacked.
from unittest.mock import MagicMock
from cuda.bindings import driver as bindings
from numba.cuda import dispatcher
from numba.cuda.cudadrv import devices, driver

context = MagicMock()
context.device.compute_capability = (int(os.environ.get("MAJOR", 8)), 0)
devices.get_context = lambda *number: context
dispatcher.get_current_device = lambda: context.device
driver.Driver.get_version = lambda self: (13, 0)
bindings.cuDriverGetVersion = lambda: (bindings.CUresult.CUDA_SUCCESS, 13000)
"""
INSPECT = """
import hashlib
add.compile("void(int32[::1])")
cubins = [call.args[0].code for call in context.create_module_image.call_args_list]
report(results=[hashlib.sha256(cubin).hexdigest() for cubin in cubins])
"""
# Both of these run a compiler.
ASKS = """
assert ".entry" in add.inspect_asm(add.signatures[0])
swap.inspect_types(sys.stderr)
"""


@pytest.mark.gpu
def test_kernels_run_in_a_fresh_pod(tmp_path):
    site, script = Site(tmp_path / "ci", STEP=1), program(tmp_path, KERNELS + LAUNCH)
    cold = serve(site, script)
    print(site.log, json.dumps(site.report, indent=1))
    assert cold == ({"results": [21, 11]}, ["add", "swap"])
    pod = site.copy_to(tmp_path / "pod")
    assert serve(pod, script, "--strict") == (cold[0], [])
    assert serve(pod, script, STEP=2) == ({"results": [22, 12]}, ["add"])


def test_the_driver_is_given_the_stored_cubins(tmp_path):
    site = Site(tmp_path / "ci", STEP=1, NUMBA_API_KEY="not-for-pods")
    script = program(tmp_path, NO_DEVICE + KERNELS + INSPECT)
    cubins, built = serve(site, script)
    assert len(cubins["results"]) == 2 and built == ["add", "swap"]
    assert serve(site, script, "--strict") == (cubins, [])
    stored = b"".join(path.read_bytes() for path in site.root.rglob("*") if path.is_file())
    assert b"cuda.syncthreads()" not in stored and b"not-for-pods" not in stored
    asks = program(tmp_path, NO_DEVICE + KERNELS + INSPECT + ASKS, "asks.py")
    assert site.run(asks)["results"] == cubins["results"] and "cuda.syncthreads()" in site.log
    assert serve(site, script, STEP=2)[1] == ["add"]
    assert serve(site, script, MAJOR=9)[1] == ["add", "swap"]
