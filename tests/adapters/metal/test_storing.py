"""The stored metallib: its key, its toolchain and its checks."""

import dataclasses
import os
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import kernelcache as kc
from tests.support import REPOSITORY, cli_json, finish, run_python, start_python, write
from tests.support.metal.kernels import FILL, TWO, constant


def build(source=FILL, backend="metallib", **fields):
    return kc.KernelCache().build(kc.KernelSpec(source, target="metal", backend=backend, **fields))


@pytest.mark.metal
def test_both_backends_share_one_metallib(xcode):
    one, other = build(TWO), build(TWO, "tvm_ffi", functions=["wide"])
    assert one.library_path == other.library_path
    assert one.library_path.suffix == ".metallib"
    assert one.library_path.read_bytes()[:4] == b"MTLB"
    assert (one.backend, other.backend, len(xcode.compiles)) == ("metallib", "tvm_ffi", 2)


def test_a_new_process_hits_without_starting_a_tool_or_importing_torch(doubles, xcode):
    build(FILL, "tvm_ffi")
    runs = xcode.runs
    program = """
        from kernelcache.metal import Buffer
        from tests.support.metal import gpu, pyobjc
        sys.modules |= pyobjc.modules(gpu.Gpu(), pyobjc.Device())
        module = kc.load(sys.argv[1], target="metal", backend="tvm_ffi")
        out = Buffer(memoryview(bytes(8)).cast("f"))
        module.fill(out, 3, grid=1, block=2)
        print(module.cache_info.origin, out.numpy().tolist(), {"torch", "tvm_ffi"} & {*sys.modules})
    """
    assert run_python(program, FILL, cwd=REPOSITORY).stdout == "disk [3.0, 3.0] set()\n"
    assert xcode.runs == runs


@pytest.mark.metal
def test_processes_and_threads_compile_each_part_once(xcode):
    program = """
        spec = kc.KernelSpec(sys.argv[1], target="metal", backend=sys.argv[2])
        print(kc.KernelCache().build(spec).library_path)
    """
    backends = ["metallib", "tvm_ffi"] * 2
    processes = [start_python(program, TWO, backend) for backend in backends]
    with ThreadPoolExecutor() as pool:
        paths = {str(entry.library_path) for entry in pool.map(build, [TWO] * 4, backends)}
    assert {finish(process).stdout.strip() for process in processes} == paths
    assert (len(paths), len(xcode.compiles)) == (1, 2)


@pytest.mark.metal
@pytest.mark.parametrize("warmed_by", ["tvm_ffi", "metallib"])
def test_a_moved_store_hits_with_no_toolchain(direct, root, tmp_path, monkeypatch, warmed_by):
    source, folders = constant('#include "value.h"'), [tmp_path / "include"]
    write(folders[0] / "value.h", "#define VALUE 1\n")
    build(source, warmed_by, include_dirs=folders)
    shutil.move(root, tmp_path / "moved")
    monkeypatch.setenv("PATH", str(tmp_path / "empty"))
    for on_miss in ("build", "error"):
        direct.restart(root=tmp_path / "moved", on_miss=on_miss)
        assert direct.get(source, include_dirs=folders) == 1
    write(folders[0] / "value.h", "#define VALUE 2\n")
    direct.restart(root=tmp_path / "moved")
    with pytest.raises(kc.ToolchainError, match=r"(?s)xcrun.*value\.h changed"):
        direct.load(source, include_dirs=folders)


@pytest.mark.parametrize(
    ("flags", "fast_math", "expected"),
    [
        ([], None, "-std=metal3.1 -mmacosx-version-min=14.0 -fno-fast-math"),
        ([], "0", "-std=metal3.1 -mmacosx-version-min=14.0 -fno-fast-math"),
        ([], "1", "-std=metal3.1 -mmacosx-version-min=14.0"),
        (["-ffast-math"], None, "-std=metal3.1 -mmacosx-version-min=14.0 -ffast-math"),
        (
            ["-fmetal-math-mode=safe"],
            None,
            "-std=metal3.1 -mmacosx-version-min=14.0 -fmetal-math-fp32-functions=precise "
            "-fmetal-math-mode=safe",
        ),
        (["-std=metal3.2"], None, "-mmacosx-version-min=15.0 -fno-fast-math -std=metal3.2"),
        (["-mmacosx-version-min=13.0"], "1", "-std=metal3.0 -mmacosx-version-min=13.0"),
    ],
)
def test_math_language_and_minimum_os(doubles, xcode, monkeypatch, flags, fast_math, expected):
    default = build()
    if fast_math is not None:
        monkeypatch.setenv("PYTORCH_MPS_FAST_MATH", fast_math)
    entry = build(flags=flags)
    assert f" metal {expected} -MMD " in xcode.compiles[-1]
    assert (entry.key == default.key) == (not flags and fast_math != "1")


@pytest.mark.parametrize(
    ("change", "rebuilds"), [({"metal": "32024.1"}, 1), ({"sdk": "26.1"}, 1), ({"darwin": 26}, 0)]
)
def test_an_update_rebuilds_if_it_changes_the_compiler(doubles, xcode, change, rebuilds):
    build()
    xcode.install(**change)
    build()
    assert len(xcode.compiles) == 1 + rebuilds


