"""Real JAX, on the CPU."""

import json
import sys

import pytest

from tests.integrations.programs import Site, program
from tests.support import finish

pytestmark = [pytest.mark.slow, pytest.mark.needs("jax")]

GRADIENT = """
import jax, numpy as np
import kernelcache as kc

compiles = []
real = jax._src.compiler.backend_compile_and_load
jax._src.compiler.backend_compile_and_load = lambda *args: (compiles.append(1), real(*args))[1]

def cube(x):
    return (x ** 3).sum()

def gradient():
    return np.asarray(jax.jit(jax.grad(cube))(np.arange(3, dtype="float32"))).tolist()
"""
RIGHT = [0, 3, 12]


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    ending = "together()\nreport(value=gradient(), compiles=len(compiles))"
    return program(tmp_path_factory.mktemp("program"), GRADIENT + ending)


@pytest.fixture(scope="module")
def warm(tmp_path_factory, script):
    site = Site(tmp_path_factory.mktemp("jax"), JAX_PLATFORMS="cpu")
    site.results = site.run_together(3, script)
    return site


def test_cold_processes_compile_once(warm):
    assert [result["value"] for result in warm.results] == [RIGHT] * 3
    assert sum(result["compiles"] for result in warm.results) == 1
    assert [(e.name, e.target, e.backend) for e in warm.entries()] == [("jit_cube", "cpu", "jax")]
    assert "kernelcache" not in warm.log


def test_a_bundle_hits_whatever_jaxs_own_folder(warm, script, tmp_path):
    site = Site(tmp_path / "site", **warm.variables, JAX_COMPILATION_CACHE_DIR=tmp_path / "own")
    warm.cli("export", tmp_path / "bundle")
    site.cli("import", tmp_path / "bundle")
    assert site.run(script, KERNELCACHE_ON_MISS="error") == {"value": RIGHT, "compiles": 0}


def test_another_count_of_cores_or_shape_misses_and_a_partitioning_is_not_stored(warm, tmp_path):
    ending = """
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec

def partition(mesh, arguments, result):
    return mesh, lambda x: x * FACTOR, result.sharding, (arguments[0].sharding,)

scale = custom_partitioning(lambda x: x * FACTOR)
scale.def_partition(partition, sharding_rule="i -> i")
split = NamedSharding(Mesh(jax.devices(), "x"), PartitionSpec("x"))
values = []
for FACTOR in (2, 5):
    jax.clear_caches()
    values.append(np.asarray(jax.jit(scale, in_shardings=split)(np.ones(2, "float32")))[0].item())
report(values=values)
"""
    site = warm.copy_to(tmp_path / "site")
    other = "import kernelcache.base.host as host\nhost.usable_cores = lambda: 99\ngradient()"
    assert "cores: " in site.fail(program(tmp_path, GRADIENT + other))
    longer = program(tmp_path, GRADIENT.replace("arange(3", "arange(4") + "gradient()")
    assert "input shapes: [3] became [4]" in site.fail(longer)
    two = "--xla_force_host_platform_device_count=2"
    assert site.run(program(tmp_path, GRADIENT + ending), XLA_FLAGS=two) == {"values": [2, 5]}
    assert "custom_partitioning" in site.log and len(site.entries()) == 1


def test_every_rank_stores_and_callbacks_stay_right(tmp_path):
    ending = """
jax.devices()
jax._src.distributed.global_state.process_id = 1
shift = int(sys.argv[1])
shifted = jax.jit(lambda x: jax.pure_callback(lambda x: x + shift, x, x))
report(value=gradient(), shifted=shifted(np.float32(1)).item())
"""
    site, script = (
        Site(tmp_path / "site", JAX_PLATFORMS="cpu"),
        program(tmp_path, GRADIENT + ending),
    )
    assert site.run(script, 1) == {"value": RIGHT, "shifted": 2}
    assert site.run(script, 2, KERNELCACHE_ON_MISS="warn") == {"value": RIGHT, "shifted": 3}
    assert "jit_cube" not in site.log


@pytest.mark.parametrize(
    ("setting", "advice"),
    [
        ({"JAX_SHARE_BINARY_BETWEEN_HOSTS": 1}, "turn jax_share_binary_between_hosts off"),
        ({"JAX_ENABLE_COMPILATION_CACHE": 0}, "jax_enable_compilation_cache is on"),
    ],
)
def test_a_compile_that_no_entry_covers_fails_strict(warm, script, tmp_path, setting, advice):
    site = warm.copy_to(tmp_path / "site")
    strict = ("-m", "kernelcache", "run", "--strict", "--", sys.executable, script)
    done = finish(site.start(*strict, **setting, KERNELCACHE_ON_MISS="error"), status=1)
    assert json.loads(done.stdout) == {"value": RIGHT, "compiles": 1}
    assert advice in done.stderr and "XLA compiled jit_cube" in done.stderr
