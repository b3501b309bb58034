import json
import os
import sys

import pytest

import kernelcache as kc
from kernelcache.remote import signing
from kernelcache.settings import _PARSERS, read_settings
from tests.support import run_python, write
from tests.support.shipping import echo, open_cache


@pytest.mark.parametrize(
    "url",
    [
        "ftp://ci:hunter2@127.0.0.1",
        "s3://key:hunter2@bucket",
        "s3://bucket?secret=hunter2",
        "http://ci:hunter2/x@127.0.0.1",
        "http://ci:12/hunter2@127.0.0.1",
        "ci:hunter2@127.0.0.1",
        "file://relative/hunter2",
    ],
)
def test_a_bad_remote_is_refused_without_quoting_it(url):
    with pytest.raises(kc.SpecError, match="bad remote in the arguments") as caught:
        kc.KernelCache(remote=url)
    assert "hunter2" not in str(caught.value)


def test_config_paths_start_at_the_file_and_arguments_turn_settings_off(tmp_path):
    folder = tmp_path / "config/kernelcache"
    lines = ['remote = "./r"', 'trusted-keys = "ci.pub"', "remote_upload = true", 'record = "s"']
    write(folder / "config.toml", "\ufeff" + "\r\n".join(lines))
    settings = kc.KernelCache().settings
    assert (settings.remote, settings.remote_upload) == ((folder / "r").as_uri(), True)
    assert (settings.trusted_keys, settings.record) == ((folder / "ci.pub",), folder / "s")
    settings = kc.KernelCache(remote=False, record=False).settings
    assert (settings.remote, settings.record) == (None, None)
    with pytest.raises(kc.SpecError, match="neither true nor false"):
        kc.KernelCache(trust_pickles="maybe")


def test_without_obstore_a_remote_is_one_warning(root, tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "obstore.exceptions", None)
    cache = open_cache(root, remote=tmp_path / "remote")
    assert [cache.load(echo(text)).text for text in "ab"] == ["a 1", "b 1"]
    assert caplog.text.count("`remote` extra") == 1


def test_a_local_hit_imports_nothing_heavy(cache, tmp_path):
    spec = kc.KernelSpec("int f() { return 1; }", functions=["f"], backend="ctypes")
    cache.build(spec)
    code = """
        assert kc.load(sys.argv[1], functions=["f"], backend="ctypes").cache_info.origin == "disk"
        assert {"warm", "load_prebuilt"} <= set(dir(kc))
        print(json.dumps(list(sys.modules)))
    """
    variables = {"KERNELCACHE_REMOTE": tmp_path / "r", "KERNELCACHE_RECORD": tmp_path / "s.jsonl"}
    imported = set(json.loads(run_python(code, spec.source, **variables).stdout))
    heavy = {"pydantic", "filelock", "obstore", "cryptography", "typer", "rich", "torch", "tvm_ffi"}
    assert not imported & heavy


