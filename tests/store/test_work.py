"""Working folders: shared, counted, evicted and cleared, but never taken from a running program."""

import os
from pathlib import Path

import pytest

from kernelcache.store import work
from kernelcache.store.disk import Store
from tests.support import run_python, value_spec, write

USE = """
import sys
from kernelcache.store import disk, work
root, name, size, limit = sys.argv[1:]
folder = work.open_folder(disk.Store(root), name, int(limit))
print(folder, *sorted(path.name for path in folder.iterdir()))
(folder / "file").write_bytes(bytes(int(size)))
"""
MB = 1024**2


def use(root, name, size=MB, limit=100 * MB):
    """A program that works in a folder and ends. Returns the folder and what it found there."""
    folder, *found = run_python(USE, root, name, size, limit).stdout.split()
    return Path(folder), found


def test_clear_hides_a_folder_from_later_programs_and_leaves_it_to_running_ones(root, cache):
    idle, _ = use(root, "idle/../x")
    old = write(root / "v1/work/torchinductor_me-kernelcache-0123456789abcdef/a", "of 0.2.0")
    mine = write(root / "v1/work/notes/a", "not ours")
    busy = work.open_folder(Store(root), "busy")
    assert (busy.stat().st_mode & 0o777, idle.parent) == (0o700, root / "v1/work")
    assert use(root, "busy") == (busy, [])
    assert cache.clear(dry_run=True).size == MB + 8
    assert use(root, "busy") == (busy, ["file"])

    assert cache.clear(backend="any").size == MB + 8
    assert [path.exists() for path in (idle, old, mine, busy / "file")] == [0, 0, 1, 1]
    later, found = use(root, "busy")
    assert later != busy and found == []
    assert work.open_folder(Store(root), "busy") == later


def test_folders_count_towards_the_limit_and_go_before_entries(root, cache):
    cache.build(value_spec(7))
    first, second, third = (use(root, name, limit=3 * MB)[0] for name in "abc")
    assert [folder.exists() for folder in (first, second, third)] == [False, True, True]
    os.utime(f"{second}.lock", (0, 0))
    assert cache.prune(unused_since="1d").size == MB

    assert use(root, "c", 9 * MB, limit=3 * MB) == (third, ["file"])
    assert third.exists() and len(cache.entries()) == 1
    assert use(root, "c", limit=3 * MB) == (third, [])


def test_a_root_that_others_could_redirect_has_no_working_folders(root):
    with pytest.raises(OSError, match="redirect"):
        work.open_folder(Store(root, reached_by="/proc/self/fd/9"), "any")
