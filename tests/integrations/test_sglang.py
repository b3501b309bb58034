"""SGLang's JIT with the real nvcc. Its modules load without a GPU."""

import pytest

from tests.integrations.programs import Site, program
from tests.support import write

pytestmark = [pytest.mark.slow, pytest.mark.engines, pytest.mark.needs("sglang")]

PROGRAM = """
import torch
torch.cuda.get_device_capability = lambda *_: (9, 0)
from sglang.kernels.jit.utils.compile.loader import load_jit

def value():
    options = dict(header_only=False, extra_include_paths=[f"{Path.cwd()}/{n}" for n in "ab"])
    return load_jit("tiny", cuda_files=[f"{Path.cwd()}/k.cu"], **options).value()

values = [value()]
if sys.argv[1:]:
    os.environ["NVCC_APPEND_FLAGS"] = "-DMORE=10"
    values.append(value())
    Path("a/seven.h").write_text("#define SEVEN 8")
    values.append(value())
report(values=values)
"""
SOURCE = """
#include <tvm/ffi/c_api.h>
#include <seven.h>
#ifndef MORE
#define MORE 0
#endif
__global__ void kernel(int* out) { *out = SEVEN; }
extern "C" int __tvm_ffi_value(void*, const TVMFFIAny*, int, TVMFFIAny* result) {
  result->type_index = kTVMFFIInt;
  result->v_int64 = SEVEN + MORE;
  return 0;
}
"""


def test_a_cuda_module_moves_and_misses_what_sglangs_keys_overlook(tmp_path, flashinfer_toolkit):
    def deploy(site):
        (site.folder / "a").mkdir()
        write(site.folder / "b/seven.h", "#define SEVEN 7")
        write(site.folder / "k.cu", SOURCE)
        return site

    script, ci = program(tmp_path, PROGRAM), deploy(Site(tmp_path / "ci", **flashinfer_toolkit))
    assert ci.run(script) == {"values": [7]}
    pod = deploy(ci.copy_to(tmp_path / "pod"))
    assert pod.run(script, "edit") == {"values": [7, 17, 18]}
    assert [entry.target for entry in pod.entries()] == ["cuda:sm_90a"] * 3
