"""A remote that throttles or fails comes back, and a dead one is waited for once."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from types import SimpleNamespace

import pytest

import kernelcache as kc
from kernelcache.remote import backoff, rests
from kernelcache.remote.causes import Unreachable
from kernelcache.remote.relay import Relay
from tests.support import cli, cli_json, servers, write
from tests.support.servers import reply
from tests.support.shipping import echo, open_cache

pytestmark = [pytest.mark.slow, pytest.mark.needs("obstore")]


@pytest.fixture
def clock(monkeypatch):
    """Back-offs and rests go by a clock that also moves when they sleep, which takes no time."""
    clock = SimpleNamespace(pauses=[])
    clock.time = clock.monotonic = lambda: time.time() + sum(clock.pauses)
    clock.sleep = clock.pauses.append
    for module in (backoff, rests):
        monkeypatch.setattr(module, "time", clock)
    return clock


def test_pods_that_are_throttled_compile_nothing(s3, tmp_path, monkeypatch):
    specs, url = [echo(str(number)) for number in range(5)], f"s3://kernels/{tmp_path.name}"
    servers.point_clouds_at(s3, monkeypatch)
    assert kc.warm(specs, cache=open_cache(tmp_path / "ci", remote=url)).ok

    def pod(name):
        cache = open_cache(tmp_path / name, remote=url, remote_timeout=60)
        return {cache.load(spec).cache_info.origin for spec in specs}

    with servers.throttling_proxy(s3, one_in=5) as proxy, ThreadPoolExecutor() as pool:
        servers.point_clouds_at(proxy.url, monkeypatch)
        assert list(pool.map(pod, "abcd")) == [{"remote"}] * 4
    assert len(proxy.refused) > 5


def test_pauses_grow_with_jitter_and_end(tmp_path, clock):
    with servers.web_server(tmp_path, lambda handler: reply(handler, 500)) as server:
        for _ in range(2):
            with pytest.raises(Unreachable, match="500"):
                Relay(server.url, 30).read("x", 1)
    assert clock.pauses[:5] == sorted(clock.pauses[:5]) and max(clock.pauses) <= 1.5
    assert len(set(clock.pauses)) == len(clock.pauses) and sum(clock.pauses) <= 60


@pytest.mark.parametrize(("status", "as_date"), [(429, False), (503, True)])
@pytest.mark.parametrize("url", ["{}/remote", "s3://remote"])
def test_retry_after_is_heeded(folder, tmp_path, monkeypatch, clock, url, status, as_date):
    until = clock.time() + 60

    def before(handler):
        value = formatdate(until + 1, usegmt=True) if as_date else 60
        return clock.time() < until and reply(handler, status, headers={"Retry-After": value})

    with servers.web_server(tmp_path, before=before) as server:
        servers.point_clouds_at(server.url, monkeypatch)
        cache = open_cache(None, remote=url.format(server.url), remote_timeout=30)
        assert cache.load(echo()).cache_info.origin == "remote"
    assert len(clock.pauses) == 1 and len(server.requests) == 2 + 4


def test_a_stalled_request_is_repeated_while_others_get_through(tmp_path):
    write(tmp_path / "x", "x")
    ended = threading.Event()

    def before(handler):
        return handler.path == "/x" and server.requests.count("GET /x") == 1 and ended.wait()

    with servers.web_server(tmp_path, before=before) as server, ThreadPoolExecutor() as pool:
        transport = Relay(server.url, 2)
        (read := pool.submit(transport.read, "x", 1)).add_done_callback(lambda _: ended.set())
        while not ended.wait(0.05):
            transport.read("other", 1)
    assert read.result() == b"x" and server.requests.count("GET /x") == 2


def test_a_long_retry_after_is_a_rest_for_the_whole_machine(folder, clock):
    def before(handler):
        return not clock.pauses and reply(handler, 429, headers={"Retry-After": 100})

    def hits():
        return open_cache(None, remote=server.url).explain(echo()).hit

    with servers.web_server(folder, before=before) as server:
        assert not hits() and not clock.pauses
        clock.sleep(70)
        assert not hits() and len(server.requests) == 2
        clock.sleep(81)
        assert hits()


def test_a_dead_remote_costs_a_machine_one_timeout_and_comes_back(folder, root, caplog, clock):
    dead = True

    def before(handler):
        return dead and not time.sleep(2)

    def process(text):
        cache = open_cache(root, remote=server.url, remote_timeout=1, remote_upload=True)
        return cache.load(echo(text)).cache_info.origin

    with servers.web_server(folder, before=before) as server:
        assert [*map(process, "abc"), len(server.requests)] == ["built", "built", "built", 1]
        assert len(caplog.records) == caplog.text.count("longer than 1 s") == 3
        assert cli_json("stats")["remote_errors"] == 6  # Three look-ups and three uploads.
        clock.sleep(12)
        assert (process("d"), len(server.requests)) == ("built", 2)
        clock.sleep(12)  # The second rest is twice as long.
        assert (process("e"), len(server.requests)) == ("built", 2)
        dead = False
        variables = {"KERNELCACHE_REMOTE": server.url, "KERNELCACHE_REMOTE_TIMEOUT": 1}
        assert "has no tag" in cli("pull", "--tag", "t", status=1, **variables).stderr  # It asks.
        clock.sleep(13)
        assert process("one") == "remote"


def test_a_quick_failure_rests_briefly_and_in_one_process(folder, clock):
    refusing = True
    with servers.web_server(folder, before=lambda h: refusing and reply(h, 401)) as server:
        cache = open_cache(None, remote=server.url, remote_timeout=60)
        assert not cache.explain(echo()).hit
        refusing = False
        assert open_cache(None, remote=server.url, remote_timeout=60).explain(echo()).hit
        clock.sleep(3)
        assert cache.explain(echo()).hit


@pytest.mark.parametrize("status", [401, 502])
def test_a_server_that_fails_only_to_list_is_still_read(folder, clock, status):
    def before(handler):
        return handler.command == "PROPFIND" and reply(handler, status)

    with servers.web_server(folder, before=before) as server:
        cache = open_cache(None, remote=server.url)
        assert "does not have it" in cache.explain(echo("two")).reason
        assert cache.explain(echo()).hit and "PROPFIND /v1" in " ".join(server.requests)
