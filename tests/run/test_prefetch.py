"""What `run --tag` works out beside the command. It must save work, and change no result."""

import json
import os
import sys
import time

import pytest

from kernelcache.base.stamps import SETTLE_NS
from kernelcache.integrations import folder_hash
from tests.support import CountingCompiler, cli, write

# It prints the files that it had to hash, apart from the entry's own, which have only just come.
PROGRAM = """
import glob, json, os, sys, time
from pathlib import Path
import kernelcache as kc
from kernelcache.base import stamps

def wait_for(note):
    while "pod" in sys.argv and not glob.glob(f"{os.environ['KERNELCACHE_DIR']}/*/local/{note}-*"):
        time.sleep(0.01)

hashed, hash_file = [], stamps.hash_file
stamps.hash_file = lambda path: hashed.append(path) or hash_file(path)
"""
KERNEL = """
wait_for("watched")
if "edit" in sys.argv:
    open(os.environ["CPLUS_INCLUDE_PATH"] + "/value.h", "w").write("#define VALUE 2")
module = kc.load(Path("f.cpp"), functions=["f"], backend="ctypes")
files = [path for path in hashed if "/blobs/" not in path and path[:5] not in ("/proc", "/sys/")]
print(json.dumps([module.f(), module.cache_info.key, files]))
"""


@pytest.fixture
def start(tmp_path):
    def start(code, *words, **variables):
        variables |= {"KERNELCACHE_DIR": tmp_path / "-".join(words)}
        variables |= {"KERNELCACHE_REMOTE": tmp_path / "remote"}
        command = [sys.executable, "-c", PROGRAM + code, *words]
        done = cli("run", "--tag", "app", *command, cwd=tmp_path, **variables)
        if "ci" in words:
            cli("push", "--tag", "app", **variables)
        return json.loads(done.stdout)

    (tmp_path / "remote").mkdir()
    return start


@pytest.mark.slow
@pytest.mark.needs("obstore")
def test_a_pod_hashes_no_compiler_or_header_itself_and_still_sees_an_edit(tmp_path, start):
    write(
        tmp_path / "f.cpp",
        '#include <cstdio>\n#include <value.h>\nextern "C" int f() { return VALUE; }',
    )
    header = write(tmp_path / "include/value.h", "#define VALUE 1")
    compiler = CountingCompiler(tmp_path)
    variables = {"CXX": compiler.path, "CPLUS_INCLUDE_PATH": header.parent}
    time.sleep(SETTLE_NS / 1e9)
    value, key, hashed = start(KERNEL, "ci", **variables)
    assert value == 1 and str(header) in hashed
    assert start(KERNEL, "pod", **variables) == [1, key, []]
    assert compiler.compiles == 1
    assert start(KERNEL, "pod", "edit", **variables)[0] == 2


FRAMEWORK = """
from kernelcache.integrations import FileGroup
import myjit

header = myjit.__path__[0] + "/data/include/my/a.h"
group = FileGroup("myjit", "key", roots={"own": header[: -len("/my/a.h")]}, keyed=["myjit"])
wait_for("stamps")
if not (was_hit := bool(group.get())):
    group.put({"code": b""}, [header])
print(json.dumps([was_hit, header in hashed]))
"""


@pytest.mark.slow
@pytest.mark.needs("obstore")
def test_a_frameworks_headers_are_found_in_its_package(tmp_path, start):
    write(tmp_path / "site/myjit/__init__.py", "")
    write(tmp_path / "site/myjit/data/include/my/a.h", "// a")
    path = os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", "")])
    time.sleep(SETTLE_NS / 1e9)
    assert start(FRAMEWORK, "ci", PYTHONPATH=path) == [False, True]
    assert start(FRAMEWORK, "pod", PYTHONPATH=path) == [True, False]


TRITON = """
from triton.runtime import cache
from kernelcache.integrations import FileGroup

wait_for("folder-hash")
(group := FileGroup("triton", "key")).get() or group.put({"code": b""})
opened = []
sys.addaudithook(lambda event, given: event == "open" and opened.append(str(given[0])))
key, was_read = cache.triton_key(), any("libtriton" in path for path in opened)
print(json.dumps([key == cache.triton_key._kernelcache_original(), was_read]))
"""


@pytest.mark.slow
@pytest.mark.oldest
@pytest.mark.needs("obstore", "triton")
def test_a_pod_gets_tritons_own_key_without_reading_its_library(start):
    assert start(TRITON, "ci") == [True, True]
    assert start(TRITON, "pod") == [True, False]


def test_a_folders_hash_is_worked_out_again_after_any_change(tmp_path, cache, monkeypatch):
    folder, answers = tmp_path / "package", map(str, range(9))
    file = write(tmp_path / "elsewhere/a.py", "1")
    write(folder / "b.py", "").with_name("link").symlink_to(file.parent)

    def twice():
        return [folder_hash(str(folder), answers.__next__, cache) for _ in range(2)]

    monkeypatch.setattr("kernelcache.base.stamps.SETTLE_NS", 10**12)
    assert twice() == ["0", "1"]
    monkeypatch.setattr("kernelcache.base.stamps.SETTLE_NS", -(10**9))
    assert twice() == ["2", "2"]
    file.write_text("22")
    assert twice() == ["3", "3"]
    write(folder / "c.py", "")
    assert twice() == ["4", "4"]
