"""Stale inputs, and needless rebuilds."""

import os
import shutil
import subprocess
import time

import pytest

import kernelcache as kc
from kernelcache.base import stamps
from tests.support import CountingCompiler, need_program, run_python, value_spec, write


@pytest.fixture(params=["c++", "clang++"])
def cxx(request, tmp_path, monkeypatch):
    compiler = CountingCompiler(tmp_path / "bin", need_program(request.param))
    monkeypatch.setenv("CXX", str(compiler.path))
    return compiler


def define(folder, value, name="value.h"):
    return write(folder / name, f"#define VALUE {value}\n")


WAYS = {
    "include_dirs": lambda a, b: value_spec(before="#include <value.h>", include_dirs=[a, b]),
    "-I": lambda a, b: value_spec(before='#include "value.h"', flags=[f"-I{a}", "-I", b]),
    "-isystem": lambda a, b: value_spec(
        before="#include <value.h>", flags=["-isystem", a, f"-isystem{b}"]
    ),
    "-iquote": lambda a, b: value_spec(
        before='#include "value.h"', flags=["-iquote", a, "-idirafter", b]
    ),
    "-Wp": lambda a, b: value_spec(before="#include <value.h>", flags=[f"-Wp,-I{a},-I,{b}"]),
    "-include": lambda a, b: value_spec(flags=["-include", "value.h"], include_dirs=[a, b]),
    "-imacros": lambda a, b: value_spec(flags=["-imacros", "value.h"], include_dirs=[a, b]),
    "nested": lambda a, b: value_spec(before="#include <outer.h>", include_dirs=[a, b]),
    "macro": lambda a, b: value_spec(
        before="#include H", defines={"H": "<value.h>"}, include_dirs=[a, b]
    ),
    "pasted": lambda a, b: value_spec(
        before="#define S(x) #x\n#include S(value.h)", include_dirs=[a, b]
    ),
    "beside": lambda a, b: value_spec().replace(
        source=write(a / "k.cpp", value_spec(before='#include "value.h"').source), include_dirs=[b]
    ),
    "response file": lambda a, b: value_spec(
        before="#include <value.h>", flags=["@" + str(write(b / "flags", f"-I{a} -I{b}"))]
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_an_edited_or_shadowed_header_rebuilds_and_the_old_one_hits(cxx, cache, tmp_path, way):
    early, late = tmp_path / "early", tmp_path / "late"
    write(late / "outer.h", "#include <value.h>")
    header, spec = define(late, 1), WAYS[way](early, late)
    assert cache.load(spec).f() == 1
    define(late, 2)
    assert "header value.h changed" in str(cache.explain(spec)) and cache.load(spec).f() == 2
    define(late, 1)
    assert kc.KernelCache().load(spec).f() == 1 and cxx.compiles == 2
    define(early, 3)
    assert cache.load(spec).f() == 3
    (early / header.name).unlink()
    assert cache.load(spec).f() == 1 and cxx.compiles == 3


def test_old_files_are_trusted_by_stamp_but_not_by_size_and_mtime(cache, tmp_path, monkeypatch):
    header = define(tmp_path / "late", 1)
    source = write(tmp_path / "k.cpp", value_spec(before="#include <value.h>").source)
    spec = value_spec(include_dirs=[tmp_path / "early", header.parent]).replace(source=source)
    cache.load(spec)
    time.sleep(stamps.SETTLE_NS / 1e9 + 0.1)
    module, hashed, hash_file = cache.load(spec), [], stamps.hash_file
    monkeypatch.setattr(stamps, "hash_file", lambda path: hashed.append(path) or hash_file(path))
    assert cache.load(spec) is module and not hashed
    define(tmp_path / "early", 3)
    assert cache.load(spec).f() == 3
    shutil.rmtree(tmp_path / "early")
    assert cache.load(spec) is module
    before = header.stat()
    os.utime(define(header.parent, 2), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cache.load(spec).f() == 2
    write(source, source.read_text().replace("VALUE", "44444"))
    assert cache.load(spec).f() == 44444


@pytest.mark.parametrize(
    "probe", ["__has_include(<maybe.h>)", '__has_include("maybe.h")', "HAS(<maybe.h>)"]
)
def test_a_header_that_is_only_asked_about(cxx, cache, tmp_path, probe):
    before = "#define H(x) __has_include(x)\n#define HAS(x) H(x)\n"
    before += f"#if {probe}\nint V = 2;\n#else\nint V = 1;\n#endif"
    spec = value_spec("V", before, include_dirs=[tmp_path / "inc"])
    assert cache.load(spec).f() == 1
    write(tmp_path / "inc/maybe.h", "")
    assert cache.load(spec).f() == 2


def test_include_next_a_shadowed_system_header_and_a_retargeted_link(cxx, cache, tmp_path):
    one, two, three = (tmp_path / name for name in "abc")
    write(one / "value.h", "#include_next <value.h>")
    define(tmp_path / "v1", 1), define(tmp_path / "v2", 2)
    three.symlink_to("v1")
    spec = value_spec(
        before="#include <value.h>\n#include <limits.h>", include_dirs=[one, two, three]
    )
    assert cache.load(spec).f() == 1
    three.unlink()
    three.symlink_to("v2")
    assert cache.load(spec).f() == 2
    define(two, 3)
    assert cache.load(spec).f() == 3
    write(two / "limits.h", "#undef VALUE\n#define VALUE 4")
    assert cache.load(spec).f() == 4


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_header_that_changes_during_the_compile_is_not_stored(tmp_path, monkeypatch, when):
    header, flag = define(tmp_path / "inc", 1), write(tmp_path / "once", "")
    edit = f"if rm {flag} 2>/dev/null; then echo '#define VALUE 2' > {header}; fi"
    monkeypatch.setenv("CXX", str(CountingCompiler(tmp_path, **{when: edit}).path))
    cache, spec = (
        kc.KernelCache(),
        value_spec(before="#include <value.h>", include_dirs=[header.parent]),
    )
    cache.load(spec)
    assert not cache.entries() and "changed during the build" in str(cache.explain(spec))
    assert cache.load(spec).f() == 2
    define(header.parent, 1)
    assert cache.load(spec).f() == 1


def test_a_header_that_is_asked_about_and_removed_midway_is_not_stored(tmp_path, monkeypatch):
    header = write(tmp_path / "inc/fast.h", "")
    edit = f"rm -f {header}; touch {header.parent}/log$$"
    monkeypatch.setenv("CXX", str(CountingCompiler(tmp_path, after=edit).path))
    asks = "#if __has_include(<fast.h>)\n#define VALUE 1\n#else\n#define VALUE 2\n#endif"
    cache, spec = kc.KernelCache(), value_spec(before=asks, include_dirs=[header.parent])
    assert cache.load(spec).f() == 1 and not cache.entries()
    assert kc.KernelCache().load(spec).f() == 2 and cache.entries()  # Other files may come and go.


def make_library(path, value):
    source = write(path.with_suffix(".c"), f"int helper(void) {{ return {value}; }}")
    target = path.with_suffix(".o")
    subprocess.run(["c++", "-x", "c", "-fPIC", "-c", source, "-o", target], check=True)
    if path.suffix == ".a":
        path.unlink(missing_ok=True)
        subprocess.run(["ar", "rcs", path, target], check=True)


HELPER = {"value": "helper()", "before": 'extern "C" int helper();'}


@pytest.mark.parametrize(
    "flags",
    [
        "{}/libh.a",
        "{}/libh.o",
        "-L{} -lh",
        pytest.param("-L {} -l:libh.a", marks=pytest.mark.gnu),
        pytest.param("-Wl,--whole-archive,{}/libh.a,--no-whole-archive", marks=pytest.mark.gnu),
    ],
)
def test_a_changed_link_input_rebuilds(cache, tmp_path, flags):
    spec = value_spec(**HELPER, link_flags=flags.format(tmp_path))
    for value in (1, 2):
        make_library(tmp_path / "libh.a", value)
        assert cache.load(spec).f() == value
    assert kc.KernelCache().load(spec).cache_info.origin == "disk"


@pytest.mark.gnu
def test_a_new_library_earlier_on_the_path_and_one_behind_a_script(cache, tmp_path):
    make_library(tmp_path / "real/libreal.a", 1)
    write(tmp_path / "late/libh.a", f"INPUT({tmp_path}/real/libreal.a)")
    spec = value_spec(**HELPER, link_flags=f"-L{tmp_path}/early -L{tmp_path}/late -lh")
    assert cache.load(spec).f() == 1
    make_library(tmp_path / "real/libreal.a", 2)
    assert cache.load(spec).f() == 2
    make_library(tmp_path / "early/libh.a", 3)
    assert cache.load(spec).f() == 3


def test_relative_flags_follow_the_working_folder(cache, tmp_path, monkeypatch):
    spec = value_spec(before="#include <value.h>", flags=["-Iinc"])
    for value in (1, 2):
        monkeypatch.chdir(define(tmp_path / f"p{value}/inc", value).parents[1])
        assert cache.load(spec).f() == cache.load(spec).f() == value


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"before": "const char* when = __TIME__;"}, "uses __TIME__"),
        (
            {"before": 'asm(".pushsection .rodata\\n.INCBIN \\"kc.unit.cpp\\"\\n.popsection");'},
            ".incbin",
        ),
        ({"flags": ["-B/usr/bin"]}, "the flag -B/usr/bin"),
    ],
)
def test_what_cannot_be_tracked_runs_and_is_not_stored(cache, caplog, fields, reason):
    spec = value_spec(1, **fields)
    assert cache.load(spec).f() == cache.load(spec).f() == 1
    assert cache.stats.builds == 2 and not cache.entries()
    assert reason in str(cache.explain(spec)) and len(caplog.records) == 1
    with pytest.raises(kc.StoreError, match=reason):
        cache.build(spec)


