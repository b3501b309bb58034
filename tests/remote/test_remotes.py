import logging
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import kernelcache as kc
from kernelcache.remote.transport import Transport
from tests.support import REPOSITORY, cli, cli_json, run_python, servers, write
from tests.support.shipping import Echo, echo, open_cache

pytestmark = [pytest.mark.slow, pytest.mark.needs("obstore")]


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_warm_uploads_and_a_load_reads_through(remote, root, tmp_path, caplog):
    specs = [echo(), echo("large" * 1_300_000)]
    ci = open_cache(tmp_path / "ci", remote=remote)
    assert [outcome.uploaded for outcome in kc.warm(specs, cache=ci).built] == [True, True]
    assert [outcome.uploaded for outcome in kc.warm(specs, cache=ci).cached] == [False, False]

    cache = open_cache(root, remote=remote, on_miss="error")
    assert str(cache.explain(echo())) == "hit: stored in the remote" and not cache.entries()
    for spec in specs:
        module = cache.load(spec)
        assert (module.text, module.cache_info.origin) == (f"{spec.source} 1", "remote")
    assert (cache.stats.remote_hits, cache.stats.disk_hits, cache.stats.builds) == (2, 0, 0)
    assert open_cache(root).load(echo()).cache_info.origin == "disk"
    assert cache.verify() == [] and warnings(caplog) == []


def test_writers_at_once_lose_no_variant(remote, tmp_path):
    versions = list("123456")
    together = threading.Barrier(len(versions))

    def upload(version):
        cache = open_cache(tmp_path / version, version, remote=remote, remote_timeout=60)
        cache.build(echo())
        together.wait()
        return kc.warm(echo(), cache=cache).ok

    with ThreadPoolExecutor(len(versions)) as pool:
        assert all(pool.map(upload, versions))
    for version in versions:
        reader = open_cache(tmp_path / f"reader{version}", version, remote=remote, on_miss="error")
        assert reader.load(echo()).text == f"one {version}"


def test_a_writer_with_a_stale_listing_restores_its_rival(folder, tmp_path, monkeypatch):
    real = Transport.write

    def overtaken(self, name, content):
        if "/index/" in name:
            monkeypatch.setattr(Transport, "write", real)
            assert kc.warm(echo(), cache=open_cache(tmp_path / "3", "3", remote=folder)).ok
        real(self, name, content)

    monkeypatch.setattr(Transport, "write", overtaken)
    assert kc.warm(echo(), cache=open_cache(tmp_path / "2", "2", remote=folder)).ok
    assert all(open_cache(tmp_path / "r", v, remote=folder).explain(echo()).hit for v in "123")


def test_a_real_kernel_comes_to_a_machine_with_no_compiler(tmp_path):
    write(tmp_path / "k.h", "#define K 1\n")
    write(tmp_path / "f.cpp", '#include "k.h"\nint f() { return K; }\n')
    write(tmp_path / "g.c", "int g(void) { return 0; }\n")
    text = '[[kernel]]\nsource = ["f.cpp", "g.c"]\nfunctions = "f"\nbackend = "ctypes"\n'
    manifest, remote = write(tmp_path / "k.toml", text), tmp_path / "remote"
    ci = kc.KernelCache(tmp_path / "ci", remote=remote, remote_upload=True)
    for value in (1, 2):
        write(tmp_path / "k.h", f"#define K {value}\n")
        assert kc.warm(manifest, cache=ci).built
    assert len(list(remote.glob("v1/records/*/*"))) == 2  # The objects stay at home.

    write(tmp_path / "k.h", "#define K 1\n")
    options = {"cwd": tmp_path, "PATH": "", "KERNELCACHE_REMOTE": remote}
    assert cli_json("warm", manifest, "--check", **options)["cached"] == 1
    code = "print(kc.load([Path('f.cpp'), Path('g.c')], functions=['f'], backend='ctypes').f())"
    assert run_python(code, **options).stdout == "1\n"
    assert len(list((tmp_path / "cache").glob("v1/blobs/*/*.so"))) == 1
    write(tmp_path / "k.h", "#define K 3\n")
    assert "header k.h changed" in cli("warm", manifest, "--check", status=1, **options).stdout


def test_a_load_uploads_only_when_told_to(folder, tmp_path):
    open_cache(tmp_path / "a", remote=folder).load(echo("quiet"))
    open_cache(tmp_path / "b", remote=folder, remote_upload="yes").load(echo("shared"))
    kc.warm(echo("kept"), cache=open_cache(tmp_path / "c", remote=folder), upload=False)
    reader = open_cache(tmp_path / "d", remote=folder)
    assert [reader.explain(echo(t)).hit for t in ("quiet", "shared", "kept")] == [
        False,
        True,
        False,
    ]


