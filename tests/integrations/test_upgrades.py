"""An earlier release warms a cache and ships it. Today's code then serves with `on_miss=error`.

The compilers and frameworks are the same on both sides, so a kernel that misses here without
being unsafe shows a change to a key.
"""

import functools
import json
import subprocess
import sys
from pathlib import Path

import pytest

import kernelcache as kc
from kernelcache.bundles.imports import import_bundle
from tests.integrations.programs import Site, program
from tests.integrations.test_triton_tuning import TUNER
from tests.support import finish, need_program, releases, write

pytestmark = pytest.mark.slow

needs = pytest.mark.needs
EXCUSED = "it is built in spite of on_miss=error"
OLDER = "an older release of kernelcache stored it, and "

KERNELS = """
import kernelcache as kc
Path("value.h").write_text("#define VALUE 7")
source = '#include <value.h>\\nextern "C" int f() { return VALUE; }'
for backend in ("tvm_ffi", "ctypes"):
    print(kc.load(source, functions=["f"], include_dirs=["."], backend=backend).f())
"""
CUDA = """
import kernelcache as kc
source = 'extern "C" __global__ void fill(const float* x, float* y, float a, int n) { *y = a; }'
print(kc.load(source, functions=["fill"], target="cuda", backend="nvrtc").fill is not None)
print(kc.load(source + "int f() { return 7; }", functions=["f"], target="cuda:sm_90") is not None)
"""
CUSTOM_OPERATOR = """
@torch.library.custom_op("mine::copy", mutates_args=())
def copy(x: torch.Tensor) -> torch.Tensor:
    return x.clone()
copy.register_fake(torch.empty_like)
print(torch.compile(lambda x: copy(x))(torch.ones(2)).tolist())
import kernelcache as kc
fill = kc.load("void fill(float* x) { *x = 7; }", functions=["fill"]).fill
torch.compile(lambda x: fill(x), fullgraph=True)(x := torch.ones(4))
print(x.tolist())
"""
READS_A_VALUE = """
settings = type(sys)("settings")
settings.STEP = 3
@triton.jit
def step(x):
    tl.store(x, settings.STEP)
triton.compile(triton.compiler.ASTSource(step, {"x": "*i32"}), target=GPUTarget("cuda", 90, 32))
"""
GENERATED_SOURCES = """
(made := Path("a.generated.cu")).write_text("")
gen_jit_spec("unsorted", [made, source]).build_and_load()
"""
BESIDE_NUMBA = """
import subprocess
from kernelcache.integrations import FileGroup
(group := FileGroup("myjit", "key")).get() or group.put({"a.bin": b"code"})
Path("a.c").write_text("int a;")
subprocess.run(["gcc", "-c", "a.c"], check=True)
if "MORE" in os.environ:
    numba.njit(lambda: 1)()
"""
LAUNCHER = """
import subprocess
def compile(name, text, *flags):
    Path(name).write_text(f"int f(void) {{ return 7; }} {text}")
    launch = "import sys; from kernelcache.launcher.main import cc; sys.exit(cc())"
    subprocess.run([sys.executable, "-c", launch, "gcc", *flags, name, "-o", "out"], check=True)
compile("plain.c", os.environ.get("EDIT", ""), "-c")
"""


