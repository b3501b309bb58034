"""Tags, and working on a remote from the command line."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import kernelcache as kc
from kernelcache.bundles import exports
from kernelcache.integrations import FileGroup
from kernelcache.remote import layout, sets, upkeep
from kernelcache.store.upkeep import Selection
from tests.support import cli, cli_json, servers, write
from tests.support.shipping import echo, names, open_cache, use

pytestmark = [pytest.mark.slow, pytest.mark.needs("obstore")]


@pytest.mark.parametrize("remote", ["folder", "s3", "dav"], indirect=True)
def test_a_tag_is_pushed_from_two_machines_pulled_and_pruned(remote, root, tmp_path, monkeypatch):
    use(root, "llama", "ab"), use(root, "bert", "bc"), use(tmp_path / "second", "llama", "d")
    monkeypatch.setenv("KERNELCACHE_REMOTE", remote)
    assert cli_json("push", "--check", status=1)["missing"] == 3
    assert cli_json("push", "--tag", "llama")["pushed"] == 2
    assert cli_json("push", "--tag", "bert")["pushed"] == 1
    cli("--dir", tmp_path / "second", "push", "--tag", "llama")
    assert cli_json("push", "--check", "--tag", "llama")["present"] == 2
    assert names("--remote", "--tag", "llama") == "abd"

    assert cli_json("--dir", tmp_path / "pod", "pull", "--tag", "llama")["pulled"] == 3
    assert use(tmp_path / "pod", None, "abd", remote=False, on_miss="error") == ["disk"] * 3
    assert cli_json("prune", "--remote", "--older-than", "1d")["entries"] == 0
    assert cli_json("prune", "--remote", "--tag", "llama")["entries"] == 2
    assert cli_json("stats", "--remote")["entries"] == 2
    assert use(tmp_path / "late", None, "abc") == ["built", "remote", "remote"]


def test_a_tagged_pod_fetches_its_set_at_its_first_miss(root, tmp_path):
    use(root, "t", "abc")
    cli("push", "--tag", "t", KERNELCACHE_REMOTE=tmp_path / "remote")
    with servers.web_server(tmp_path / "remote") as server:
        pod = open_cache(tmp_path / "pod", tag="t", remote=server.url, on_miss="error")
        pod.load(echo("a"))
        server.requests.clear()
        assert [pod.load(echo(text)).text for text in "bc"] == ["b 1", "c 1"]
    assert server.requests == [] and pod.stats.remote_hits == 3


def test_a_tag_needs_a_trusted_signature(root, tmp_path, key):
    use(root, "t", "a")
    remote = {"KERNELCACHE_REMOTE": tmp_path / "remote"}
    pull = ("--dir", tmp_path / "pod", "pull", "--tag", "t")
    cli("push", "--tag", "t", **remote)
    assert (
        "not signed" in cli(*pull, status=1, KERNELCACHE_TRUSTED_KEYS=f"{key}.pub", **remote).stderr
    )
    cli("push", "--tag", "t", KERNELCACHE_SIGNING_KEY=key, **remote)
    assert cli_json(*pull, KERNELCACHE_TRUSTED_KEYS=f"{key}.pub", **remote)["pulled"] == 1


def test_a_push_that_fails_says_so_and_can_be_repeated(root, tmp_path):
    use(root, None, "a")
    dead = f"http://{servers.HOST}:{servers.free_ports(1)[0]}"
    assert "refused" in cli("push", status=1, KERNELCACHE_REMOTE=dead).stdout
    assert cli_json("push", KERNELCACHE_REMOTE=tmp_path / "remote")["pushed"] == 1
    assert "no remote is set" in cli("push", status=1).stderr


def test_a_push_renews_what_is_near_its_expiry(folder, tmp_path):
    for path in folder.glob("v1/*/**/*.*"):
        os.utime(path, (0, 0))
    variables = {"KERNELCACHE_REMOTE": folder, "KERNELCACHE_DIR": tmp_path / "ci"}
    cli("push", **variables)
    assert cli_json("prune", "--remote", "--older-than", "1d", **variables)["entries"] == 0
    assert all(path.stat().st_mtime for path in folder.glob("v1/blobs/*"))


def test_a_prune_beside_a_writer_leaves_no_entry_without_its_files(folder, tmp_path):
    client, done = (
        open_cache(tmp_path / "pruner", remote=folder).builds.tiers.client,
        threading.Event(),
    )

    def prune():
        while not done.is_set():
            sets.prune(client, None, float("inf"), None, dry_run=False)

    (pruner := threading.Thread(target=prune)).start()
    try:
        for number in range(10):
            assert kc.warm(
                echo(salt=str(number)), cache=open_cache(tmp_path / "ci", remote=folder)
            ).ok
    finally:
        done.set()
        pruner.join()
    assert kc.warm(echo("last"), cache=open_cache(tmp_path / "ci", remote=folder)).ok
    left = sets.listing(client, None)
    assert left and all(client.remote.holds(file.record, None) for file in left)


def test_doctor_checks_the_layers_the_keys_and_the_remote(folder, tmp_path):
    variables = {
        "KERNELCACHE_LAYERS": f"{tmp_path / 'ci'}:{tmp_path / 'gone'}",
        "KERNELCACHE_TRUSTED_KEYS": write(tmp_path / "key.pub", "oops"),
        "KERNELCACHE_REMOTE": folder,
    }
    rows = cli_json("doctor", status=1, **variables)["checks"]
    checks = [(row["check"], row["ok"]) for row in rows]
    assert checks[1:5] == [("layer", True), ("layer", False), ("keys", False), ("remote", False)]
    assert ("tvm_ffi", True) in checks


def test_run_fetches_a_tag_before_the_program_asks(root, tmp_path):
    use(tmp_path / "ci", "t", "ab")
    remote = {"KERNELCACHE_REMOTE": tmp_path / "remote"}
    cli("--dir", tmp_path / "ci", "push", "--tag", "t", **remote)
    waiting = f"until [ $(ls {root}/v1/records/*/*/* | wc -l) = 2 ]; do sleep 0.05; done"
    cli("run", "--tag", "t", "--", "sh", "-c", waiting, **remote)
    assert names() == "ab"
    origins = [use(root, "t", "a", remote=tmp_path / "remote") for _ in range(2)]
    assert origins == [["remote"], ["disk"]] and cli_json("stats")["remote_hits"] == 1


def expire(remote, *, older_than):
    """Age the whole remote, and prune its tag `t` once `older_than` has pushed."""
    for path in remote.glob("v1/*/**/*.*"):
        os.utime(path, (0, 0))
    older_than()
    assert cli_json("prune", "--remote", "--older-than", "1d")["entries"] == 0
    return cli_json("prune", "--remote", "--older-than", "1d", "--tag", "t")["entries"]


def test_a_run_notes_only_what_it_used_of_a_fetched_tag(root, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_REMOTE", str(remote := tmp_path / "remote"))
    use(root, "t", "ab")
    cli("push", "--tag", "t")
    assert use(later := tmp_path / "later", "t", "a") == ["remote"]
    assert names("--dir", later, "--tag", "t") == "a"
    assert expire(remote, older_than=lambda: cli("--dir", later, "push", "--tag", "t")) == 1
    use(tmp_path / "last", "t", "a")
    cli("--dir", tmp_path / "last", "push", "--tag", "t")


def test_a_push_drops_from_the_tag_what_the_remote_has_lost(root, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_REMOTE", str(remote := tmp_path / "remote"))
    use(root, "t", "a"), use(new := tmp_path / "new", "t", "b")
    cli("push", "--tag", "t")
    assert expire(remote, older_than=lambda: cli("--dir", new, "push", "--tag", "t")) == 1
    pull = ("--dir", tmp_path / "pod", "pull", "--tag", "t")
    assert cli_json(*pull, status=1)["missing"] == 1
    cli("--dir", new, "push", "--tag", "t")
    assert cli_json(*pull)["present"] == 1
    cli("--dir", tmp_path / "pod", "push", "--tag", "t")
    cli("push", "--tag", "t")  # The tag returns to a list that it had before.
    assert names("--remote", "--tag", "t") == "ab"


def test_a_push_mends_a_tag_whose_list_is_gone(root, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_REMOTE", str(remote := tmp_path / "remote"))
    use(root, "t", "a")
    cli("push", "--tag", "t")
    for blob in remote.glob("v1/blobs/*"):
        blob.unlink()
    cli("push", "--tag", "t")
    assert cli_json("--dir", tmp_path / "pod", "pull", "--tag", "t")["pulled"] == 1


def test_a_pull_needs_only_one_trusted_copy_of_an_entry(root, tmp_path, key, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_REMOTE", str(tmp_path / "remote"))
    use(root, None, "a")
    cli("push"), cli("push", KERNELCACHE_SIGNING_KEY=key)
    done = cli_json("--dir", tmp_path / "pod", "pull", KERNELCACHE_TRUSTED_KEYS=f"{key}.pub")
    assert [row["action"] for row in done["entries"]] == ["pulled"]


def test_a_pull_fails_if_it_evicts_an_entry_that_was_present(root, tmp_path):
    texts, remote = [letter * 30_000 for letter in "ab"], tmp_path / "remote"
    use(tmp_path / "ci", None, texts), use(root, None, texts[:1])
    cli("--dir", tmp_path / "ci", "push", KERNELCACHE_REMOTE=remote)
    rows = open_cache(root, remote=remote, max_size="80K").builds.tiers.pull(None).values()
    assert "failed" in {row.action for row in rows}


def test_a_remote_that_fails_for_the_tag_is_not_asked_again(root, tmp_path, caplog):
    with servers.web_server(tmp_path, answer=lambda handler: time.sleep(1)) as server:
        assert use(root, "t", "a", remote=server.url, remote_timeout=0.3) == ["built"]
    assert len(server.requests) == 1 and "cannot use the remote" in caplog.text


def test_a_group_that_is_put_again_is_uploaded_again(root, tmp_path):
    cache = kc.KernelCache(root, remote=tmp_path / "remote", remote_upload=True)
    for content in (b"first", b"second"):
        FileGroup("toy", "k", cache=cache).put({"best.json": content})
    pod = kc.KernelCache(tmp_path / "pod", remote=tmp_path / "remote")
    assert FileGroup("toy", "k", cache=pod).get()["best.json"].read_bytes() == b"second"


def test_listing_a_tag_that_the_remote_lacks_is_an_error(folder):
    done = cli("ls", "--remote", "--tag", "typo", status=1, KERNELCACHE_REMOTE=folder)
    assert "has no tag typo" in done.stderr


def test_a_check_needs_no_signing_key(root, tmp_path, key):
    use(root, "t", "a")
    remote = {"KERNELCACHE_REMOTE": tmp_path / "remote"}
    cli("push", "--tag", "t", KERNELCACHE_SIGNING_KEY=key, **remote)
    assert cli_json("push", "--tag", "t", "--check", **remote)["present"] == 1


def test_a_push_replaces_older_files_under_the_same_key(tmp_path):
    for content in (b"old", b"new"):
        FileGroup("jit", "key").put({"k": content})
        assert cli_json("push", KERNELCACHE_REMOTE=tmp_path / "remote")["pushed"] == 1
    pod = kc.KernelCache(tmp_path / "pod", remote=tmp_path / "remote")
    assert FileGroup("jit", "key", cache=pod).get()["k"].read_bytes() == b"new"


def push(root, remote, tag, replace=False):
    cache = open_cache(root, remote=remote)
    rows = exports.push(cache, Selection(), tag, check=False, replace=replace)
    assert {row.action for row in rows} <= {"pushed", "present"}


def pulled(root, remote, tag):
    rows = open_cache(root, remote=remote).builds.tiers.pull(tag).values()
    assert {row.action for row in rows} == {"pulled"}
    return "".join(sorted(row.name for row in rows))


@pytest.mark.parametrize("remote", ["folder", "s3", "dav"], indirect=True)
def test_a_replaced_tag_is_the_latest_runs_and_a_prune_spares_it(remote, root, tmp_path):
    for release, runs in enumerate([("ab",), ("b", "c")]):
        for texts in runs:
            open_cache(root, tag="t").builds.tiers.open_tag()
            use(root, "t", texts)
        push(root, remote, "t", replace=bool(release))
    push(root, remote, "t")  # It does not bring the last release back.
    (tag,) = cli_json("tags", "--remote", KERNELCACHE_REMOTE=remote)
    (own,) = cli_json("tags")
    assert [(t["name"], t["entries"], t["missing"]) for t in (tag, own)] == [("t", 2, 0)] * 2
    assert all(t["size"] and 0 <= time.time() - t["changed"] < 600 for t in (tag, own))
    client = open_cache(root, remote=remote).builds.tiers.client
    assert sets.prune(client, None, float("inf"), 0, dry_run=False).entries == 1
    assert pulled(tmp_path / "pod", remote, "t") == "bc"


def test_a_push_puts_back_what_a_prune_beside_it_took(root, tmp_path, monkeypatch):
    remote, remove, wait = tmp_path / "remote", upkeep._remove, sets.prune_notices.wait
    use(root, "old", "ab"), use(root, "new", "bc")
    push(root, remote, "old")
    has_chosen, is_awaited = threading.Event(), threading.Event()

    def remove_late(*arguments):
        has_chosen.set()
        assert is_awaited.wait(60)
        time.sleep(0.3)  # A push that did not wait would be done by now.
        return remove(*arguments)

    monkeypatch.setattr(upkeep, "_remove", remove_late)
    monkeypatch.setattr(sets.prune_notices, "wait", lambda r: (is_awaited.set(), wait(r)))
    client = open_cache(root, remote=remote).builds.tiers.client
    with ThreadPoolExecutor() as pool:
        pruned = pool.submit(sets.prune, client, "old", float("inf"), None, False)
        assert has_chosen.wait(60)
        push(root, remote, "new")
    assert pruned.result().entries == 2
    assert pulled(tmp_path / "pod", remote, "new") == "bc"
    assert all(any(folder.iterdir()) for folder in remote.glob("v1/records/*"))


def test_a_tag_keeps_more_pushes_at_one_moment_than_its_index_holds(tmp_path, monkeypatch):
    remote, put, texts = tmp_path / "remote", layout.Remote.put, "abcde"
    all_have_read, turn = threading.Barrier(len(texts)), threading.Lock()

    def put_late(self, store, record, *rest, **options):
        if record.backend == "tag" and not record.metadata["includes"]:
            all_have_read.wait(60)
        with turn:
            put(self, store, record, *rest, **options)

    monkeypatch.setattr(layout, "MAX_VARIANTS", 2)
    monkeypatch.setattr(layout.Remote, "put", put_late)
    for text in texts:
        use(tmp_path / text, "t", text)
    with ThreadPoolExecutor(len(texts)) as pool:
        list(pool.map(lambda text: push(tmp_path / text, remote, "t"), texts))
    assert pulled(tmp_path / "pod", remote, "t") == texts
