"""The launcher with real gcc and clang. Each object is compared with the compiler's own."""

import json
import os
import shlex
import shutil
import subprocess
import time

import pytest

from kernelcache.adapters.toolchain.reports import parse_depfile
from kernelcache.base.stamps import SETTLE_NS
from tests.support import (
    CountingCompiler,
    cli,
    cli_json,
    environment,
    need_program,
    run_python,
    write,
)

SOURCE = '#include <stddef.h>\n#include "value.h"\nint f(void) { int unused; return VALUE; }\n'


def project(folder, source=SOURCE):
    write(folder / "src/a.c", source)
    write(folder / "second/value.h", "#define VALUE 1\n")
    for name in ("first", "build"):
        (folder / name).mkdir()
    return folder


def words(folder, *more, compiler="gcc"):
    search = [f"-I{folder}/first", f"-I{folder}/second"]
    return [compiler, "-O2", "-Wall", *search, *more, "-c", f"{folder}/src/a.c", "-o", "a.o"]


def check(launch, folder, *more, compiler="gcc", **variables):
    """Compile through the launcher, and compare all results with those of the compiler alone."""
    command, build = words(folder, *more, compiler=compiler), folder / "build"

    def results(done):
        made = {path.name: path.read_bytes() for path in build.iterdir()}
        for name in made:
            (build / name).unlink()
        if "a.d" in made:
            text = made["a.d"].decode()
            made["a.d"] = text.partition(":")[0], list(map(os.path.realpath, parse_depfile(text)))
        return made, done.stdout, done.stderr

    ours = results(launch(*command, cwd=build, **variables))
    options = {"env": environment(**variables), "capture_output": True, "text": True}
    assert ours == results(subprocess.run(command, cwd=build, check=True, **options))
    return launch.counts


@pytest.mark.parametrize("compiler", ["gcc", pytest.param("clang", marks=pytest.mark.slow)])
def test_a_moved_project_hits_with_its_own_depfile_and_warnings(launch, tmp_path, compiler):
    need_program(compiler)
    old = project(tmp_path / "old")
    assert check(launch, old, "-MD", "-MP", compiler=compiler) == (1, 0)
    assert check(launch, old, "-MD", "-MP", compiler=compiler) == (1, 1)
    new = old.rename(tmp_path / "new #1 $x")
    assert check(launch, new, "-MD", "-MP", "-MQ", "a$b", compiler=compiler) == (1, 2)
    (entry,) = cli_json("ls")
    assert (entry["name"], entry["backend"]) == ("a.c", "launcher")


@pytest.mark.slow
@pytest.mark.parametrize("settled", [False, True], ids=["new files", "old files"])
def test_no_change_gives_a_stale_object(launch, tmp_path, settled):
    probe = '#if __has_include("extra.h")\nint extra;\n#endif\n'
    folder, flags = project(tmp_path / "p", SOURCE + probe), ("-MMD", "-include", "forced.h")
    write(folder / "second/forced.h", "")
    (tools := tmp_path / "tools").mkdir()
    path = f"{tools}{os.pathsep}{os.environ['PATH']}"
    wrapper = f'#!/bin/sh\nexec {shutil.which("gcc")} -fstack-protector-all "$@"\n'
    changes = [
        lambda: None,
        lambda: write(folder / "second/value.h", "#define VALUE 2\n"),
        lambda: write(folder / "first/value.h", "#define VALUE 3\n"),
        lambda: write(folder / "src/value.h", "#define VALUE 4\n"),
        lambda: write(folder / "first/extra.h", ""),
        lambda: write(folder / "first/forced.h", "int forced = 1;\n"),
        lambda: write(folder / "first/stddef.h", "int shadow = 1;\n"),
        lambda: write(folder / "src/a.c", SOURCE + "int more;\n"),
        lambda: write(tools / "gcc", wrapper, 0o755),
    ]
    for count, change in enumerate(changes):
        change()
        time.sleep(SETTLE_NS / 1e9 * settled)
        assert check(launch, folder, *flags, PATH=path) == (count + 1, count)
        assert check(launch, folder, *flags, PATH=path) == (count + 1, count + 1)


