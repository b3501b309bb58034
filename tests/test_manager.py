"""Specs, settings, tiers and hooks."""

import copy
import logging
import re
from pathlib import Path

import numpy as np
import pytest

import kernelcache as kc
from tests.support import AXPY, LOAD_VALUE, REPOSITORY, run_python, value_spec, write


def test_build_then_memory_then_disk_in_another_process(cxx, cache):
    spec = kc.KernelSpec(AXPY, functions=["axpy"])
    module = cache.load(spec)
    x, y = np.arange(4, dtype="f4"), np.ones(4, "f4")
    module.axpy(2.0, x, y, 4)
    assert y.tolist() == [1, 3, 5, 7]
    info = module.cache_info
    assert (info.origin, info.target, info.backend) == ("built", "cpu", "tvm_ffi")
    assert info.library_path == cache.entries()[0].library_path and info.library_path.is_file()
    assert cache.load(spec.replace(name="other", backend="tvm_ffi", target="CPU")) is module
    assert (cache.stats.builds, cache.stats.memory_hits, cache.stats.disk_hits) == (1, 1, 0)

    runs = len(cxx.runs)
    code = "i = kc.load(sys.argv[1], functions=['axpy']).cache_info; print(i.origin, i.key)"
    assert run_python(code, AXPY).stdout.split() == ["disk", info.key]
    assert len(cxx.runs) == runs


def test_a_hit_imports_nothing_heavy():
    run_python(LOAD_VALUE, 1)
    out = run_python(LOAD_VALUE + "print(*sys.modules)", 1).stdout.split()
    assert out[:2] == ["1", "disk"]
    assert not {"torch", "tvm_ffi", "pydantic", "filelock", "typer", "rich", "numpy"} & set(out)


def test_importing_and_listing_create_nothing(root):
    run_python("kc.KernelCache().entries()")
    assert not root.exists()


@pytest.mark.parametrize(
    "change",
    [
        {"flags": ["-O1", "-O2"]},
        {"defines": {"VALUE": 2}},
        {"salt": "x"},
        {"link_flags": ["-lm"]},
        {"backend": "tvm_ffi"},
        {"target": "cpu:native"},
        {"functions": []},
    ],
)
def test_each_field_is_keyed(cache, change):
    spec = value_spec(defines={"VALUE": 1}, flags=["-O2", "-O1"])
    assert cache.build(spec).key != cache.build(spec.replace(**change)).key


def test_a_spec_is_an_immutable_value():
    flags, defines = ["-O2"], {"B": 1, "A": True}
    spec = kc.KernelSpec("x", flags=flags, defines=defines)
    flags.append("-g")
    defines["C"] = 3
    assert (
        spec
        == kc.KernelSpec("x", flags="-O2", defines={"A": None, "B": "1"})
        == copy.deepcopy(spec)
    )
    with pytest.raises(AttributeError):
        spec.salt = "x"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"target": "tpu"}, "unknown target 'tpu'.*cpu, cuda, metal"),
        ({"target": "cpu:avx"}, "cpu:x86-64-v3"),
        ({"target": "cuda:hopper"}, "cuda:sm_90a"),
        ({"backend": "ctype"}, "did you mean 'ctypes'"),
        ({"backend": "nvrtc"}, "is for cuda.*valid for cpu: auto, tvm_ffi, ctypes"),
        ({"functions": ["f(); evil"]}, "not a function's name"),
        ({"defines": {"A B": 1}}, "not a C identifier"),
        ({"defines": {"A": "1\n#error"}}, "one line"),
        ({"flags": ["-o", "x"]}, "remove -o"),
        ({"flags": {"-O2"}}, "order of flags counts"),
        ({"source": "absent.cpp"}, r"pass Path\('absent.cpp'\)"),
        ({"target": "gpu"}, "did you mean 'cuda'"),
        ({"source": Path("absent.cpp")}, "cannot read source .*absent.cpp"),
        ({"source": []}, "empty list"),
        ({"source": b"x"}, "not bytes"),
        ({"source": "x" * (65 << 20)}, "limit of 64 MiB"),
    ],
)
def test_a_wrong_spec_says_what_is_valid(fields, message):
    with pytest.raises(kc.SpecError, match=message):
        kc.load(**{"source": "int f();", **fields})


