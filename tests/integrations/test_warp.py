"""Real Warp: modules run on the CPU, and are compiled for CUDA."""

import pytest

from tests.integrations.programs import Site, program
from tests.support import write

pytestmark = [pytest.mark.slow, pytest.mark.needs("warp")]

# Warp's own hash leaves out the function, the header, and the constant's last digits.
HOLES = """
import warp as wp, kernelcache as kc

options = wp.ModuleBuildOptions(
    extra_cpu_include_dirs=[os.path.abspath("include")], extra_cpu_preamble='#include "more.h"'
)
wp.set_module_options({"extra_build_options": options, "enable_backward": False})
AMOUNT, TINY = map(float, sys.argv[1:])

@wp.func
def shift(x: float):
    return x + AMOUNT

@wp.func_native("return MORE;")
def more() -> float: ...

@wp.struct
class Stage:
    step = shift

@wp.kernel
def apply(stage: Stage, out: wp.array(dtype=wp.float64)):
    out[0] = wp.float64(stage.step(1.0))
    out[1] = wp.float64(more())
    out[2] = wp.float64(TINY)
    for i in range(1):  # Warp generates the next loop's variables in the order of their hashes.
        for j in range(1):
            pass
    while out[0] < wp.float64(0.0):
        i += 1
        j += 1

out = wp.zeros(3, dtype=wp.float64, device="cpu")
wp.launch(apply, 1, [Stage(), out], device="cpu")
report(out=out.numpy().tolist(), builds=kc.default_cache().stats.builds)
"""


def test_edits_that_warps_hash_leaves_out(tmp_path):
    site, script = Site(tmp_path / "ci"), program(tmp_path, HOLES)
    write(site.folder / "include/more.h", "#define MORE 2.0f")
    assert site.run(script, 10, 1, PYTHONHASHSEED=0) == {"out": [11, 2, 1], "builds": 1}
    assert site.run(script, 20, 1 + 1e-12) == {"out": [21, 2, 1 + 1e-12], "builds": 1}
    moved = program(tmp_path / "elsewhere", "\n\n" + HOLES)
    assert site.run(moved, 10, 1, PYTHONHASHSEED=1) == {"out": [11, 2, 1], "builds": 0}
    write(site.folder / "include/more.h", "#define MORE 3.0f")
    assert site.run(script, 10, 1) == {"out": [11, 3, 1], "builds": 1}


TILES = """
import hashlib, warp as wp, kernelcache as kc

wp.set_module_options({"enable_backward": False, "block_dim": 32})

@wp.kernel
def transform(x: wp.array2d(dtype=wp.vec2f)):
    tile = wp.tile_load(x, shape=(1, 64))
    wp.tile_fft(tile)
    wp.tile_store(x, tile)

paths = wp.compile_aot_module(__name__, arch=[80, 90], module_dir="out", use_ptx=False)
cubins = [hashlib.sha256(path.read_bytes()).hexdigest() for path in paths]
report(cubins=cubins, builds=kc.default_cache().stats.builds)
"""


def test_cuda_modules_and_the_code_that_they_link(tmp_path):
    site, script = Site(tmp_path / "ci"), program(tmp_path, TILES)
    cold = site.run(script)
    assert cold["builds"] == 4 and len(set(cold["cubins"])) == 2
    assert site.run_moved(tmp_path / "pod", script) == cold | {"builds": 0}
