"""`on_miss=eager`, with real torch.compile on the CPU."""

import json
import sys

import pytest

import kernelcache as kc
from kernelcache.integrations import FileGroup
from tests.integrations.programs import Site, program
from tests.support import finish, value_spec

CODE = """
import torch
torch._inductor.config.cpp.vec_isa_ok = True
net = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 1), torch.nn.Flatten(), torch.nn.Linear(16, 2))

def results(model, x, backward):
    y = model(x)
    return [y, *(torch.autograd.grad(y.square().sum(), [x, *net.parameters()]) if backward else ())]

def model(x):
    return net(x).sin()

def agrees(batch, backward=True, compiled=torch.compile(model)):
    x = torch.randn(batch, 4, 2, 2, requires_grad=True)
    torch.testing.assert_close(results(compiled, x, backward), results(model, x, backward))
    return True

if "warm" in sys.argv:
    report(right=agrees(3, backward=False))
else:  # Only the first one's forward graph is stored. The second size makes the shapes dynamic.
    report(right=[agrees(batch) for batch in (3, 3, 5, 7)])
"""


@pytest.mark.slow
@pytest.mark.servers
@pytest.mark.needs("torch")
def test_graphs_that_miss_run_uncompiled_forward_and_backward(tmp_path):
    site, script = Site(tmp_path / "site"), program(tmp_path, CODE)
    assert site.run(script, "warm") == {"right": True}
    stored = {entry.key for entry in site.entries()}
    words = ["-m", "kernelcache", "run", "--report", "r.json", sys.executable, script]
    done = finish(site.start(*words, KERNELCACHE_ON_MISS="eager"))
    assert json.loads(done.stdout) == {"right": [True] * 4}
    report = json.loads((site.folder / "r.json").read_text())
    tally = report["frameworks"]["inductor"]
    counts = [tally[name] for name in ("hits", "misses", "eager", "builds", "support_builds")]
    assert counts == [1, 2, 2, 0, 0] and report["uncovered"] == []
    assert "backward of model" in done.stderr and done.stderr.count("runs uncompiled") == 2
    assert {entry.key for entry in site.entries()} == stored
    assert json.loads(site.cli("stats", "--json").stdout)["eager"] == 2


def test_what_cannot_run_uncompiled_is_built_with_a_warning(root, caplog):
    cache = kc.KernelCache(root, on_miss="eager")
    assert cache.load(value_spec(3)).f() == 3 and "is not cached" in caplog.text
    for each, skips in ((cache, True), (kc.KernelCache(root, on_miss="warn"), False)):
        group = FileGroup("myjit", "a", cache=each)
        assert group.get() is None and group.skip_build() is skips