def test_touching_or_moving_the_project_the_environment_or_the_cache_hits(cxx, tmp_path):
    import tvm_ffi

    old, new = tmp_path / "old", tmp_path / "new place"
    write(old / "inc/value.h", "#define VALUE (sizeof __FILE__ + helper())")
    write(
        old / "src/k.cpp",
        '#include "../inc/value.h"\nextern "C" int helper();\nint f() { return VALUE; }',
    )
    make_library(old / "libh.a", 1)
    (old / "site").mkdir()
    shutil.copytree(
        tvm_ffi.__path__[0], old / "site/tvm_ffi", ignore=shutil.ignore_patterns("__pycache__")
    )
    shutil.copytree(kc.__path__[0], old / "site/kernelcache")
    code = """
        here = Path.cwd()
        spec = kc.KernelSpec(Path("src/k.cpp"), functions=["f"], flags=[f"-I{here}/inc"],
                             link_flags=[here / "libh.a"])
        assert kc.__file__.startswith(os.getcwd())
        cache = kc.KernelCache("cache")
        cache.build(spec.replace(flags=["-g", *spec.flags]))  # Only this one may hold a path.
        entry = cache.build(spec)
        print(entry.key, cache.stats.builds, bytes(here) in entry.library_path.read_bytes())
    """
    key, *rest = run_python(code, cwd=old, PYTHONPATH=old / "site").stdout.split()
    assert rest == ["2", "False"]
    shutil.copytree(old, new, copy_function=shutil.copy)
    shutil.rmtree(old)
    assert run_python(code, cwd=new, PYTHONPATH=new / "site").stdout.split() == [key, "0", "False"]


