"""The stored parts of a build: objects and precompiled headers."""

import pytest

import kernelcache as kc
from kernelcache.adapters.steps import Step
from kernelcache.base import host
from kernelcache.cache.action import Label, Outputs
from tests.support import CountingCompiler, cli_json, need_program, value_spec, write

HEAVY = "#include <map>\n#include <regex>\n#include <lib.h>\n"


def test_an_edit_to_one_source_of_twenty_compiles_one(cxx, cache, tmp_path):
    parts = [write(tmp_path / f"p{n}.c", f"int p{n}(void) {{ return {n}; }}") for n in range(18)]
    write(tmp_path / "last.h", "#define LAST 100")
    parts.append(write(tmp_path / "last.c", '#include "last.h"\nint p18(void) { return LAST; }'))
    declared = "".join(f'extern "C" int p{n}();' for n in range(19))
    main = declared + f"int total() {{ return {'+'.join(f'p{n}()' for n in range(19))}; }}"
    spec = kc.KernelSpec([*parts, main], functions=["total", "p3"])
    assert (cache.load(spec).total(), cache.load(spec).p3()) == (253, 3)
    assert cxx.compiles == 21  # One is of the binding's runtime.
    write(parts[5], "int p5(void) { return 1005; }")
    assert (cache.load(spec).total(), cxx.compiles) == (1253, 22)
    write(tmp_path / "last.h", "#define LAST 200")
    assert (cache.load(spec).total(), cxx.compiles) == (1353, 23)
    assert len(cache.entries()) == cache.stats.builds == 3


def test_sources_compile_at_the_same_time(tmp_path, monkeypatch):
    if host.usable_cores() < 2:
        pytest.skip("a second core is absent")
    both_began = f"[ $(ls {tmp_path}/m.* | wc -l) -ge 2 ]"
    meet = f"touch {tmp_path}/m.$$; until {both_began}; do sleep 0.01; done"
    monkeypatch.setenv("CXX", str(CountingCompiler(tmp_path, before=meet).path))
    sources = ["int f() { return 1; }", "int g() { return 2; }"]
    spec = kc.KernelSpec(sources, functions=["f", "g"], backend="ctypes")
    module = kc.KernelCache(compile_timeout=60).load(spec)
    assert (module.f(), module.g()) == (1, 2)


def used_a_precompiled_header(module):
    commands = cli_json("inspect", module.cache_info.key)["commands"]
    return any("-fpreprocessed" in command for command in commands)


def headers(cache):
    return [entry for entry in cache.entries(internal=True) if entry.name == "precompiled header"]


@pytest.mark.slow
@pytest.mark.gnu
@pytest.mark.usefixtures("precompiling_at_once")
def test_a_second_kernel_precompiles_and_its_inputs_are_tracked(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", need_program("g++"))
    cache, early, late = kc.KernelCache(), tmp_path / "early", tmp_path / "late"
    # With no include guard, so that reading it twice would fail.
    write(late / "lib.h", "struct Once {};\nconstexpr int base = 100 * SCALE;")

    def load(tile, scale=1):
        defines = {"KC_TEST_TILE": tile, "SCALE": scale}
        spec = value_spec(
            "base + KC_TEST_TILE + __LINE__", HEAVY, defines=defines, include_dirs=[early, late]
        )
        module = cache.load(spec)
        return module.f() - 5, used_a_precompiled_header(module), len(headers(cache))

    assert load(1) == (101, False, 0)
    assert [load(2), load(3)] == [(102, True, 1), (103, True, 1)]
    # The header reads SCALE, so each value has an opening of its own.
    assert [load(3, scale=2), load(4, scale=2)] == [(203, False, 1), (204, True, 2)]
    write(early / "lib.h", "constexpr int base = 500 + KC_TEST_TILE;")
    assert load(2)[0] == 504


@pytest.mark.slow
@pytest.mark.gnu
@pytest.mark.usefixtures("precompiling_at_once")
def test_a_header_that_cannot_be_used_falls_back(tmp_path, monkeypatch, caplog):
    refuse = 'case "$*" in *"c++-cpp-output"*) echo no >&2; exit 1 ;; esac'
    compiler = CountingCompiler(tmp_path, need_program("g++"), before=refuse)
    monkeypatch.setenv("CXX", str(compiler.path))
    cache = kc.KernelCache()
    for value in (1, 2, 3):
        assert cache.load(value_spec(value, "#include <regex>")).f() == value
    assert compiler.compiles == 5 and not caplog.records


@pytest.mark.slow
@pytest.mark.parametrize(
    ("header", "body", "used"),
    [
        ("#pragma pack(1)", "struct S { char a; int b; }; int v = sizeof(S);", False),
        ("#if 1'000*KC_TEST>5'000\n#define V 5\n#else\n#define V 0\n#endif", "int v = V;", True),
        ("#if KC_TEST > 5\n#undef KC_TEST\n#define KC_TEST 5\n#endif", "int v = KC_TEST;", True),
    ],
)
@pytest.mark.gnu
@pytest.mark.usefixtures("precompiling_at_once")
def test_precompiling_changes_no_meaning(tmp_path, monkeypatch, caplog, header, body, used):
    monkeypatch.setenv("CXX", need_program("g++"))
    caplog.set_level("DEBUG", "kernelcache")
    write(tmp_path / "lib.h", header)
    spec = value_spec("v", HEAVY + body, include_dirs=[tmp_path], defines={"KC_TEST": 9})
    cache = kc.KernelCache()
    first, second = (cache.load(spec.replace(salt=salt)) for salt in "ab")
    assert (first.f(), second.f(), used_a_precompiled_header(second)) == (5, 5, used)
    assert ("not precompiling headers that have #pragma pack" in caplog.text) != used


def test_steps_beyond_their_share_go_before_older_kernels(cache):
    def store(number):
        def build(folder):
            (folder / "header").write_bytes(bytes([number]) * 1_000_000)
            return Outputs(kc.Library(folder / "header"))

        label = Label(f"header {number}", "cpu", "ctypes", "step")
        step = Step(label=label, parts={"number": str(number)}, build=build)
        cache.planner.context.steps.shared(step, build=True)

    cache.build(value_spec(1, name="kernel"))
    for number in range(4):
        store(number)
    cache.prune(max_size=3_000_000)
    names = {entry.name for entry in cache.entries(internal=True)}
    assert names == {"kernel", "header 2", "header 3"}
