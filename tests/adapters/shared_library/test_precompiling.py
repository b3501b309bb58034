"""A build with a precompiled header means what one without it means."""

import random
import re
from typing import NamedTuple

import pytest

import kernelcache as kc
from kernelcache.adapters.shared_library import instantiation, preprocessed
from tests.support import CountingCompiler, need_program, run_python, value_spec, write


class Piece(NamedTuple):
    """State that a header sets, and an expression that shows it. `@` becomes a number."""

    header: str
    value: str
    body: str = ""
    defines: tuple = ()
    flags: tuple = ()
    between: str = ""
    """Goes after the header's include."""


def defined(name):
    return f"#ifdef {name}\nint v@ = 1;\n#else\nint v@ = 0;\n#endif"


PADDED = "struct S@ { char a; int b; };"
FUSED = "double h@(double a) { return (a + 1e30) - 1e30; } volatile double one@ = 1;"
MISLEADING = "int m@(int x) {\n  if (x)\n    ++x;\n    ++x;\n  return x;\n}"
SSE4 = '#ifdef __x86_64__\n#pragma GCC target("sse4.2")\n#endif'
SCOPED = "#pragma GCC push_options\n{}\n{}\n#pragma GCC pop_options".format
CLAMP = "#if B@ > 64\n#undef B@\n#define B@ 64\n#endif"
PASTE = "#define CAT@(a, b) a##b\nconstexpr int c@ = CAT@(TI, LE@);"
HARMLESS = [
    Piece(CLAMP, "B@", defines=("B@",)),
    Piece(CLAMP, "B@", flags=("-DB@=128",)),
    Piece("#undef F@", "v@", defined("F@"), defines=("F@",)),
    Piece("#undef F@", "v@", defined("F@"), flags=("-D", "F@")),
    Piece("#undef __GNUC_PATCHLEVEL__", "v@", defined("__GNUC_PATCHLEVEL__")),
    Piece("", "T@", defines=("T@",)),
    Piece(PASTE, "c@", defines=("TILE@",)),
    Piece(
        '#define P@ 1\n#pragma push_macro("P@")\n#undef P@\n#define P@ 2',
        "a@ * 10 + P@",
        'int a@ = P@;\n#pragma pop_macro("P@")',
    ),
    Piece("int c@ = __COUNTER__ + __COUNTER__;", "c@ * 100 + __COUNTER__"),
    Piece("int l@ = __INCLUDE_LEVEL__ * 100 + __LINE__;", "l@ + __INCLUDE_LEVEL__ + __LINE__"),
    Piece("auto b@ = __BASE_FILE__ __FILE__;", "sum(b@) + sum(__BASE_FILE__ __FILE__)"),
    Piece("#pragma once\nint o@ = 3;", "o@", "#include <h@.h>"),
    Piece(
        "#ifdef G@\n#define AGAIN@\n#endif\n#define G@",
        "v@",
        "#include <h@.h>\n" + defined("AGAIN@"),
    ),
    Piece("", "v@", defined("CR@"), between="// note\r#define CR@\n"),
    Piece("", "v@", defined("GONE@"), between="// note \\\n#define GONE@\n"),
    Piece("", "v@", defined("MID@"), between="/* a\n b */\n\n#define MID@\n"),
    Piece("", "__LINE__", between="#line 2\n"),
    Piece("#undef FORCED", "v@", defined("FORCED"), flags=("-include", "forced.h")),
    Piece("int self@ = 2;\n#define self@ (self@ + 1)", "self@"),
    Piece("#undef linux", "linux", "static int linux = @;", flags=("-std=gnu++17",)),
    Piece("#pragma GCC poison never@", "@"),
    Piece(
        "#pragma pack(push, 1)\nstruct Q@ { char a; int b; };\n#pragma pack(pop)",
        "sizeof(Q@) * 10 + sizeof(S@)",
        PADDED,
    ),
    Piece("#define N@ 2", "sizeof(S@)", f"#pragma pack(N@)\n{PADDED}\n#pragma pack()"),
    Piece("#pragma GCC visibility push(hidden)\nint in@ = 1;\n#pragma GCC visibility pop", "in@"),
    Piece('#pragma GCC diagnostic ignored "-Wunused"', "@", flags=("-Wall", "-g")),
    Piece(
        "template <class T> int t@(T x) { return pick@(x); }\n"
        "struct A@ {}; int pick@(...) { return 1; } int early@() { return t@(A@{}); }",
        "early@()",
        "int pick@(A@) { return 2; }",
    ),
    Piece(
        "int at@(int l = __builtin_LINE(), const char* f = __builtin_FILE()) { return l + *f; }\n"
        "#define ID@(x) x",
        'ID@(\nat@()\n) * 1000 + sum(R"(a\\\n??/\n# 9 "b")") + at@()',
    ),
    Piece("static int n@; static int first@ = ++n@;", "first@ * 10 + next@", "int next@ = ++n@;"),
    Piece('auto u@ = "é";', 'sum(u@) + sum("ü")', flags=("-O1",)),
    Piece(SCOPED(SSE4, "int s@() { return 1; }"), "s@() + v@", defined("__SSE4_2__")),
    Piece("", "v@", SCOPED(SSE4, defined("__SSE4_2__"))),
    Piece("", "v@", SCOPED('#pragma GCC optimize("fast-math")', defined("__FAST_MATH__"))),
    Piece("", "v@", SCOPED('#pragma GCC optimize("Os")', defined("__OPTIMIZE_SIZE__"))),
    Piece('__attribute__((optimize("fast-math"))) int q@() { return 0; }', "h@(one@)", FUSED),
    Piece("", "__has_builtin(__builtin_ia32_pause) + 2 * __has_builtin(__builtin_expect)"),
    Piece(
        "#define NEW@ named@",
        "old@()",
        '#pragma redefine_extname old@ NEW@\nextern "C" int old@();\nint old@() { return @; }',
    ),
]
LASTING = [
    Piece("#pragma pack(2)", "sizeof(S@)", PADDED),
    Piece('_Pragma("pack(push, 1)")', "sizeof(S@)", PADDED),
    Piece('#pragma pack(push, 1)\nauto r@ = R"(\n#pragma pack(pop)\n)";', "sizeof(S@)", PADDED),
    Piece('#pragma GCC optimize("fast-math")', "h@(one@)", FUSED),
    Piece("#pragma GCC visibility push(hidden)", "@"),
    Piece("#pragma weak absent@", "!absent@", 'extern "C" int absent@();'),
    Piece('#pragma GCC diagnostic error "-Wmisleading-indentation"', "m@(1)", MISLEADING),
    Piece("", "m@(1)", MISLEADING, flags=("-Wall", "-Werror")),
    Piece("#pragma GCC poison banned@", "banned@", "int banned@;"),
    Piece("namespace open@ {", "open@::x", "int x = 4; }"),
    Piece('auto u@ = "é";', 'sum(u@) + sum("ü")', flags=("-finput-charset=latin1",)),
    Piece(
        "#include <source_location>",
        "0   +   std::source_location::current().column()",
        flags=("-std=c++20",),
    ),
    Piece(
        "#define ID@(x) x",
        "sizeof(R@) * 10 + sizeof(S@)",
        f'ID@(struct R@ {{ char a; int b; }}; _Pragma("pack(1)") {PADDED})',
    ),
    Piece('#pragma GCC target("sse4.2")', "v@", defined("__SSE4_2__")),
    Piece(
        "#define ID@(x) x",
        "sizeof(R@)",
        'ID@(struct R@ { char a; int b; };\n\n_Pragma("pack(1)")\n\n)',
    ),
]
SUM = "static int sum(const char* s) { int n = 0; while (*s) n = n * 3 % 9973 + *s++; return n; }"