def test_a_url_among_the_layers_is_refused(root, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_LAYERS", "/opt/kernels:s3://bucket/kernels")
    with pytest.raises(kc.SpecError, match="give a URL as remote"):
        kc.KernelCache(root)


def test_a_variable_named_after_root_is_pointed_to_dir(root, monkeypatch, caplog):
    monkeypatch.setenv("KERNELCACHE_ROOT", str(root))
    kc.KernelCache(root)
    assert "did you mean 'KERNELCACHE_DIR'" in caplog.text


SECRET = "ed25519.secret-" + "s" * 43
EVERY = {
    "root": "a $b",
    "max_size": "1234567B",
    "on_miss": "warn",
    "layers": ["x:y", "z"],
    "trusted_dirs": "p:q",
    "compile_timeout": "0.01ms",
    "remote": "./a remote",
    "remote_upload": True,
    "remote_timeout": "7min",
    "record": "r.jsonl",
    "trusted_keys": ["a,b.pub", "ed25519-" + "k" * 43],
    "signing_key": "ci.key",
    "trust_pickles": True,
    "trust_http": True,
    "ship_sources": True,
    "precompile_headers": False,
    "tag": "model",
    "verbose": True,
}
SECRETS = f'signing_key = "{SECRET}"\nremote = "https://ci:hunter2@127.0.0.1"\ntag = "off"'


@pytest.mark.parametrize(
    ("arguments", "config"),
    [({}, ""), (EVERY, ""), ({"trusted_keys": ""}, ""), ({"tag": False}, SECRETS), ({}, None)],
)
def test_a_child_elsewhere_reads_back_equal_settings(tmp_path, monkeypatch, arguments, config):
    assert EVERY.keys() == _PARSERS.keys()
    monkeypatch.delenv("KERNELCACHE_DIR", raising=False)
    path = write(tmp_path / "config/kernelcache/config.toml", config or "")
    if config is None:
        path.unlink()
        path.symlink_to("gone")
    parent = read_settings(arguments, os.environ)
    variables = parent.variables()
    assert parent.root_is_default == ("root" not in arguments)
    assert SECRET not in str(variables)
    assert "hunter2" not in str(variables)

    write(tmp_path / "other/kernelcache/config.toml", 'remote = "/r"\ntrusted_keys = "k"\nbad = 1')
    for name in ("HOME", "XDG_CONFIG_HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "other"))
    monkeypatch.chdir(tmp_path / "other")
    child = read_settings({}, os.environ | variables)
    assert (child, child.variables()) == (parent, variables)
    assert bool(child.doubt("trusted_keys")) == bool(parent.doubt("trusted_keys"))
    assert not read_settings({"root": "named"}, variables).root_is_default


def test_a_secret_key_reaches_a_child_only_if_a_variable_held_it(monkeypatch):
    variables = read_settings({"signing_key": SECRET}, {}).variables()
    assert SECRET not in str(variables)
    assert read_settings({}, variables).doubt("signing_key")
    monkeypatch.setenv("KERNELCACHE_SIGNING_KEY", SECRET)
    assert read_settings({}, read_settings({}, os.environ).variables()).signing_key == SECRET


def test_variables_in_the_paths_of_config_toml_are_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("WHO", "me")
    write(tmp_path / "config/kernelcache/config.toml", 'layers = ["/a/$WHO/$$", "/${WHO}2"]')
    assert list(map(str, kc.KernelCache().settings.layers)) == ["/a/me/$", "/me2"]
    monkeypatch.setenv("WHO", "")
    with pytest.raises(kc.SpecError, match="names a variable that is not set"):
        kc.KernelCache()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ('max_size = "1G"\nMAX-SIZE = "2G"', "sets max_size twice"),
        ('\r\ntag =\u00a0"a"', "line 2, column 6.*NO-BREAK SPACE"),
        ("tag = \u201ca\u201d", "LEFT DOUBLE QUOTATION MARK"),
        ("tag =\n", r"line 1, column 6\)$"),
    ],
)
def test_a_faulty_config_is_refused_with_its_cause(tmp_path, config, cause):
    write(tmp_path / "config/kernelcache/config.toml", config)
    with pytest.raises(kc.SpecError, match=cause):
        kc.KernelCache()


def test_variables_as_a_file_from_windows_gives_them(monkeypatch):
    given = {"DIR": "/cache\r", "TAG": "model\r", "SIGNING_KEY": f"\ufeff{SECRET}\r"}
    for name, text in (given | {"TRUSTED_KEYS": f'"{SECRET}"'}).items():
        monkeypatch.setenv(f"KERNELCACHE_{name}", text)
    settings = read_settings({}, read_settings({}, os.environ).variables())
    assert (str(settings.root), settings.tag, settings.signing_key) == ("/cache", "model", SECRET)
    with pytest.raises(kc.SpecError, match="an item is not a public key"):  # It is not quoted.
        signing.trusted_keys(settings)
