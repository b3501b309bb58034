"""What release 0.2.0 wrote. Every later release must open it whole: never regenerate it.

The store, the bundle and the remote hold the same entries, all of them under `TAG`. They were made
from `project/`, in /tmp/fixture, with gcc 12 and tvm-ffi 0.1.12 on the machine that `BUILT_ON`
describes:

    scale           `warm kernels.toml`, once for each of two backends
    gemm            `gemm(...).put`, for two GPUs, with folders, an executable and an input
    first, second   two runs with `--folder MYJIT_CACHE`, which also wrote its index
    add.c           `kernelcache-cc`, with the words in `compile_add`

The store's tag also has the blank line of a pruned entry. The tag was pushed twice, so its second
record in the remote includes the first. The secret half of `key.pub` signed the remote and bundle.
"""

import json
import shutil
import subprocess

import pytest

import kernelcache as kc
from kernelcache.adapters.toolchain.reports import parse_depfile
from kernelcache.base import host
from kernelcache.bundles import choosing, exports
from kernelcache.bundles.imports import import_bundle
from kernelcache.integrations import FileGroup
from kernelcache.remote import sets
from kernelcache.store.upkeep import Selection
from kernelcache.warming.reading import read_jobs
from tests.support import REPOSITORY, cli, run_python, servers, write
from tests.support.shipping import members

FIXTURES = REPOSITORY / "tests/fixtures/release-0.2"
BUILT_ON = {"os": "linux", "machine": "x86_64", "libc": "glibc 2.36"}
TAG = "team/model:1"
NAMES = ["MYJIT_CACHE index", "add.c", "first", "gemm", "gemm", "scale", "scale", "second"]

HERE = host.platform_abi()
runs_here = pytest.mark.skipif(
    HERE | {"libc": ""} != BUILT_ON | {"libc": ""}
    or not host.no_newer_than(HERE["libc"])(BUILT_ON["libc"]),
    reason="an x86-64 Linux with glibc 2.36 or later is absent",
)
with_remote = [pytest.mark.slow, pytest.mark.needs("obstore", "cryptography")]


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The project at another path, on a machine with no compiler, where a miss is an error."""
    monkeypatch.setenv("PATH", str(tmp_path / "no programs"))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("KERNELCACHE_ON_MISS", "error")
    return shutil.copytree(FIXTURES / "project", tmp_path / "moved project")


@pytest.fixture(params=["store", "bundle", pytest.param("remote", marks=with_remote)])
def old(request, project, root, monkeypatch):
    """A cache with the entries, which came from the store, the bundle or the remote."""
    if request.param == "store":
        shutil.copytree(FIXTURES / "store", root, copy_function=shutil.copy)
        monkeypatch.setenv("KERNELCACHE_TRUSTED_DIRS", str(root))
    elif request.param == "bundle":
        import_bundle(kc.KernelCache(), FIXTURES / "bundle.kcb")
    else:
        kc.KernelCache(
            remote=FIXTURES / "remote", trusted_keys=FIXTURES / "key.pub"
        ).builds.tiers.pull(TAG)
    return kc.KernelCache()


def gemm(arch, project, cache):
    options = {"toolchain": None, "roots": {"project": project}, "cache": cache}
    return FileGroup("myjit", "k1", target=f"cuda:{arch}", **options)


def compile_add(project):
    words = ["gcc", "-Wall", "-MD", f"-I{project}/include", "-c", project / "add.c", "-o", "add.o"]
    code = "from kernelcache.launcher.main import cc; sys.exit(cc())"
    return run_python(code, *words, cwd=project)


def contents(bundle):
    """Each member by name, without the signatures."""
    return {
        member.name: json.loads(data)["body"]["record"]
        if member.name.startswith("records/")
        else data
        for member, data in members(bundle)
    }


def test_it_lists_verifies_and_travels(old, tmp_path):
    assert sorted(entry.name for entry in old.entries(internal=True)) == NAMES
    assert old.verify() == []
    whole = kc.KernelCache(old.settings.root, ship_sources=True)
    exports.export_bundle(whole, choosing.matching(old, [Selection()]), tmp_path / "again.kcb")
    assert contents(tmp_path / "again.kcb") == contents(FIXTURES / "bundle.kcb")


@pytest.mark.parametrize("old", ["store"], indirect=True)
def test_the_stores_tag_has_every_entry(old):
    assert sorted(record.name for _, record in choosing.matching(old, [Selection()], TAG)) == NAMES


def test_a_group_comes_back_with_its_folders_modes_and_inputs(old, project, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "platform_abi", BUILT_ON.copy)
    for arch in ("sm_80", "sm_90"):
        assert gemm(arch, project, old).copy_to(tmp_path / arch)
        assert (tmp_path / arch / "lib/gemm.cubin").read_text() == arch
        assert subprocess.check_output([tmp_path / arch / "bin/tool"]) == b"tool\n"
    write(project / "include/factor.h", "#define FACTOR 8\n")
    with pytest.raises(kc.CacheMiss, match=r"include/factor\.h changed"):
        gemm("sm_90", project, old).get()


def test_a_cache_folders_entries_are_no_snapshot(old):
    """They were bound to no program, so `run` compiles once more."""
    (record,) = (file.record for file in old.builds.store.scan() if file.record.name == "first")
    with pytest.raises(kc.CacheMiss, match="left the program and the machine out of its key"):
        FileGroup(record.parts["framework"], record.parts["key"], cache=old).get()
    script = 'for file in "$MYJIT_CACHE"/*; do test ! -e "$file"; done'
    cli("run", "--folder", "MYJIT_CACHE", "/bin/sh", "-c", script)


@runs_here
def test_the_manifests_kernels_run(old, project):
    modules = [old.load(job.spec) for job in read_jobs(project / "kernels.toml")]
    results = [(module.cache_info.backend, module.scale(2)) for module in modules]
    assert results == [("tvm_ffi", 42), ("ctypes", 42)]


@runs_here
def test_the_launcher_repeats_a_compile(old, project):
    assert f"{project}/add.c:3:22: warning: unused variable" in compile_add(project).stderr
    (entry,) = old.entries(name="add.c")
    assert (project / "add.o").read_bytes() == entry.library_path.read_bytes()
    prerequisites = parse_depfile((project / "add.d").read_text())
    assert prerequisites == [f"{project}/add.c", f"{project}/include/factor.h"]


@pytest.mark.slow
@pytest.mark.needs("cryptography")
def test_the_bundles_signatures_hold(root):
    cache = kc.KernelCache(root, trusted_keys=FIXTURES / "key.pub")
    rows = import_bundle(cache, FIXTURES / "bundle.kcb")
    assert [row.action for row in rows] == ["added"] * len(NAMES)


@pytest.mark.slow
@pytest.mark.needs("obstore")
def test_the_remotes_listing_summary_and_samples_are_read(project, monkeypatch):
    monkeypatch.setattr(host, "platform_abi", BUILT_ON.copy)
    client = kc.KernelCache(remote=FIXTURES / "remote").builds.tiers.client
    assert sorted(file.record.name for file in sets.listing(client, TAG)) == NAMES
    with servers.web_server(FIXTURES / "remote") as server:
        cache = kc.KernelCache(remote=server.url)
        spec = read_jobs(project / "kernels.toml")[0].spec
        assert "N=3 became N=4" in cache.explain(spec.replace(defines={"N": 4})).reason
        server.requests.clear()
        assert gemm("sm_80", project, cache).get()["lib/gemm.cubin"].read_text() == "sm_80"
    assert {request.split("/")[2] for request in server.requests} == {"index", "summaries", "blobs"}
