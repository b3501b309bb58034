import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import absent, need_program


@pytest.fixture(scope="module")
def flashinfer_toolkit(tmp_path_factory):
    """FlashInfer links to the driver's library, which an empty one can stand for."""
    need_program("ninja")
    plan = subprocess.run(
        [need_program("nvcc"), "--dryrun", "-E", "-x", "cu", "-"], capture_output=True, text=True
    )
    home = Path(plan.stderr.partition("#$ TOP=")[2].splitlines()[0]).resolve()
    folder = tmp_path_factory.mktemp("libraries")
    subprocess.run(["g++", "-shared", "-xc", os.devnull, "-o", folder / "libcuda.so"], check=True)
    runtime = min(home.glob("lib*/libcudart.so.*"))
    (folder / "libcudart.so").symlink_to(runtime)
    return {
        "CUDA_HOME": home,
        "FLASHINFER_CUDA_ARCH_LIST": "9.0a",
        "LIBRARY_PATH": folder,
        "LD_LIBRARY_PATH": f"{folder}:{runtime.parent}",
    }


@pytest.fixture
def cute_dsl():
    """It has a folder of its own, since FlashInfer takes seconds longer to import beside it."""
    if not (folder := Path(sys.prefix, "cute")).is_dir():
        absent("the CuTe DSL (scripts/environment all)")
    packages = folder / "nvidia_cutlass_dsl/dsl_packages"
    return {"PYTHONPATH": f"{folder}:{packages}", "CUTE_DSL_ARCH": "sm_90a"}
