"""Inputs that change where no ordinary check looks, and stored binaries that stop loading."""

import enum
import os
import subprocess
import threading

import numpy as np
import pytest

import kernelcache as kc
from tests.support import BytesAdapter, bytes_spec, need_program, run_python, value_spec, write


def test_a_stamp_from_one_image_says_nothing_of_the_next(tmp_path):
    """Every file of a squashfs image has the same time, and its inode goes by its place."""
    code = """
    from types import SimpleNamespace
    def stat(path, real=os.stat, **options):
        found = real(path, **options)
        if not str(path).endswith("tile.h"):
            return found
        fixed = dict(st_ino=1, st_dev=0, st_mtime_ns=0, st_ctime_ns=0)
        return SimpleNamespace(st_mode=found.st_mode, st_size=found.st_size, **fixed)
    os.stat = stat
    source = "#include <tile.h>\\nint f() { return TILE; }"
    module = kc.load(source, functions=["f"], backend="ctypes", include_dirs=[sys.argv[1]])
    print(module.f(), module.cache_info.origin)"""
    seen = []
    for tile in (32, 32, 64):
        write(tmp_path / "image/tile.h", f"#define TILE {tile}")
        seen.append(run_python(code, tmp_path / "image").stdout.strip())
    assert seen == ["32 built", "32 disk", "64 built"]


@pytest.mark.parametrize("behind_a_script", [False, True])
def test_a_binary_wrapper_is_asked_again_by_each_cache(
    root, tmp_path, monkeypatch, behind_a_script
):
    program = 'int main(int n, char** v) { v[0] = getenv("REAL"); return execvp(v[0], v); }'
    source = write(tmp_path / "w.c", f"#include <stdlib.h>\n#include <unistd.h>\n{program}")
    subprocess.run(["cc", source, "-o", wrapper := tmp_path / "mpicxx"], check=True)
    if behind_a_script:
        wrapper = write(tmp_path / "script", f'#!/bin/sh\nexec {wrapper} "$@"\n', 0o755)
    monkeypatch.setenv("CXX", str(wrapper))
    real, seen = need_program("c++"), []
    for value in (1, 2, 1):
        script = write(
            tmp_path / f"real{value}", f'#!/bin/sh\nexec {real} -DVALUE={value} "$@"\n', 0o755
        )
        monkeypatch.setenv("REAL", str(script))
        module = kc.KernelCache(root).load(value_spec())
        seen.append((module.f(), module.cache_info.origin))
    assert seen == [(1, "built"), (2, "built"), (1, "disk")]


def test_submit_takes_the_folder_and_sources_as_they_are_when_it_is_called(
    root, tmp_path, monkeypatch
):
    go, futures = threading.Event(), []
    cache = kc.KernelCache(root, hook=lambda source, target: go.wait() and None)
    for number in (1, 2):
        monkeypatch.chdir(write(tmp_path / f"{number}/inc/v.h", f"#define V {number}").parents[1])
        source = write(tmp_path / "k.cpp", f"#include <v.h>\nint f() {{ return {number}0 + V; }}")
        futures.append(
            cache.submit(kc.KernelSpec(source, functions=["f"], flags=["-Iinc"], backend="ctypes"))
        )
    monkeypatch.chdir("/")
    go.set()
    assert [future.result().f() for future in futures] == [11, 22]
    assert isinstance(cache.submit(kc.KernelSpec(tmp_path / "absent.c")).exception(), kc.SpecError)


class Lister:
    name, targets = "lister", ("cpu", "abacus")

    def identity(self, spec):
        return {}

    def compile(self, spec):
        files = sorted(path for folder in spec.include_dirs for path in folder.rglob("*.txt"))
        return {"text": "".join(path.read_text() for path in files), "spec": spec}


class StoringLister(Lister):
    def build(self, spec, workdir):
        return kc.Library(write(workdir / "out", self.compile(spec)["text"]))

    def load(self, library):
        return {"text": library.path.read_text(), "device": library.device}


@pytest.mark.parametrize("adapter", [Lister(), StoringLister()])
def test_an_adapters_include_dirs_count_by_their_content(root, tmp_path, adapter):
    cache = kc.KernelCache(root, adapters=[adapter])

    def text(folder):
        return cache.load(
            kc.KernelSpec("k", backend="lister", include_dirs=[tmp_path / folder])
        ).text

    write(tmp_path / "a/v.txt", "A"), write(tmp_path / "b/v.txt", "B")
    assert [text("a"), text("b"), text("a")] == ["A", "B", "A"] and cache.stats.builds == 2
    write(tmp_path / "a/v.txt", "C")
    assert text("a") == "C"
    write(tmp_path / "a/w/new.txt", "D")
    assert text("a") == "CD"


def test_an_adapter_gets_a_changed_source_with_its_name_and_folder(root, tmp_path):
    cache = kc.KernelCache(root, adapters=[Lister()], hook=lambda text, target: text + "!")
    for source in (write(tmp_path / "k.x", "a"), kc.Source("k.x", "a", folder=str(tmp_path))):
        got = cache.load(kc.KernelSpec(source, backend="lister")).spec.source
        assert got == kc.Source("k.x", "a!", folder=str(tmp_path))


