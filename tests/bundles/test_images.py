"""Images, in a real registry on loopback. skopeo and umoci stand for a container runtime."""

import base64
import json
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from kernelcache.bundles import choosing, exports, imports
from kernelcache.errors import SpecError, StoreError
from kernelcache.remote import signing
from kernelcache.store import tags
from kernelcache.store.upkeep import Selection
from tests.support import cli, cli_json, need_program, servers, write
from tests.support.shipping import echo, open_cache, skopeo, stored_files, unpacked, use

pytestmark = [pytest.mark.slow, pytest.mark.needs("oras")]

LOGIN = base64.b64encode(b"ci:secret").decode()
BCRYPT = "$2b$04$UHdfjEyDUj5OMv7HtW.v1.mi5Va3lJ0.BzdrRsxTqvsB6xcRYDGoe"  # Of "secret".


@pytest.fixture(autouse=True)
def logins(tmp_path, monkeypatch):
    """Writes Docker's configuration."""
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "docker"))
    return lambda **config: write(tmp_path / "docker/config.json", json.dumps(config))


@pytest.fixture
def host(tmp_path):
    with servers.registry(tmp_path / "registry") as address:
        yield address


def push(root, address, **settings):
    cache = open_cache(root, **settings)
    return exports.export_image(cache, choosing.matching(cache, [Selection()]), address).digest


def pull(root, address, **settings):
    return [row.action for row in imports.import_bundle(open_cache(root, **settings), address)]


def test_an_image_is_a_layer_and_comes_back_whole(root, tmp_path, host, key):
    tag, image = "llama/" + ":" * 70, f"{host}/team/kernels"
    use(root, tag, ["one", "two"])
    use(root, None, ["other"])
    signed, trusting = {"KERNELCACHE_SIGNING_KEY": key}, {"trusted_keys": [f"{key}.pub"]}
    digest = cli_json("export", f"oci://{image}:v1", "--tag", tag, **signed)["digest"]

    mounted = unpacked(f"{image}@{digest}", tmp_path)
    assert {path.stat().st_mode & 0o777 for path in mounted.rglob("*")} == {0o644, 0o755}
    origins = use(tmp_path / "pod", None, ["one", "two", "other"], layers=[mounted], **trusting)
    assert origins == ["disk", "disk", "built"]
    assert len(open_cache(tmp_path / "pod", layers=[mounted]).builds.tiers.tagged(tag)) == 2

    skopeo("--format=v2s2", f"docker://{image}:v1", f"docker://{host}/mirror:v1")
    for place, address in enumerate((f"{image}:v1", f"{image}@{digest}", f"{host}/mirror:v1")):
        pod = tmp_path / str(place)
        assert pull(pod, f"oci://{address}", **trusting) == ["added"] * 2
        assert tags.names(open_cache(pod).builds.store) == [tag]
        assert use(pod, None, ["one"], **trusting) == ["disk"]
    again = cli("--dir", pod, "export", f"oci://{image}:v1", "--tag", tag, **signed).stdout
    assert f"{image}:v1@{digest}" in again


def test_an_image_is_trusted_as_a_bundle_is(root, tmp_path, host, key):
    image, pod = f"oci://{host}/kernels:v1", tmp_path / "pod"
    open_cache(root).build(echo("plain"))
    push(root, image)
    with pytest.raises(StoreError, match="not signed"):
        pull(pod, image, trusted_keys=[f"{key}.pub"])
    push(root, image, signing_key=key)
    with pytest.raises(StoreError, match="not in trusted_keys"):
        pull(pod, image, trusted_keys=[signing.SecretKey.generate().public])
    assert not stored_files(pod)
    open_cache(root, metadata={"pickles": True}).build(echo("pickled"))
    push(root, image)
    assert sorted(pull(pod, image)) == ["added", "skipped"]


def test_what_does_not_match_its_digest_adds_nothing(root, tmp_path, host):
    use(root, None, ["one"])
    digest, pod = push(root, f"oci://{host}/kernels"), tmp_path / "pod"
    blobs = {f"sha256:{p.parent.name}": p for p in (tmp_path / "registry").rglob("data")}
    manifest = json.loads(blobs[digest].read_bytes())
    changes = {
        digest: (b": ", b":\t"),
        manifest["config"]["digest"]: (b"linux", b"minix"),
        manifest["layers"][0]["digest"]: (b"\x1f\x8b\x08\0\0", b"\x1f\x8b\x08\0\1"),  # gzip's time.
    }
    for name, change in changes.items():
        good = blobs[name].read_bytes()
        blobs[name].write_bytes(good.replace(*change, 1))
        with pytest.raises(StoreError, match="does not match"):
            pull(pod, f"oci://{host}/kernels@{digest}")
        blobs[name].write_bytes(good)
    assert not stored_files(pod)


