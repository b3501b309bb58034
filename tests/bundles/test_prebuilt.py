import json
import os
import shutil
import sys
from dataclasses import replace

import pytest

import kernelcache as kc
from kernelcache.bundles import choosing
from kernelcache.bundles.huggingface import folder_names, prebuilt
from kernelcache.bundles.huggingface.exports import export_folder
from kernelcache.bundles.huggingface.folder_names import Machine
from kernelcache.store.upkeep import Selection
from tests.support import AXPY, cli_json, need_package, need_program, run_python, write

GPU = Machine("x86_64", "linux", {"cuda": (12, 8), "cpu": None}, torch=(2, 13), tvm_ffi=(0, 1))
BEST_FIRST = [
    "torch-stable-abi-2.11-cuda-12.6-cpython-3.9-abi3-x86_64-linux",
    "torch-stable-abi210-cu128-x86_64-linux",
    "torch213-cu126-x86_64-linux",
    "torch213-cxx11-cu128-x86_64-linux",
    "torch213-cxx11-cu126-x86_64-linux",
    "tvm-ffi01-cu128-x86_64-linux",
    "sdk-cuda-12.8-cpython-3.11-abi3-x86_64-linux",
    "torch-cuda",
    "tvm-ffi-cuda",
    "sdk-cuda",
    "torch213-cxx11-cpu-x86_64-linux",
    "tvm-ffi-0.1-cpu-cpython-3.9-abi3-x86_64-linux",
    "torch-cpu",
    "tvm-ffi-cpu",
    "sdk-cpython-3.9-abi3-x86_64-linux",
    "torch-universal",
    "tvm-ffi-universal",
    "sdk",
]


def test_variants_are_ranked():
    fitting, reasons = folder_names.choose(BEST_FIRST, GPU)
    assert ([variant.name for variant in fitting], reasons) == (BEST_FIRST, {})


@pytest.mark.parametrize(
    ("name", "backends"),
    [
        ("torch213-metal-x86_64-linux", {"metal": None}),
        ("torch213-cxx11-rocm63-x86_64-linux", {"rocm": (6, 4)}),
        ("torch213-cxx11-rocm714-x86_64-linux", {"rocm": (7, 14)}),
        ("tvm-ffi01-xpu20253-x86_64-linux", {"xpu": (2025, 3)}),
        ("tvm-ffi-0.1-xpu-2025.3-cpython-3.9-abi3-x86_64-linux", {"xpu": (2025, 3)}),
        *((f"{f}-{b}", {b: None}) for f in ("torch", "tvm-ffi") for b in ("metal", "rocm", "xpu")),
    ],
)
def test_a_variant_fits_its_own_backend_only(name, backends):
    assert folder_names.parse(name).mismatch(replace(GPU, backends=backends, macos=(26, 0))) is None
    assert "not cuda or cpu" in folder_names.parse(name).mismatch(GPU)


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("torch29-cxx11-cu128-x86_64-linux", "needs torch 2.9, and this is 2.13"),
        ("torch-stable-abi214-cpu-x86_64-linux", "needs torch 2.14 or later"),
        ("torch213-cxx98-cpu-x86_64-linux", "without the C++11 ABI"),
        ("tvm-ffi02-cpu-x86_64-linux", "needs tvm-ffi 0.2"),
        ("tvm-ffi01-cu129-x86_64-linux", "needs cuda 12.9, and this is 12.8"),
        ("tvm-ffi01-cu118-x86_64-linux", "needs cuda 11.8"),
        ("tvm-ffi01-cpu-aarch64-darwin", "is for aarch64-darwin"),
        ("torch-2.13-cpu-cpython-3.15-abi3t-x86_64-linux", "needs Python 3.15"),
        ("mlx-cuda", "mlx is not installed"),
        ("sdk-cuda-13.0-cpython-3.9-abi3-x86_64-linux", "needs cuda 13.0"),
        *((name, "not the name") for name in ("sdk-x86_64-linux", "torch213-x86_64-linux")),
        *((name, "not the name") for name in ("torch", "torch-tpu", "tvm-ffi01-cpu", "docs")),
    ],
)
def test_each_misfit_has_a_reason(name, why):
    assert why in folder_names.choose([name], GPU)[1][name]


