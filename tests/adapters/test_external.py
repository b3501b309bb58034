"""Third-party adapters, and the two examples."""

import pytest

import kernelcache as kc
from kernelcache.adapters.spec_paths import moved, split_flags
from tests.support import (
    REPOSITORY,
    BytesAdapter,
    bytes_spec,
    need_package,
    run_python,
    value_spec,
    write,
)


class Evaluator:
    name = "evaluator"
    targets = ("cpu", "abacus")

    def identity(self, spec):
        return {}

    def compile(self, spec):
        return {"value": int(spec.source)}


def run_example(name):
    code = "import runpy; runpy.run_path(sys.argv[1], run_name='__main__')"
    return run_python(code, REPOSITORY / "examples" / name).stdout


def test_the_expression_example_is_stored():
    assert [run_example("expression_jit.py") for _ in range(2)] == ["11.0 built\n", "11.0 disk\n"]


def test_the_llvm_example_stays_in_memory(root):
    need_package("llvmlite")
    assert run_example("llvm_jit.py") == "9.0 True\n" and not root.exists()


def test_an_in_process_adapter_touches_no_disk_and_others_still_do(root, caplog):
    cache = kc.KernelCache(root, adapters=[Evaluator()], on_miss="error")
    spec = kc.KernelSpec("7", target="abacus")
    module = cache.load(spec)
    assert module.value == 7 and module.cache_info.library_path is None
    assert cache.load(spec) is module and cache.stats.memory_hits == 1
    with pytest.raises(kc.StoreError, match=r"nothing to store.*memory only"):
        cache.build(spec)
    assert not root.exists() and not caplog.records
    assert cache.build(value_spec(1)).backend == "ctypes" and len(cache.entries()) == 1


def test_an_adapters_flags_travel_as_written():
    spec = kc.KernelSpec("7", target="abacus", flags=["-Inear", "-o", "x"])
    assert moved(spec, split_flags(spec, "/"), str) == spec


def test_auto_comes_from_the_table(root):
    cache = kc.KernelCache(root, adapters=[Evaluator(), BytesAdapter()])
    assert cache.build(value_spec(1, backend="auto")).backend == "tvm_ffi"


def test_extras_metadata_dependencies_and_identity(root, tmp_path):
    table = write(tmp_path / "table.txt", "one")

    class Adapter(BytesAdapter):
        def build(self, spec, workdir):
            main, extra = write(workdir / "a.bin", table.read_text()), write(workdir / "b.txt", "b")
            return kc.Library(main, extras={"b": extra}, dependencies=[table], metadata={"n": 1})

        def load(self, library):
            assert library.path.is_relative_to(root) and library.extras["b"].suffix == ".txt"
            return {
                "all": (library.path.read_text(), library.extras["b"].read_text(), library.metadata)
            }

    def load(version="1"):
        module = kc.KernelCache(root, adapters=[Adapter(version=version)]).load(bytes_spec("k"))
        return module.cache_info.origin, *module.all

    assert [load(), load()] == [("built", "one", "b", {"n": 1}), ("disk", "one", "b", {"n": 1})]
    write(table, "two")
    assert [load()[:2], load("2")[:2]] == [("built", "two"), ("built", "two")]


def test_entry_points(tmp_path):
    evaluator = "tests.adapters.test_external:Evaluator"
    points = f"[kernelcache.adapters]\nevaluator = {evaluator}\nbad = nowhere:X\n"
    write(tmp_path / "plugin-1.dist-info/METADATA", "Name: plugin\nVersion: 1\n")
    write(tmp_path / "plugin-1.dist-info/entry_points.txt", points)
    code = """
        sys.path.append(sys.argv[1])
        print(kc.load("7", backend="evaluator").value)
        try:
            kc.load("7", backend="bad")
        except kc.ToolchainError as error:
            print(error)
    """
    first, second = run_python(code, tmp_path, cwd=REPOSITORY).stdout.splitlines()
    assert first == "7" and "failed to load" in second and "nowhere" in second


@pytest.mark.parametrize(
    ("adapter", "message"), [(object(), "lacks name"), (Evaluator, "instance")]
)
def test_what_is_no_adapter_is_refused(adapter, message):
    with pytest.raises(kc.SpecError, match=message):
        kc.KernelCache(adapters=[adapter])


def test_an_adapter_hits_with_no_compiler(root):
    class Toolless(BytesAdapter):
        def identity(self, spec):
            raise kc.ToolchainError("install the toy compiler")

    kc.KernelCache(root, adapters=[BytesAdapter()]).build(bytes_spec("k"))
    cache = kc.KernelCache(root, adapters=[Toolless()])
    assert cache.load(bytes_spec("k")).cache_info.origin == "disk"
    with pytest.raises(kc.ToolchainError, match="install the toy compiler"):
        cache.load(bytes_spec("other"))
