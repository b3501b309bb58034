"""`export --format layer`, and the layers of packages."""

import os
import shutil

import pytest

from kernelcache.integrations import FileGroup
from kernelcache.remote import signing
from tests.support import REPOSITORY, cli, cli_json, need_program, run_python, write
from tests.support.shipping import echo, open_cache, use


def tree(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def offer(site, value):
    write(site / "x-1.dist-info/METADATA", "Name: x\nVersion: 1\n")
    write(site / "x-1.dist-info/entry_points.txt", f"[kernelcache.layers]\nx = {value}\n")


def test_a_layer_is_clean_and_replaces_only_a_layer(root, tmp_path):
    use(root, "old", ["gone"])
    use(root, "new/1", ["kept"])
    layer = write(tmp_path / "layer/__init__.py", "# mine").parent
    umask = os.umask(0o077)
    try:
        for tag in ("old", "new/1"):
            cli("export", "--format", "layer", layer, "--tag", tag)
    finally:
        os.umask(umask)
    assert sorted(os.listdir(layer)) == ["__init__.py", "kernelcache-layer.json", "v1"]
    assert sorted(os.listdir(layer / "v1")) == ["blobs", "records", "tags"]
    assert {path.stat().st_mode & 0o777 for path in (layer / "v1").rglob("*")} == {0o644, 0o755}
    assert not any(b'"text"' in data for data in tree(layer).values() if data)
    assert use(tmp_path / "pod", None, ["kept", "gone"], layers=[layer]) == ["disk", "built"]
    listed = cli_json("tags", KERNELCACHE_DIR=tmp_path / "pod", KERNELCACHE_LAYERS=layer)
    assert [(row["name"], row["entries"]) for row in listed] == [("new/1", 1)]

    use(layer, None, ["built in it"])
    notes = write(tmp_path / "notes/todo.txt", "mine")
    before = tree(tmp_path / "notes"), tree(layer)
    for place, why in ((notes.parent, "todo.txt"), (notes, "not a folder"), (layer, "root")):
        assert why in cli("export", "--format", "layer", place, status=1).stderr
    assert (tree(tmp_path / "notes"), tree(layer)) == before


def test_a_failed_export_leaves_the_earlier_layer(root, tmp_path):
    entry = open_cache(root).build(echo())
    cli("export", "--format", "layer", layer := tmp_path / "layer")
    before = tree(layer)
    entry.library_path.write_text("broken")
    assert "damaged" in cli("export", "--format", "layer", layer, status=1).stderr
    assert tree(layer) == before


@pytest.mark.slow
def test_trusted_keys_rule_a_named_layer_but_not_a_package(root, tmp_path, key, monkeypatch):
    use(root, None, ["one"])
    layer, other = tmp_path / "site/keyed/kernels", signing.SecretKey.generate().public
    cli("export", "--format", "layer", layer, KERNELCACHE_SIGNING_KEY=key)

    def hits(**settings):
        return open_cache(tmp_path / "pod", **settings).explain(echo()).hit

    assert hits(layers=[layer], trusted_keys=[f"{key}.pub"])
    assert not hits(layers=[layer], trusted_keys=[other])
    offer(tmp_path / "site", "keyed.kernels")
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert hits(trusted_keys=[other])


def test_a_package_serves_a_framework_of_the_same_release_only(root, tmp_path, monkeypatch):
    def group(tool, release):
        return FileGroup("myjit", tool, toolchain={tool: release}, cache=open_cache(root))

    for tool in ("compiler", "myjit"):
        group(tool, "1").put({"code": write(tmp_path / "code", tool)})
    cli("export", "--format", "layer", tmp_path / "site/grouped/kernels")
    shutil.rmtree(root)
    offer(tmp_path / "site", "grouped.kernels")
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert group("compiler", "2").get() and group("myjit", "1").get()
    assert not group("myjit", "2").get()
    assert cli_json("inspect", "myjit", PYTHONPATH=tmp_path / "site")["store"].endswith("kernels")


def test_an_offer_of_nothing_costs_one_warning(root, tmp_path, monkeypatch, caplog):
    offer(tmp_path, "absent.kernels")
    monkeypatch.syspath_prepend(tmp_path)
    assert use(root, None, ["one", "two"]) == ["built", "built"]
    assert caplog.text.count("absent.kernels") == 1


def test_a_hit_in_the_root_does_not_search_the_packages(root, monkeypatch):
    use(root, None, ["one"])
    monkeypatch.setattr("kernelcache.cache.packages.offered", lambda _: pytest.fail("searched"))
    assert use(root, None, ["one"]) == ["disk"]


@pytest.mark.slow
def test_a_packages_kernels_fit_any_compiler_but_no_other_source(tmp_path):
    built = shutil.copytree(REPOSITORY / "examples/library", tmp_path / "built")
    clang, main = need_program("clang++"), "import saxpy.__main__"
    run_python(main, cwd=built, CXX=need_program("g++"))
    compile_ = "from kernelcache.launcher.main import cc; cc()"
    words = ("-c", write(tmp_path / "k.cpp", "int f() { return 1; }"), "-o", tmp_path / "k.o")
    run_python(compile_, "g++", *words, cwd=tmp_path)
    assert cli_json("export", "--format", "layer", built / "saxpy/kernels")["entries"] == 2
    site = built.rename(tmp_path / "site")
    offer(site, "saxpy.kernels")
    (site / "saxpy/kernels").chmod(0o777)
    user = {"cwd": tmp_path, "PYTHONPATH": site, "KERNELCACHE_DIR": tmp_path / "user"}

    for tools in ({"CXX": clang}, {"PATH": tmp_path / "nothing"}):
        done = run_python(main, **user, **tools)
        assert (done.stdout, done.stderr) == ("[1. 3. 5. 7.] disk\n", "")
    run_python(main, **user, CXX=clang, KERNELCACHE_TAG="model")
    assert [row["fits"] for row in cli_json("explain", "--tag", "model", **user, CXX=clang)] == [
        True
    ]
    run_python(compile_, clang, *words, **user)  # Here the caller chose the compiler.
    assert b"clang" in (tmp_path / "k.o").read_bytes()
    source = site / "saxpy/saxpy.cpp"
    source.write_text(source.read_text().replace("+=", "-="))
    assert run_python(main, **user, CXX=clang).stdout == "[ 1. -1. -3. -5.] built\n"
