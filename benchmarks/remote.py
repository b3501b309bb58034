"""Fresh pods' hits: from a remote that is slow to answer, and from one that throttles."""

import importlib
import os
import shutil
import threading
import time
from collections.abc import Iterator
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from benchmarks.harness import (
    Row,
    Unavailable,
    fresh,
    import_kernelcache,
    need,
    result,
    start,
    timed,
)

KERNELS = 200
LATENCY_SECONDS = 0.05
PODS, KERNELS_OF_A_POD = 50, 10


class _Slow(SimpleHTTPRequestHandler):
    def parse_request(self) -> bool:
        time.sleep(LATENCY_SECONDS)
        return super().parse_request()

    def log_message(self, *arguments: Any) -> None:
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


def run(folder: Path) -> Iterator[Row]:
    need("obstore", "botocore", "pytest")
    yield from _slow(folder)
    yield from throttled(folder)


def _slow(folder: Path) -> Iterator[Row]:
    env = {"KERNELCACHE_DIR": folder / "ci", "KERNELCACHE_REMOTE": folder / "remote"}
    fresh(_push, KERNELS, env=env)
    times: list[float] = []
    with _Server(("127.0.0.1", 0), partial(_Slow, directory=str(folder / "remote"))) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name, tag in (("tagged", "bench"), ("untagged", "")):
            env = {
                "KERNELCACHE_DIR": folder / name,
                "KERNELCACHE_REMOTE": f"http://127.0.0.1:{server.server_port}",
                "KERNELCACHE_TAG": tag,
                "KERNELCACHE_ON_MISS": "error",
            }
            with timed(times):
                fresh(_load_all, KERNELS, env=env)
        server.shutdown()
    work = f"{KERNELS} remote hits at {LATENCY_SECONDS * 1000:.0f} ms, whole process"
    yield Row(f"{work}, with a tag", times[0])
    floor = 3 * KERNELS * LATENCY_SECONDS
    yield Row(f"{work}, with none", times[1], "three round trips each", floor)


def throttled(folder: Path) -> Iterator[Row]:
    """Half of the pods have a tag."""
    import pytest

    from tests.support import servers, wait_until

    if not shutil.which("weed"):
        raise Unavailable("SeaweedFS is not installed")
    (data := folder / "seaweedfs").mkdir()
    (ready := folder / "ready").mkdir()
    remote = {"KERNELCACHE_REMOTE": "s3://kernels/fleet"}
    with (
        pytest.MonkeyPatch.context() as variables,
        servers.seaweedfs(data) as s3,
        servers.throttling_proxy(s3, one_in=5) as proxy,
    ):
        servers.point_clouds_at(s3, variables)
        fresh(_push, KERNELS_OF_A_POD, env=remote | {"KERNELCACHE_DIR": folder / "builder"})
        servers.point_clouds_at(proxy.url, variables)
        pods = []
        for pod in range(PODS):
            own = {"KERNELCACHE_DIR": folder / f"pod{pod}", "KERNELCACHE_TAG": "bench" * (pod % 2)}
            pods.append(start(_pod, ready, env=remote | own))
            wait_until((ready / str(pods[-1].pid)).exists, "a pod")
        (ready / "go").touch()
        origins = [origin for pod in pods for origin in result(pod)]
    work = f"{PODS} pods at once"
    built = origins.count("built")
    yield Row(f"{work}, kernels compiled", built, "kernels loaded", len(origins), "")
    refused, sent = len(proxy.refused), len(proxy.requests)
    yield Row(f"{work}, requests throttled", refused, "requests sent", sent, "")


def _pod(ready: str) -> list[str]:
    """Imports first, since pods that share this machine's cores would not start together."""
    import_kernelcache()
    importlib.import_module("botocore.session")
    Path(ready, str(os.getpid())).touch()
    while not Path(ready, "go").exists():
        time.sleep(0.2)
    return _load_all(KERNELS_OF_A_POD)


def _load_all(kernels: int) -> list[str]:
    """Returns where each came from."""
    kc, origins = import_kernelcache(), []
    for number in range(kernels):
        module = kc.load(
            "int f() { return N; }", functions=["f"], backend="ctypes", defines={"N": number}
        )
        assert module.f() == number
        origins.append(module.cache_info.origin)
    return origins


def _push(kernels: int) -> None:
    from kernelcache.cli.app import app

    os.environ["KERNELCACHE_TAG"] = "bench"
    _load_all(kernels)
    app(["push", "--tag", "bench"], standalone_mode=False)
