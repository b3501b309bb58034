"""Real FlashInfer, ninja and nvcc, on a module small enough to build in seconds."""

import importlib.util
import subprocess
from pathlib import Path

import pytest

from tests.integrations.programs import Site, program
from tests.support import write

pytestmark = [pytest.mark.slow, pytest.mark.needs("flashinfer", "torch")]

MODULES = """
import ctypes, shutil, tempfile
from flashinfer.jit import build_jit_specs, env, gen_jit_spec
import kernelcache as kc

def spec(name="tiny", sources=("device.cu", "host.cpp")):
    return gen_jit_spec(
        name,
        [Path("project", source) for source in sources],
        extra_include_paths=["project/early"],
        extra_cflags=["-isystem", os.path.abspath("project/late")],
        extra_cuda_cflags=["-isystem " + os.path.abspath("project/late")],
    )

def value(spec, function="host"):
    "From a copy, since the loader remembers a path."
    spec.build_and_load()
    copy = shutil.copy(spec.get_library_path(), tempfile.mkdtemp())
    return getattr(ctypes.CDLL(copy), function)()

def finish(**values):
    report(builds=kc.default_cache().stats.builds, **values)
"""


def with_project(site):
    project = site.folder / "project"
    kernel = "__global__ void k() {}"
    write(
        project / "device.cu", f'#include <a.h>\n{kernel}\nextern "C" int device() {{ return A; }}'
    )
    write(project / "host.cpp", '#include <b.h>\nextern "C" int host() { return B; }')
    write(project / "late/a.h", "#define A 1")
    write(project / "late/b.h", "#define B 2")
    return site


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    ending = "together()\nfinish(values=[value(spec(), 'device'), value(spec())])"
    return program(tmp_path_factory.mktemp("program"), MODULES + ending)


@pytest.fixture(scope="module")
def warm(tmp_path_factory, script, flashinfer_toolkit):
    site = with_project(Site(tmp_path_factory.mktemp("flashinfer"), **flashinfer_toolkit))
    # Each rank has a folder of its own, so FlashInfer's lock cannot be what holds them back.
    own = "os.environ['FLASHINFER_WORKSPACE_BASE'] = f'{Path.home()}/{os.getpid()}'\n"
    code = script.read_text().replace("import ctypes", own + "import ctypes")
    site.results = site.run_together(2, write(site.folder / "ranks.py", code))
    return site


def test_cold_processes_compile_once(warm):
    assert [result["values"] for result in warm.results] == [[1, 2]] * 2
    assert sum(result["builds"] for result in warm.results) == 1
    assert len(list(warm.home.rglob("*.cuda.o"))) == 1
    assert [(e.name, e.target, e.backend) for e in warm.entries()] == [
        ("tiny", "cuda:sm_90a", "flashinfer")
    ]


@pytest.mark.parametrize("tools", [{}, {"PATH": "/nowhere", "CUDA_HOME": "/nowhere"}])
def test_a_bundle_serves_another_installation_and_project(warm, script, tmp_path, tools):
    site = with_project(Site(tmp_path / "site", **warm.variables))
    installed = Path(importlib.util.find_spec("flashinfer").origin).parent
    subprocess.run(["cp", "-rs", installed, site.folder], check=True)
    (env := site.folder / "flashinfer/jit/env.py").unlink()  # It finds the data by its real path.
    env.write_bytes((installed / "jit/env.py").read_bytes())
    warm.cli("export", tmp_path / "bundle")
    site.cli("import", tmp_path / "bundle")
    check = "\nassert str(env.FLASHINFER_INCLUDE_DIR.resolve()).startswith(os.getcwd())"
    moved = write(site.folder / "moved.py", script.read_text() + check)
    assert site.run(moved, KERNELCACHE_ON_MISS="error", **tools) == {"builds": 0, "values": [1, 2]}


def test_edits_that_ninja_would_not_see_and_a_batch(tmp_path, flashinfer_toolkit):
    ending = """
one, two = spec("one", ["host.cpp"]), spec("two", ["host.cpp"])
build_jit_specs([one, two])
values = [value(one), value(two), kc.default_cache().stats.builds]

def edit(name, text):
    (path := Path("project", name)).parent.mkdir(exist_ok=True)
    path.write_text(text)
    os.utime(path, (1, 1))
    values.append(value(one))

edit("late/b.h", "#define B 3")
edit("late/b.h", "#define B 4")
edit("late/b.h", "#define B 2")
edit("early/b.h", "#define B 5")
os.environ["FLASHINFER_EXTRA_CFLAGS"] = "-Dhost=renamed"
finish(values=[*values, value(one, "renamed")])
"""
    site = with_project(Site(tmp_path / "site", **flashinfer_toolkit))
    result = site.run(program(tmp_path, MODULES + ending))
    assert result == {"builds": 6, "values": [2, 2, 2, 3, 4, 2, 5, 5]}


CHOICES = """
import torch
from types import SimpleNamespace
from flashinfer.jit import fused_moe
from flashinfer.compilation_context import CompilationContext

torch.cuda.current_device = lambda: 0
gpu = SimpleNamespace(major=9, name="NVIDIA H100 80GB HBM3", multi_processor_count=132)
torch.cuda.get_device_properties = lambda device: gpu
fused_moe.gen_cutlass_fused_moe_module = lambda *args, module_name: module_name
report(
    module=fused_moe.gen_cutlass_fused_moe_sm90_module(),
    gcc=fused_moe.host_compiler_is_gcc(),
    architecture=CompilationContext._normalize_cuda_arch(12, 0),
)
"""


def test_a_server_without_compilers_chooses_as_the_builder_did(tmp_path, flashinfer_toolkit):
    site, script = Site(tmp_path / "ci", **flashinfer_toolkit), program(tmp_path, CHOICES)
    chosen = site.run(script)
    assert chosen["module"] == "fused_moe_90_h100_prebuilt_d" and chosen["gcc"]
    assert site.run_moved(tmp_path / "pod", script, PATH="/none", CUDA_HOME="/none") == chosen