pytestmark = pytest.mark.usefixtures("precompiling_at_once")


def program(pieces, folder):
    """A spec whose `f(i)` is the value of the i-th piece."""
    includes, bodies, values, defines, flags = "", "", "", {}, []
    write(folder / "forced.h", "#define FORCED")
    for index, piece in enumerate(pieces):

        def numbered(text, index=index):
            return text.replace("@", str(index))

        write(folder / f"h{index}.h", numbered(piece.header) + "\n")
        includes += numbered(f"#include <h@.h>\n{piece.between}")
        bodies += numbered(piece.body) + "\n"
        values += numbered(f"if (i == @) return {piece.value};\n")
        defines |= {numbered(name): 128 for name in piece.defines}
        flags += map(numbered, piece.flags)
    source = f'{includes}{bodies}{SUM}\nextern "C" int f(int i) {{\n{values}return 0; }}\n'
    return kc.KernelSpec(
        source,
        functions=["f"],
        backend="ctypes",
        include_dirs=[folder],
        defines=defines,
        flags=flags,
    )


def outcome(cache, spec, count):
    try:
        module = cache.load(spec)
    except kc.CompileError as error:
        return re.findall(r"error: .*", str(error))
    return [module.f(index) for index in range(count)]


def compare(pieces, folder, compiler, chance):
    """Build after an earlier kernel, and without precompiling. Was a precompiled header used?"""
    spec = program(pieces, folder / "include")
    changed = {name: chance.choice([32, 128, 128, 128]) for name in spec.defines}
    cache = kc.KernelCache(folder / "with")
    outcome(cache, spec.replace(salt="earlier", defines=changed), 0)
    ours = outcome(cache, spec, len(pieces))
    used = "c++-cpp-output" in [run for run in compiler.runs if " -c " in run][-1]
    plain = kc.KernelCache(folder / "without", precompile_headers=False)
    assert ours == outcome(plain, spec, len(pieces)), spec.source
    assert pieces[0] in LASTING or isinstance(ours[0], int), ours
    return used


