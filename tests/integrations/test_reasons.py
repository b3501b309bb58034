"""Every miss names its cause. One start warms the cache, and one tries all of a framework's cases.

A case is a statement that changes one thing and then asks for a kernel. Nothing may compile.
"""

import json
import re
import sys

import pytest

import kernelcache as kc
from kernelcache.integrations import FileGroup
from kernelcache.store.disk import Store
from tests.integrations.programs import Site, program
from tests.support import finish, write

TRY = """
said = {}
for case in json.loads(sys.argv[1]):
    try:
        exec(case)
    except Exception as error:
        said[case] = str(error)
report(**said)
"""

TORCH = """
import torch, layers
from unittest.mock import patch
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
config.cpp.vec_isa_ok = True
torch.set_num_threads(2)
FACTOR = 2

def square(x):
    return torch.addmm(x, x, x, alpha=FACTOR)

def edited(x):
    return x @ x.T
edited.__code__ = edited.__code__.replace(co_name="square", co_qualname="square")

def decorated(function):
    def wrapper(*args):
        return function(*args)
    return wrapper

def product(x):
    return x @ x

class Guard(CustomGraphPass):
    def __call__(self, graph):
        bool(next(iter(graph.nodes)).meta["val"] > 20)
    def uuid(self):
        return "guard"

def call(function=square, x=None, **options):
    torch._dynamo.reset()
    torch.compile(function, **options)(torch.ones(4, 4) if x is None else x)

def large(size):  # Two sizes share a key, and a guard tells them apart.
    options = {"post_grad_custom_post_pass": Guard()}
    call(product, torch.ones(size, size), dynamic=True, options=options)

def threads(count):
    torch.set_num_threads(count)
    try:
        call()
    finally:
        torch.set_num_threads(2)
"""
TORCH_CASES = {
    "call(x=torch.ones(8, 8))": r"square\(\[8, 8\]\).*: input shapes: \[4, 4\] became \[8, 8\]",
    "call(x=torch.ones(4, 4).double())": "input dtypes: torch.float32 became torch.float64",
    "call(x=torch.ones(4, 4).t())": "the strides",
    "large(30)": r"guarded sizes: s\d+=10 became s\d+=30",
    "threads(1)": r"cached: thread(s| count): 2 became 1",
    "call(options={'epilogue_fusion': False})": "setting epilogue_fusion: none became False",
    "with torch.autocast('cpu'): call()": "autocast: off became torch.bfloat16",
    "call(edited)": "cached: code of square changed",
    "with patch('__main__.FACTOR', 3): call()": "a value that they read changed",
    "call(layers.layer)": "layers: 1.0 became 2.0",
    "call(decorated(lambda x: x @ x @ x))": r"<lambda>\(\[4, 4\]\).*not built before",
}

TRITON = """
import triton, triton.language as tl
from triton.backends.compiler import GPUTarget
from unittest.mock import patch

@triton.jit
def double(x, N: tl.constexpr):
    tl.store(x + tl.arange(0, N), 2)

def call(kind="*fp32", n=64, gpu=90, line=0, edit=False, **options):
    kernel = triton.jit(double.fn)
    kernel.starting_line_number += line
    if edit:
        kernel._unsafe_update_src(kernel.src.replace("2)", "3)"))
    source = triton.compiler.ASTSource(kernel, {"x": kind, "N": "constexpr"}, {"N": n})
    options = {"num_warps": 4, **options}
    triton.compile(source, target=GPUTarget("cuda", gpu, 32), options=options)
"""
TRITON_CASES = {
    "call(n=128)": "cached: constexpr N: 64 became 128 .against double",
    "call(kind='*fp16')": r"the type of x: \*fp32 became \*fp16",
    "call(num_warps=8)": "the option num_warps: 4 became 8",
    "call(gpu=80)": "cached: the GPU's architecture: sm_90 became sm_80 .against",
    "call(line=1)": "the line on which the kernel starts",
    "call(edit=True)": "cached: the kernel's code changed",
    "with patch.dict(os.environ, DISABLE_LLVM_OPT='1'): call()": "DISABLE_LLVM_OPT: none became",
}

JAX = """
import jax, numpy as np
from unittest.mock import patch

def call(shape=(3, 2), kind="float32", power=3, **options):
    def cube(x):
        return (x @ x.T) ** power
    jax.jit(cube, **options)(np.ones(shape, kind))
"""
FLAG = "--xla_gpu_per_fusion_autotune_cache_dir=/srv/tuned"
JAX_CASES = {
    "call((5, 2))": r"in \S+remote: input shapes: \[3, 2\] became \[5, 2\] .against jit_cube",
    "call(kind='int32')": "remote: input dtypes: f32 became i32",
    "call(power=4)": "remote: the function, or a constant that it reads changed",
    "with jax.default_matmul_precision('highest'): call()": "jax_default_matmul_precision: None",
    f"with patch.dict(os.environ, XLA_FLAGS={FLAG!r}): call()": f"XLA_FLAGS: none became {FLAG}",
    "call(compiler_options={'xla_cpu_enable_fast_math': True})": "option xla_cpu_enable_fast_math",
    "with patch('jax._src.cache_key.jaxlib_version_str', '9'), "
    "patch('jaxlib.version.__version__', '9'): call()": r"jaxlib's release: \S+ became 9",
}


