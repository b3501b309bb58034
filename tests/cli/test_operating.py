"""Tags, layers, metrics and the terminal, with no remote."""

import os
import pty
import subprocess
import sys

import pytest

from kernelcache.base.quantities import parse_age, parse_size
from kernelcache.integrations import FileGroup
from tests.support import cli, cli_json, environment, value_spec
from tests.support.shipping import names, open_cache, use


def at_a_terminal(*arguments, typed=b""):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "kernelcache", *arguments]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    os.write(ours, typed)
    subprocess.run(command, env=environment(COLUMNS=60), **streams)
    try:
        return os.read(ours, 1 << 16).decode()
    finally:
        os.close(ours), os.close(theirs)


def test_runs_under_a_tag_add_up_and_travel_with_their_layers_entries(root, tmp_path):
    use(tmp_path / "layer", None, "a")
    use(root, "t/1", "ab", layers=[tmp_path / "layer"]), use(root, "t/1", "c"), use(root, "u", "cd")
    layered = {"KERNELCACHE_LAYERS": tmp_path / "layer"}
    assert names("--tag", "t/1", **layered) == "abc"
    assert cli_json("inspect", "a", **layered)["store"] == str(tmp_path / "layer")
    assert cli_json("export", tmp_path / "b.kcb", "--tag", "t/1", **layered)["entries"] == 3
    assert "1 of the 3" in cli("export", tmp_path / "b.kcb", "--tag", "t/1", status=1).stderr
    assert cli_json("prune", "--tag", "t/1")["entries"] == 1 and names() == "cd"
    assert "valid: u" in cli("ls", "--tag", "t/1", status=1).stderr


def test_a_tag_is_not_shipped_without_an_entry_that_was_too_large(root, tmp_path):
    use(root, "t", ["a", "b" * 300_000], max_size="200K")
    done = cli("export", tmp_path / "b.kcb", "--tag", "t", status=1)
    assert "1 of the 2 entries of the tag t were evicted or could not be stored" in done.stderr
    use(root, "t", ["b" * 300_000])
    assert cli_json("export", tmp_path / "b.kcb", "--tag", "t")["entries"] == 2


def test_shipping_a_tag_warns_of_a_build_that_can_never_be_stored(root, tmp_path):
    use(root, "t", "a")
    open_cache(root, tag="t").load(value_spec("sizeof(__DATE__)"))
    done = cli("export", tmp_path / "b.kcb", "--tag", "t")
    assert "Wrote 1 entry" in done.stdout and "uses __DATE__" in done.stderr


def test_prune_asks_at_a_terminal_before_it_empties_the_cache(root):
    use(root, None, "ab")
    assert "removes all 2" in at_a_terminal("prune", "--older-than", "0", typed=b"n\n")
    assert "Go on" not in at_a_terminal("prune", "--older-than", "30d") and names() == "ab"
    at_a_terminal("prune", "--older-than", "0", typed=b"y\n")
    assert names() == ""


@pytest.mark.parametrize("command", ["ls", "--help", "prune --help"])
def test_sixty_columns_are_enough(root, command):
    use(root, None, ["a_kernel_with_a_long"])
    shown = at_a_terminal(*command.split())
    assert max(map(len, shown.splitlines())) <= 60
    assert command != "ls" or "a_kernel_with_a_long" in shown


def test_stats_for_prometheus(root):
    use(root, None, "a"), use(root, None, "a")
    FileGroup("My-JIT2", "a", cache=open_cache(root, None)).get()
    with open(root / "v1/local/counters", "a") as totals:
        totals.write("miss.new=3 built_ms=0\n")  # As release 0.2 counted.
    lines = cli("stats", "--prometheus").stdout.splitlines()
    assert set(lines) >= {
        'kernelcache_hits_total{tier="disk"} 1.0',
        'kernelcache_misses_total{framework="jax",reason="untrusted"} 0.0',
        'kernelcache_misses_total{framework="unknown",reason="new"} 3.0',
        'kernelcache_misses_total{framework="my_jit2",reason="new"} 1.0',
        "kernelcache_eager_total 0.0",
        "kernelcache_support_builds_total 0.0",
        'kernelcache_entries{backend="nvrtc",store="local"} 0.0',
        "kernelcache_builds_total 1.0",
    }


@pytest.mark.parametrize(
    ("parse", "read", "refused"),
    [
        (
            parse_size,
            {"10G": 10 << 30, "10 gb": 10**10, "1.5MiB": 3 << 19, "5B": 5, "0": 0, 50_000: 50_000},
            ["10", " 10240 ", "0.5", 10, "1,5G", "-1G", True],
        ),
        (
            parse_age,
            {"30d": 30 * 86400, "2 Weeks": 14 * 86400, "2s": 2, "0": 0, 7200: 7200},
            ["30", "86400", 30, "-1d", "nan"],
        ),
    ],
)
def test_a_number_whose_unit_is_missing_is_refused(parse, read, refused):
    assert {given: parse(given) for given in read} == read
    for given in refused:
        with pytest.raises(ValueError, match="write it like"):
            parse(given)


@pytest.mark.parametrize("option", ["--older-than", "--unused-since", "--max-size"])
def test_prune_wants_a_unit(option):
    assert "30 has no unit" in cli("prune", option, "30", status=2).stderr


def test_mistaken_settings_are_named():
    assert "did you mean 'KERNELCACHE_REMOTE'" in cli("ls", KERNELCACHE_REMOTO="x").stderr
    assert "give a URL as remote" in cli("--dir", "s3://bucket", "ls", status=1).stderr


def test_upkeep_reaches_a_cache_that_others_can_write(root):
    use(root, None, "ab")
    root.chmod(0o777)  # For the superuser, another user's root is the same case.
    next(root.glob("v1/blobs/*/*.bin")).write_text("spoilt")
    assert [cli_json("stats")[field] for field in ("entries", "builds")] == [2, 2]
    assert len(cli_json("verify", status=1)["problems"]) == 1
    assert names() == "ab"
    assert cli_json("clear", "--yes")["entries"] == 2


def test_a_tag_that_was_pruned_by_age_can_be_shipped(root, tmp_path):
    use(root, "t", "a")
    for record in root.glob("v1/records/*/*/*.json"):
        os.utime(record, (1, 1))
    use(root, "t", "b")
    assert cli_json("prune", "--tag", "t", "--unused-since", "1d")["entries"] == 1
    assert cli_json("export", tmp_path / "b.kcb", "--tag", "t")["entries"] == 1


def test_prune_works_with_standard_input_closed(root):
    use(root, None, "a")
    command = ["sh", "-c", '"$0" -m kernelcache prune --max-size 0 <&-', sys.executable]
    subprocess.run(command, env=environment(), check=True)
    assert names() == ""