def test_compiled_metal_variants_are_passed_over_before_macos_26():
    names = ["torch213-metal-aarch64-darwin", "torch-metal", "torch213-cpu-aarch64-darwin"]
    mac = Machine("aarch64", "darwin", {"metal": None, "cpu": None}, torch=(2, 13), macos=(15, 7))
    fitting, reasons = folder_names.choose(names, mac)
    assert [variant.name for variant in fitting] == names[1:] and "macOS 26" in reasons[names[0]]


def test_a_mac_without_torch_has_metal(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    prebuilt.this_machine()  # sysconfig looks for its data by the platform's name.
    monkeypatch.setattr(sys, "platform", "darwin")
    fitting, _ = folder_names.choose(["tvm-ffi-cpu", "tvm-ffi-metal"], prebuilt.this_machine())
    assert fitting[0].name == "tvm-ffi-metal"


def test_mlx_and_free_threaded_python():
    names = ["mlx-cuda", "tvm-ffi01-cpu-x86_64-linux", "torch213-cpu-x86_64-linux"]
    fitting, reasons = folder_names.choose(names, replace(GPU, mlx=True, free_threaded=True))
    assert [variant.name for variant in fitting] == names[:2]
    assert "free-threaded" in reasons[names[2]]


def test_without_torch_only_tvm_ffi_fits():
    fitting, reasons = folder_names.choose(BEST_FIRST, replace(GPU, torch=None))
    assert {variant.framework for variant in fitting} == {"tvm-ffi", "sdk"}
    assert set(reasons.values()) == {"torch is not installed"}


@pytest.fixture
def without_torch(monkeypatch):
    here = replace(GPU, backends={"cpu": None}, torch=None, os=sys.platform)
    here = replace(here, machine=os.uname().machine.replace("arm64", "aarch64"))
    monkeypatch.setattr(prebuilt, "this_machine", lambda backend: here)


def test_load_prebuilt_takes_the_best_that_is_whole_or_says_why_none(without_torch, tmp_path):
    build = tmp_path / "build"
    for name in ("tvm-ffi-cpu", "tvm-ffi-universal", "torch-cpu", "tvm-ffi-rocm"):
        write(build / name / "ops/__init__.py", "from .inner import NAME")
        write(build / name / "ops/inner.py", f"NAME = {name!r}")
    assert kc.load_prebuilt(tmp_path).NAME == "tvm-ffi-cpu"
    assert kc.load_prebuilt(str(build / "tvm-ffi-cpu")) is kc.load_prebuilt(tmp_path)
    write(build / "tvm-ffi-cpu/metadata.json", "{")
    assert kc.load_prebuilt(tmp_path).NAME == "tvm-ffi-universal"
    shutil.rmtree(build / "tvm-ffi-universal")
    with pytest.raises(kc.LoadError) as caught:
        kc.load_prebuilt(tmp_path)
    assert [line.split(":")[0] for line in str(caught.value).splitlines()[1:]] == [
        "  torch-cpu",
        "  tvm-ffi-cpu",
        "  tvm-ffi-rocm",
    ]
    with pytest.raises(kc.LoadError, match="cannot read"):
        kc.load_prebuilt(tmp_path / "absent")


def exported(cache, folder, **selection):
    return export_folder(choosing.matching(cache, [Selection(**selection)]), folder, "MIT")


def test_export_keeps_other_variants_and_refuses_what_it_cannot_name(
    without_torch, cache, tmp_path
):
    folder = tmp_path / "ops"
    theirs = write(folder / "build/torch-cpu/__init__.py", "")
    spec = kc.KernelSpec("int f() { return N; }", functions=["f"])
    one, _, _ = (
        cache.build(spec.replace(defines={"N": n}, target=target, name=name))
        for n, target, name in ((1, "cpu", "one"), (2, "cpu", "two"), (3, "cpu:native", "native"))
    )
    with pytest.raises(kc.StoreError, match="f is in both"):
        exported(cache, folder)
    with pytest.raises(kc.StoreError, match="which CPU features"):
        exported(cache, folder, name="native")

    ids = set()
    for name in ("one", "two"):
        ((variant, functions),) = exported(cache, folder, name=name)[0].items()
        ids.add(json.loads((folder / "build" / variant / "metadata.json").read_text())["id"])
    assert (functions, len(ids), theirs.exists()) == (["f"], 2, True)
    (library,) = folder.glob("build/*/*.so")
    library.write_bytes(library.read_bytes()[:999])
    with pytest.raises(kc.LoadError, match="does not match its digest"):
        kc.load_prebuilt(folder)
    write(folder / "build" / variant / "__init__.py", "# Written by hand.")
    with pytest.raises(kc.StoreError, match="not written by kernelcache"):
        exported(cache, folder, key=one.key)


def test_only_ptx_puts_a_minor_release_in_the_name(cache, tmp_path):
    cache.build(kc.KernelSpec("int f() { return 1; }", functions=["f"]))
    (chosen,) = choosing.matching(cache, [Selection()])
    for target, expected in [("sm_80,compute_80", "cu135"), ("sm_80,sm_90a", "cu130")]:
        record = replace(chosen.record, target=f"cuda:{target}", toolchain={"nvcc": "nvcc 13.5.1"})
        export_folder([chosen._replace(record=record)], tmp_path / "ops", "MIT")
        assert [name.split("-")[2] for name in os.listdir(tmp_path / "ops/build")] == [expected]


@pytest.mark.skipif(sys.platform != "linux", reason="it needs glibc")
def test_an_export_that_is_too_new_for_the_hub_says_so(cache, tmp_path, caplog):
    for name, body in [("old", "getpid()"), ("new", "gettid()")]:  # gettid came in glibc 2.30.
        source = f"#include <unistd.h>\nint f() {{ return {body}; }}"
        cache.build(kc.KernelSpec(source, functions=["f"], name=name))
        exported(cache, tmp_path / name, name=name)
        assert ("has GLIBC_2.30," in caplog.text) == (name == "new")


@pytest.mark.slow
def test_the_kernels_package_and_load_prebuilt_run_an_export(cache, root, tmp_path):
    need_package("kernels", "torch")
    cache.build(kc.KernelSpec(AXPY, functions=["axpy"]))
    cache.build(kc.KernelSpec("template <int N> int n() { return N; }", functions=["n<7>"]))
    cache.build(kc.KernelSpec("int f() { return 1; }", functions=["f"], backend="ctypes"))
    report = cli_json("export", "--format", "hf", folder := tmp_path / "My_Ops")
    assert list(report["variants"].values()) == [["axpy", "n<7>"]] and len(report["skipped"]) == 1
    shutil.rmtree(root)
    code = """
        import kernels, torch
        for load in (kernels.get_local_kernel, kc.load_prebuilt):
            module, y = load(Path(sys.argv[1])), torch.ones(2)
            module.axpy(2.0, torch.ones(2), y, 2)
            print(y.tolist(), getattr(module, "n<7>")(), hasattr(module, "absent"))
    """
    done = run_python(code, folder, HF_HUB_OFFLINE=1, HF_HOME=tmp_path / "hf")
    assert done.stdout == "[3.0, 3.0] 7 False\n" * 2


@pytest.mark.slow
def test_a_cuda_export_states_its_toolkit_and_architectures(cache, tmp_path):
    need_program("nvcc")
    source = "__global__ void k() {}\nvoid launch() { k<<<1, 1>>>(); }"
    cache.build(kc.KernelSpec(source, functions=["launch"], target="cuda:sm_90a,compute_80"))
    (variant,) = exported(cache, tmp_path / "ops")[0]
    assert folder_names.parse(variant).backend == "cuda" and folder_names.parse(
        variant
    ).runtime >= (12, 0)
    metadata = json.loads((tmp_path / "ops/build" / variant / "metadata.json").read_text())
    assert metadata["backend"] == {"type": "cuda", "archs": ["8.0+PTX", "9.0a"]}
