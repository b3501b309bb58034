"""A store that release 0.1.0 wrote. Every later release must open it whole: never regenerate it."""

import shutil

import pytest

import kernelcache as kc
from kernelcache.adapters.shared_library import backend as native
from kernelcache.base import host
from tests.support import REPOSITORY, BytesAdapter, bytes_spec, cli_json, value_spec, write

BUILT_ON = {"os": "linux", "machine": "x86_64", "libc": "glibc 2.36"}


def specs(folder):
    write(folder / "value.h", "#define VALUE 42\n")
    return [
        bytes_spec("kept"),
        value_spec(
            before="#include <value.h>", include_dirs=[folder], flags=["-O1"], name="answer"
        ),
    ]


@pytest.fixture
def old(root, monkeypatch):
    shutil.copytree(REPOSITORY / "tests/fixtures/store-v1", root, copy_function=shutil.copy)
    monkeypatch.setattr(host, "platform_abi", BUILT_ON.copy)
    monkeypatch.setenv("CXX", "no-compiler")
    return kc.KernelCache(root, adapters=[BytesAdapter()], on_miss="error", trusted_dirs=[root])


def test_it_lists_verifies_and_hits(old, tmp_path):
    text, compiled = specs(tmp_path)
    assert sorted(entry.name for entry in old.entries()) == ["answer", "kept"] and not old.verify()
    assert old.load(text).text == "kept" and old.explain(compiled).hit
    assert cli_json("inspect", "answer")["sources"][0]["text"] == compiled.source
    write(tmp_path / "value.h", "#define VALUE 43\n")
    assert "header value.h changed" in str(old.explain(compiled))


@pytest.mark.parametrize("backend", ["ctypes", "tvm_ffi"])
@pytest.mark.parametrize("precompiled", [False, True])
def test_with_the_same_compiler_a_safe_kernel_of_recipe_1_hits(monkeypatch, backend, precompiled):
    spec = value_spec(7, backend=backend)
    with monkeypatch.context() as old:
        old.setattr(native, "RECIPE_VERSION", "1")
        old.delitem(native.BINDING_ABI, "binding")
        plan = (cache := kc.KernelCache()).plan(spec)
        build = plan.build

        def as_then(folder):
            built = build(folder)
            built.commands[0] += ["-include", "kc.opening.h"] * precompiled
            return built

        plan.build = as_then
        cache.store(plan)
    pod = kc.KernelCache(on_miss="error")
    if precompiled:
        with pytest.raises(kc.CacheMiss, match="precompiled headers"):
            pod.load(spec)
    else:
        assert pod.load(spec).f() == 7
        assert kc.KernelCache().explain(spec).hit == (backend == "ctypes")
    monkeypatch.setenv("CXX", "c++ -DOTHER")
    assert not kc.KernelCache(on_miss="error").explain(spec).hit