@pytest.fixture(scope="module")
def code_of(tmp_path_factory):
    return functools.cache(lambda name: releases.unpack(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def gpu(fake_driver):
    return {"LD_LIBRARY_PATH": fake_driver, "FAKE_GPUS": "90"}


@pytest.fixture
def warmed_by(code_of, tmp_path):
    def warm(release, *codes, options=(), **variables):
        script = program(tmp_path, "\n".join(codes))
        return Fleet(tmp_path, release, code_of(release), script, options, variables)

    return warm


def client(name):
    return Path(__file__).with_name("clients").joinpath(f"{name}.py").read_text()


class Fleet:
    """A remote that an earlier release has filled, and its pods."""

    def __init__(self, folder, release, code, script, options, variables):
        (remote := folder / "remote").mkdir()
        self.folder, self.pods = folder, 0
        self.command = [*options, "--", sys.executable, script]
        self.variables = variables | {"KERNELCACHE_REMOTE": remote, "KERNELCACHE_TRUST_PICKLES": 1}
        self.tag = [] if release == "0.1.0" else ["--tag", "model"]
        old = Site(folder / "ci", **self.variables, PYTHONPATH=code)
        uploads = int(not self.tag)
        self.said = old.cli(
            "run", *self.tag, *self.command, KERNELCACHE_REMOTE_UPLOAD=uploads
        ).stdout
        if self.tag:
            old.cli("push", *self.tag)
        old.cli("export", bundle := folder / "old.kcb")

        # Today's code lists and verifies the store, and takes all of it from the bundle and remote.
        stored = kc.KernelCache(old.root)
        imported = kc.KernelCache(folder / "imported", trust_pickles=True)
        pulled = kc.KernelCache(folder / "pulled", remote=remote, trust_pickles=True)
        import_bundle(imported, bundle)
        pulled.builds.tiers.pull("model" if self.tag else None)
        keys = {entry.key for entry in stored.entries()}
        for cache in (stored, imported, pulled):
            assert keys and {entry.key for entry in cache.entries()} == keys
            assert cache.verify() == []
        if not self.tag:  # 0.1.0 had no tags, so its pods have the cache in their image.
            self.variables["KERNELCACHE_LAYERS"] = imported.settings.root

    def pod(self):
        self.pods += 1
        return Site(self.folder / f"pod{self.pods}", **self.variables)

    def misfits(self):
        """What `explain --tag` says before a rollout."""
        process = self.pod().start("-m", "kernelcache", "explain", *self.tag, "--json")
        rows = json.loads(process.communicate()[0])
        reasons = {row["reason"] for row in rows if row["fits"] is False}
        assert rows and process.returncode == bool(reasons)
        return {reason for reason in reasons if not reason.endswith("this machine has no GPU")}

    def serve(self, pod=None, status=0, **variables):
        """The names of the kernels that a pod built. Its standard error is kept in `log`."""
        pod, command = pod or self.pod(), ("run", *self.tag, "--report", "report", *self.command)
        variables = {"KERNELCACHE_ON_MISS": "error", **variables}
        done = finish(pod.start("-m", "kernelcache", *command, **variables), status)
        self.log, self.report = done.stderr, json.loads((pod.folder / "report").read_text())
        assert "kernelcache leaves" not in self.log
        assert status or done.stdout == self.said
        return sorted(miss["name"] for miss in self.report["misses"])

    def assert_runs(self, *building, **variables):
        """A pod builds only these, with a warning each, and `explain --tag` sees no fault."""
        assert not self.tag or not self.misfits()
        assert self.serve(**variables) == sorted(building), self.log
        assert self.log.count(EXCUSED) == len(building)

    def assert_stops(self, beforehand, at_the_miss):
        assert self.misfits() == {OLDER + beforehand}
        self.serve(status=1)
        assert "is not cached" in self.log and at_the_miss in self.log


both = pytest.mark.parametrize("release", releases.COMMITS)


@both
@needs("obstore", "cuda")
def test_kernels_and_a_drop_in_hit(warmed_by, release, gpu):
    need_program("nvcc")
    warmed_by(release, KERNELS, CUDA, client("tvm_ffi"), **gpu).assert_runs()


@both
@needs("obstore", "triton")
def test_triton_hits_but_for_a_kernel_whose_value_was_not_keyed(warmed_by, release, gpu):
    fleet = warmed_by(release, client("triton"), READS_A_VALUE, **gpu)
    fleet.assert_runs("step")
    assert "settings.STEP" in fleet.log


@needs("obstore", "triton")
@pytest.mark.parametrize("kept", [False, True], ids=["not kept", "kept"])
def test_tritons_tuning_is_done_again(warmed_by, kept, gpu):
    # Triton's own file, which 0.2.0 kept on request, can hold no hook, tuple or dtype.
    plain = TUNER.replace(", pre_hook=hook", "").replace("(size, 1)", "size")
    codes = client("triton"), plain.replace("TILE[0]", "TILE"), "print(tune(kind=1))"
    asked = {"TRITON_CACHE_AUTOTUNING": 1} if kept else {}
    fleet = warmed_by("0.2.0", *codes, **gpu, **asked)
    assert fleet.misfits() == ({OLDER + "left the GPU's model out of its key"} if kept else set())
    assert fleet.serve() == ["kernel.autotune"] and EXCUSED in fleet.log


@needs("obstore", "torch")
def test_torch_hits_but_for_graphs_whose_operators_were_not_keyed(warmed_by):
    shape = "if 'SHAPE' in os.environ: torch.compile(lambda x: x + 1)(torch.ones(5))"
    codes = client("torch_extension"), client("inductor"), CUSTOM_OPERATOR
    fleet = warmed_by("0.2.0", *codes, shape)
    assert not fleet.misfits()
    assert fleet.serve(status=1, SHAPE=1) == [f"<lambda>([{size}])" for size in (2, 4, 5)]
    assert fleet.log.count(EXCUSED) == 2 and "operator mine::copy" in fleet.log
    assert "CacheMiss: <lambda>([5])" in fleet.log  # No upgrade explains that one.


@needs("obstore", "torch")
def test_the_graphs_that_0_1_kept_in_one_folder_are_built_again(warmed_by):
    # Its graph has no C++ kernel, which would take most of the time.
    graph = "print(torch.compile(lambda x: x @ x)(torch.ones(2, 2)).tolist())"
    warmed_by("0.1.0", client("torch_extension"), "import torch", graph).assert_runs(
        "<lambda>([2, 2])"
    )


@needs("obstore", "jax")
def test_jax_on_the_cpu_was_unsafe(warmed_by):
    why = "left the number of cores out of its key"
    warmed_by("0.2.0", client("jax")).assert_stops(why, why)


@pytest.mark.tilelang
@needs("obstore", "tilelang")
def test_tilelang_was_unsafe(warmed_by):
    fleet = warmed_by("0.2.0", client("tilelang"))
    fleet.assert_stops("left its headers out of its key", "it was stored without flags, folders")


@needs("obstore", "cupy")
def test_cupy_hits(warmed_by):
    warmed_by("0.2.0", client("cupy")).assert_runs()


@needs("obstore", "flashinfer", "torch")
def test_flashinfer_hits_also_with_its_sources_in_their_old_order(warmed_by, flashinfer_toolkit):
    fleet = warmed_by("0.2.0", client("flashinfer"), GENERATED_SOURCES, **flashinfer_toolkit)
    assert not fleet.misfits() and fleet.serve() == ["unsorted"]
    tally = fleet.report["frameworks"]["flashinfer"]
    assert (tally["hits"], tally["builds"]) == (2, 0)


@needs("obstore")
def test_the_launcher_hits_but_for_what_it_did_not_keep_or_may_have_missed(warmed_by):
    others = 'compile("hidden.c", "// incbin", "-c"); compile("linked.c", "", "-shared")'
    fleet = warmed_by("0.2.0", LAUNCHER, others)
    fleet.assert_runs("hidden.c", "linked.c")
    assert fleet.serve(status=1, EDIT="int edited;") == ["plain.c"]


@needs("obstore")
def test_an_object_that_may_hold_a_path_was_unsafe(warmed_by):
    fleet = warmed_by("0.2.0", LAUNCHER, 'compile("a.c", "", "-c", "-fdebug-prefix-map=/a=b")')
    fleet.assert_stops(*["may have missed a path that it holds"] * 2)


@needs("obstore")
def test_a_compiler_with_a_specs_file_builds_again(warmed_by, tmp_path):
    specs = write(tmp_path / "lib/specs", subprocess.check_output(["gcc", "-dumpspecs"], text=True))
    fleet = warmed_by("0.2.0", LAUNCHER, LIBRARY_PATH=specs.parent)
    fleet.assert_runs("plain.c")
    assert "compiler configuration" in fleet.log


@needs("obstore")
def test_a_kept_folder_was_unsafe_and_is_filled_again(warmed_by):
    fill = "(file := Path(os.environ['MYJIT'], 'kernel')).write_text('code'); print(file.name)"
    fleet = warmed_by("0.2.0", fill, options=["--folder", "MYJIT"])
    assert fleet.misfits() == {OLDER + "left the program and the machine out of its key"}
    assert fleet.serve() == ["MYJIT"]


@needs("obstore", "numba")
def test_new_integrations_build_until_this_release_has_warmed_the_tag(warmed_by, gpu):
    fleet = warmed_by("0.2.0", client("numba"), BESIDE_NUMBA, **gpu)
    pod = fleet.pod()
    fleet.assert_runs("a.c", "square", "total", pod=pod)
    # What a pod has built for itself does not count as warming.
    assert fleet.serve(pod, MORE=1, KERNELCACHE_TAG="") == ["<lambda>"]

    fleet.serve(ci := fleet.pod(), KERNELCACHE_ON_MISS="build")
    ci.cli("push", *fleet.tag)
    assert fleet.serve(status=1, MORE=1) == ["<lambda>"] and EXCUSED not in fleet.log
