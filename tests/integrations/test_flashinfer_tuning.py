"""FlashInfer's real autotuner, with a stand-in for the GPU and its timer."""

import json
import sys

import pytest

from tests.integrations.programs import RUN, Site, program
from tests.support import finish

pytestmark = [pytest.mark.slow, pytest.mark.needs("flashinfer", "torch")]

TUNER = """
import inspect, torch
from types import SimpleNamespace
from flashinfer import autotuner as theirs

gpu = SimpleNamespace(name="H100", multi_processor_count=132)
torch.cuda.current_device = lambda: 0
torch.cuda.get_device_properties = lambda device: gpu
torch.cuda.is_current_stream_capturing = lambda: False

class Runner(theirs.TunableRunner):
    def __init__(self, best):
        self.best = best
    def get_valid_tactics(self, inputs, profile):
        return [(0, "a"), (1, "b"), (2, "c")]
    def forward(self, inputs, tactic=-1, do_preparation=False):
        pass

def measure(tuner, runner, inputs, tactic, *args, **kwargs):
    tuner.timed.append(tactic)
    return 1.0 + abs(tactic[0] - runner.best)

inspect.unwrap(theirs.AutoTuner._profile_single_kernel).__code__ = measure.__code__
config = theirs.TuningConfig(
    dynamic_tensor_specs=(theirs.DynamicTensorSpec((0,), (0,), (4, 8), lambda n: n),)
)
tuner = theirs.AutoTuner.get()
timed = tuner.timed = []

def choose(best, tune=True, **options):
    "The tactic, and how many were timed for it."
    timed.clear()
    with theirs.autotune(tune, **options):
        return [tuner.choose_one("op", [Runner(best)], config, [torch.ones(8)])[1], len(timed)]
"""

ALONE = """
results = {"untuned": choose(1, tune=False), "one": choose(1), "two": choose(2, cache="own.json")}
results |= {"served": choose(1, tune=False), "saved": os.path.exists("own.json")}
tuner.clear_cache()
gpu.name = sys.argv[1]
report(other=choose(1), **results)
"""


def test_choices_are_kept_for_a_gpu_model_and_a_runners_settings(tmp_path):
    site = Site(tmp_path / "ci", FLASHINFER_CUDA_ARCH_LIST="9.0a")
    script = program(tmp_path, TUNER + ALONE)
    same = {"untuned": [-1, 0], "served": [[1, "b"], 0], "saved": True}
    cold = {"one": [[1, "b"], 6], "two": [[2, "c"], 6], "other": [[1, "b"], 6]}
    done = site.cli("run", "--report", "r.json", "--", sys.executable, script, "H200")
    assert json.loads(done.stdout.splitlines()[-1]) == same | cold
    report = json.loads((site.folder / "r.json").read_text())
    assert report["uncovered"] == [] and report["frameworks"]["flashinfer"]["builds"] == 6
    warm = {name: [tactic, 0] for name, (tactic, _) in cold.items()}
    assert site.run_moved(tmp_path / "pod", script, "H200") == same | warm


RANKS = """
import torch.distributed as dist
rank = int(sys.argv[1])
if rank == 0:  # Only this rank's cache has the results.
    choose(1)
    tuner.clear_cache()
dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
theirs.set_autotune_process_group(dist.group.WORLD)
uneven = choose(1)
tuner.clear_cache()
even = choose(1)
theirs.set_autotune_process_group(None)
tuner.clear_cache()
report(timed=[uneven[1], even[1], choose(1)[1]])
"""


def test_ranks_all_hit_or_none_does(tmp_path):
    script, started = program(tmp_path, TUNER + RANKS), []
    for rank in range(2):
        site = Site(tmp_path / str(rank), FLASHINFER_CUDA_ARCH_LIST="9.0a", GLOO_SOCKET_IFNAME="lo")
        started.append(site.start(*RUN, script, rank, tmp_path / "meeting"))
    for process in started:
        done = finish(process)
        assert json.loads(done.stdout.splitlines()[-1]) == {"timed": [6, 0, 6]}
        assert "its ranks may tune together" in done.stderr