def test_a_damaged_entry_is_compiled_again(launch, tmp_path, root):
    folder = project(tmp_path / "p")
    assert check(launch, folder) == (1, 0)
    (blob,) = root.glob("v1/blobs/*/*.o")
    blob.write_bytes(blob.read_bytes()[::-1])
    assert check(launch, folder) == (2, 0)
    next(root.glob("v1/records/*/*/*.json")).unlink()
    assert check(launch, folder) == (3, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "flags", "builds"),
    [
        ("const char* name = __FILE__;", (), 2),
        ("int length = sizeof(__FILE__);", (), 2),
        ("int length(void) { return __builtin_strlen(__builtin_FILE()); }", (), 2),
        ("", ("-g",), 2),
        ("", ("-g", "-gz"), 2),
        ("", ("-g", "-grecord-gcc-switches", "-g0"), 1),
        ("", ("-fdiagnostics-color=always",), 1),
        ('void g(void) { puts(""); }', ("-std=c99", "-fdiagnostics-parseable-fixits"), 2),
        ("const char* name = __FILE__;", ("-g", "-ffile-prefix-map={}=."), 1),
    ],
)
def test_an_object_that_holds_a_path_is_used_only_there(launch, tmp_path, text, flags, builds):
    old, new = (project(tmp_path / name, SOURCE + text) for name in ("old", "further"))
    for folder in (old, new, old):
        counts = check(launch, folder, *(flag.format(folder) for flag in flags))
    assert counts == (builds, 3 - builds)


def test_failures_and_other_commands_are_the_compilers_own(launch, tmp_path):
    write(tmp_path / "bad.c", "int f( {")
    assert "bad.c:1:" in launch("gcc", "-c", "bad.c", cwd=tmp_path, status=1).stderr
    write(tmp_path / "main.c", "int main() { return 7; }")
    done = launch("gcc", "main.c", "-B.", "-o", "main", cwd=tmp_path, KERNELCACHE_ON_MISS="error")
    assert "outside kernelcache: gcc, because" in done.stderr
    assert subprocess.run([tmp_path / "main"]).returncode == 7
    assert "Free Software" in launch("gcc", "--version", cwd=tmp_path).stdout
    assert "cannot run absent" in launch("absent", "x.o", cwd=tmp_path, status=127).stderr
    assert "usage" in launch(cwd=tmp_path, status=2).stderr
    assert launch.counts == (0, 0)


@pytest.mark.slow
def test_the_report_has_each_hit_and_each_compile_outside_the_cache(launch, tmp_path):
    folder, report = project(tmp_path / "p"), tmp_path / "report.json"
    line = shlex.join(["kernelcache-cc", *words(folder)])
    script = write(tmp_path / "build.sh", f"{line} && {line} && {line} && {line} --coverage")
    cli("run", "--strict", "--report", report, "--", "sh", script, cwd=folder / "build", status=1)
    found = json.loads(report.read_text())
    counts, (uncovered,) = found["frameworks"]["launcher"], found["uncovered"]
    assert (counts["builds"], counts["hits"]) == (1, 2) and "--coverage" in uncovered["what"]


@pytest.mark.slow
def test_what_cannot_be_stored_is_still_compiled(launch, tmp_path):
    folder = project(tmp_path / "p", SOURCE + "const char* day = __DATE__;")
    assert [check(launch, folder) for _ in range(2)] == [(1, 0), (2, 0)]
    pasted = "#define JOIN(a, b) a##b\nconst char* day = JOIN(__DA, TE__);"
    write(folder / "src/a.c", SOURCE + pasted)
    assert [check(launch, folder) for _ in range(2)] == [(3, 0), (4, 0)]
    write(folder / "src/a.c", SOURCE)
    done = launch(*words(folder), cwd=folder / "build", KERNELCACHE_DIR=f"{os.devnull}/cache")
    assert "built but not stored" in done.stderr and (folder / "build/a.o").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("when", "change"),
    [
        ("after", "echo '#define VALUE 2' > first/value.h"),
        ("after", "rm first/value.h"),
        ("before", "rm first/value.h"),
        ("after", "rm second/probed.h"),
        ("after", "rm -r second/inner"),
        ("after", "rm second/inner/probed.h"),
    ],
)
def test_a_header_that_changes_during_the_compile_is_not_stored(launch, tmp_path, when, change):
    probes = '#if __has_include("probed.h") && __has_include("inner/probed.h")\nint a;\n#endif\n'
    folder = project(tmp_path / "p", SOURCE + probes)
    for name in ("first/value.h", "second/probed.h", "second/inner/probed.h"):
        write(folder / name, "#define VALUE 3\n")
    around = {when: f"(cd {folder}; {change})"}
    compiler = CountingCompiler(tmp_path / "bin", shutil.which("gcc"), **around)
    launch(*words(folder, compiler=compiler.path), cwd=folder / "build")
    assert compiler.compiles == 1 and cli_json("ls") == []


