"""What is let in and what is let out, when keys change or are missing and disks fill."""

import errno
import gzip

import pytest

import kernelcache as kc
from kernelcache.bundles import choosing, exports
from kernelcache.bundles.imports import import_bundle
from kernelcache.integrations import working_folder
from kernelcache.remote import envelope, signing
from kernelcache.remote.trust import Refused, TrustPolicy
from kernelcache.settings import read_settings
from kernelcache.store import files
from kernelcache.store.upkeep import Selection
from tests.support import cli, cli_json, servers, write
from tests.support.shipping import echo, export, names, open_cache, use


@pytest.fixture
def bundle(tmp_path):
    use(tmp_path / "ci", None, "a")
    return export(open_cache(tmp_path / "ci"), tmp_path / "a.kcb")


@pytest.mark.parametrize("name", ["trusted_keys", "signing_key"])
def test_an_empty_key_variable_lets_nothing_in(bundle, root, monkeypatch, name):
    monkeypatch.setenv(f"KERNELCACHE_{name.upper()}", "")
    with pytest.raises(kc.StoreError, match=f"{name} is empty in KERNELCACHE_"):
        import_bundle(open_cache(root), bundle)
    assert use(root, None, "b") == ["built"]
    if name == "signing_key":
        with pytest.raises(kc.SpecError, match="signing_key is empty"):
            export(open_cache(root), bundle)
    monkeypatch.setenv(f"KERNELCACHE_{name.upper()}", "off")
    assert import_bundle(open_cache(root), bundle)[0].action == "added"


def test_an_unreadable_config_lets_nothing_in_but_builds(bundle, root, tmp_path, caplog):
    import_bundle(open_cache(tmp_path / "layer"), bundle)
    (tmp_path / "config").symlink_to("config")  # Not even the superuser can look into this.
    with pytest.raises(kc.StoreError, match=r"config\.toml cannot be read"):
        import_bundle(open_cache(root), bundle)
    assert use(root, None, "ab", layers=[tmp_path / "layer"]) == ["disk", "built"]
    assert not caplog.text
    assert import_bundle(open_cache(root, trusted_keys=False), bundle)[0].action == "added"


@pytest.mark.parametrize(
    ("address", "trust_http", "accepted"),
    [
        ("http://cache.invalid", False, False),
        ("http://127.0.0.1.invalid", False, False),
        ("http://192.0.2.1", False, False),
        ("http://cache.invalid", True, True),
        ("https://cache.invalid", False, True),
        ("http://LOCALHOST:80", False, True),
        ("http://127.0.0.2", False, True),
        ("http://[::1]:80", False, True),
    ],
)
def test_plain_http_needs_a_signature_or_loopback(root, address, trust_http, accepted):
    """Only the policy is asked; no address is contacted."""
    use(root, None, "a")
    (entry,) = choosing.matching(open_cache(root), [Selection()])
    opened = envelope.unwrap(envelope.wrap(entry.record, None))
    policy = TrustPolicy.of_remote(read_settings({"trust_http": trust_http}, {}), address)
    if accepted:
        assert policy.admit(opened).signers == []
    else:
        with pytest.raises(Refused, match="plain http"):
            policy.admit(opened)


@pytest.mark.slow
@pytest.mark.needs("obstore")
def test_an_entry_stops_loading_once_its_key_is_not_trusted(bundle, root, tmp_path, key):
    old, new = f"{key}.pub", signing.generate(new_key := tmp_path / "new.key")
    ci, layer, remote = tmp_path / "ci", tmp_path / "layer", tmp_path / "remote"
    import_bundle(open_cache(unsigned := tmp_path / "unsigned"), bundle)
    import_bundle(open_cache(layer), export(open_cache(ci, signing_key=key), tmp_path / "old.kcb"))
    kc.warm(echo("a"), cache=open_cache(ci, remote=remote, signing_key=key))
    with servers.web_server(remote) as server:
        assert use(root, "t", "a", remote=server.url, trusted_keys=old) == ["remote"]

    for place, settings in [(root, {}), (tmp_path / "pod", {"layers": [layer]}), (unsigned, {})]:
        for keys in (new, "", tmp_path / "no such file"):
            with pytest.raises(kc.CacheMiss, match="is not trusted"):
                use(place, None, "a", trusted_keys=keys, on_miss="error", **settings)
        keys = False if place is unsigned else [old, new]
        assert use(place, None, "a", trusted_keys=keys, **settings) == ["disk"]
    assert use(ci, None, "a", trusted_keys=new) == ["disk"]  # It was built here.

    signs = open_cache(root, trusted_keys=new, signing_key=new_key, remote=remote)
    for tag, why in [(None, "nothing to ship"), ("t", "cannot be shipped")]:
        with pytest.raises(kc.StoreError, match=why):
            choosing.matching(signs, [Selection()], tag)
    assert [row.action for row in signs.builds.tiers.pull(None).values()] == ["failed"]
    import_bundle(signs, export(open_cache(ci, signing_key=new_key), tmp_path / "new.kcb"))
    assert [use(root, None, "a", trusted_keys=keys) for keys in (old, new)] == [["disk"]] * 2


