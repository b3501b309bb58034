"""torch.compile on the CPU. A start costs ten seconds, so each one shows several things."""

import importlib.util
import json
import os
import signal
import sys
import venv
from pathlib import Path
from types import SimpleNamespace

import pytest

import kernelcache as kc
from kernelcache.base import host
from tests.integrations.programs import Site, program
from tests.support import CountingCompiler, finish, need_package, need_program

CODE = """
import torch
from torch._dynamo.utils import counters
import torch._inductor.custom_graph_pass
torch._inductor.config.cpp.vec_isa_ok = True  # Skips a trial compile of most instruction sets.

def attempt(model, size, **options):
    x = torch.arange(float(size))
    torch._dynamo.reset()
    try:
        return torch.allclose(torch.compile(model, **options)(x), model(x))
    except Exception as error:
        return str(error)

def dot(x):
    return x.view(2, -1) @ x.view(-1, 2)

class Guard(torch._inductor.custom_graph_pass.CustomGraphPass):
    def __call__(self, graph):  # Makes two compiled graphs share one key.
        bool(next(iter(graph.nodes)).meta["val"] > 20)
    def uuid(self):
        return "guard"

def guarded(size):
    options = {"post_grad_custom_post_pass": Guard()}
    return attempt(lambda x: x[None] @ x[:, None], size, dynamic=True, options=options)

MODELS = {
    "sizes": lambda: guarded(10) and guarded(30),
    "sin": lambda: attempt(lambda x: x.sin() * 2, 64),
    "dot": lambda: attempt(dot, 8),  # Needs no C++.
    "bypass": lambda: attempt(dot, 8, options={"post_grad_custom_post_pass": lambda g: None}),
}
results = {name: MODELS[name]() for name in sys.argv[1:] if name in MODELS}
report(**results, hits=counters["inductor"]["fxgraph_cache_hit"])
if "die" in sys.argv:
    sys.stdout.flush()
    os.kill(os.getpid(), 15)
"""


def run(site, script, *models, status=0, **variables):
    """The program's result, and the report."""
    words = ["-m", "kernelcache", "run", "--report", "r.json", sys.executable, script, *models]
    done = finish(site.start(*words, **variables), status)
    site.log = done.stderr
    report = json.loads((site.folder / "r.json").read_text())
    tally = SimpleNamespace(**report["frameworks"]["inductor"], uncovered=report["uncovered"])
    return json.loads(done.stdout.splitlines()[-1]), tally


def builds(compiler):
    return sum(" -o " in run and "-###" not in run for run in compiler.runs)


def records(site, start):
    files = kc.KernelCache(site.root).builds.store.scan()
    return [file for file in files if file.record.name.startswith(start)]


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    need_package("torch")
    return program(tmp_path_factory.mktemp("program"), CODE)


@pytest.fixture(scope="module")
def warm(tmp_path_factory, script):
    compiler = CountingCompiler(tmp_path_factory.mktemp("bin"))
    site = Site(tmp_path_factory.mktemp("inductor"), CXX=compiler.path)
    site.result, site.tally = run(site, script, "sin", "die", status=-signal.SIGTERM)
    site.compiler = compiler
    return site


@pytest.mark.slow
def test_a_graph_is_stored_though_a_signal_ends_the_program(warm):
    assert warm.result == {"sin": True, "hits": 0}
    assert (warm.tally.hits, warm.tally.builds, warm.tally.uncovered) == (0, 1, [])
    (graph,) = records(warm, "<lambda>([64])")
    assert {"instructions", "ATEN_CPU_CAPABILITY", "compiler"} <= graph.record.abi.keys()
    assert graph.record.parts.keys() == {"framework", "key"}  # As release 0.2 asked for it.
    (traced,) = records(warm, "torch.compile autograd")
    assert "instructions" not in traced.record.abi
    assert graph.record.metadata["pickles"] and graph.record.seconds > 0
    stored = b"".join(path.read_bytes() for path in warm.root.glob("v1/blobs/*/*.pickle"))
    assert b", code: " in stored and b"x.sin() * 2" not in stored


@pytest.mark.slow
def test_a_layer_and_a_remote_add_up_with_no_compiler(warm, script, tmp_path):
    need_package("obstore")
    (remote := tmp_path / "remote").mkdir()
    other = Site(tmp_path / "other", **warm.variables, KERNELCACHE_REMOTE=remote)
    assert run(other, script, "sizes", KERNELCACHE_REMOTE_UPLOAD=1)[1].builds == 2
    assert len({file.record.request for file in records(other, "<lambda>")}) == 1
    pod = Site(tmp_path / "pod", **other.variables, KERNELCACHE_LAYERS=warm.root)
    pod.variables |= {"KERNELCACHE_TRUST_PICKLES": 1, "KERNELCACHE_ON_MISS": "error"}
    hidden = warm.compiler.path.rename(warm.compiler.path.with_name("hidden"))
    try:
        result, tally = run(pod, script, "sin", "sizes", "bypass")
    finally:
        hidden.rename(warm.compiler.path)
    assert "torch cannot cache this graph" in result.pop("bypass")
    assert result == {"sin": True, "sizes": True, "hits": 3}
    assert (tally.hits, tally.misses, tally.builds, tally.support_builds) == (3, 1, 0, 0)
    assert kc.KernelCache(pod.root).builds.notes.totals()["remote_hits"] > 0


