"""`explain --tag`: whether a tag will serve this image and machine."""

import json
import sys

import pytest

import kernelcache as kc
from kernelcache.integrations import FileGroup, this_machine
from tests.integrations.programs import truncate
from tests.support import cli, need_package, value_spec, write


@pytest.fixture
def image(tmp_path, monkeypatch):
    """The tag `model`, with a kernel of ours and a group of the package `toy`."""
    write(tmp_path / "site/toy.py", "__version__ = '1.0'")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    cache = kc.KernelCache(tag="model")
    cache.load(value_spec(1, name="ours"))
    keyed = ["toy", "python", "compiler", "$TOY_FLAGS"]
    FileGroup("toy", "k", name="theirs", keyed=keyed, cache=cache).put({"a.bin": b"binary"})
    sys.modules.pop("toy")
    return cache


def verdicts(*options, status, **variables):
    done = cli(*options, "explain", "--tag", "model", "--json", status=status, **variables)
    return {row["name"]: (row["fits"], row["reason"]) for row in json.loads(done.stdout)}


def test_it_names_what_differs_and_what_only_a_run_can_judge(image, tmp_path):
    assert {name: fits for name, (fits, _) in verdicts(status=0).items()} == {
        "ours": True,
        "theirs": None,
    }
    assert "Only a run can judge 1 of 2" in cli("explain", "--tag", "model", PATH="").stdout
    write(tmp_path / "site/toy.py", "__version__ = '2.0.1'")
    changed = "TOY_FLAGS: unset became -O3; toy: 1.0 became 2.0.1"
    assert verdicts(status=1, TOY_FLAGS="-O3")["theirs"] == (False, changed)


def test_another_machine_an_old_key_and_damage_do_not_fit(image):
    cores = this_machine("cores")["cores"]
    for name, framework, options in [
        ("split", "toy", {"machine": {"cores": "999"}}),
        ("cubin", "toy", {"target": "cuda:sm_35"}),
        ("old", "jax", {}),
    ]:
        FileGroup(framework, name, cache=image, **options).put({"a": b""})
    truncate(*image.entries(name="theirs"))
    found = verdicts(status=1)
    assert found.pop("ours") == (True, "") and not any(fits for fits, _ in found.values())
    assert f"cores: 999 became {cores}" in found["split"][1]
    assert "it is for sm_35" in found["cubin"][1] and "older release" in found["old"][1]
    assert found["theirs"][1] == "its files are damaged"
    assert "has no tag 'mode'" in cli("explain", "--tag", "mode", status=1).stderr


@pytest.mark.slow
def test_a_tag_in_the_remote_is_judged_and_not_kept(image, tmp_path):
    need_package("obstore")
    (remote := tmp_path / "remote").mkdir()
    FileGroup("toy", "graph", pickles=True, cache=image).put({"a.pkl": b"."})
    variables = {"KERNELCACHE_REMOTE": remote, "KERNELCACHE_TRUST_PICKLES": 1}
    cli("push", "--tag", "model", **variables)
    pod = ("--dir", tmp_path / "pod")
    assert verdicts(*pod, status=0, **variables).keys() == {"ours", "theirs", "graph"}
    assert "holds pickles" in verdicts(*pod, status=1, KERNELCACHE_REMOTE=remote)[""][1]
    assert kc.KernelCache(tmp_path / "pod").entries() == []


def test_doctor_fails_only_for_what_is_configured_and_broken(tmp_path):
    skip = {"KERNELCACHE_SKIP": "tvm_ffi"}
    cli("doctor", **skip)
    for name in ("KERNELCACHE_LAYERS", "KERNELCACHE_DIR", "CXX"):
        cli("doctor", status=1, **skip, **{name: write(tmp_path / "file", "") / "absent"})