def test_a_dropped_keys_files_do_not_come_back_from_a_working_folder(root, tmp_path):
    def folder(letter):
        keys = write(tmp_path / "team.pub", f"ed25519-{letter * 43}")
        return working_folder("toy", {}, kc.KernelCache(root, trusted_keys=keys))

    assert folder("A") == folder("A") != folder("B")


def test_a_record_cannot_name_its_own_signers(root):
    use(root, None, "a")
    (entry,) = choosing.matching(open_cache(root), [Selection()])
    body = files.unseal(envelope.wrap(entry.record, None))
    body["record"]["signers"] = [f"ed25519-{'A' * 43}"]
    policy = TrustPolicy.of(read_settings({}, {}))
    assert policy.admit(envelope.unwrap(files.seal(body))).signers == []


@pytest.mark.slow
@pytest.mark.needs("obstore")
def test_source_text_is_shipped_only_on_request(cache, tmp_path):
    source = "int f() { int a_secret_name; return 7; } // a_secret_name"
    spec = kc.KernelSpec(source, functions=["f"], flags=["-Wall"], name="f", backend="ctypes")
    cache.build(spec)
    remote, bundle = tmp_path / "remote", tmp_path / "f.kcb"
    for asked in (False, True):
        sender = kc.KernelCache(remote=remote, ship_sources=asked)
        exports.push(sender, Selection(), None, check=False, replace=False)
        pushed = b"".join(path.read_bytes() for path in remote.rglob("*") if path.is_file())
        for data in (pushed, gzip.decompress(export(sender, bundle).read_bytes())):
            assert (b"a_secret_name" in data) == asked
        pod = kc.KernelCache(tmp_path / str(asked), remote=remote, on_miss="error")
        assert pod.load(spec).f() == 7 and pod.verify() == []
        shown = cli("--dir", pod.settings.root, "inspect", "f").stdout
        assert "-Wall" in shown and ("a_secret_name" in shown) == asked


def test_export_replaces_only_a_bundle(bundle, tmp_path):
    cache = open_cache(tmp_path / "ci")
    (other := tmp_path / "results.gz").write_bytes(data := gzip.compress(b"measurements" * 99))
    with pytest.raises(kc.StoreError, match="is not a bundle"):
        export(cache, other)
    assert other.read_bytes() == data
    whole = bundle.read_bytes()
    bundle.write_bytes(whole[:-20])
    for path in (bundle, write(tmp_path / "empty", "")):
        assert export(cache, path).read_bytes() == whole


def test_a_bundle_keeps_its_tags_name(root, tmp_path):
    use(root, "org/model", "ab"), use(root, None, "c")
    cli("export", tmp_path / "m.kcb", "--tag", "org/model")
    import_bundle(open_cache(tmp_path / "pod"), tmp_path / "m.kcb")
    assert names("--dir", tmp_path / "pod", "--tag", "org/model") == "ab"


def test_a_tag_is_not_shipped_while_a_full_disk_has_left_it_short(root, monkeypatch):
    use(root, "t", "a")
    append = files.append

    def append_nothing(path, data):
        if data and "/tags/" in path:
            raise OSError(errno.ENOSPC, "No space left on device")
        return append(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(files, "append", append_nothing)
        use(root, "t", "bc")
        (running := open_cache(root, tag="t")).load(echo("d"))
    running.load(echo("e"))  # There is room again, for `d` too.
    assert [(tag["entries"], tag["missing"]) for tag in cli_json("tags")] == [(5, 2)]
    with pytest.raises(kc.StoreError, match="is short"):
        choosing.matching(running, [Selection()], "t")
    use(root, "t", "bc")
    assert len(choosing.matching(running, [Selection()], "t")) == 5


def test_a_run_that_used_no_kernel_is_not_an_unknown_tag(tmp_path):
    kc.KernelCache(tag="t").builds.tiers.open_tag()
    assert "used no kernel" in cli("export", tmp_path / "t.kcb", "--tag", "t", status=1).stderr
