import gzip
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import kernelcache as kc
from kernelcache.bundles.imports import import_bundle
from kernelcache.cache.action import Action, Label, Outputs
from kernelcache.store import files
from tests.support import CountingCompiler, cli, cli_json, write
from tests.support.shipping import echo, export, members, open_cache, repack, stored_files


@pytest.fixture
def source(tmp_path):
    cache = open_cache(tmp_path / "source")
    for text in ("one", "two"):
        cache.build(echo(text))
    return cache


@pytest.fixture
def bundle(source, tmp_path):
    return export(source, tmp_path / "kernels.kcb")


def publish(cache, folder, name, kind="kernel", abi=None, **library):
    """An entry as a framework's integration makes it."""
    wanted = Action(
        label=Label(name, "cpu", "framework", kind), parts={"name": name}, abi=abi or {}
    )
    with cache.builds.claim(wanted) as claim:
        return claim.put(Outputs(kc.Library(write(folder / f"{name}.bin", name), **library)))


def refused(root, bundle, match, **settings):
    with pytest.raises(kc.StoreError, match=match):
        import_bundle(open_cache(root, **settings), bundle)
    assert stored_files(root) == []


def test_import_merges_and_then_hits(bundle, root):
    cache = open_cache(root, on_miss="error")
    cache.build(echo("one"))
    cache.build(echo("mine"))
    actions = {row.name: row.action for row in import_bundle(cache, bundle)}
    assert actions == {"one": "present", "two": "added"}
    assert [cache.load(echo(t)).text for t in ("one", "two", "mine")] == [
        "one 1",
        "two 1",
        "mine 1",
    ]
    assert cache.verify() == []


def test_import_mends_a_damaged_entry(bundle, root):
    cache = open_cache(root, on_miss="error")
    cache.build(echo("one")).library_path.write_text("broken")
    import_bundle(cache, bundle)
    assert cache.load(echo("one")).text == "one 1"


def test_the_same_entries_give_the_same_bytes(source, bundle, root, tmp_path):
    source.load(echo("one"))
    assert export(source, tmp_path / "again").read_bytes() == bundle.read_bytes()
    import_bundle(cache := open_cache(root), bundle)
    assert export(cache, tmp_path / "moved").read_bytes() == bundle.read_bytes()


def test_a_filter_ships_helpers_only_with_all_of_their_kernels(cache, tmp_path):
    for name, kind in (("a", "kernel"), ("helper", "support"), ("a.o", "step")):
        publish(cache, tmp_path, name, kind)
    open_cache(cache.settings.root).build(echo("other"))
    assert cli_json("export", tmp_path / "b.kcb", "--name", "other")["entries"] == 1
    assert cli_json("export", tmp_path / "b.kcb", "--name", "a*")["entries"] == 2
    publish(cache, tmp_path, "b", "kernel")
    done = cli("export", tmp_path / "part.kcb", "--name", "a*", status=1)
    assert not (tmp_path / "part.kcb").exists() and "a tag of its own" in done.stderr
    report = cli_json("--dir", tmp_path / "other", "import", tmp_path / "b.kcb")
    assert [(row["name"], row["fits"]) for row in report["entries"]] == [
        ("a", None),
        ("helper", None),
    ]


def test_a_manifest_exports_only_what_it_needs_and_all_of_that(cache, tmp_path):
    text = '[[kernel]]\nsource = "int f() { return N; }"\nfunctions = "f"\nmatrix = { N = [1] }\n'
    manifest, bundle = write(tmp_path / "k.toml", text), tmp_path / "b.kcb"
    publish(cache, tmp_path, "unrelated")
    failed = cli("export", bundle, "--manifest", manifest, status=1)
    assert "f [N=1] (cpu): not built before" in failed.stderr and not bundle.exists()
    (built,) = kc.warm(manifest).built
    assert cli_json("export", bundle, "--manifest", manifest)["keys"] == [built.key]


def test_import_says_what_fits(cache, tmp_path, monkeypatch):
    cache.build(kc.KernelSpec("int f() { return 1; }", functions=["f"]))
    publish(cache, tmp_path, "foreign", abi={"machine": "riscv64"})
    bundle = export(cache, tmp_path / "b.kcb")

    def verdicts(name):
        rows = import_bundle(kc.KernelCache(tmp_path / name), bundle)
        return {row.name: (row.fits, row.note) for row in rows}

    same = verdicts("same")
    assert same["f"] == (True, "")
    assert same["foreign"][0] is False and "riscv64" in same["foreign"][1]
    monkeypatch.setenv("CXX", str(CountingCompiler(tmp_path / "bin").path))
    fits, why = verdicts("other compiler")["f"]
    assert fits is False and "compiler" in why
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", str(tmp_path / "nowhere"))
    assert verdicts("no compiler")["f"] == (True, "")


