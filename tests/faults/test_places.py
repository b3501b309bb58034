"""Read-only and untrusted roots, odd paths, and text that must stay text."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

import kernelcache as kc
from tests.support import (
    LOAD_VALUE,
    finish,
    run_python,
    start_python,
    unprivileged,
    value_spec,
    write,
)

NAMELESS = 54321


@pytest.fixture
def public():
    """A folder that another user can reach; pytest's own are private."""
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o755)
    yield folder
    subprocess.run(["chmod", "-R", "u+w", folder], check=True)
    shutil.rmtree(folder)


def as_a_user(*args, **variables):
    return run_python(*args, prefix=unprivileged(NAMELESS), cwd="/", **variables)


def test_a_read_only_cache_hits_and_builds_its_misses_privately(public):
    run_python(LOAD_VALUE, 1, KERNELCACHE_DIR=public)
    subprocess.run(["chmod", "-R", "a-w", public], check=True)
    hit = as_a_user(LOAD_VALUE, 1, KERNELCACHE_DIR=public)
    assert (hit.stdout, hit.stderr) == ("1 disk\n", "")
    twice = LOAD_VALUE + "sys.argv[1] = '3'" + LOAD_VALUE + "print(module.cache_info.library_path)"
    miss = as_a_user(twice, 2, KERNELCACHE_DIR=public)
    *results, path = miss.stdout.splitlines()
    assert results == ["2 built", "3 built"] and not os.path.exists(path)
    (warning,) = miss.stderr.splitlines()
    assert "KERNELCACHE_DIR" in warning


@pytest.mark.gnu
def test_no_header_is_precompiled_for_a_read_only_cache(public):
    program = """
        from kernelcache.adapters.shared_library import cxx, precompiler
        cxx._HEAVY_BYTES = 0
        precompiler.Job.run = lambda *_: print("precompiling")
        for n in sys.argv[1:]:
            kc.load("#include <cstdio>\\nint f() { return %s; }" % n, backend="ctypes")
    """
    variables = {"KERNELCACHE_DIR": public, "MAX_JOBS": "1"}
    assert run_python(program, 1, 2, 3, 4, 5, **variables).stdout == "precompiling\n"
    subprocess.run(["chmod", "-R", "a-w", public], check=True)
    assert as_a_user(program, 6, **variables).stdout == ""


def test_no_home_and_a_user_with_no_name():
    nowhere = None if os.geteuid() == 0 else "/dev/null"
    unset = dict.fromkeys(
        ["KERNELCACHE_DIR", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "USER", "LOGNAME"]
    )
    done = as_a_user(LOAD_VALUE, 1, HOME=nowhere, **unset)
    assert done.stdout == "1 built\n" and done.stderr.count("KERNELCACHE_DIR") == 1


def test_a_root_that_is_a_file(tmp_path, caplog):
    cache = kc.KernelCache(write(tmp_path / "file", "mine"))
    assert cache.load(value_spec(1)).f() == 1 and len(caplog.records) == 1
    with pytest.raises(kc.StoreError, match="KERNELCACHE_DIR"):
        cache.build(value_spec(2))


@pytest.mark.parametrize("how", ["world-writable", "belongs to another user"])
def test_an_untrusted_root_is_not_loaded_from(root, caplog, monkeypatch, how):
    library = kc.KernelCache(root).build(value_spec(1)).library_path
    if how == "world-writable":
        root.chmod(0o777)
    elif os.geteuid() == 0:
        os.chown(root, NAMELESS, NAMELESS)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: NAMELESS)
    info = kc.KernelCache(root).load(value_spec(1)).cache_info
    assert info.origin == "built" and info.library_path != library
    (warning,) = caplog.messages
    assert how in warning and "KERNELCACHE_TRUSTED_DIRS" in warning
    assert kc.KernelCache(root, trusted_dirs=[root]).load(value_spec(1)).cache_info.origin == "disk"


@pytest.mark.parametrize(("umask", "mode"), [(0o077, 0o600), (0o002, 0o664), (0, 0o664)])
def test_modes_follow_the_umask(cache, umask, mode):
    run_python(f"os.umask({umask})" + LOAD_VALUE, 1)
    assert cache.entries()[0].library_path.stat().st_mode & 0o777 == mode


@pytest.mark.parametrize("backend", ["ctypes", "tvm_ffi"])
def test_odd_paths_in_a_c_locale(tmp_path, backend):
    odd = tmp_path / "a b$HOME #é漢,'\"\\:x"
    write(odd / "sub dir/vä $lue#.h", "#define VALUE 7")
    write(odd / "k é.cpp", '#include "sub dir/vä $lue#.h"\nint f() { return VALUE; } // é')
    code = """
        (source,) = Path(sys.argv[1]).glob("*.cpp")
        module = kc.load(source, functions=["f"], backend=sys.argv[2], flags=["-I", sys.argv[1]])
        print(module.f(), module.cache_info.origin)
    """
    variables = {"KERNELCACHE_DIR": odd / "cache", "TMPDIR": odd, "LC_ALL": "C"}
    outputs = [run_python(code, odd, backend, **variables) for _ in range(2)]
    write(odd / "sub dir/vä $lue#.h", "#define VALUE 8")
    outputs.append(run_python(code, odd, backend, **variables))
    assert [done.stdout + done.stderr for done in outputs] == ["7 built\n", "7 disk\n", "8 built\n"]


