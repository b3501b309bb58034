"""The public way to store a framework's files, used as a third framework would."""

import logging
import os
import shutil
from types import SimpleNamespace

import pytest

import kernelcache as kc
from kernelcache.integrations import FileGroup, identify_compiler
from tests.integrations.programs import truncate
from tests.support import cli, cli_json, finish, start_python, write

FILES = {"add.json": b"{}", "add.cubin": b"binary" * 100}


def contents(files):
    return files and {name: path.read_bytes() for name, path in files.items()}


def test_files_come_back_by_name_with_their_suffixes(cache, tmp_path):
    group = FileGroup("toy", "k1", name="add", target="cuda:sm_90", cache=cache)
    assert group.get() is None
    stored = group.put({**FILES, "add.ptx": write(tmp_path / "out.tmp", "text")})

    found = FileGroup("toy", "k1", cache=kc.KernelCache()).get()
    assert found == stored
    assert contents(found) == {**FILES, "add.ptx": b"text"}
    assert all(name.endswith(path.suffix) for name, path in found.items())
    (listed,) = cli_json("ls")
    assert (listed["name"], listed["target"], listed["backend"]) == ("add", "cuda:sm_90", "toy")
    assert listed["library_path"] == str(found["add.cubin"])


def test_the_framework_the_key_and_the_toolchain_decide():
    FileGroup("toy", "k1", toolchain={"cc": "1"}).put(FILES)
    assert FileGroup("other", "k1", toolchain={"cc": "1"}).get() is None
    assert FileGroup("toy", "k2", toolchain={"cc": "1"}).get() is None
    assert FileGroup("toy", "k1", toolchain={"cc": "2"}).get() is None
    assert FileGroup("toy", "k1", toolchain={"cc": "1"}, name="renamed").get()
    assert (kc.default_cache().stats.builds, kc.default_cache().stats.disk_hits) == (1, 1)


def test_with_no_compiler_any_toolchain_fits_and_a_miss_is_the_frameworks_to_report():
    FileGroup("toy", "k1", toolchain={"cc": "1"}).put(FILES)
    assert contents(FileGroup("toy", "k1", toolchain=None).get()) == FILES
    assert FileGroup("toy", "k2", toolchain=None).get() is None


def test_native_files_are_not_given_to_another_cpu(monkeypatch):
    FileGroup("toy", "k1", native=True).put(FILES)
    assert FileGroup("toy", "k1", native=True).get()
    monkeypatch.setattr("kernelcache.base.host.cpu_identity", lambda: "another")
    assert FileGroup("toy", "k1", native=True).get() is None


def test_a_damaged_file_is_a_miss_until_it_is_put_again(cache):
    group = FileGroup("toy", "k1", cache=cache)
    group.put(FILES)
    truncate(*cache.entries())
    assert group.get() is None
    group.put(rebuilt := {**FILES, "add.cubin": b"another time"})
    assert contents(group.get()) == rebuilt and cache.verify() == []


def test_a_moved_store_and_a_layer_hit(root, tmp_path):
    FileGroup("toy", "k1").put(FILES)
    shutil.move(root, moved := tmp_path / "moved")
    for cache in (kc.KernelCache(moved), kc.KernelCache(layers=[moved])):
        assert contents(FileGroup("toy", "k1", cache=cache).get()) == FILES


def test_on_miss_names_the_group():
    group = FileGroup("toy", "k1", name="add", cache=kc.KernelCache(on_miss="error"))
    with pytest.raises(kc.CacheMiss, match=r"add \(cpu\) is not cached"):
        group.get()


def test_groups_keep_to_the_size_limit():
    cache = kc.KernelCache(max_size="100KiB")
    for number in range(20):
        FileGroup("toy", f"k{number}", cache=cache).put({"a.so": os.urandom(20_000)})
    assert 0 < sum(entry.size for entry in cache.entries()) <= 100 * 1024