@pytest.mark.skipif(sys.platform == "darwin", reason="a machine without Metal is absent")
def test_a_metal_entry_fits_only_a_mac(cache, tmp_path):
    wanted = Action(label=Label("k", "metal", "metallib"), parts={"name": "k"})
    cache.builds.put(wanted, Outputs(kc.Library(write(tmp_path / "k", ""))), 1.0)
    (row,) = import_bundle(cache, export(cache, tmp_path / "b.kcb"))
    assert (row.fits, row.note) == (False, "Metal needs macOS")


def test_import_reads_a_pipe(bundle):
    command = [sys.executable, "-m", "kernelcache", "import", "-"]
    done = subprocess.run(command, input=bundle.read_bytes(), capture_output=True, check=True)
    assert b"2 added, 0 already present" in done.stdout


def test_no_cut_or_flipped_bundle_adds_anything(bundle, root, tmp_path):
    data, bad = bundle.read_bytes(), tmp_path / "bad"
    for at in [0, *range(10, len(data), 53), len(data) - 5, len(data) - 1]:
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 0xFF]) + data[at + 1 :]):
            bad.write_bytes(damaged)
            refused(root, bad, "is damaged.*nothing was imported")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda items: items[:-1], "is missing"),
        (lambda items: [*items[:-1], (items[-1][0], items[-1][1][::-1])], "checksum"),
        (lambda items: [*items[:-1], (items[-1][0], items[-1][1] * 9999)], "not what its record"),
        (lambda items: [items[0], items[1], *items[1:]], "out of place"),
        (lambda items: [(items[0][0], b'{"format": 2}'), *items[1:]], "upgrade kernelcache"),
        (lambda items: [(items[0][0], b'{"format": 1, "entries": 50001}')], "limit is 50,000"),
        (lambda items: [items[0], (items[1][0], bytes(2**21))], "over its limit"),
    ],
)
def test_a_repacked_bundle_is_checked_throughout(bundle, root, change, message):
    refused(root, repack(bundle, change(members(bundle))), message)


@pytest.mark.parametrize("position", [0, 1, 4, 99])
@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE])
def test_paths_and_links_are_refused(bundle, root, tmp_path, position, kind):
    member = tarfile.TarInfo("blobs/../../../escaped")
    member.type, member.linkname = kind, "../outside"
    items = members(bundle)
    items.insert(position, (member, b""))
    refused(root, repack(bundle, items), "escaped")
    assert not list(tmp_path.rglob("escaped"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda r: r.update(kind="step"), "kind"),
        (lambda r: r.update(created="today"), "created"),
        (lambda r: r["parts"].update(salt="other"), "does not follow"),
        (lambda r: r["files"].update({"extra/../../x": r["details"]}), "lead out of the store"),
        (lambda r: r["files"].update(library=["../../x", 1]), "impossible blob"),
        (lambda r: r["files"].pop("library"), "not a record"),
    ],
)
def test_records_are_validated(bundle, root, change, message):
    head, (member, data), *rest = members(bundle)
    body = files.unseal(data)
    change(body["record"])
    refused(root, repack(bundle, [head, (member, files.seal(body)), *rest]), message)


def test_fields_of_a_later_release_are_ignored(bundle, root):
    head, (member, data), *rest = members(bundle)
    body = files.unseal(data)
    body["record"]["later"] = body["later"] = 1
    repack(bundle, [head, (member, files.seal(body)), *rest])
    assert [row.action for row in import_bundle(open_cache(root), bundle)] == ["added"] * 2


def test_a_bundle_that_unpacks_past_max_size_is_refused(source, root, tmp_path):
    source.build(echo("x" * 3_000_000))
    bundle = export(source, tmp_path / "big")
    assert bundle.stat().st_size < 100_000
    refused(root, bundle, "limit of 1 MiB; raise max_size", max_size="1M")


def test_import_evicts_older_entries_and_none_of_its_own(source, root, tmp_path):
    source.build(echo("x" * 600_000))
    cache = open_cache(root, max_size="1M")
    cache.build(echo("y" * 300_000))
    import_bundle(cache, export(source, tmp_path / "big"))
    assert {entry.name for entry in cache.entries()} == {"one", "two", "x" * 20}