def counting(tmp_path, monkeypatch, name="g++"):
    compiler = CountingCompiler(tmp_path / "bin", need_program(name))
    monkeypatch.setenv("CXX", str(compiler.path))
    return compiler


@pytest.mark.parametrize(
    ("name", "rounds", "least"),
    [
        ("g++", 1, 3),
        pytest.param("g++", 4, 12, marks=pytest.mark.slow),
        pytest.param("clang++", 1, 0, marks=pytest.mark.slow),
    ],
)
@pytest.mark.gnu
def test_generated_programs_mean_the_same(tmp_path, monkeypatch, name, rounds, least):
    compiler, chance, used = counting(tmp_path, monkeypatch, name), random.Random(11), 0
    for turn in range(rounds):  # Each round has every piece once, in new company.
        pieces = chance.sample(HARMLESS, len(HARMLESS))
        for start in range(0, len(pieces), 6):
            folder = tmp_path / f"{turn}-{start}"
            used += compare(pieces[start : start + 6], folder, compiler, chance)
    assert used >= least if least else used == 0


@pytest.mark.parametrize("piece", LASTING, ids=range(len(LASTING)))
@pytest.mark.gnu
def test_what_a_precompiled_header_would_lose_is_built_plainly(tmp_path, monkeypatch, piece):
    assert not compare([piece], tmp_path, counting(tmp_path, monkeypatch), random.Random(0))


@pytest.mark.gnu
def test_a_sweep_over_defines_and_sources_shares_one_header(tmp_path, monkeypatch):
    compiler, cache = counting(tmp_path, monkeypatch), kc.KernelCache()
    write(tmp_path / "lib.h", "#if TILE > 64\n#undef TILE\n#define TILE 64\n#endif\nint base = 1;")
    for tile in (16, 32, 64, 128):
        text = "\n" * tile + "#include <lib.h>\nint f() { return base + TILE + EXTRA; }"
        source = write(tmp_path / f"k{tile}é.cpp", text)
        fields = {"defines": {"TILE": tile}, "flags": [f"-DEXTRA={tile}000"]}
        spec = kc.KernelSpec(source, functions=["f"], backend="ctypes", include_dirs=[tmp_path])
        assert cache.load(spec.replace(**fields)).f() == 1 + min(tile, 64) + tile * 1000
    assert sum("c++-header" in run for run in compiler.runs) == 1
    assert sum("c++-cpp-output" in run for run in compiler.runs) == 3


@pytest.mark.gnu
def test_an_edit_to_a_precompiled_macro_is_seen(tmp_path, monkeypatch):
    compiler = counting(tmp_path, monkeypatch)
    spec = value_spec("V", "#include <lib.h>", include_dirs=[tmp_path])
    for value in (1, 2):
        write(tmp_path / "lib.h", f"#define V {value}\nint unchanged;")
        assert [kc.KernelCache().load(spec.replace(salt=s)).f() for s in "ab"] == [value] * 2
    assert sum("c++-cpp-output" in run for run in compiler.runs) == 3


# Each installed header uses a template for which the source then adds something.
LATE = {
    "nothing": (
        "template <class T> int t(T) { return 7; } inline int early() { return t(1); }",
        "namespace mine { template <class U> struct Own : U {}; }",
    ),
    "overload": (
        "namespace lib { struct A {}; inline int pick(...) { return 1; } }\n"
        "template <class T> int t(T x) { return pick(x); }\n"
        "inline int early() { return t(lib::A{}); }",
        "namespace lib { int pick(A) { return 7; } }",
    ),
    "operator": (
        "enum E { e = 2 }; template <class T> int t(T x) { return -x; }\n"
        "inline int early() { return t(e); }",
        "int operator-(E) { return 7; }",
    ),
    "class": (
        "struct Impl; inline int gone; template <class T> int t(T* x) { delete x; return gone; }\n"
        "Impl* make(); inline int early() { return t(make()); }",
        "struct Impl { ~Impl() { gone = 7; } }; Impl* make() { return new Impl; }",
    ),
    "specialization": (
        "template <class T> int n() { return 1; }\n"
        "template <class T> int t(T) { return n<T>(); } inline int early() { return t(1); }",
        "template <> int n<int>() { return 7; }",
    ),
}  # fmt: skip