def test_a_store_that_cannot_be_written_warns_once_and_still_gives_files(tmp_path, caplog):
    cache = kc.KernelCache(write(tmp_path / "file", "") / "cache")
    for key in ("k1", "k2"):
        assert contents(FileGroup("toy", key, cache=cache).put(FILES)) == FILES
    assert [record.levelno for record in caplog.records] == [logging.WARNING]


@pytest.mark.skipif(not hasattr(os, "ST_NOEXEC"), reason="ST_NOEXEC is absent")
def test_a_library_is_copied_out_of_a_noexec_store(root, monkeypatch):
    FileGroup("toy", "k1").put({"a.so": b"code"})
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_flag=os.ST_NOEXEC))
    files = FileGroup("toy", "k1", cache=kc.KernelCache()).get()
    assert contents(files) == {"a.so": b"code"}
    assert not files["a.so"].is_relative_to(root)


def test_eight_processes_build_once_even_when_the_first_builder_fails(tmp_path):
    code = """
        import time
        from kernelcache.integrations import FileGroup
        group, log = FileGroup("toy", "k1"), Path(sys.argv[1])
        for attempt in range(2):
            try:
                with group.claim() as files:
                    if files is None:
                        first = not log.exists()
                        with log.open("a") as file:
                            file.write("x")
                        time.sleep(0.3)
                        if first:
                            raise RuntimeError
                        files = group.put({"a.so": b"built"})
                break
            except RuntimeError:
                pass
        print(files["a.so"].read_text())
    """
    started = [start_python(code, tmp_path / "log") for _ in range(8)]
    assert [finish(process).stdout for process in started] == ["built\n"] * 8
    assert (tmp_path / "log").read_text() == "xx"


def test_a_bundle_carries_groups_but_pickles_only_when_trusted(tmp_path):
    FileGroup("toy", "plain").put(FILES)
    FileGroup("toy", "graphs", pickles=True).put({"graph.pkl": b"."})
    cli("export", bundle := tmp_path / "bundle")

    def imported(root, **variables):
        process = start_python(
            "import kernelcache.__main__", "--dir", root, "import", bundle, **variables
        )
        process.communicate()
        cache = kc.KernelCache(root)
        return [key for key in ("plain", "graphs") if FileGroup("toy", key, cache=cache).get()]

    assert imported(tmp_path / "wary") == ["plain"]
    assert imported(tmp_path / "trusting", KERNELCACHE_TRUST_PICKLES="1") == ["plain", "graphs"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "at least one file"),
        ({"../a": b""}, "plain file name"),
        ({"..": b""}, "plain file name"),
        ({"a": "text"}, "bytes or a Path"),
    ],
)
def test_wrong_files_are_named(files, message):
    with pytest.raises(kc.SpecError, match=message):
        FileGroup("toy", "k1").put(files)


def test_a_key_must_be_text():
    with pytest.raises(kc.SpecError, match="must be text"):
        FileGroup("toy", b"k1")


def test_a_compiler_is_known_by_its_content(cxx):
    before = identify_compiler(str(cxx.path))
    assert before == identify_compiler()
    assert str(cxx.path.parent) not in str(before)
    write(cxx.path, cxx.path.read_text() + "# edited\n")
    assert identify_compiler(str(cxx.path)) != before
    assert identify_compiler("no-such-compiler") is None
    assert identify_compiler("/no/such/nvcc") is None


def test_a_claim_can_be_taken_again_inside_itself():
    with FileGroup("toy", "k1").claim() as files:
        assert files is None and FileGroup("toy", "k1", cache=kc.KernelCache()).get() is None
        FileGroup("toy", "k1").put(FILES)
        assert contents(FileGroup("toy", "k1").get()) == FILES


