import json
import shutil
import sys
from pathlib import Path

import pytest

import kernelcache as kc
from kernelcache.warming.reading import read_jobs
from tests.support import REPOSITORY, cli, cli_json, finish, start_python, write
from tests.support.shipping import echo, open_cache


def spec_in(project):
    return kc.KernelSpec(
        project / "src/f.cpp",
        functions=["f"],
        backend="ctypes",
        include_dirs=[project / "include"],
        flags=[f"-I{project}/more"],
        defines={"N": 4000},
    )


@pytest.fixture
def project(tmp_path):
    project = tmp_path / "first"
    write(project / "include/a.h", "#define A 1\n")
    write(project / "more/b.h", "#define B 20\n")
    includes = "#include <a.h>\n#include <b.h>\n"
    write(project / "src/f.cpp", includes + "int f() { return A + B + N; }\n")
    return project


def record(path, spec):
    """A miss that is forbidden to build is recorded all the same."""
    with pytest.raises((kc.CacheMiss, kc.SpecError)):
        kc.KernelCache(record=path, on_miss="error").load(spec)


def test_many_processes_write_each_spec_once(root, tmp_path):
    code = """
        from tests.support.shipping import echo, open_cache
        cache = open_cache(None)
        for name in [*"abcd", sys.argv[1]] * 2:
            cache.load(echo(name * 20_000))
    """
    seen = tmp_path / "new/seen.jsonl"
    variables = {"KERNELCACHE_RECORD": seen, "PYTHONPATH": REPOSITORY}
    for process in [start_python(code, own, **variables) for own in "wxyz"]:
        finish(process)
    texts = [json.loads(line)["source"][0]["text"] for line in seen.read_text().splitlines()]
    assert sorted(texts) == [name * 20_000 for name in "abcdwxyz"]
    assert len(kc.warm(seen, cache=open_cache(tmp_path / "fresh")).built) == 8


def test_hits_and_builds_are_recorded_but_explain_and_warm_are_not(root, tmp_path):
    open_cache(root).build(echo("hit"))
    cache = open_cache(root, record=(seen := tmp_path / "seen.jsonl"))
    cache.load(echo("hit"))
    cache.build(echo("built", salt="s"))
    cache.explain(echo("explained"))
    kc.warm(echo("warmed"), cache=cache)
    expected = [echo("hit", target="cpu"), echo("built", salt="s", target="cpu")]
    assert [job.spec for job in read_jobs(seen)] == expected


def test_a_replay_builds_the_checkout_that_the_recording_is_in(project, root, tmp_path):
    record(project / "ci/seen.jsonl", spec_in(project))
    other = Path(shutil.copytree(project, tmp_path / "deeper/second"))
    write(other / "more/b.h", "#define B 300\n")
    assert cli_json("warm", other / "ci/seen.jsonl")["built"] == 1
    assert kc.KernelCache(root, on_miss="error").load(spec_in(other)).f() == 4301


@pytest.mark.parametrize("copied", [False, True])
def test_a_recording_kept_elsewhere_follows_the_working_folder(
    project, tmp_path, monkeypatch, copied
):
    monkeypatch.chdir(project)
    record(seen := tmp_path / "logs/seen.jsonl", spec_in(project))
    if copied:
        seen = write(tmp_path / "a/b/download", seen.read_text())
    monkeypatch.chdir(other := Path(shutil.copytree(project, tmp_path / "second")))
    assert read_jobs(seen)[0].spec == spec_in(other).replace(target="cpu")
    monkeypatch.chdir("/")
    assert read_jobs(seen)[0].spec == spec_in(project).replace(target="cpu")


def test_a_file_of_an_installed_package_is_found_in_this_environment(
    project, tmp_path, monkeypatch
):
    old, new = (tmp_path / name / "site-packages" for name in ("old", "new/lib"))
    for packages in (old, new):
        shutil.copytree(project, packages / "ops")
    record(seen := tmp_path / "seen.jsonl", spec_in(old / "ops"))
    monkeypatch.setattr(sys, "path", [*sys.path, str(new)])
    assert read_jobs(seen)[0].spec == spec_in(new / "ops").replace(target="cpu")


def test_a_generated_file_that_is_gone_replays_under_its_key(root, tmp_path):
    def generated(folder):
        path = write(tmp_path / folder / "k.cpp", "int f() { return 5; }")
        return kc.KernelSpec(path, functions=["f"], backend="ctypes")

    record(seen := tmp_path / "seen.jsonl", generated("run1"))
    shutil.rmtree(tmp_path / "run1")
    assert kc.warm(seen).built
    assert kc.KernelCache(root, on_miss="error").load(generated("run2")).f() == 5