@pytest.mark.parametrize("late", LATE)
@pytest.mark.gnu
def test_templates_are_instantiated_early_only_where_that_is_harmless(tmp_path, monkeypatch, late):
    header, source = LATE[late]
    write(tmp_path / "installed/lib.h", header)
    command = f'#!/bin/sh\nexec {need_program("g++")} -isystem {tmp_path}/installed "$@"'
    compiler = CountingCompiler(tmp_path / "bin", write(tmp_path / "g++", command, 0o755))
    monkeypatch.setenv("CXX", str(compiler.path))
    spec = value_spec("early()", f"#include <lib.h>\n{source}", flags=["-O0"])
    cache = kc.KernelCache()
    assert [cache.load(spec.replace(salt=salt)).f() for salt in "abcd"] == [7] * 4
    last = [run for run in compiler.runs if " -c " in run][-1]
    assert "c++-cpp-output" in last
    assert sum("c++-header" in run for run in compiler.runs) == 1 + (late == "specialization")
    assert any("-fplugin" in run for run in compiler.runs) == (
        late in ("nothing", "specialization")
    )


@pytest.mark.gnu
def test_a_gcc_that_cannot_load_the_plugin_still_precompiles(tmp_path, monkeypatch):
    monkeypatch.setattr(instantiation, "PLUGIN", "int no_plugin;")
    compiler, cache = counting(tmp_path, monkeypatch), kc.KernelCache()
    assert [cache.load(value_spec(n, "#include <cstdio>")).f() for n in range(4)] == [0, 1, 2, 3]
    assert "c++-cpp-output" in [run for run in compiler.runs if " -c " in run][-1]


@pytest.mark.parametrize("way", ["default", "argument", "variable"])
@pytest.mark.gnu
def test_the_setting_turns_precompiling_off(tmp_path, monkeypatch, way):
    compiler = counting(tmp_path, monkeypatch)
    if way == "variable":
        monkeypatch.setenv("KERNELCACHE_PRECOMPILE_HEADERS", "0")
    cache = kc.KernelCache(**({"precompile_headers": False} if way == "argument" else {}))
    assert [cache.load(value_spec(n, "#include <cstdio>")).f() for n in range(3)] == [0, 1, 2]
    assert any("-fpreprocessed" in run for run in compiler.runs) == (way == "default")


@pytest.mark.parametrize(
    ("pragmas", "lasts"),
    [
        ("GCC push_options; GCC target(\"avx2\"); GCC pop_options", False),
        ("GCC push_options; GCC pop_options; GCC target(\"avx2\")", True),
        ("GCC push_options; GCC optimize(\"O0\"); GCC pop_options", True),
        ("pack(push); pack(2); pack(pop); omp parallel for; GCC unroll 4", False),
        ("pack(pop); pack(push, 1)", True),
        ("pack(push, 3); pack(2); pack(pop)", True),  # gcc ignores that push.
        ("pack(push, 1); GCC visibility pop", True),
        ("omp declare target", True),
        ("STDC FLOAT_CONST_DECIMAL64 ON", True),
    ],
)  # fmt: skip
def test_which_pragmas_last(pragmas, lasts):
    opening = "".join(f"\n#pragma {line}" for line in pragmas.split("; "))
    assert bool(preprocessed.lasting_directive(opening)) == lasts


@pytest.mark.slow
def test_scans_of_ten_mebibytes_stay_small():
    run_python(
        r"""
        import resource
        from types import SimpleNamespace
        from kernelcache.adapters.shared_library import instantiation, preprocessed, translation

        resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
        if sys.platform == "linux":
            resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
        runs = [("/*", "x"), ("", "/* "), ("//", "/"), ("", "\n"), ("#", " "), ("#include <", "<"),
                ("", 'R"('), ('R"a(', ")"), ("__builtin_source_location.", " "),
                ("\n#pragma pack(", "1"), ('\n# 1 "a" 2', "\n"), ("\n# ", "1"),
                ("", "namespace "), ("", "struct "), ("operator", " "),
                ('\n# 1 "a"\n#pragma x\n# 9 "', "a"), ("", '\n# 1 "a"\n#pragma x\n# 9 "a"')]
        for start, unit in runs:
            text = start + unit * (10 * 2**20 // len(unit))
            source = translation.Translation(SimpleNamespace(text=text, folder=None), 0, None)
            assert source.opening.includes == []
            assert not preprocessed.needs_the_source(text)
            preprocessed.cut(text, '"a"', 1)
            preprocessed.lasting_directive(text)
            instantiation.is_harmless(preprocessed.Cut("", text), [], ("/usr/",))
        """
    )
