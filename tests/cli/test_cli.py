import json

import pytest

import kernelcache as kc
from tests.support import (
    cli,
    cli_json,
    finish,
    run_python,
    start_python,
    value_spec,
    write,
)

ODD_NAME = "[bold]x[/] \x1b[2J$(y)"


@pytest.fixture
def filled(cache, tmp_path):
    write(tmp_path / "tile.h", "#define VALUE 1")
    first = value_spec(before="#include <tile.h>", include_dirs=[tmp_path], name="first")
    return cache.build(first), cache.build(value_spec(2, backend="tvm_ffi", name=ODD_NAME))


def test_ls_filters_and_sorts(filled, root):
    first, second = filled
    listed = cli_json("--dir", root, "ls", KERNELCACHE_DIR=None)
    assert cli_json("ls", "--dir", root, KERNELCACHE_DIR=None) == listed
    assert [row["key"] for row in listed] == [second.key, first.key]
    expected = {"name": "first", "target": "cpu", "backend": "ctypes", "size": first.size}
    assert listed[1].items() >= {**expected, "library_path": str(first.library_path)}.items()
    assert cli_json("ls", "--sort", "size", "--reverse")[0]["key"] == first.key
    assert [row["name"] for row in cli_json("ls", "--name", "f*", "--target", "CPU")] == ["first"]
    assert cli_json("ls", "--backend", "nvrtc") == []
    assert "[bold]x[/] \\x1b[2J$(y)" in cli("ls").stdout


def test_an_empty_cache(root):
    assert cli("ls").stdout == f"No kernels in {root}\n"
    assert cli_json("stats")["entries"] == cli_json("clear")["entries"] == 0
    assert cli("verify").stdout == "No damage found\n" and not root.exists()


def test_inspect_by_name_and_by_key(filled):
    text = cli("inspect", "first").stdout
    assert all(part in text for part in ("tile.h", " -c ", "return VALUE;", "built ", "key parts"))
    assert cli_json("inspect", filled[1].key[:6])["name"] == ODD_NAME
    assert "see `kernelcache ls`" in cli("inspect", "zzz", status=1).stderr
    assert "fits 2 entries" in cli("inspect", "*", status=1).stderr


def test_stats_count_across_processes(filled, tmp_path):
    write(tmp_path / "tile.h", "#define VALUE 2")
    code = """
        _, source, folder = sys.argv
        spec = kc.KernelSpec(source, functions=["f"], backend="ctypes", include_dirs=folder)
        kc.load(spec), kc.load(spec)
    """
    for _ in range(2):
        run_python(code, value_spec(before="#include <tile.h>").source, tmp_path)
    stats = cli_json("stats", "--reset")
    assert (stats["entries"], stats["builds"], stats["disk_hits"], stats["memory_hits"]) == (
        3,
        3,
        1,
        2,
    )
    assert stats["misses_by_reason"] == {"new": 2, "input": 1} and stats["saved_seconds"] > 0
    assert "builds              0" in cli("stats").stdout


def test_clear_asks_first(filled, cache):
    assert "--yes" in cli("clear", status=1).stderr
    cli("clear", stdin="n\n", status=1)
    assert cli("clear", "--dry-run").stdout.startswith("Would remove 2 entries")
    assert cli_json("clear", "--backend", "ctypes", stdin="y\n")["entries"] == 1
    assert [entry.name for entry in cache.entries()] == [ODD_NAME]
    assert cli("clear", "--yes").stdout.startswith("Removed 1 entry") and not cache.entries()


def test_verify_and_prune(filled):
    filled[0].library_path.write_bytes(b"")
    (problem,) = cli_json("verify", status=1)["problems"]
    assert (problem["key"], problem["name"]) == (filled[0].key, "first")
    cli("verify", "--repair")
    assert cli_json("verify")["problems"] == []
    assert cli_json("prune", "--older-than", "1h", "--unused-since", "2020-01-01")["entries"] == 0
    assert cli_json("prune", "--max-size", "1K")["entries"] == 1


def test_explain(cache, tmp_path):
    source = write(tmp_path / "k.cpp", "int f() { return N; }")
    cache.build(kc.KernelSpec(source, functions=["f"], flags=["-O2"], defines={"N": 1}))
    assert cli_json("explain", source, "-f", "f", "--flag=-O2", "-D", "N=1")["hit"]
    assert (
        "flags: -O2 became -O3" in cli("explain", source, "-f", "f", "--flag=-O3", "-DN=1").stdout
    )


def test_doctor_says_how_to_get_a_backend_and_imports_no_torch():
    code = """
        import atexit
        from kernelcache.cli import main
        atexit.register(lambda: print({"torch", "tvm_ffi"} & set(sys.modules), file=sys.stderr))
        sys.argv[1:] = ["doctor", "--json"]
        main()
    """
    done = run_python(code)
    works = {
        (b["target"], b["backend"]): b["available"] for b in json.loads(done.stdout)["backends"]
    }
    assert works["cpu", "tvm_ffi"] and len(works) == 9 and done.stderr == "set()\n"
    assert "install g++ or clang++" in cli("doctor", PATH="", CXX=None).stdout


@pytest.mark.parametrize(
    "args", [["nonsense"], ["ls", "--sort", "x"], ["prune", "--max-size", "big"], ["inspect"]]
)
def test_a_wrong_call_exits_2(args):
    assert "Traceback" not in cli(*args, status=2).stderr


def test_a_name_that_is_also_a_command_does_not_hide_dir(tmp_path):
    assert str(tmp_path / "other") in cli("ls", "--name", "run", "--dir", tmp_path / "other").stdout


@pytest.mark.slow
@pytest.mark.needs("cryptography")
def test_a_keygen_that_cannot_write_leaves_nothing(tmp_path):
    code = """
    import resource
    from kernelcache.cli import main
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    sys.argv[1:] = ["keygen", sys.argv[1]]
    main()"""
    assert "cannot write" in finish(start_python(code, tmp_path / "k"), status=1).stderr
    assert not list(tmp_path.glob("k*"))


def test_dir_and_config_say_what_is_set_and_hide_secrets(root, tmp_path):
    assert cli("dir").stdout == f"{root}\n" and not root.exists()
    text = 'max_size = "2GiB"\nremote = "https://me:hush@example.org/k?sig=hush"'
    config = write(tmp_path / "config/kernelcache/config.toml", text)
    keys = {
        "KERNELCACHE_SIGNING_KEY": "ed25519.secret-hush",
        "KERNELCACHE_TRUSTED_KEYS": "ed25519.secret-hush,ed25519secret-hush",
    }
    shown = cli_json("--dir", tmp_path, "config", **keys)
    assert shown["max_size"] == {"value": 2 << 30, "origin": str(config)}
    assert shown["remote"]["value"] == "https://(hidden)@example.org/k?(hidden)"
    origins = [shown[name]["origin"] for name in ("root", "signing_key", "tag")]
    assert origins == ["--dir", "KERNELCACHE_SIGNING_KEY", "default"]
    table = cli("config", **keys).stdout
    assert "2 GiB" in table and "hush" not in table + str(shown)


def test_the_shell_completes_commands_and_options():
    for typed, completed in {"pru": "prune", "prune --old": "--older-than"}.items():
        words = {"COMP_WORDS": f"kernelcache {typed}", "COMP_CWORD": len(typed.split())}
        assert cli(_KERNELCACHE_COMPLETE="complete_bash", **words).stdout.split() == [completed]