def test_a_bom_and_crlf_make_no_difference(cache, tmp_path):
    text = "#define VALUE \\\n  7\nint f() { return VALUE; }\n"
    spec = kc.KernelSpec(write(tmp_path / "k.cpp", text), functions=["f"], backend="ctypes")
    key = cache.build(spec).key
    for end in ("\r\n", "\r"):
        spec.source.write_bytes(text.replace("\n", end).encode("utf-8-sig"))
        assert cache.load(spec).f() == 7 and cache.load(spec).cache_info.key == key
    spec.source.write_bytes(text.encode("utf-16"))
    with pytest.raises(kc.SpecError, match="not UTF-8"):
        cache.load(spec)


def test_names_defines_and_flags_stay_text(cache, root, tmp_path):
    text = f"$(touch {tmp_path}/a); `touch {tmp_path}/b` 'é' *"
    source = "const char* f() { return A B; }"
    fields = {"defines": {"A": f'"{text}"'}, "flags": [f'-DB="{text}"'], "name": "../../" + text}
    entry = cache.build(kc.KernelSpec(source, backend="ctypes", salt="\ud800", **fields))
    assert (text * 2).encode() in entry.library_path.read_bytes() and entry.name == fields["name"]
    assert list(tmp_path.iterdir()) == [root]


def test_a_volume_that_everyone_can_write_caches_for_each_user_alone(public):
    public.chmod(0o777)
    seen = [as_a_user(LOAD_VALUE, 1, KERNELCACHE_DIR=public) for _ in range(2)]
    assert [done.stdout + done.stderr for done in seen] == ["1 built\n", "1 disk\n"]
    if os.geteuid() == 0:  # It takes nothing from another user, and others may take from it.
        for value in (1, 2):
            assert (
                run_python(LOAD_VALUE, value, KERNELCACHE_DIR=public).stdout == f"{value} built\n"
            )
        assert as_a_user(LOAD_VALUE, 2, KERNELCACHE_DIR=public).stdout == "2 disk\n"


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="/proc is absent")
def test_a_folder_that_is_swapped_in_a_shared_volume_is_not_loaded_from(root, tmp_path):
    root.mkdir(), root.chmod(0o777)
    kc.KernelCache(tmp_path / "planted").build(value_spec(1))
    cache, own = kc.KernelCache(root), root / f"user-{os.geteuid()}"
    assert cache.build(value_spec(2)).library_path.is_relative_to(own)
    own.rename(root / "aside"), (tmp_path / "planted").rename(own)
    assert [cache.load(value_spec(n)).cache_info.origin for n in (1, 2)] == ["built", "disk"]


NO_TEMPORARY_FOLDER = """
import tempfile
def refuse(*args, **options):
    raise OSError(30, "Read-only file system")
tempfile.mkdtemp = refuse
"""


def test_a_warm_hit_needs_no_writable_folder(root, tmp_path):
    run_python(LOAD_VALUE, 1)
    shutil.rmtree(root / "v1/local")
    variables = {"KERNELCACHE_DIR": "/dev/null/root", "KERNELCACHE_LAYERS": root}
    assert run_python(NO_TEMPORARY_FOLDER + LOAD_VALUE, 1, **variables).stdout == "1 disk\n"
    miss = finish(start_python(NO_TEMPORARY_FOLDER + LOAD_VALUE, 2, **variables), status=1)
    assert "set TMPDIR" in miss.stderr


@pytest.mark.skipif(not hasattr(os, "ST_NOEXEC"), reason="ST_NOEXEC is absent")
def test_with_noexec_everywhere_the_error_names_the_mount(cache, monkeypatch):
    def refuse(path):
        raise OSError("failed to map segment from shared object")

    cache.build(value_spec(1))
    monkeypatch.setattr("ctypes.CDLL", refuse)
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_flag=os.ST_NOEXEC))
    with pytest.raises(kc.LoadError, match=r"/\S* is mounted noexec.*TMPDIR"):
        cache.load(value_spec(1))
    assert cache.stats.builds == 1


def test_settings_and_recordings_as_editors_save_them(root, tmp_path):
    encoding = "utf-8-sig"
    config = write(tmp_path / "config/kernelcache/config.toml", "")
    config.write_text('# caf\xe9\r\nmax_size = "1GiB"\r\n', encoding=encoding)
    assert kc.KernelCache(root).settings.max_size == 1024**3
    for value in (1, 2):
        kc.KernelCache(root, record=(seen := tmp_path / "seen")).plan(value_spec(value))
        seen.write_text(seen.read_text("utf-8-sig"), encoding=encoding)
    assert len(kc.warm(seen).built) == 2