def test_each_device_of_a_new_kind_gets_its_own_module(root):
    cache = kc.KernelCache(root, adapters=[Lister()])
    targets = ["abacus:0", "abacus:1", "abacus:b, a"]
    seen = [cache.load(kc.KernelSpec("k", target=target)).spec.target for target in targets]
    assert seen == ["abacus:0", "abacus:1", "abacus:a,b"]
    cache = kc.KernelCache(root, adapters=[StoringLister()])
    assert [cache.load(kc.KernelSpec("k", target=t)).device for t in targets[:2]] == [0, 1]
    assert cache.stats.builds == 1


class Level(int, enum.Enum):
    HIGH = 3


class Kind(str, enum.Enum):  # noqa: UP042 - its str() is not its value.
    FLOAT = "float"


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (np.array(True), "1"),
        (np.bool_(False), "0"),
        (np.int8(-3), "-3"),
        (np.float32(0.5), "0.5"),
        (np.float64(0.1), "0.1"),
        (Level.HIGH, "3"),
        (Kind.FLOAT, "float"),
    ],
)
def test_a_define_is_written_by_its_value(value, text):
    assert kc.KernelSpec("", defines={"A": value}).defines["A"] == text


@pytest.mark.parametrize(
    "fields",
    [
        {"defines": {"A": np.arange(2)}},
        {"defines": {"A": "1 \\"}},
        {"defines": {"A": 10**5000}},
        {"source": "// \ud83d"},
        {"source": kc.Source("a.c", b"")},
    ],
    ids=["array", "backslash", "huge", "surrogate", "bytes"],
)
def test_odd_values_are_refused_in_words(cache, fields):
    with pytest.raises(kc.SpecError):
        cache.load(kc.KernelSpec(**{"source": "", "backend": "ctypes", **fields}))


def test_a_deleted_working_folder_matters_only_to_relative_paths(root, tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    os.rmdir(tmp_path / "gone")
    assert (
        kc.KernelCache(root).load(value_spec("INT8_MAX", flags=["-include", "stdint.h"])).f() == 127
    )
    for relative in (lambda: kc.KernelCache("cache"), lambda: value_spec(include_dirs=["inc"])):
        with pytest.raises(kc.SpecError, match="working folder was deleted"):
            relative()


class Picky(BytesAdapter):
    """Loads only what was built in one of the eras that it accepts."""

    def __init__(self, era, accepts=None):
        super().__init__()
        self.era, self.accepts, self.loads = era, accepts or era, 0

    def build(self, spec, workdir):
        return kc.Library(write(workdir / "out.bin", self.era))

    def load(self, library):
        self.loads += 1
        if library.path.read_text() not in self.accepts:
            raise OSError("from another era")
        return super().load(library)


def test_an_entry_that_cannot_load_is_rebuilt_once(root):
    def load(adapter, **settings):
        return kc.KernelCache(root, adapters=[adapter], **settings).load(bytes_spec("k"))

    assert load(Picky("old")).text == "old"
    with pytest.raises(kc.LoadError, match="another era"):
        load(strict := Picky("new"), on_miss="error")
    assert strict.loads == 1
    assert [load(Picky("new")).cache_info.origin for _ in range(2)] == ["built", "disk"]
    with pytest.raises(kc.LoadError, match="another era"):
        load(hopeless := Picky("newer", accepts="none"))
    assert hopeless.loads == 2


@pytest.mark.gnu
def test_with_no_compiler_the_next_variant_is_tried(root, tmp_path, monkeypatch):
    real = need_program("c++")
    write(tmp_path / "demo.c", "int demo(void) { return 0; }")
    subprocess.run(["cc", "-shared", "demo.c", "-o", "libdemo.so"], cwd=tmp_path, check=True)
    for value, extra in ((1, ""), (2, f"-Wl,--no-as-needed -L{tmp_path} -ldemo")):
        script = f'#!/bin/sh\nexec {real} -DVALUE={value} {extra} "$@"\n'
        monkeypatch.setenv("CXX", str(write(tmp_path / f"cxx{value}", script, 0o755)))
        kc.KernelCache(root).build(value_spec())
    monkeypatch.setenv("CXX", "absent")
    assert kc.KernelCache(root).load(value_spec()).f() == 1


@pytest.mark.parametrize("backend", ["tvm_ffi", "ctypes"])
def test_kernels_with_identical_binaries_have_their_own_statics(cache, backend):
    source = "int next() { static int calls; return ++calls; }"
    spec = kc.KernelSpec(source, functions=["next"], backend=backend)
    a, b = (cache.load(spec.replace(defines={"UNUSED": n})) for n in (1, 2))
    assert a.cache_info.library_path == b.cache_info.library_path
    assert [a.next(), a.next(), b.next(), b.unwrap() and b.next()] == [1, 2, 1, 2]
