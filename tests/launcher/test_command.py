"""Which command lines are cached, and what is keyed. No compiler runs here."""

import os
import shlex

import pytest

from kernelcache.launcher import deepgemm
from kernelcache.launcher.command import Command, NotUnderstood, is_compile
from tests.support import cli, run_python, write


@pytest.fixture(autouse=True)
def sources(tmp_path, monkeypatch):
    for name in ("a.c", "b.c", "a.cu", "a.S", "list", "one/a.c", "two/a.c"):
        write(tmp_path / name, "")
    write(tmp_path / "loop", "@loop")
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe")
    os.symlink("list", "link")
    os.link("list", "twin")


def read(line, **environ):
    compiler, *words = shlex.split(line)
    return Command(compiler, words, environ, compiler == "nvcc")


@pytest.mark.parametrize(
    "line",
    [
        *("nvcc a.cu b.c", "gcc -c a.c b.c", "gcc -c absent.c", "gcc -c a.S", "clang -c a.cu"),
        *("gcc a.o", "gcc a.c a.S", "gcc a.c -MD", "gcc -x c a.c", "gcc a.c b.c -o b.c"),
        *("gcc a.c -Wl,-Map,a.map", "gcc a.c -Wl,-O1,-T,list", "gcc a.c -fuse-ld=gold"),
        *("gcc -c -x c -", "gcc -c a.c -o /dev/null", "gcc -c a.c -o absent/a.o"),
        *(
            f"gcc -c a.c {option}"
            for option in (
                *(
                    "-E",
                    "-S",
                    "-M",
                    "-v",
                    "--coverage",
                    "-gsplit-dwarf",
                    "-save-temps",
                    "-B.",
                    "-o",
                ),
                *("-fprofile-use", "-fplugin=x.so", "-fstack-usage", "-fsanitize-ignorelist=list"),
                *("-Wp,-MD,a.d", "-Wa,-adhln=a.lst", "-Xclang -load", "-specs=x", "-I=dir", "-I-"),
                *("-x c++-header", "-MF a.d", "-MD -MF -", "@loop", "@absent", "--new-option"),
                *("-frecord-gcc-switches", "-D", "-o a.c", "-MD -MF a.o", "-include /dev/stdin"),
                *("-o pipe", "-o link", "-o twin", "@pipe", "-MD -MF=a.d", "-MD -MMD"),
            )
        ),
        *(
            f"nvcc -c a.cu {option}"
            for option in (
                *(
                    "--keep",
                    "-arch=native",
                    "--cubin",
                    "-odir one",
                    "-Xcompiler -save-temps",
                    "-lib",
                ),
                *("'-DX=$HOME'", "-Ione,two", "-Xptxas --options-file,list", "-Xcompiler a.c"),
                *("-Wp,-MMD,a.d", "-Wa,-adhln=a.lst", "-Xcudafe --list=new", "-Xcudafe '--xref x'"),
                *("-Xcompiler '-Wall >log'", "-MD -MQ a"),
            )
        ),
    ],
)
def test_what_is_not_understood_is_left_to_the_compiler(line):
    with pytest.raises(NotUnderstood):
        read(line)


@pytest.mark.parametrize(
    "variables",
    [{"CCC_OVERRIDE_OPTIONS": "+-O3"}, {"CC_PRINT_HEADERS": "1"}, {"NVCC_APPEND_FLAGS": "-o b.o"}],
)
def test_so_is_a_command_that_a_variable_adds_results_to(variables):
    with pytest.raises(NotUnderstood):
        read("nvcc -c a.cu", **variables)


def test_a_response_file_is_opened_only_to_take_out_the_outputs(tmp_path):
    write(tmp_path / "flags", "-O2")
    write(tmp_path / "all", "-DX='a b' -MD -c a.c -o b.o")
    assert read("gcc @flags @all").without_outputs == ["@flags", "-DX=a b", "a.c"]


def test_paths_and_outputs_are_not_keyed(tmp_path):
    def keyed(place):
        p = tmp_path / place
        return read(
            f"gcc -I{p}/i -isystem {p}/s -include {p}/h.h -ffile-prefix-map={p}=. -MD "
            f"-MT {place} -MF {p}/a.d -o {p}/a.o -c {p}/a.c",
            CPATH=f"{p}/c",
        ).keyed

    assert keyed("one") == keyed("two")


