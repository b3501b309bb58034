"""Triton's real autotuner, with a driver that names a GPU and a kernel that is never launched."""

import pytest

from tests.integrations.programs import Site, program
from tests.support import need_package

pytestmark = [pytest.mark.slow, pytest.mark.oldest, pytest.mark.needs("triton")]

TUNER = """
from types import SimpleNamespace as Some
if "RANKS" in os.environ:
    import torch.distributed as ranks
    together()
    rank = sorted(os.listdir(os.environ["GATE"])).index(str(os.getpid()))
    ranks.init_process_group("gloo", f"file://{os.getcwd()}/ranks", rank=rank, world_size=2)
else:
    ranks = sys.modules["torch"] = None
import triton, triton.language as tl
from triton.backends.compiler import GPUTarget

gpu = Some(name=os.environ.get("GPU", "L4"), multi_processor_count=58)
triton.runtime.driver.set_active(Some(
    get_current_target=lambda: GPUTarget("cuda", 89, 32),
    get_current_device=lambda: 0,
    get_device_interface=lambda: Some(get_device_properties=lambda _: gpu),
))
settings = type(sys)("settings")
settings.STEP = int(os.environ.get("STEP", 1))

@triton.jit
def kernel(out, KIND: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr):
    tl.store(out, settings.STEP)

def tune(kind=tl.float16, meanwhile=lambda: None, **options):
    log = []

    def time(call, quantiles):
        meanwhile()
        call()
        log.append("timed")
        return [abs(log[-2] - int(os.environ.get("BEST", 64)))] * 3

    hook = lambda arguments: log.append("hook")
    configs = [triton.Config({"TILE": (size, 1)}, pre_hook=hook) for size in (16, 32, 64)]
    pruning = {"early_config_prune": lambda configs, *_, **__: configs[1:]}
    kernel.run = lambda *_, TILE, **__: log.append(TILE[0])
    tuner = triton.autotune(
        configs, ["KIND"], pruning, reset_to_zero=["out"], do_bench=time, **options
    )(kernel)
    out = Some(zero_=lambda: log.append("zeroed"))
    tuner[(1,)](out=out, KIND=kind, WIDTH=int(os.environ.get("WIDTH", 8)))
    return {"timed": log.count("timed"), "ending": log[-3:]}
"""


def tuned(timed, size=64):
    return {"timed": timed, "ending": ["zeroed", "hook", size]}


def test_results_are_kept_for_one_gpu_model_and_the_kernels_values(tmp_path):
    site, script = Site(tmp_path / "site"), program(tmp_path, TUNER + "report(**tune())")
    assert site.run(script) == tuned(2)
    assert site.run_moved(tmp_path / "moved", script, BEST=32) == tuned(0)
    assert [entry.name for entry in site.entries()] == ["kernel.autotune"]
    for changed in ({"GPU": "L40S"}, {"STEP": 2}, {"WIDTH": 16}):
        assert site.run(script, BEST=32, **changed) == tuned(2, 32)
    assert site.run(script, BEST=32, TRITON_CACHE_AUTOTUNING=0) == tuned(2, 32)


def test_tuning_goes_on_with_no_room_for_its_result(tmp_path):
    full = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))\n"
    site = Site(tmp_path / "site")
    assert site.run(program(tmp_path, TUNER + full + "report(**tune())")) == tuned(2)
    assert site.entries() == []


def test_a_tuner_that_declines_is_not_kept(tmp_path):
    site = Site(tmp_path / "site")
    assert site.run(program(tmp_path, TUNER + "report(**tune(cache_results=False))")) == tuned(2)
    assert site.entries() == []


def test_only_ranks_that_tune_alone_are_kept(tmp_path):
    need_package("torch")
    ending = "tune(tl.int8)\nreport(**tune(meanwhile=ranks.barrier))\nranks.destroy_process_group()"
    site = Site(tmp_path / "site", GLOO_SOCKET_IFNAME="lo")
    assert site.run_together(2, program(tmp_path, TUNER + ending)) == [tuned(2)] * 2
    assert "its ranks tune together" in site.log
    assert len(site.entries()) == 1
