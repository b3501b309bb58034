"""Real servers for remotes and clusters. Each listens on loopback only, and ends with its block."""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

from tests.support import (
    absent,
    environment,
    need_package,
    need_program,
    unprivileged,
    wait_until,
    write,
)

HOST = "127.0.0.1"
ACCESS_KEY = "test-access-key"
SECRET_KEY = "test-secret-key"
AZURE_KEY = "dGVzdC1henVyZS1rZXk="
NOBODY = 65534

_DAV_MODULE = "/usr/lib/nginx/modules/ngx_http_dav_ext_module.so"


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def point_clouds_at(endpoint, monkeypatch):
    """Explicit keys and a loopback endpoint for all three, so none asks a metadata address."""
    assert endpoint.startswith(f"http://{HOST}:")
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name, value in {
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_METADATA_ENDPOINT": endpoint,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": "us-east-1",
        "NO_GCE_CHECK": "true",
        "GCE_METADATA_HOST": endpoint.removeprefix("http://"),
        "GCE_METADATA_IP": endpoint.removeprefix("http://"),
        "CLOUDSDK_CONFIG": os.devnull,
        "GOOGLE_BASE_URL": endpoint,
        "GOOGLE_BEARER_TOKEN": SECRET_KEY,
        "AZURE_MSI_ENDPOINT": endpoint,
        "AZURE_STORAGE_ENDPOINT": endpoint,
        "AZURE_STORAGE_ACCOUNT_NAME": "test",
        "AZURE_STORAGE_ACCOUNT_KEY": AZURE_KEY,
    }.items():
        monkeypatch.setenv(name, value)


@contextmanager
def another_users_folder():
    """pytest's own folders are closed to other users."""
    with tempfile.TemporaryDirectory(prefix="kernelcache-test-") as folder:
        if os.geteuid() == 0:
            os.chown(folder, NOBODY, NOBODY)
        yield Path(folder)


@contextmanager
def _running(command, log, **options):
    with open(log, "ab") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            **options,
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _await(process, log, ready):
    def settled():
        assert process.poll() is None, Path(log).read_text()
        try:
            return ready()
        except OSError:
            return False

    wait_until(settled, process.args[0])


def _status(port, method="GET", path="/", body=None):
    connection = HTTPConnection(HOST, port, timeout=30)
    try:
        connection.request(method, path, body)
        return connection.getresponse().status
    finally:
        connection.close()


@contextmanager
def registry(folder, auth=None):
    """Yields the host and port of a container registry, which keeps its blobs in `folder`."""
    (port,) = free_ports(1)
    config = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(folder)}},
        "http": {"addr": f"{HOST}:{port}"},
        **({"auth": auth} if auth else {}),
    }
    path = write(folder / "config.yml", json.dumps(config))
    with _running(
        [need_program("docker-registry"), "serve", path], log := folder / "log"
    ) as process:
        _await(process, log, lambda: _status(port))
        yield f"{HOST}:{port}"