def test_a_build_by_an_updated_xcode_is_not_stored_as_the_old_ones(doubles, xcode):
    cache, spec = kc.KernelCache(), kc.KernelSpec(FILL, target="metal", backend="metallib")
    cache.build(spec)
    xcode.install(metal="32024.1")
    with pytest.raises(kc.StoreError, match="Xcode changed"):
        cache.build(spec.replace(defines={"N": 1}))
    assert len(cache.entries()) == 1


def test_an_entry_of_the_first_recipe_runs_with_no_compiler(doubles, direct, monkeypatch):
    def first_format(signature):
        data = dataclasses.asdict(signature)
        for parameter in data["parameters"]:
            del parameter["optional"]
        del data["has_constants"]
        return data

    source = constant("", 3)
    with monkeypatch.context() as old:
        old.setattr("kernelcache.adapters.metal.backends._BUILD_VERSION", {})
        old.setattr("kernelcache.adapters.metal.signatures.Signature.to_json", first_format)
        build(source, "tvm_ffi")
    assert "recipe" in str(kc.KernelCache().explain(direct.spec(source)))
    monkeypatch.setenv("PATH", os.devnull)
    direct.restart()
    assert direct.get(source) == 3


@pytest.mark.metal
def test_a_changed_wrapper_rebuilds(xcode):
    build()
    write(xcode.path, xcode.path.read_text() + "# changed\n")
    build()
    assert len(xcode.compiles) == 2


@pytest.mark.parametrize("absent", ["xcrun", "component", "component, since it was identified"])
def test_a_missing_toolchain_gives_the_command(doubles, xcode, monkeypatch, absent):
    if absent == "xcrun":
        monkeypatch.setenv("PATH", os.devnull)
    cache, spec = kc.KernelCache(), kc.KernelSpec(FILL, target="metal", backend="metallib")
    if "since" in absent:
        cache.explain(spec)
    xcode.install(metal=None)
    with pytest.raises(kc.ToolchainError, match="`xcodebuild -downloadComponent MetalToolchain`"):
        cache.build(spec)


def test_installing_the_toolchain_is_noticed(doubles, xcode):
    xcode.install(metal=None)
    with pytest.raises(kc.ToolchainError):
        build()
    xcode.install(metal="32023.864")
    assert build().size > 0


def test_a_truncated_product_is_never_stored(doubles, xcode, root):
    xcode.install(lost_bytes=5)
    with pytest.raises(kc.CompileError, match=r"header gives a size of \d+ bytes"):
        build()
    assert not list(root.rglob("*.metallib"))


@pytest.mark.metal
@pytest.mark.parametrize("damage", [lambda data: data[:50], lambda data: b"XXXX" + data[4:]])
def test_a_damaged_metallib_is_rebuilt_before_loading(direct, xcode, root, damage):
    build(TWO, "tvm_ffi")
    path = max(root.rglob("*.metallib"))
    data = path.read_bytes()
    path.unlink()
    path.write_bytes(damage(data))
    module = direct.load(TWO, functions=["narrow", "wide"])
    assert (len(module.unwrap()), len(xcode.compiles)) == (2, 3)


@pytest.mark.metal
def test_a_store_that_cannot_be_written_still_gives_the_kernel(direct, tmp_path, caplog):
    direct.restart(root=write(tmp_path / "file", "") / "cache")
    assert direct.get(constant("", 1)) == 1
    assert len(caplog.records) == 1


def test_a_header_that_changes_during_the_compile_is_not_stored(doubles, xcode, tmp_path):
    header = write(tmp_path / "include/value.h", "#define VALUE 1\n")
    edit = f'case "$3" in metallib) echo "#define VALUE 2" > {shlex.quote(str(header))};; esac'
    write(xcode.path, xcode.path.read_text().replace("\nexec ", f"\n{edit}\nexec "))
    with pytest.raises(kc.StoreError, match=r"value\.h changed during the build"):
        build(constant('#include "value.h"'), include_dirs=[header.parent])


def test_a_source_that_reads_the_clock_is_not_stored(doubles, xcode):
    with pytest.raises(kc.StoreError, match="__TIME__"):
        build(constant("", "sizeof(__TIME__)"))


def test_inspect_and_doctor(doubles, xcode):
    assert "-fno-fast-math" in str(cli_json("inspect", build().key)["commands"])
    rows = {
        row["backend"]: row for row in cli_json("doctor")["backends"] if row["target"] == "metal"
    }
    assert not any(row["available"] for row in rows.values())
    assert "pip install pyobjc-framework-Metal" in rows["tvm_ffi"]["detail"]
    assert "Mac" in rows["torch"]["detail"]


def test_describe_names_the_compiler(doubles, direct):
    described = direct.cache.planner.backend("metal", "tvm_ffi").describe()
    assert described == "Apple metal version 32023.864 (metalfe-32023.864), SDK 26.0; PyObjC"
