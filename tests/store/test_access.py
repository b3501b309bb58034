"""Who can read and write a root, under the usual umask."""

import os

import pytest

from tests.support import need_program, run_python

LOAD = """
    os.umask(0o022)
    for value in sys.argv[1]:
        module = kc.load(f"int f() {{ return {value}; }}", functions=["f"], backend="ctypes")
        print(module.cache_info.origin, end=" ")
"""


def test_only_the_default_root_is_private(root, tmp_path):
    default = tmp_path / "home/kernelcache"
    variables = {"KERNELCACHE_DIR": None, "XDG_CACHE_HOME": default.parent, "HOME": tmp_path}
    for _ in range(2):
        run_python(LOAD, "1", **variables)
        (made,) = tmp_path.glob("**/kernelcache")
        assert made.stat().st_mode & 0o777 == 0o700
        made.chmod(0o755)  # As release 0.2 left it.
    run_python(LOAD, "1")
    assert {path.stat().st_mode & 0o777 for path in [root, *root.glob("v1/blobs/*")]} == {0o755}


@pytest.mark.parametrize("mode", [0o2775, 0o775])
def test_the_users_of_a_group_writable_root_can_all_store(root, mode):
    if os.geteuid():
        pytest.skip("only the superuser can act as several users")
    root.mkdir(), os.chown(root, 0, 2000), root.chmod(mode)

    def origins(user, values, trusted=None):
        ids = [f"--reuid={user}", f"--regid={user}", "--groups=2000"]
        reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
        prefix = [need_program("setpriv"), *ids, *reading]
        done = run_python(
            LOAD, values, prefix=prefix, KERNELCACHE_TRUSTED_DIRS=trusted, TMPDIR=None
        )
        assert "not stored" not in done.stderr
        return done.stdout.split()

    # Without trust, each has a store that the others cannot write.
    assert origins(1001, "1") == origins(1002, "1") == ["built"]
    assert origins(1002, "1") == ["disk"]
    assert not any(path.stat().st_mode & 0o020 for path in root.rglob("*"))

    assert origins(1001, "12", root) == ["disk", "built"]
    assert origins(1002, "23", root) == ["disk", "built"]
    assert origins(1001, "3", root) == ["disk"]
    shared = {(path.stat().st_gid, path.stat().st_mode & 0o062) for path in root.glob("v1/**/*")}
    assert shared == {(2000, 0o060)}
