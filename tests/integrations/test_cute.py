"""The real CuTe DSL. Host functions run; GPU kernels are compared with fresh compiles."""

import shutil
import sys

import pytest

from tests.integrations.programs import Site, program
from tests.support import finish

pytestmark = [pytest.mark.slow, pytest.mark.needs("tvm_ffi")]

PRELUDE = """
import hashlib, cutlass, numpy
from cutlass import cute
import kernelcache as kc

def on_host(size):
    space = cutlass.AddressSpace.generic
    return cute.runtime.make_fake_compact_tensor(cutlass.Int32, (size,), memspace=space)

def finish(**values):
    report(builds=kc.default_cache().stats.builds, **values)
"""

HOST = """
@cute.jit
def add(a: cute.Tensor, b: cute.Tensor):
    a[0] = b[0] + int(sys.argv[1])

def accepts_unequal(shared):
    n = cute.sym_int()
    sizes = [n, n if shared else cute.sym_int()]
    fakes = list(map(on_host, sizes))
    try:
        cute.compile(add, *fakes, options="--enable-tvm-ffi")(a, b=numpy.ones(3, numpy.int32))
    except ValueError:
        return False
    return True

a, b, c = (numpy.ones(2, numpy.int32) for _ in range(3))
accepted = [accepts_unequal(True), accepts_unequal(False)]
add(cute.runtime.from_dlpack(b), cute.runtime.from_dlpack(a))
cute.compile(add, *map(cute.runtime.from_dlpack, (c, a)))(*map(cute.runtime.from_dlpack, (c, b)))
finish(accepted=accepted, values=[int(x[0]) for x in (a, b, c)])
"""


def test_every_way_to_call_hits_and_checks_its_own_arguments(tmp_path, cute_dsl):
    site = Site(tmp_path / "ci", **cute_dsl)
    script = program(tmp_path, PRELUDE + HOST)
    expected = {"accepted": [False, True], "values": [11, 21, 31]}
    assert site.run(script, 10) == expected | {"builds": 2}
    moved = program(tmp_path / "elsewhere", "\n\n" + PRELUDE + HOST)
    assert site.run_moved(tmp_path / "pod", moved, 10) == expected | {"builds": 0}
    assert site.run(script, 20)["values"] == [21, 41, 61]


KERNEL = """
@cute.kernel
def kernel(a: cute.Tensor):
    a[cute.arch.thread_idx()[0]] = 5

@cute.jit
def launch(a: cute.Tensor):
    kernel(a).launch(grid=(1, 1, 1), block=(32, 1, 1))

tensor = cute.runtime.make_fake_compact_tensor(cutlass.Int32, (32,))
made = [cute.compile(launch, tensor, options=options) for options in sys.argv[1:]]
finish(objects=[hashlib.sha256(each.dump_to_object("f")).hexdigest() for each in made])
"""


def test_a_hit_exports_what_a_compile_would(tmp_path, cute_dsl):
    site, script = Site(tmp_path / "ci", **cute_dsl), program(tmp_path, PRELUDE + KERNEL)
    options = ["", "--enable-tvm-ffi", "--gpu-arch sm_80", "--opt-level 1", "--keep-ptx"]
    fresh = site.run(script, *options, plain=True)["objects"]
    assert site.run(script, *options) == {"objects": fresh, "builds": 4}
    assert "dump-ptx-path asks the compiler for a file" in site.log
    for path in site.folder.glob("*.ptx"):
        path.unlink()
    for entry in site.entries("host code"):  # So that the objects come from the stored modules.
        site.cli("rm", entry.key)
    assert site.run(script, *options) == {"objects": fresh, "builds": 1}
    assert list(site.folder.glob("*.ptx"))


LIBRARIES = """
import torch
from types import SimpleNamespace
from quack.softmax import Softmax
from flashinfer.jit.cute_dsl_core import build_and_load_cute_dsl_kernel
from flashinfer.norm.kernels.rmsnorm import _get_compiled_rmsnorm_kernel

@cute.jit
def fill(out: cute.Tensor):
    out[0] = 7

torch.cuda.current_device = lambda: 0
torch.cuda.get_device_properties = lambda _: SimpleNamespace(shared_memory_per_block_optin=232448)
Softmax.compile(cutlass.Float32, cutlass.Float32, 128)
_get_compiled_rmsnorm_kernel("float16", 128, 0.0, False, 90)
out = numpy.zeros(1, numpy.int32)
make = lambda: cute.compile(fill, on_host(1), options="--enable-tvm-ffi")
build_and_load_cute_dsl_kernel("test", "fill", make, [__file__])(out)
finish(value=int(out[0]))
"""


@pytest.mark.needs("flashinfer", "torch")
def test_the_folders_of_quack_and_flashinfer_hide_no_kernel(tmp_path, cute_dsl):
    variables = {"PYTHONWARNINGS": "ignore", "QUACK_ARCH": 90, "FLASHINFER_CUDA_ARCH_LIST": "9.0a"}
    site = Site(tmp_path / "ci", **cute_dsl, **variables)
    script = program(tmp_path, PRELUDE + LIBRARIES)
    assert site.run(script) == {"value": 7, "builds": 3}
    shutil.rmtree(site.root)
    assert site.run(script) == {"value": 7, "builds": 3}
    assert site.run_moved(tmp_path / "pod", script) == {"value": 7, "builds": 0}


def test_strict_sees_the_autotuner_of_quack(cute_dsl, tmp_path):
    code = """
    import contextlib, quack.autotuner
    with contextlib.suppress(TypeError):  # Timing needs a GPU.
        quack.autotuner.Autotuner._bench()
    """
    command = ("-m", "kernelcache", "run", "--strict", sys.executable, program(tmp_path, code))
    done = finish(Site(tmp_path / "site", **cute_dsl).start(*command), status=1)
    assert "its autotuner timed a kernel" in done.stderr