def test_what_others_write_to_the_output_is_not_stored(launch, tmp_path):
    folder = project(tmp_path / "p", SOURCE + '#if __has_include("none.h")\n#endif\n')
    other = f"echo other | tee a.o > {folder}/src/b.o"
    compiler = CountingCompiler(tmp_path / "bin", shutil.which("gcc"), after=other)
    for _ in range(2):
        launch(*words(folder, compiler=compiler.path), cwd=folder / "build")
        assert (folder / "build/a.o").read_bytes() != b"other\n"
    assert launch.counts == (1, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("real", "added"),
    [("gcc", "-fstack-usage"), ("gcc", "-MD"), ("clang", "-frecord-command-line")],
)
def test_a_wrappers_own_results_are_kept(launch, tmp_path, real, added):
    wrapper = write(tmp_path / "cc", f'#!/bin/sh\nexec {need_program(real)} {added} "$@"\n', 0o755)
    folder = project(tmp_path / "p")
    assert [check(launch, folder, compiler=wrapper) for _ in range(2)] == [(0, 0), (0, 0)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "text", "reason"),
    [
        ((), "", None),
        (("-fdebug-prefix-map=/a=b",), "", "a path that it holds"),
        ((), "// No incbin is hidden here, but one might be.\n", "a file or a path"),
    ],
)
def test_an_entry_of_0_2_is_compiled_again_once_if_it_may_be_wrong(
    launch, tmp_path, flags, text, reason
):
    folder = project(tmp_path / "p", SOURCE + text)
    unmarked = """
        from kernelcache.launcher.main import cc
        from kernelcache.migrations.launcher import MARK
        MARK.clear()
        sys.exit(cc())
    """
    run_python(unmarked, *words(folder, *flags), cwd=folder / "build")
    said = launch(*words(folder, *flags), cwd=folder / "build", KERNELCACHE_ON_MISS="warn").stderr
    assert reason in said if reason else "not cached" not in said
    assert check(launch, folder, *flags) == ((2, 1) if reason else (1, 2))


@pytest.mark.slow
def test_ranks_that_miss_together_compile_once(launch, tmp_path):
    compiler = CountingCompiler(tmp_path / "bin", shutil.which("gcc"), before="sleep 1")
    folders = [project(tmp_path / f"rank{rank}") for rank in range(3)]
    ranks = [
        subprocess.Popen(["kernelcache-cc", *words(f, compiler=compiler.path)], cwd=f / "build")
        for f in folders
    ]
    assert [rank.wait() for rank in ranks] == [0, 0, 0]
    assert len({(folder / "build/a.o").read_bytes() for folder in folders}) == 1
    assert compiler.compiles == 1


@pytest.mark.slow
@pytest.mark.needs("obstore")
def test_entries_travel_and_on_miss_is_obeyed(launch, tmp_path, monkeypatch):
    here, there = (project(tmp_path / name, SOURCE) for name in ("here", "there"))
    remote, build = {"KERNELCACHE_REMOTE": tmp_path / "remote"}, there / "build"
    done = launch(*words(there), cwd=build, status=1, KERNELCACHE_ON_MISS="error")
    assert "a.c (cpu) is not cached" in done.stderr and not (build / "a.o").exists()
    for flags in (["-MD"], ["-g"]):
        check(launch, here, *flags, KERNELCACHE_REMOTE_UPLOAD=1, **remote)
    cli("export", tmp_path / "objects.kcb")
    monkeypatch.setenv("KERNELCACHE_ON_MISS", "error")

    monkeypatch.setenv("KERNELCACHE_DIR", str(tmp_path / "from-remote"))
    assert check(launch, there, "-MD", **remote) == (0, 1)
    assert check(launch, here, "-g", **remote) == (0, 2)
    assert "paths" in launch(*words(there, "-g"), cwd=build, status=1, **remote).stderr

    monkeypatch.setenv("KERNELCACHE_DIR", str(tmp_path / "from-bundle"))
    cli("import", tmp_path / "objects.kcb")
    launch(*words(there, "-MD"), cwd=build, PATH=tmp_path / "no-compilers")
    assert parse_depfile((build / "a.d").read_text()) == [
        f"{there}/src/a.c",
        f"{there}/second/value.h",
    ]
    assert launch.counts == (0, 1)