@pytest.mark.parametrize("url", ["{}/remote", "s3://remote", "gs://remote", "az://remote"])
def test_each_scheme_reads_and_a_local_hit_asks_nothing(folder, root, tmp_path, monkeypatch, url):
    with servers.web_server(tmp_path) as server:
        servers.point_clouds_at(server.url, monkeypatch)
        url = url.format(server.url)
        assert open_cache(root, remote=url).load(echo()).cache_info.origin == "remote"
        server.requests.clear()
        assert open_cache(root, remote=url).load(echo()).cache_info.origin == "disk"
        assert server.requests == []


def hang(handler):
    handler.stopped.wait()


def trickle(handler):
    handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 50000\r\n\r\n")
    while not handler.stopped.wait(0.05):
        handler.wfile.write(b" ")


def flood(handler):
    handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 99999999999\r\n\r\n")
    while not handler.stopped.is_set():
        handler.wfile.write(bytes(65536))


def login_page(handler):
    handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\n<html>")


def quote_secrets(handler):
    body = f"{servers.SECRET_KEY} {handler.headers} {handler.path}".encode()
    handler.wfile.write(
        b"HTTP/1.1 403 Forbidden\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    )


@pytest.mark.parametrize(
    ("answer", "cause", "most_requests"),
    [
        (hang, "longer than 0.5 s", 1),
        (trickle, "longer than 0.5 s", 1),
        (lambda handler: None, "connection was closed", 3),
        (lambda handler: handler.send_error(503), "503 Service Unavailable", 5),
        (flood, "larger than it should be", 3),
        (login_page, "not a list of records", 4),
    ],
)
def test_a_bad_remote_costs_one_warning(root, tmp_path, caplog, answer, cause, most_requests):
    with servers.web_server(tmp_path, answer) as server:
        cache = open_cache(root, remote=server.url, remote_timeout=0.5)
        assert [cache.load(echo(text)).text for text in "abc"] == ["a 1", "b 1", "c 1"]
    (warning,) = warnings(caplog)
    assert cause in warning and len(server.requests) <= most_requests


def test_warm_builds_despite_a_dead_remote_and_then_fails(root, caplog):
    cache = open_cache(root, remote=f"http://{servers.HOST}:{servers.free_ports(1)[0]}")
    report = kc.warm([echo("a"), echo("b")], cache=cache)
    assert len(report.failed) == len(cache.entries()) == 2
    assert "stored here, but cannot upload" in report.failed[0].detail
    assert "connection was refused" in report.failed[0].detail
    assert kc.warm([echo("c")], cache=cache, upload=False).ok


@pytest.mark.parametrize("what", ["blobs/*.bin", "blobs/*.json", "records/*/*", "index/*"])
@pytest.mark.parametrize("damage", [lambda b: b[::-1], lambda b: b[:2], lambda b: b * 2])
def test_a_damaged_remote_is_never_loaded_and_warm_mends_it(folder, tmp_path, caplog, what, damage):
    for path in folder.glob(f"v1/{what}"):
        path.write_bytes(damage(path.read_bytes()))
    module = open_cache(tmp_path / "a", remote=folder).load(echo())
    assert (module.text, module.cache_info.origin, len(warnings(caplog))) == ("one 1", "built", 1)
    assert kc.warm(echo(), cache=open_cache(tmp_path / "b", remote=folder)).ok
    assert open_cache(tmp_path / "c", remote=folder).load(echo()).cache_info.origin == "remote"


def test_expired_blobs_are_missing_and_are_uploaded_again(folder, root, tmp_path):
    shutil.rmtree(folder / "v1/blobs")
    assert not open_cache(root, remote=folder).explain(echo()).hit
    assert kc.warm(echo(), cache=open_cache(tmp_path / "ci", remote=folder)).cached[0].uploaded
    assert open_cache(root, remote=folder).explain(echo()).hit


def test_a_root_that_cannot_be_written_still_reads_through(folder, tmp_path, caplog):
    cache = open_cache(write(tmp_path / "file", "") / "cache", remote=folder, on_miss="error")
    assert cache.load(echo()).cache_info.origin == "remote"
    (warning,) = warnings(caplog)
    assert "KERNELCACHE_DIR" in warning
    assert not kc.warm(echo(), cache=cache).ok
    with pytest.raises(kc.StoreError, match="cannot be kept"):
        cache.build(echo())


def test_a_forked_child_reads_and_writes_the_remote_too(webdav, tmp_path):
    url = f"{webdav}/dav/forked"
    kc.warm([echo("one"), echo("two")], cache=open_cache(tmp_path / "ci", remote=url))
    code = """
        import signal
        from tests.support.shipping import echo, open_cache
        cache = open_cache(None, remote=sys.argv[1], remote_upload=True)
        cache.load(echo("one"))
        if os.fork() == 0:
            signal.alarm(60)
            print(*(cache.load(echo(text)).cache_info.origin for text in ("two", "three")))
            print(open_cache(None, remote=sys.argv[2]).explain(echo("four")))
        else:
            sys.exit(os.wait()[1])
    """
    done = run_python(code, url, f"{webdav}/private", PYTHONPATH=REPOSITORY)
    assert done.stdout.startswith("remote built\n") and "401 Unauthorized" in done.stdout
    assert open_cache(tmp_path / "reader", remote=url).explain(echo("three")).hit


@pytest.mark.parametrize(
    "url", ["http://ci:{key}@{host}/x", "http://{host}/x?token={key}", "s3://b", "gs://b", "az://b"]
)
def test_credentials_reach_no_log(root, tmp_path, monkeypatch, caplog, url):
    caplog.set_level(logging.DEBUG)
    with servers.web_server(tmp_path, quote_secrets) as server:
        servers.point_clouds_at(server.url, monkeypatch)
        cache = open_cache(root, remote=url.format(key=servers.SECRET_KEY, host=server.url[7:]))
        report = kc.warm(echo(), cache=cache)
    shown = f"{caplog.text} {report!r} {cache.settings!r} {cache.explain(echo('two'))}"
    assert "403 Forbidden; check the credentials" in report.failed[0].detail
    assert not any(s in shown for s in (servers.SECRET_KEY, servers.ACCESS_KEY, "Authorization"))


def test_a_password_in_the_url_opens_webdav(webdav, tmp_path):
    def uploads(password):
        url = webdav.replace("://", f"://ci:{password}@") + "/private"
        return kc.warm(echo(), cache=open_cache(tmp_path / password, remote=url))

    assert "401 Unauthorized" in uploads("wrong").failed[0].detail
    assert uploads(servers.SECRET_KEY).built[0].uploaded


def test_s3_refuses_a_wrong_key(s3, root, monkeypatch):
    servers.point_clouds_at(s3, monkeypatch)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    (failed,) = kc.warm(echo(), cache=open_cache(root, remote="s3://kernels")).failed
    assert "403 Forbidden" in failed.detail


def test_trusted_keys_take_only_what_they_signed(folder, key, tmp_path, caplog):
    def origin(name, **settings):
        return open_cache(tmp_path / name, remote=folder, **settings).load(echo()).cache_info.origin

    assert origin("a", trusted_keys=f"{key}.pub") == "built"
    assert "is not signed" in warnings(caplog)[0]
    # A signer does not put its name to what anyone could have uploaded.
    assert kc.warm(echo(), cache=open_cache(tmp_path / "b", remote=folder, signing_key=key)).built
    assert kc.warm(echo(), cache=open_cache(tmp_path / "ci", remote=folder)).ok
    assert origin("c", trusted_keys=f"{key}.pub") == origin("d", signing_key=key) == "remote"
    assert origin("e", trusted_keys=f"ed25519-{'B' * 43}") == "built"
    assert origin("f", trusted_keys=tmp_path / "absent.pub") == "built"


def test_pickles_come_only_signed_or_trusted(key, tmp_path, caplog):
    def hits(**settings):
        return open_cache(tmp_path / "a", remote=tmp_path / "r", **settings).explain(echo()).hit

    writer = {"metadata": {"pickles": True}, "remote": tmp_path / "r", "signing_key": key}
    kc.warm(echo(), cache=open_cache(tmp_path / "ci", **writer))
    assert not hits() and "holds pickles" in warnings(caplog)[0]
    assert hits(trust_pickles=True) and hits(trusted_keys=f"{key}.pub")
    # CI's next run has only the secret key. Another signer gains nothing from having one.
    cli("keygen", other := tmp_path / "other.key")
    assert hits(signing_key=key) and not hits(signing_key=other)


class WithHeader(Echo):
    def build(self, spec, workdir):
        header = spec.include_dirs[0] / "k.h"
        return kc.Library(write(workdir / "k.bin", header.read_text()), dependencies=[header])


@pytest.mark.parametrize(("variants", "summary"), [(1, True), (9, True), (9, False)])
def test_a_hit_takes_three_round_trips_among_any_variants(root, tmp_path, variants, summary):
    spec, remote = echo(include_dirs=[tmp_path / "inc"]), tmp_path / "remote"
    for number in reversed(range(variants)):
        write(tmp_path / "inc/k.h", str(number or "wanted"))
        ci = kc.KernelCache(tmp_path / "ci", adapters=[WithHeader()], remote=remote)
        assert kc.warm(spec, cache=ci).ok
    write(tmp_path / "inc/k.h", wanted := "wanted" if variants == 1 else "4")
    if not summary:  # As release 0.1 leaves a remote.
        shutil.rmtree(remote / "v1/summaries")
    blobs = threading.Barrier(3, timeout=60)  # The library, its inputs and its details, together.

    def before(handler):
        if summary and "/blobs/" in handler.path:
            blobs.wait()

    with servers.web_server(remote, before=before) as server:
        cache = kc.KernelCache(root, adapters=[WithHeader()], remote=server.url, remote_timeout=90)
        assert (cache.load(spec).text, cache.stats.remote_hits) == (wanted, 1)
    assert len(server.requests) == 5 or not summary
    assert len(list(root.glob("v1/blobs/*/*.bin"))) == 1


def test_eight_ranks_download_once(folder, root):
    with servers.web_server(folder) as server, ThreadPoolExecutor(8) as pool:
        caches = [open_cache(root, remote=server.url, on_miss="error") for _ in range(8)]
        assert {module.text for module in pool.map(lambda c: c.load(echo()), caches)} == {"one 1"}
    assert len(server.requests) == 4


def test_a_403_for_a_missing_object_is_only_a_miss(folder, root, caplog):
    def forbid_absent(handler):
        return not (folder / handler.path[1:]).exists() and not handler.send_error(403)

    with servers.web_server(folder, before=forbid_absent) as server:
        cache = open_cache(root, remote=server.url)
        assert [cache.load(echo(t)).cache_info.origin for t in ("two", "one")] == [
            "built",
            "remote",
        ]


def test_a_chunked_reply_is_read(folder, root):
    def chunked(handler):
        data = (folder / handler.path[1:]).read_bytes()
        head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nConnection: close\r\n\r\n"
        handler.wfile.write(head + b"%x\r\n%b\r\n0\r\n\r\n" % (len(data), data))

    with servers.web_server(folder, chunked) as server:
        assert open_cache(root, remote=server.url, on_miss="error").load(echo()).text == "one 1"


def test_a_store_that_takes_one_write_a_second_to_an_object(root, tmp_path):
    written = {}

    def put(handler):
        if handler.command != "PUT":
            return handler.command == "PROPFIND" and not handler.send_error(405)
        body = handler.rfile.read(int(handler.headers["Content-Length"]))
        if allowed := time.monotonic() - written.get(handler.path, -9) > 1:
            written[handler.path] = time.monotonic()
            write(tmp_path / handler.path[1:], "").write_bytes(body)
        handler.send_response(201 if allowed else 429)
        handler.send_header("Content-Length", "0")
        handler.end_headers()
        return True

    with servers.web_server(tmp_path, before=put) as server:
        specs = [echo(salt=str(number)) for number in range(8)]
        assert kc.warm(specs, cache=open_cache(root, remote=f"{server.url}/r")).ok
        assert kc.warm(specs[0], cache=open_cache(root, "2", remote=f"{server.url}/r")).ok


def test_a_stalled_folder_times_out(folder, root, caplog):
    (index,) = folder.glob("v1/index/*")
    index.unlink(), os.mkfifo(index)
    assert open_cache(root, remote=folder, remote_timeout=0.2).load(echo()).text == "one 1"
    assert "longer than 0.2 s" in warnings(caplog)[0]
    os.close(os.open(index, os.O_RDWR))


def test_a_slow_remote_is_warned_of_once(folder, root, caplog):
    with servers.web_server(folder, before=lambda handler: time.sleep(0.8)) as server:
        assert open_cache(root, remote=server.url, remote_timeout=2).load(echo()).text == "one 1"
    assert "is slow" in warnings(caplog)[0]


def test_a_miss_names_its_cause(folder, s3, root, tmp_path, monkeypatch):
    def reason(spec, **settings):
        return open_cache(root, **settings).explain(spec).reason

    assert "defines: N=2 was added" in reason(echo(defines={"N": 2}), remote=folder)
    assert "does not have it" in reason(echo("other"), remote=folder)
    assert "is empty or does not exist" in reason(echo(), remote=tmp_path / "remoet")
    assert f"the layer {tmp_path}/gone does not exist" in reason(echo(), layers=[tmp_path / "gone"])
    servers.point_clouds_at(s3, monkeypatch)
    assert "does not exist" in reason(echo(), remote="s3://kernles")


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [(301, b"", "set AWS_REGION"), (400, b"<Code>ExpiredToken</Code>", "have expired")],
)
def test_s3s_refusals_are_put_into_words(root, tmp_path, monkeypatch, status, body, cause):
    def refuse(handler):
        handler.wfile.write(
            b"HTTP/1.1 %d No\r\nContent-Length: %d\r\n\r\n%b" % (status, len(body), body)
        )

    with servers.web_server(tmp_path, refuse) as server:
        servers.point_clouds_at(server.url, monkeypatch)
        assert cause in open_cache(root, remote="s3://b").explain(echo()).reason