def test_other_images_and_wrong_addresses_get_a_reason(root, tmp_path, host):
    use(root, None, ["one"])
    for words in (("init", "--layout", "app"), ("new", "--image", "app:v1")):
        subprocess.run([need_program("umoci"), *words], cwd=tmp_path, check=True)
    skopeo(f"oci:{tmp_path}/app:v1", f"docker://{host}/server:v1")
    closed = f"{servers.HOST}:{servers.free_ports(1)[0]}"
    for do, address, why in (
        (push, f"{host}/server:v1", "did not write"),
        (pull, f"{host}/server:v1", "not an image that"),
        (pull, f"{host}/server:v2", "manifest unknown"),
        (pull, f"{closed}/kernels", "cannot reach.*refused"),
        (push, f"{host}/kernels@sha256:{'0' * 64}", "names a digest"),
        (push, f"{host}/Kernels", "lower case"),
        (pull, f"ci:secret@{host}/kernels", "^an image's address cannot hold a password"),
    ):
        with pytest.raises((StoreError, SpecError), match=why):
            do(root, f"oci://{address}")


def test_a_password_comes_from_dockers_logins(root, tmp_path, logins, monkeypatch):
    use(root, None, ["one"])
    users = write(tmp_path / "htpasswd", f"ci:{BCRYPT}\n")
    auth = {"htpasswd": {"realm": "test", "path": str(users)}}
    with servers.registry(tmp_path / "registry", auth) as host:
        image = f"oci://{host}/kernels:v1"
        for auths in ({}, {host: {"auth": base64.b64encode(b"ci:wrong").decode()}}):
            logins(auths=auths)
            for do in (push, pull):
                with pytest.raises(StoreError, match=f"docker login {host}"):
                    do(root, image)
        logins(auths={host: {"auth": LOGIN}})
        push(root, image)
        answer = json.dumps({"Username": "ci", "Secret": "secret"})
        write(tmp_path / "bin/docker-credential-test", f"#!/bin/sh\necho '{answer}'\n", 0o755)
        monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
        logins(credsStore="test")
        assert pull(tmp_path / "pod", image) == ["added"]


def test_tokens_are_renewed_for_each_scope_and_pulling_needs_no_login(root, tmp_path, logins):
    """As at the public registries, which send a client to a token service."""
    secret, certificate = tmp_path / "token.key", tmp_path / "token.crt"
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    openssl = need_program("openssl")
    subprocess.run([openssl, *request, "-keyout", secret, "-out", certificate], check=True)

    def encode(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    class Tokens(BaseHTTPRequestHandler):
        def do_GET(self):
            kind, name, asked = parse_qs(urlsplit(self.path).query)["scope"][0].split(":")
            known = self.headers["Authorization"] == f"Basic {LOGIN}"
            access = [
                {"type": kind, "name": name, "actions": asked.split(",") if known else ["pull"]}
            ]
            head = {"alg": "RS256", "x5c": ["".join(certificate.read_text().splitlines()[1:-1])]}
            claims = {"iss": "test", "aud": "test", "exp": int(time.time()) + 600, "access": access}
            text = b".".join(encode(json.dumps(part).encode()) for part in (head, claims))
            sign = [openssl, "dgst", "-sha256", "-sign", secret]
            token = text + b"." + encode(subprocess.check_output(sign, input=text))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"token": token.decode()}).encode())

    use(root, None, ["one"])
    with ThreadingHTTPServer((servers.HOST, 0), Tokens) as service:
        threading.Thread(target=service.serve_forever, daemon=True).start()
        realm = f"http://{servers.HOST}:{service.server_port}"
        token = {"realm": realm, "service": "test", "issuer": "test"}
        auth = {"token": {**token, "rootcertbundle": str(certificate)}}
        with servers.registry(tmp_path / "registry", auth) as host:
            image = f"oci://{host}/kernels:v1"
            logins(auths={host: {"auth": LOGIN}})
            push(root, image)
            logins()
            assert pull(tmp_path / "pod", image) == ["added"]
            with pytest.raises(StoreError, match="docker login"):
                push(root, image)
        service.shutdown()