def test_a_changed_input_makes_a_miss_and_a_moved_root_does_not(tmp_path):
    inside, outside = write(tmp_path / "old/a.h", "1"), write(tmp_path / "b.h", "1")

    def group(place):
        return FileGroup("toy", "k1", roots={"project": tmp_path / place})

    group("old").put(FILES, inputs=[inside, str(outside)])
    shutil.move(tmp_path / "old", tmp_path / "new")
    for edited in (tmp_path / "new/a.h", outside):
        assert group("new").get()
        edited.write_text("2")
        assert group("new").get() is None
        edited.write_text("1")
    with pytest.raises(kc.SpecError, match="is not a file"):
        group("new").put(FILES, inputs=[inside])


def test_an_input_that_changes_during_the_build_keeps_it_out_of_the_store(tmp_path, caplog):
    group, header = FileGroup("toy", "k1"), write(tmp_path / "a.h", "1")
    with group.claim():
        header.write_text("2")
        assert contents(group.put(FILES, inputs=[header])) == FILES
    assert group.get() is None and "changed during the build" in caplog.text


def test_copy_to_restores_names_and_folders_after_a_trip(tmp_path):
    files = {"lib/a.so": b"code", "lib/deep/b": b"", "meta.json": b"{}"}
    assert not FileGroup("toy", "k1").copy_to(tmp_path / "out")
    FileGroup("toy", "k1").put(files)
    cli("export", tmp_path / "b.kcb")
    cli("--dir", tmp_path / "other", "import", tmp_path / "b.kcb")
    assert FileGroup("toy", "k1", cache=kc.KernelCache(tmp_path / "other")).copy_to(
        tmp_path / "out"
    )
    found = {
        str(p.relative_to(tmp_path / "out")): p for p in tmp_path.glob("out/**/*") if p.is_file()
    }
    assert contents(found) == files
    with pytest.raises(kc.SpecError, match="both a file and"):
        FileGroup("toy", "k1").put({"a": b"", "a/b": b""})


def test_copy_to_gives_back_the_executable_bit(tmp_path):
    tool, text = write(tmp_path / "tool", "#!/bin/sh\n", 0o755), write(tmp_path / "text", "")
    FileGroup("toy", "k1").put({"bin/a": tool, "bin/b": tool, "text": text, "data": b""})
    assert FileGroup("toy", "k1").copy_to(tmp_path / "out")
    names = ("bin/a", "bin/b", "text", "data")
    assert [n for n in names if os.access(tmp_path / "out" / n, os.X_OK)] == ["bin/a", "bin/b"]


def test_gpu_architectures_are_variants_of_one_key():
    for arch in ("sm_80", "sm_90"):
        assert FileGroup("toy", "k1", target=f"cuda:{arch}").get() is None
        FileGroup("toy", "k1", target=f"cuda:{arch}").put({"k.cubin": arch.encode()})
    assert contents(FileGroup("toy", "k1", target="cuda:SM_80").get()) == {"k.cubin": b"sm_80"}
    FileGroup("toy", "unlabelled").put(FILES)  # As every group of release 0.1 is.
    assert FileGroup("toy", "unlabelled", target="cuda:sm_90").get()


def test_an_input_that_changes_between_get_and_put_keeps_the_build_out(tmp_path):
    group, header = FileGroup("toy", "k1"), write(tmp_path / "a.h", "1")
    assert group.get() is None
    header.write_text("2")
    group.put(FILES, inputs=[header])
    assert group.get() is None
    header.write_text("3")
    assert group.get() is None  # A later miss begins a new build.
    group.put(FILES, inputs=[header])
    assert contents(group.get()) == FILES


def test_architectures_of_another_vendor_are_variants_too():
    FileGroup("toy", "k1", target="hip:gfx90a").put({"k.hsaco": b"gfx90a"})
    assert FileGroup("toy", "k1", target="hip:gfx942").get() is None
    assert FileGroup("toy", "k1", target="hip:gfx90a").get()