@contextmanager
def seaweedfs(folder):
    """Yields the endpoint of an S3 server that has the bucket `kernels`."""
    weed = need_program("weed")
    services = ("master", "volume", "filer", "s3")
    names = [f"{service}.port{end}" for service in services for end in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write"]}
    config = write(folder / "s3.json", json.dumps({"identities": [identity]}))
    # A socket's path must be short, which pytest's are not.
    with tempfile.TemporaryDirectory() as sockets, ExitStack() as cleanup:
        for service in services:  # No option moves these.
            own = f"/tmp/seaweedfs-{service}-grpc-{ports[f'{service}.port.grpc']}.sock"
            cleanup.callback(Path(own).unlink, missing_ok=True)
        command = [
            *(weed, "server", f"-dir={folder}", f"-ip={HOST}", f"-ip.bind={HOST}"),
            *(f"-{name}={port}" for name, port in ports.items()),
            *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=64"),
            *("-volume.max=8", "-volume.minFreeSpace=0", "-filer", "-s3", "-s3.port.iceberg=0"),
            *(f"-s3.config={config}", f"-s3.ip.bind={HOST}"),
            *(f"-{service}.localSocket={sockets}/{service}" for service in ("filer", "s3")),
        ]
        # By default each bucket starts with seven volumes, which takes seconds.
        env = environment(WEED_MASTER_VOLUME_GROWTH_COPY_1=1)
        with _running(command, log := folder / "weed.log", cwd=folder, env=env) as process:
            made = partial(_status, ports["filer.port"], "PUT", "/buckets/kernels/made", b"x")
            _await(process, log, lambda: _status(ports["s3.port"]) and made() == 201)
            # Once it has a volume, the master holds writes back for its first 15 s or so.
            _await(process, log, lambda: made() == 201)
            yield f"http://{HOST}:{ports['s3.port']}"


@contextmanager
def nginx(folder):
    """Yields a WebDAV server's address. /dav lists, /put does not, /private asks for a password."""
    program = shutil.which("nginx", path="/usr/sbin") or need_program("nginx")
    if not os.path.exists(_DAV_MODULE):
        absent("nginx's dav_ext module")
    (port,) = free_ports(1)
    for name in ("dav", "put", "private"):
        (folder / "www" / name).mkdir(parents=True)
    write(folder / "passwords", f"ci:{{PLAIN}}{SECRET_KEY}\n")
    temporary = "".join(
        f"{kind}_temp_path {kind}; "
        for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    config = write(
        folder / "nginx.conf",
        f"""load_module {_DAV_MODULE};
        {"user root;" if os.geteuid() == 0 else ""}
        daemon off; master_process off; pid nginx.pid; error_log stderr;
        events {{}}
        http {{
          access_log off; {temporary} client_max_body_size 0;
          server {{
            listen {HOST}:{port}; root www; dav_methods PUT MKCOL DELETE; create_full_put_path on;
            location /dav/ {{ dav_ext_methods PROPFIND OPTIONS; }}
            location /private/ {{ auth_basic kernels; auth_basic_user_file {folder}/passwords; }}
          }}
        }}""",
    )
    command = [program, "-p", folder, "-c", config, "-e", "stderr"]
    with _running(command, log := folder / "nginx.log") as process:
        _await(process, log, partial(_status, port))
        yield f"http://{HOST}:{port}"


@contextmanager
def web_server(folder, answer=None, before=lambda handler: None):
    """Serves a folder. `answer(handler)` takes over every request; `.requests` lists them."""
    requests, stopped = [], threading.Event()

    class Handler(SimpleHTTPRequestHandler):
        def parse_request(self):
            if not super().parse_request():
                return False
            requests.append(f"{self.command} {self.path}")
            if before(self):  # It has answered.
                return False
            if answer is not None:
                self.stopped = stopped
                with suppress(OSError):
                    answer(self)
            return answer is None

        def end_headers(self):
            self.send_header("ETag", '"1"')  # Cloud clients insist on one.
            super().end_headers()

        def log_message(self, *arguments):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 1024

    with Server((HOST, 0), partial(Handler, directory=str(folder))) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield SimpleNamespace(url=f"http://{HOST}:{server.server_port}", requests=requests)
        finally:
            stopped.set()
            server.shutdown()


def reply(handler, status, body=b"", headers=()):
    """Answers a request of `web_server`, and returns True."""
    handler.send_response(status)
    for header in {"Content-Length": len(body), **dict(headers)}.items():
        handler.send_header(*header)
    handler.end_headers()
    handler.wfile.write(body)
    return True


@contextmanager
def throttling_proxy(endpoint, one_in):
    """Passes reads on to `endpoint`, but answers SlowDown by chance. `.refused` lists those."""
    chance, refused = random.Random(0), []

    def answer(handler):
        if chance.randrange(one_in) == 0:
            refused.append(handler.path)
            return reply(handler, 503, b"<Error><Code>SlowDown</Code></Error>")
        with closing(HTTPConnection(HOST, urlsplit(endpoint).port, timeout=60)) as connection:
            connection.request(handler.command, handler.path, headers=dict(handler.headers))
            theirs = connection.getresponse()
            kept = [h for h in theirs.getheaders() if h[0] in ("Content-Length", "Last-Modified")]
            return reply(handler, theirs.status, theirs.read(), kept)

    with web_server(os.devnull, answer) as server:
        server.refused = refused
        yield server


_SCHEDULER = """
import asyncio, sys
from distributed import Scheduler
async def main():
    options = dict(dashboard=False, dashboard_address="127.0.0.1:0")
    async with Scheduler(host="127.0.0.1", port=int(sys.argv[1]), **options) as scheduler:
        await scheduler.finished()
asyncio.run(main())
"""
_WORKER = """
import asyncio, pathlib, sys
from distributed import Worker
async def main():
    options = dict(dashboard=False, dashboard_address="127.0.0.1:0")
    async with Worker(sys.argv[1], host="127.0.0.1", nthreads=1, **options) as worker:
        pathlib.Path("ready").touch()
        await worker.finished()
asyncio.run(main())
"""


@contextmanager
def dask_cluster(home, workers=2, **variables):
    """A scheduler, and workers with a folder and a cache each, run by the owner of `home`."""
    need_package("distributed")
    (port,) = free_ports(1)
    address = f"tcp://{HOST}:{port}"
    with ExitStack() as stack:

        def start(name, code, argument):
            (folder := home / name).mkdir()
            os.chown(folder, home.stat().st_uid, -1)
            own = dict.fromkeys(("HOME", "TMPDIR", "XDG_CONFIG_HOME"), folder)
            env = environment(**own, KERNELCACHE_DIR=folder / "cache", **variables)
            command = [*unprivileged(NOBODY), sys.executable, "-c", code, argument]
            process = stack.enter_context(_running(command, folder / "log", env=env, cwd=folder))
            return SimpleNamespace(process=process, folder=folder)

        start("scheduler", _SCHEDULER, port)
        started = [start(f"worker{number}", _WORKER, address) for number in range(workers)]
        for worker in started:
            _await(worker.process, worker.folder / "log", (worker.folder / "ready").exists)
        yield SimpleNamespace(address=address, workers=started)