@pytest.mark.parametrize("content", [b"", b"hello", gzip.compress(b"hello", mtime=0)])
def test_another_file_is_no_bundle(root, tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    refused(root, tmp_path / "file", "does not begin like a kernelcache bundle")


def test_a_failed_export_leaves_the_old_bundle(source, bundle):
    before, listing = bundle.read_bytes(), set(os.listdir(bundle.parent))
    source.entries()[0].library_path.write_text("broken")
    with pytest.raises(kc.StoreError, match=r"is damaged.*verify --repair"):
        export(source, bundle)
    assert (bundle.read_bytes(), set(os.listdir(bundle.parent))) == (before, listing)


def test_export_replaces_only_a_bundle_or_an_empty_file(source, bundle, tmp_path):
    manifest = write(tmp_path / "kernels.toml", "[[kernel]]")
    with pytest.raises(kc.StoreError, match=r"is not a bundle.*--manifest"):
        export(source, manifest)
    assert manifest.read_text() == "[[kernel]]"
    with pytest.raises(kc.StoreError, match="standard output"):
        export(source, Path("-"))
    empty = write(tmp_path / "empty", "")
    assert export(source, empty).read_bytes() == export(source, bundle).read_bytes()


def test_wrong_files_are_named(source, cache, tmp_path):
    with pytest.raises(kc.StoreError, match="nothing to ship"):
        export(cache, tmp_path / "b.kcb")
    with pytest.raises(kc.StoreError, match="not a regular file"):
        export(source, tmp_path)
    assert "absent.kcb: No such file" in cli("import", tmp_path / "absent.kcb", status=1).stderr


def test_import_refuses_a_root_that_would_not_be_trusted(bundle, root):
    (root / "v1").mkdir(parents=True)
    (root / "v1").chmod(0o777)
    refused(root, bundle, "world-writable")


def test_pickles_are_skipped_unless_trusted(source, root, tmp_path, caplog):
    publish(source, tmp_path, "graph", metadata={"pickles": True})
    bundle = export(source, tmp_path / "b.kcb")
    assert "skip unless they are signed" in caplog.text
    push = ("--dir", source.settings.root, "push")
    assert "nothing was pushed" in cli(*push, status=1, KERNELCACHE_REMOTE=tmp_path / "r").stderr
    report = cli_json("import", bundle, status=1)
    assert (report["added"], report["skipped"]) == (2, 1)
    assert "KERNELCACHE_TRUST_PICKLES" in report["entries"][0]["note"]
    assert b"graph" not in [path.read_bytes() for path in stored_files(root)]
    assert cli_json("import", bundle, KERNELCACHE_TRUST_PICKLES="1")["added"] == 1


@pytest.mark.slow
class TestSigned:
    @pytest.fixture
    def signed(self, source, key, tmp_path):
        publish(source, tmp_path, "graph", metadata={"pickles": True})
        return export(open_cache(source.settings.root, signing_key=key), tmp_path / "signed")

    def test_keygen_writes_a_private_pair_and_overwrites_nothing(self, key, tmp_path):
        made = cli_json("keygen", path := tmp_path / "new.key")
        secret = path.read_text()
        assert path.stat().st_mode & 0o777 == 0o600 and secret.strip() not in json.dumps(made)
        assert (tmp_path / "new.key.pub").read_text() == made["public_key"] + "\n"
        assert "never overwritten" in cli("keygen", path, status=1).stderr
        assert path.read_text() == secret

    def test_a_trusted_key_lets_everything_in(self, signed, key, tmp_path):
        public = key.with_suffix(".key.pub")
        listed = write(tmp_path / "team.pub", f"\ufeff# CI\r\n{public.read_text().strip()}\r\n")
        spellings = [public, public.read_text(), f"ed25519-{'A' * 43},{public}", [listed]]
        for number, trusted in enumerate(spellings):
            rows = import_bundle(open_cache(tmp_path / str(number), trusted_keys=trusted), signed)
            assert [row.action for row in rows] == ["added"] * 3

    def test_a_signature_alone_does_not_admit_pickles(self, signed, root):
        rows = import_bundle(open_cache(root), signed)
        assert [row.name for row in rows if row.action == "skipped"] == ["graph"]

    def test_signing_is_reproducible_with_the_key_as_text(self, source, signed, key, tmp_path):
        again = export(
            open_cache(source.settings.root, signing_key=key.read_text()), tmp_path / "b"
        )
        assert again.read_bytes() == signed.read_bytes()

    def test_unsigned_and_strangers_bundles_are_refused(self, bundle, signed, key, root):
        refused(root, bundle, "is not signed", trusted_keys=f"{key}.pub", trust_pickles=True)
        refused(root, signed, "not in trusted_keys", trusted_keys=f"ed25519-{'B' * 43}")

    def test_an_altered_record_is_refused(self, source, key, root, tmp_path):
        signed = export(open_cache(source.settings.root, signing_key=key), tmp_path / "signed")
        head, (member, data), *rest = members(signed)
        body = files.unseal(data)
        body["record"]["files"]["library"] = body["record"]["details"]
        repack(signed, [head, (member, files.seal(body)), *rest])
        refused(root, signed, "altered after it was signed", trusted_keys=f"{key}.pub")

    def test_a_wrong_key_setting_fails_closed_and_shows_no_secret(self, source, signed, key, root):
        secret = key.read_text().strip()
        for trusted in (secret, key, ",", write(key.with_name("empty"), ""), "absent.pub"):
            with pytest.raises(kc.SpecError, match="trusted_keys") as caught:
                import_bundle(open_cache(root, trusted_keys=trusted), signed)
            assert secret[-20:] not in str(caught.value)
        for signing in (secret[:-1], secret[9:], f"{key}.pub"):
            cache = open_cache(source.settings.root, signing_key=signing)
            with pytest.raises(kc.SpecError, match="signing_key") as caught:
                export(cache, signed)
            assert secret[-20:-1] not in str(caught.value) + repr(cache.settings)