def test_a_replay_can_aim_at_another_gpu(tmp_path):
    seen = tmp_path / "seen.jsonl"
    for target in ("cuda:sm_80", "cuda:99"):
        record(seen, kc.KernelSpec("void f() {}", functions=["f"], target=target))
    (kernel,) = cli_json("warm", seen, "--dry-run", "--target", "cuda:sm_90a")["kernels"]
    assert (kernel["status"], kernel["target"]) == ("missing", "cuda:sm_90a")


def test_a_line_cut_short_costs_only_itself(root, tmp_path, caplog):
    seen = tmp_path / "seen.jsonl"
    open_cache(root, record=seen).load(echo("cut"))
    seen.write_bytes(seen.read_bytes()[:-9])
    open_cache(root, record=seen).load(echo("whole"))
    write(seen, "\ufeff" + seen.read_text().replace("\n", "\r\n\r\n"))
    assert [job.label for job in read_jobs(seen)] == ["whole"]
    assert "line 1 is cut short" in caplog.text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("hello", "is not JSON"),
        ("[]", "the line"),
        ('{"format": 2}', "upgrade kernelcache"),
        ('{"format": "1"}', "not the number 1"),
        ('{"format": 1, "folder": "/", "cwd": ".", "source": [{}]}', "neither a path nor a text"),
    ],
)
def test_a_wrong_line_is_named(tmp_path, line, message):
    with pytest.raises(kc.SpecError, match=f"seen.jsonl, line 2.*{message}"):
        read_jobs(write(tmp_path / "seen.jsonl", f"\n{line}\n"))


def test_a_recording_that_was_saved_again_reads_alike_and_gains_no_line(tmp_path):
    spec = kc.KernelSpec("int f();", defines={"N": 1}, target="cpu")
    record(seen := tmp_path / "seen.jsonl", spec)
    seen.write_bytes(saved := b"\xef\xbb\xbf" + seen.read_bytes().replace(b"\n", b"\r\n"))
    record(seen, spec)
    assert seen.read_bytes() == saved
    seen.write_bytes(saved.replace(b'"defines"', b'"Defines"'))
    assert [job.spec for job in read_jobs(seen)] == [spec]


def test_a_recording_that_cannot_be_written_costs_one_warning(root, tmp_path, caplog):
    cache = open_cache(root, record=tmp_path)
    assert [cache.load(echo(text)).text for text in "ab"] == ["a 1", "b 1"]
    assert caplog.text.count("KERNELCACHE_RECORD") == 1


def test_a_manifest_is_never_recorded_into(root, tmp_path, caplog):
    manifest = write(tmp_path / "kernels.toml", text := '[[kernel]]\nsource = "a.c"\n')
    assert open_cache(root, record=manifest).load(echo("a")).text == "a 1"
    assert manifest.read_text() == text and "other than a recording" in caplog.text


@pytest.mark.parametrize(
    ("edit", "status", "message"),
    [
        (lambda line: line.replace("\n", "\r") * 2, 0, ""),
        (lambda line: line[:40] + "\n" + line, 0, "cut short"),
        (lambda line: "", 1, "is empty"),
        (lambda line: line.replace("\n", ",\n"), 1, "is not JSON"),
        (lambda line: line + line.replace('"f"', '"g"')[:-9], 1, "cannot be checked"),
    ],
)
def test_check_passes_only_a_recording_that_it_read_whole(tmp_path, edit, status, message):
    record(
        seen := tmp_path / "seen.jsonl",
        kc.KernelSpec("void f() {}", functions=["f"], backend="ctypes"),
    )
    assert kc.warm(seen).ok
    seen.write_bytes(edit(seen.read_text()).encode())
    assert message in cli("warm", seen, "--check", status=status).stderr


@pytest.mark.parametrize("text", ['{\n "name": "x"\n}', '{"format": 1}\n', '\n{"row": 1}\n', "x"])
def test_a_file_of_another_kind_is_not_appended_to(tmp_path, caplog, text):
    kc.KernelCache(record=write(tmp_path / "data.jsonl", text)).plan(kc.KernelSpec("int f();"))
    assert (tmp_path / "data.jsonl").read_text() == text
    assert "something other than a recording" in caplog.text


def test_only_a_line_that_is_cut_short_is_skipped(tmp_path):
    spec = kc.KernelSpec("int f(); // \U0001f600 \udce9\n", defines={"N": 1})
    kc.KernelCache(record=(seen := tmp_path / "seen.jsonl")).plan(spec)
    line = seen.read_text().strip()
    seen.write_text("\n".join(line[:end] for end in range(len(line) + 1)))
    assert [job.spec.source for job in read_jobs(seen)] == [spec.source]
    with pytest.raises(kc.SpecError, match="line 1 is not JSON"):
        read_jobs(write(seen, line[:-1] + ",}"))