def test_each_option_that_matters_is_keyed(tmp_path):
    options = [
        *("", "-O2", "-DX", "-DX=1", "-I.", "-Ione", "-I/a", "-isystem /a", "-include /a/x.h"),
        *("-include /a/y.h", "-MD", "-MMD", "-Xcompiler -O2", "-ccbin clang", "-dc", "-G"),
        *("-Werror all-warnings", "-gencode arch=compute_80,code=sm_80", "-arch sm_80", "-t 2"),
        *("""-Xcompiler ',"-Wall","-O3"'""", "-Xcompiler -DY=1", """-Xcompiler '-DY="1"'"""),
        *("-Xptxas -v,-O3", "-Xptxas '-dlcm=cg --opt-level 2'", "-Xfatbin -compress-all"),
        *("-Xcudafe --diag_suppress=integer_sign_change", "-Wno-deprecated-gpu-targets"),
        *("-Xcompiler -ffile-prefix-map=/a=b", f"-Xcompiler -ffile-prefix-map={tmp_path}=b"),
    ]
    keys = [read(f"nvcc -c a.cu {option}").keyed for option in options]
    keys += [read("nvcc -c a.cu", **{n: "-O1"}).keyed for n in ("NVCC_APPEND_FLAGS", "CPATH")]
    keys += [read(f"nvcc -c {source}").keyed for source in ("one/a.c", "one//a.c")]
    assert len(set(map(tuple, keys))) == len(keys)


def test_torchs_command_line_and_response_files(tmp_path):
    write(tmp_path / "flags.rsp", '-I"a b" -DX=1\n')
    command = read(
        "nvcc --generate-dependencies-with-compile --dependency-output a.o.d -isystem=/t "
        "--compiler-options \"'-fPIC'\" --options-file flags.rsp --expt-relaxed-constexpr "
        "-gencode=arch=compute_90,code=sm_90 -std=c++17 -c a.cu -o a.o"
    )
    assert (command.output, command.depfile, command.targets) == ("a.o", "a.o.d", [("a.o", False)])
    assert {"-fPIC", "-DX=1", "./a b"} <= {*command.keyed}


def test_a_link_or_a_question_is_no_compile():
    assert is_compile(["a.c", "-o", "a"])
    assert not any(map(is_compile, (["a.o", "-o", "a"], ["--version"], ["-E", "a.c"])))


def test_deepgemm_gets_the_launcher_and_keeps_its_own_nvcc(launch, tmp_path):
    nvcc = str(write(tmp_path / "cuda/bin/nvcc", "", 0o755))
    path = {"PATH": str(launch.folder), "CUDA_HOME": str(tmp_path / "cuda")}
    plain = deepgemm.variables(path)
    assert list(plain) == ["DG_JIT_NVCC_COMPILER"]
    assert plain["DG_JIT_NVCC_COMPILER"].endswith("/kernelcache-nvcc")
    assert deepgemm.variables(path | plain) == plain
    for name in ("DG_JIT_NVCC_COMPILER", "DJ_JIT_NVCC_COMPILER"):
        assert deepgemm.variables(path | {name: nvcc}) == plain | {"KERNELCACHE_NVCC": nvcc}


def test_run_sets_it_up_unless_skipped_or_nothing_can_answer(launch, tmp_path):
    def shown(*options):
        show = ("--", "sh", "-c", "echo $DG_JIT_NVCC_COMPILER")
        return cli("run", *options, *show, CUDA_HOME=tmp_path).stdout

    assert shown() == "\n"
    write(tmp_path / "bin/nvcc", "", 0o755)
    assert shown().endswith("/kernelcache-nvcc\n")
    assert shown("--skip", "deep_gemm") == "\n"


def test_importing_the_package_imports_none_of_it_and_every_name_works():
    run_python("""
        assert [name for name in sys.modules if name.startswith("kernelcache.")] == []
        assert {*kc.__all__} <= {*dir(kc)} and not hasattr(kc, "absent")
        assert kc.errors.SpecError is kc.SpecError and kc.integrations.install
        for name in kc.__all__:
            assert getattr(kc, name).__name__ == name
    """)
