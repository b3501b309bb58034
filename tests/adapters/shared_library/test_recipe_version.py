"""A stored binary is served for as long as the recipe's version stays, so the version must follow
the generated text, the flags and our headers. When this fails, raise RECIPE_VERSION and add its
hash; or change only the hash, if binaries from before the change still do all that is promised."""

import re
import sys
from hashlib import sha256
from pathlib import Path

import pytest

import kernelcache as kc
from kernelcache.adapters.shared_library.backend import INCLUDE, RECIPE_VERSION
from tests.support import need_program, write

GOLDEN = {"3": "b81509c41cfe8c33"}

# It logs the arguments of each compile, and the text that it is given.
WRAPPER = """#!/bin/sh
for word; do
  case $word in kc.unit.c*) echo "$@" >>{log}; cat "$word" >>{log};; esac
done
exec {compiler} "$@"
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the hash is of the flags on Linux")
def test_the_version_follows_the_generated_text(root, tmp_path, monkeypatch):
    log = tmp_path / "log"
    script = WRAPPER.format(log=log, compiler=need_program("g++"))
    monkeypatch.setenv("CXX", str(write(tmp_path / "cxx", script, 0o755)))
    monkeypatch.setenv("MAX_JOBS", "1")  # So that the runtime comes after the source.
    cache = kc.KernelCache(root)
    text = "#define size 4\nint first(const int* x, long n) { return x[n] + N; }\n"
    for backend in ("tvm_ffi", "ctypes"):
        for name in ("k.c", "k.cpp"):
            source = kc.Source(name, text)
            cache.build(
                kc.KernelSpec(source, functions=["first"], backend=backend, defines={"N": 1})
            )
    generated = re.sub(r"-fdebug-prefix-map=\S+", "", log.read_text())
    assert generated.count(text) == 4 and generated.count("direct.h") == 2
    generated += "".join(p.read_text() for p in sorted(Path(INCLUDE).glob("*/*")))
    assert sha256(generated.encode()).hexdigest()[:16] == GOLDEN[RECIPE_VERSION]
