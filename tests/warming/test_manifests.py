from pathlib import Path

import pytest

import kernelcache as kc
from kernelcache.warming.reading import read_jobs
from tests.support import write

CLEAN = """
[[kernel]]
source = ["k.cu"]
functions = ["gemm"]
flags = ["-O2", "-g"]
include_dirs = ["include"]
target = ["cuda:sm_90"]
matrix = { BLOCK = [64] }
"""
AS_SAVED = """\ufeff[Kernel]\r
Source = "k.cu"\r
functions = "gemm"\r
flags = "-O2 -g"\r
include-dirs = "include"\r
target = "CUDA:SM_90"\r
matrix.BLOCK = 64\r
"""


def test_a_matrix_and_targets_multiply(tmp_path):
    manifest = write(
        tmp_path / "ci/k.toml",
        '[[kernel]]\nsource = "gemm.cu"\nname = "gemm"\ntarget = ["cuda:sm_80", "cuda:sm_90a"]\n'
        'defines = { FAST = true }\nmatrix = { BLOCK = [64, 128], T = ["float", "half"] }\n',
    )
    jobs = read_jobs(manifest)
    assert len({job.spec for job in jobs}) == 8
    assert jobs[1].label == "gemm [BLOCK=64 T=half]"
    assert jobs[1].spec == kc.KernelSpec(
        tmp_path / "ci/gemm.cu",
        name="gemm",
        target="cuda:sm_80",
        defines={"FAST": 1, "BLOCK": 64, "T": "half"},
    )


def test_the_flags_of_an_adapters_target_stay_as_written(tmp_path):
    text = '[[kernel]]\nsource = "k.c"\nflags = "-Iinc"\ntarget = ["cpu", "wasm"]'
    native, adapted = (job.spec.flags for job in read_jobs(write(tmp_path / "k.toml", text)))
    assert str(tmp_path / "inc") in " ".join(native) and adapted == ("-Iinc",)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("name", ["k.toml", "k.jsonl"])
def test_another_encoding_is_refused_by_name(tmp_path, name, encoding):
    (tmp_path / name).write_text('salt = "s"' + "\xe9" * (encoding == "cp1252"), encoding)
    with pytest.raises(kc.SpecError, match=f"{name}.*line 1 is not UTF-8"):
        read_jobs(tmp_path / name)


def test_a_manifest_as_people_save_it_reads_like_a_clean_one(cache, tmp_path):
    write(tmp_path / "k.cu", "void gemm() {}")
    (tmp_path / "saved.toml").write_bytes(AS_SAVED.encode())
    clean, saved = (
        read_jobs(path)[0].plan(cache)
        for path in (write(tmp_path / "clean.toml", CLEAN), tmp_path / "saved.toml")
    )
    assert (saved.request, saved.abi, saved.roots) == (clean.request, clean.abi, clean.roots)


def test_paths_in_flags_start_at_the_manifest_and_give_the_programs_key(
    root, tmp_path, monkeypatch
):
    project = tmp_path / "a project"
    write(project / "include/a.h", "#define A 1\n")
    write(project / "forced.h", "#define B 20\n")
    write(project / "more.rsp", "-DC=300")
    source, flags = (
        "#include <a.h>\nint f() { return A + B + C; }",
        "-Iinclude -include forced.h @more.rsp",
    )
    fields = f"functions = 'f'\nbackend = 'ctypes'\nflags = '{flags}'"
    text = f"[[kernel]]\nsource = '''{source}'''\n{fields}"
    assert kc.warm(write(project / "k.toml", text)).built
    monkeypatch.chdir(project)
    spec = kc.KernelSpec(source, functions=["f"], backend="ctypes", flags=flags)
    assert kc.KernelCache(root, on_miss="error").load(spec).f() == 321


def test_a_source_can_be_named_text(tmp_path):
    text = '[[kernel]]\nsource = [{ name = "a.c", text = "" }, { path = "b.c" }]'
    (job,) = read_jobs(write(tmp_path / "k.toml", text))
    assert job.spec.source == (kc.Source("a.c", ""), tmp_path / "b.c")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('function = "f"', "unknown field 'function' (did you mean 'functions'?)"),
        ("functions = [1]", "functions: it must be text in quotes; got 1"),
        ('defines = ["N=1"]', "defines: it must be a table"),
        ("defines = { N = [1, 2] }", "defines.N: it must be text, a number or a boolean"),
        ("matrix = { N = [] }", "matrix.N: it must hold at least one value"),
        ('matrix = { "a b" = 1 }', "define name 'a b' is not a C identifier"),
        ("matrix = { N = 1 }\ndefines = { N = 1 }", "matrix: N is in defines too"),
        ('target = "cuda:hopper"', "target: unknown CUDA architecture"),
        ("flags = '-DA=\"'", "flags: No closing quotation"),
        ("\n".join(f"matrix.N{n} = [0, 1]" for n in range(40)), "pass the limit of 100,000"),
    ],
)
def test_an_error_names_the_file_the_entry_and_the_field(tmp_path, line, message):
    text = f'[[kernel]]\nsource = "a.cpp"\n[[kernel]]\nsource = "b.cpp"\n{line}\n'
    with pytest.raises(kc.SpecError) as caught:
        read_jobs(manifest := write(tmp_path / "k.toml", text))
    assert str(caught.value).startswith(f"{manifest}, kernel 2 (b.cpp): ")
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no kernel"),
        ("[[kernels]]", "did you mean 'kernel'"),
        ("[[kernel]", "not valid TOML.*line 1"),
        ("kernel = 1", "kernel 1: it must be a table"),
        ("format = 2", "upgrade kernelcache"),
        ("[[kernel]]\n[[kernel]]\nsource = 1", "'source' is missing\n.*kernel 2: source: it must"),
    ],
)
def test_a_wrong_file_is_refused_with_all_its_mistakes(tmp_path, text, message):
    with pytest.raises(kc.SpecError, match=message):
        read_jobs(write(tmp_path / "k.toml", text))


def test_a_missing_source_or_backend_fails_only_its_kernel(tmp_path):
    write(tmp_path / "gemm.cpp", "")
    text = '[[kernel]]\nsource = "gem.cpp"\n[[kernel]]\nsource = "gemm.cpp"\nbackend = "ctype"'
    source, backend = kc.warm(write(tmp_path / "k.toml", text)).failed
    assert "kernel 1 (gem.cpp): source:" in source.detail and "mean 'gemm.cpp'" in source.detail
    assert "kernel 2 (gemm.cpp)" in backend.detail and "mean 'ctypes'" in backend.detail


def test_targets_replace_those_of_their_kind_only(caplog):
    specs = [
        kc.KernelSpec(Path("a.cu")),
        *(kc.KernelSpec("b", target=target) for target in ("cuda:sm_70", "cuda:0")),
        kc.KernelSpec("c"),
    ]
    jobs = read_jobs(specs, ["cuda:sm_80", "cuda:sm_90", "metal"])
    assert [job.spec.target for job in jobs] == [*["cuda:sm_80", "cuda:sm_90"] * 2, None]
    assert "no kernel is for metal" in caplog.text


def test_a_misspelt_target_is_not_passed_over():
    with pytest.raises(kc.SpecError, match=r"'cdua:sm_90'.*cuda:sm_90a"):
        read_jobs(kc.KernelSpec("b", target="cuda:sm_80"), ["cdua:sm_90"])
    (job,) = read_jobs(kc.KernelSpec("b", target="rocm:gfx90a"), ["rocm:gfx942"])
    assert job.spec.target == "rocm:gfx942"