def test_a_miss_names_the_part_of_the_key_or_the_description_that_differs():
    def group(key, threads, shape, **more):
        parts = {"key": key, "threads": threads, **more}
        return FileGroup("toy", parts, name=f"add({shape})", about={"shape": shape})

    group("a" * 20, "2", "4x4").put(FILES)
    assert group("a" * 20, "2", "4x4", absent=None).get()
    for other, said in [
        (group("a" * 20, "8", "4x4"), "threads: 2 became 8 ("),
        (group("b" * 20, "2", "4x8"), "shape: 4x4 became 4x8 ("),
        (group("a" * 20, "2", "4x4", limit="5"), "it was stored without limit in its key ("),
    ]:
        assert other.get() is None and other.reason.startswith(said)
    FileGroup("toy", "k1").put(FILES)
    assert FileGroup("toy", {"key": "k1"}).get()


def test_variants_are_offered_until_one_is_accepted_and_only_that_one_counts():
    cache, offered = kc.KernelCache(tag="model"), []
    for name in "abc":
        FileGroup("toy", "k1").put({"guard": name.encode()}, variant=name)

    def only(wanted):
        return lambda files: offered.append(text := files["guard"].read_text()) or text == wanted

    group = FileGroup("toy", "k1", cache=cache)
    assert contents(group.get(only("a"))) == {"guard": b"a"} and offered == ["c", "b", "a"]
    assert group.peek(only("d")) is None and cli_json("stats")["misses"] == 0
    assert group.get(only("d")) is None and "turns down" in group.reason
    assert (cache.stats.disk_hits, cli_json("stats")["misses"]) == (1, 1)
    assert len(cache.builds.tiers.tagged("model")) == 1


def test_an_entry_fits_where_the_facts_that_it_assumed_hold():
    def group(key, **options):
        return FileGroup("toy", key, **options)

    group("sum", machine={"threads": "2"}).put(FILES)
    group("copy", machine={"threads": "2"}).put(FILES, machine={})
    group("tuned", device="L4").put(FILES)
    assert group("sum", machine={"threads": "8"}).get() is None
    assert group("sum", machine={"threads": None}).get().machine["threads"] == "2"
    assert group("copy", machine={"threads": "8"}).get()
    assert group("tuned", device="L4").get() and not group("tuned", device="L40S").get()


def test_what_is_refused_always_misses_and_says_why(caplog):
    FileGroup("toy", "k1").put(FILES)
    (group := FileGroup("toy", "k1")).refuse("it reads the clock")
    assert group.get() is None and group.reason == "it cannot be stored: it reads the clock"
    assert contents(group.put({"a": b"new"})) == {"a": b"new"}
    assert contents(FileGroup("toy", "k1").get()) == FILES and "reads the clock" in caplog.text


def test_claimed_files_outlast_a_clear_and_leave_nothing_behind(root):
    code = """
        from kernelcache.integrations import FileGroup
        FileGroup("toy", "k1").put({"a.bin": b"x"})
        with FileGroup("toy", "k1").claim() as hit, (group := FileGroup("toy", "k2")).claim():
            built = group.put({"b.bin": b"y"})
            kc.KernelCache().clear()
            print(hit["a.bin"].read_text(), built["b.bin"].read_text())
    """
    assert finish(start_python(code)).stdout == "x y\n"
    assert not [*root.rglob("*.bin"), *root.rglob("*.tmp")]


def test_only_kernels_are_subject_to_on_miss_and_notes_are_no_builds():
    events, cache = [], kc.KernelCache(on_miss="error")
    cache.builds.readers.append(events.append)
    for kind in ("support", "note"):
        group = FileGroup("toy", kind, kind=kind, cache=cache)
        assert group.get() is None
        group.put(FILES)
    assert [(event.what, event.kind) for event in events] == [
        *[("miss", "support"), ("build", "support"), ("miss", "note"), ("build", "note")]
    ]
    assert events[1].reason == "not built before" and events[1].seconds > 0
    assert cache.stats.builds == 0