def check(site, script, cases, **variables):
    words = ["-m", "kernelcache", "run", "--report", "r.json", sys.executable, script]
    done = finish(
        site.start(*words, json.dumps([*cases]), KERNELCACHE_ON_MISS="error", **variables)
    )
    raised = json.loads(done.stdout.splitlines()[-1])
    report = json.loads((site.folder / "r.json").read_text())
    for case, expected in cases.items():
        assert re.search(expected, raised[case]), raised[case]
    assert len(report["misses"]) == len(cases) and "key changed" not in done.stdout
    for miss, case in zip(report["misses"], cases, strict=True):
        assert miss["reason"] in raised[case]
    return report


@pytest.mark.slow
@pytest.mark.servers
@pytest.mark.needs("torch")
def test_torch_compile(tmp_path):
    def install(release, body):
        text = f"__version__ = {release!r}\ndef layer(x): return {body}"
        return write(tmp_path / release / "site-packages/layers.py", text).parent

    site, script = Site(tmp_path / "site"), program(tmp_path, TORCH + TRY)
    old, new = install("1.0", "x @ x"), install("2.0", "x @ x @ x")
    warmed = ["call()", "call(layers.layer)", "large(10)"]
    assert site.run(script, json.dumps(warmed), PYTHONPATH=old) == {}
    assert check(site, script, TORCH_CASES, PYTHONPATH=new)["seconds"]["tracing"] > 0


@pytest.mark.slow
@pytest.mark.oldest
@pytest.mark.needs("triton")
def test_triton(tmp_path):
    site, script = Site(tmp_path / "site"), program(tmp_path, TRITON + TRY)
    assert site.run(script, '["call()"]') == {}
    check(site, script, TRITON_CASES)


@pytest.mark.slow
@pytest.mark.needs("jax", "obstore")
def test_jax_with_entries_that_are_only_in_the_remote(tmp_path):
    shared = {"JAX_PLATFORMS": "cpu", "KERNELCACHE_REMOTE": tmp_path / "remote"}
    script = program(tmp_path, JAX + TRY)
    site = Site(tmp_path / "ci", KERNELCACHE_REMOTE_UPLOAD=1, **shared)
    assert site.run(script, '["call()"]') == {}
    assert check(Site(tmp_path / "pod", **shared), script, JAX_CASES)["seconds"]["tracing"] > 0


def graph(cache, width, threads=2, **more):
    about = {"shape": f"[4, {width}]", "threads": threads, "else the code": f"{width:032}"}
    key = f"{width:032}{threads}"
    return FileGroup("toy", key, name=f"f([4, {width}])", about=about, cache=cache, **more)


def why(group):
    assert group.get() is None
    return group.reason


@pytest.mark.slow
@pytest.mark.needs("obstore")
def test_the_remote_its_absence_and_its_signatures(tmp_path):
    remote = str(tmp_path / "remote")
    ci = kc.KernelCache(tmp_path / "ci", remote=remote, remote_upload=True)
    for width in (16, 32):
        graph(ci, width, pickles=True).put({"a": b""})
    pod = kc.KernelCache(tmp_path / "pod", remote=remote)
    for width in (16, 32):  # What the pod has built meanwhile does not hide the cause.
        group = graph(pod, width, 1)
        assert f"{remote}: threads: 2 became 1 (against" in why(group)
        group.put({"a": b""})
    assert "it holds pickles" in why(graph(pod, 16))
    assert re.search(
        r"shape: \[4, 32\] became \[4, 24\] .*also stored for \[4, 16\]", why(graph(ci, 24))
    )
    lost = kc.KernelCache(tmp_path / "ci", remote=remote + "s")
    assert "does not exist" in why(graph(lost, 24))
    assert pod.builds.notes.totals()["missed.untrusted.toy"] == 1


def test_many_misses_read_each_record_once(tmp_path, monkeypatch):
    cache, read, real = kc.KernelCache(tmp_path / "root"), [], Store.read
    for width in range(40):
        graph(cache, width).put({"a": b""})
    monkeypatch.setattr(Store, "read", lambda store, path: read.append(path) or real(store, path))
    for width in range(40):
        group = graph(cache, width, 1)
        assert why(group).startswith("threads: 2 became 1 (")
        group.put({"a": b""})
    assert len(read) < 40 * 6