@pytest.mark.parametrize("way", ["directive", "flag"])
def test_a_precompiled_header_of_the_users_own(cache, tmp_path, way):
    header = define(tmp_path, 1)
    fields = (
        {"before": "#include <value.h>"} if way == "directive" else {"flags": ["-include", header]}
    )
    spec = value_spec(include_dirs=[tmp_path], **fields)
    cache.build(spec)
    write(tmp_path / "value.h.gch", "")
    assert "value.h.gch appeared" in str(cache.explain(spec))
    with pytest.raises(kc.StoreError, match="precompiled header whose inputs are unknown"):
        cache.build(spec)


def test_a_sources_relative_folder_is_fixed_when_the_spec_is_made():
    spec = kc.KernelSpec(kc.Source("k.cpp", "", folder="inc"))
    assert spec.source.folder == os.path.abspath("inc")


@pytest.mark.gnu
def test_ordinary_linker_and_optimizer_flags_are_stored(cxx, cache):
    tuning = ["-mllvm", "-inline-threshold=9"] if "clang" in cxx.path.read_text() else ["-flto"]
    linking = ["-Wl,-Bsymbolic-functions", "-Wl,-Bstatic", "-Wl,-Bdynamic"]
    assert cache.build(value_spec(1, flags=tuning, link_flags=linking)).library_path.is_file()