def test_a_module_by_attribute_and_by_name(cache):
    source = "int unwrap() { return 1; } int g() { return 2; }"
    module = cache.load(kc.KernelSpec(source, functions=["unwrap", "g"]))
    assert module["unwrap"]() == 1 and module.g is module["g"] and module.unwrap().g() == 2
    with pytest.raises(AttributeError, match=r"no kernel 'h'.*unwrap, g"):
        module.h  # noqa: B018


def test_arguments_beat_variables_which_beat_the_config(tmp_path, monkeypatch):
    text = '\ufeffMAX_SIZE = "10 GB"\r\non_miss = "Warn"\r\nlayers = "shared"\r\n'
    monkeypatch.setattr("kernelcache.settings.user_folder", lambda _: tmp_path / "kernelcache")
    config = write(tmp_path / "kernelcache/config.toml", text)
    settings = kc.KernelCache().settings
    assert (settings.max_size, settings.on_miss) == (10**10, "warn")
    assert settings.layers == (config.parent / "shared",)
    monkeypatch.setenv("KERNELCACHE_MAX_SIZE", "1g")
    assert kc.KernelCache().settings.max_size == 2**30
    assert kc.KernelCache(max_size="5B").settings.max_size == 5
    with pytest.raises(kc.SpecError, match="did you mean 'on_miss'"):
        kc.KernelCache(onmiss="error")
    monkeypatch.setenv("KERNELCACHE_MAX_SIZE", "lots")
    with pytest.raises(kc.SpecError, match="KERNELCACHE_MAX_SIZE: 'lots' is not a size"):
        kc.KernelCache()


def test_the_reason_for_a_miss_is_explained_logged_and_raised(root, cache, caplog):
    cache.load(value_spec(1, flags=["-O2"]))
    spec, reason = value_spec(1, flags=["-O3"]), "flags: -O2 became -O3"
    assert not cache.explain(spec).hit and reason in str(cache.explain(spec))
    with pytest.raises(kc.CacheMiss, match=reason):
        kc.KernelCache(root, on_miss="error").load(spec)
    assert cache.stats.builds == len(cache.entries()) == 1
    with caplog.at_level(logging.INFO, "kernelcache"):
        cache.load(spec)
        kc.KernelCache(root, on_miss="warn").load(value_spec(2))
    assert [record.levelname for record in caplog.records] == ["INFO", "WARNING"]
    assert reason in caplog.messages[0] and cache.explain(spec).hit


def test_what_a_hook_returns_is_keyed(root, cache):
    seen, spec = [], value_spec(1)
    key = cache.build(spec).key
    assert kc.KernelCache(root, hook=lambda *args: seen.append(args)).build(spec).key == key
    assert seen == [(spec.source, "cpu")]
    answers = ["3", "2"]
    hooked = kc.KernelCache(root, hook=lambda source, target: source.replace("1", answers.pop()))
    assert [hooked.load(spec).f(), hooked.load(spec).f()] == [2, 3]
    for result, message in [(b"\0", "no stated format"), ((b"\0", "cubin"), "this backend takes")]:
        with pytest.raises(kc.SpecError, match=message):
            kc.KernelCache(root, hook=lambda source, target, result=result: result).load(spec)
    with pytest.raises(ZeroDivisionError):
        kc.KernelCache(root, hook=lambda source, target: 1 / 0).load(spec)


def test_submit_builds_in_the_background(cache):
    futures = [cache.submit(value_spec(value)) for value in (1, 2, 1, "nonsense")]
    assert [future.result().f() for future in futures[:3]] == [1, 2, 1]
    assert isinstance(futures[3].exception(), kc.CompileError) and cache.stats.builds == 2


def test_the_public_names_are_those_in_the_docs():
    text = "".join(page.read_text() for page in (REPOSITORY / "docs").rglob("*.md"))
    assert set(re.findall(r"\bkc\.([A-Za-z_]+)", text)) - {"argN"} == set(kc.__all__)