@pytest.mark.slow
def test_on_miss_fires_for_each_graph_and_for_a_lost_binary(warm, script, tmp_path):
    site = warm.copy_to(tmp_path / "site")
    for file in records(site, "torch.compile binary"):
        if ".main." in file.record.metadata["library"]:
            os.unlink(file.path)
    before = builds(warm.compiler)
    result, tally = run(site, script, "dot", "sin", KERNELCACHE_ON_MISS="error")
    assert "is not cached" in result["dot"] and "C++ kernel of a stored graph" in result["sin"]
    assert (tally.builds, tally.saved_seconds, builds(warm.compiler)) == (0, 0, before)
    result, tally = run(site, script, "dot", "bypass", KERNELCACHE_ON_MISS="warn")
    assert result == {"dot": True, "bypass": True, "hits": 0}
    assert site.log.count("is not cached") == tally.builds == 2
    assert [line["framework"] for line in tally.uncovered] == ["inductor"]


@pytest.mark.slow
def test_the_working_folder_is_mended_and_never_trusted(warm, script, tmp_path):
    site = warm.copy_to(tmp_path / "site")
    left = [path for path in (site.root / "v1/work").glob("inductor-*/*/**/*") if path.is_file()]
    assert {".py", ".cpp", ".so", ""} <= {path.suffix for path in left}
    for path in left:
        os.truncate(path, path.stat().st_size // 2 if path.suffix == ".so" else 0)
    assert run(site, script, "sin", KERNELCACHE_ON_MISS="error")[0] == {"sin": True, "hits": 1}
    for file in records(site, "<lambda>") + records(site, "torch.compile binary"):
        if file.record.kind == "kernel" or ".main." in file.record.metadata["library"]:
            os.unlink(file.path)
    result, tally = run(site, script, "sin")
    assert result == {"sin": True, "hits": 0} and tally.builds == 1 and tally.support_builds


@pytest.mark.slow
def test_an_environment_at_another_path_hits(warm, script, tmp_path, monkeypatch):
    venv.create(tmp_path / "moved", symlinks=True)
    (packages,) = (tmp_path / "moved/lib").glob("python*/site-packages")
    (packages / "torch").symlink_to(Path(importlib.util.find_spec("torch").origin).parent)
    (packages / "rest.pth").write_text(f"import site; list(map(site.addsitedir, {sys.path!r}))")
    monkeypatch.setattr(sys, "executable", str(tmp_path / "moved/bin/python"))
    site, before = warm.copy_to(tmp_path / "site"), builds(warm.compiler)
    assert run(site, script, "sin", KERNELCACHE_ON_MISS="error")[0] == {"sin": True, "hits": 1}
    assert builds(warm.compiler) == before


@pytest.mark.slow
def test_a_noexec_temporary_folder(warm, script, tmp_path):
    mount = [need_program("unshare"), "-rm", "sh", "-c", 'mount -t tmpfs -o noexec x tmp && "$@"']
    site = warm.copy_to(tmp_path / "site")
    code = f"import os, sys; os.execv({mount[0]!r}, {[*mount, 'sh']!r} + sys.argv[1:])"
    if site.start("-c", code, "true").wait():
        pytest.skip("the right to mount is absent")
    words = [sys.executable, "-m", "kernelcache", "run", "--strict", sys.executable, script, "sin"]
    assert json.loads(finish(site.start("-c", code, *words)).stdout) == {"sin": True, "hits": 1}


TUNING = """
import triton
from torch._inductor.runtime.autotune_cache import AutotuneCache
tuner = AutotuneCache.create({}, os.path.abspath("ab/cabc.py"), "configs")
if len(sys.argv) > 1:
    tuner.save(triton.Config({"XBLOCK": 256}), 0)
report(**tuner._read())
"""


@pytest.mark.slow
@pytest.mark.needs("torch", "triton")
def test_a_tuning_result_is_found_at_another_path(tmp_path):
    first, script = Site(tmp_path / "first"), program(tmp_path, TUNING)
    first.run(script, "save")
    assert first.run_moved(tmp_path / "moved", script)["XBLOCK"] == 256
    assert "gpu" in records(first, "torch.compile tuning")[0].record.abi


def test_the_instruction_set_holds_only_what_code_can_use(monkeypatch):
    def of(flags, model="1"):
        monkeypatch.setattr(host, "_cpuinfo", lambda: {"flags": flags, "model": model})
        return host.instruction_set()

    assert of("sse2 avx2 ssbd ibrs md_clear hypervisor") == of("avx2 sse2", "2") == "avx2 sse2"
    assert of("avx512_bf16 amx_tile fma") == "amx_tile avx512_bf16 fma"
