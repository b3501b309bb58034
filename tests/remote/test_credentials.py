"""Each cloud's own library finds the credentials. Every server here is on loopback."""

import json
import os
import sys
import time

import pytest

import kernelcache as kc
from kernelcache.remote import credentials
from tests.support import cli, servers, write
from tests.support.servers import reply
from tests.support.shipping import echo, open_cache

pytestmark = [pytest.mark.slow, pytest.mark.needs("obstore", "botocore", "google.auth")]

KEYS = f"aws_access_key_id = {servers.ACCESS_KEY}\naws_secret_access_key = {servers.SECRET_KEY}\n"
ROLE = f"role_arn = arn:aws:iam::111111111111:role/a\nsource_profile = base\n[profile base]\n{KEYS}"
NO_KEYS = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}


@pytest.fixture
def cloud(folder, tmp_path, monkeypatch):
    """A server with the bucket `remote`. `.post` answers for the token service."""

    def before(handler):
        if handler.command == "POST":
            handler.rfile.read(int(handler.headers["Content-Length"]))
            return server.post(handler)
        server.logins.append(handler.headers.get("Authorization", ""))
        return server.refusal and reply(handler, *server.refusal)

    def configure(profile=None, **variables):
        if profile is not None:
            variables["AWS_CONFIG_FILE"] = write(tmp_path / "aws", f"[default]\n{profile}")
        for name, value in variables.items():
            monkeypatch.delenv(name) if value is None else monkeypatch.setenv(name, str(value))

    with servers.web_server(tmp_path, before=before) as server:
        servers.point_clouds_at(server.url, monkeypatch)
        server.logins, server.refusal, server.configure = [], None, configure
        server.post = lambda handler: reply(
            handler, 403, b"<ErrorResponse><Error><Code>AccessDenied</Code></Error></ErrorResponse>"
        )
        yield server


def explain(url, **settings):
    return open_cache(None, remote=url, **settings).explain(echo())


def test_a_profile_gives_a_real_servers_keys_and_endpoint(s3, cloud, root, monkeypatch):
    cloud.configure(f"[profile ci]\n{KEYS}endpoint_url = {s3}\n", AWS_PROFILE="ci", **NO_KEYS)
    cloud.configure(AWS_ENDPOINT_URL=None, AWS_SKIP_SIGNATURE="false")
    cache = open_cache(root, remote="s3://kernels/profile")
    assert cache.builds.tiers.client.remote.transport.address() == s3  # Before anything is sent.
    assert kc.warm(echo(), cache=cache).built[0].uploaded


@pytest.mark.parametrize(
    ("variables", "region"),
    [
        ({"AWS_REGION": "ap-south-1", "AWS_DEFAULT_REGION": "us-west-2"}, "ap-south-1"),
        ({"AWS_REGION": None, "AWS_DEFAULT_REGION": "us-west-2", **NO_KEYS}, "us-west-2"),
        ({"AWS_REGION": None, "AWS_ACCESS_KEY_ID": f"{servers.ACCESS_KEY}\n"}, "eu-west-1"),
    ],
)
def test_variables_come_before_the_profiles_region(cloud, variables, region):
    cloud.configure(f"region = eu-west-1\n{KEYS}", **variables)
    assert explain("s3://remote").hit
    assert {login.split("/")[2] for login in cloud.logins} == {region}


@pytest.mark.parametrize(
    ("profile", "address"),
    [
        ("", "https://s3.amazonaws.com"),
        ("region = cn-north-1", "https://s3.cn-north-1.amazonaws.com.cn"),
        ("endpoint_url = http://s3.test/\ns3 =\n  addressing_style = virtual", "http://b.s3.test"),
    ],
)
def test_botocore_chooses_the_address_and_nothing_is_sent(cloud, profile, address):
    cloud.configure(profile, AWS_ENDPOINT_URL=None, AWS_REGION=None)
    assert credentials.Login("s3://b/prefix", 1).address() == address


def test_keys_are_renewed_when_botocore_says_so(cloud, tmp_path, monkeypatch):
    monkeypatch.setattr(credentials, "_REUSE_SECONDS", -1)
    cloud.configure(f"credential_process = cat {tmp_path / 'keys'}", **NO_KEYS)
    soon = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 300))
    cache = open_cache(None, remote="s3://remote", remote_timeout=60)
    for name in ("first", "second"):
        keys = {"Version": 1, "AccessKeyId": name, "SecretAccessKey": "x", "Expiration": soon}
        write(tmp_path / "keys", json.dumps(keys))
        assert cache.explain(echo()).hit and f"Credential={name}/" in cloud.logins[-1]


def test_a_containers_agent_gives_the_keys(cloud, tmp_path):
    keys = {"AccessKeyId": "task", "SecretAccessKey": "x", "Token": "t"}
    write(tmp_path / "agent", json.dumps(keys | {"Expiration": "2999-01-01T00:00:00Z"}))
    cloud.configure(AWS_CONTAINER_CREDENTIALS_FULL_URI=f"{cloud.url}/agent", **NO_KEYS)
    assert explain("s3://remote").hit and "Credential=task/" in cloud.logins[-1]


EXPIRED = json.dumps(
    {"Version": 1, "AccessKeyId": "a", "SecretAccessKey": "b", "Expiration": "2020-01-01T00:00:00Z"}
)


@pytest.mark.parametrize(
    ("profile", "variables", "cause"),
    [
        ("", NO_KEYS, "no credentials were found"),
        ("", {"AWS_PROFILE": "absent"}, "profile (absent) could not be found"),
        ("", {"AWS_SECRET_ACCESS_KEY": None}, "missing: AWS_SECRET_ACCESS_KEY"),
        ("", {"AWS_ENDPOINT_URL": "127.0.0.1:1"}, "not a URL"),
        ("", {"AWS_ENDPOINT": "127.0.0.1:1", "AWS_ENDPOINT_URL": None}, "not a URL"),
        ("", {"AWS_ACCESS_KEY_ID": "a\nb"}, "check AWS_ACCESS_KEY_ID"),
        ("", {"AWS_ALLOW_HTTP": "false"}, "plain http"),
        ("ca_bundle = /absent.pem", {}, "/absent.pem"),
        ("oops", {}, "Unable to parse config file"),
        (ROLE, NO_KEYS, "answered AccessDenied"),
        (f"mfa_serial = 123456789\n{ROLE}", NO_KEYS, "needs an MFA code"),
        (f"credential_process = echo '{EXPIRED}'", NO_KEYS, "expired"),
        ("credential_process = echo hunter2", NO_KEYS, "malformed"),
        ("credential_process = ls /hunter2", NO_KEYS, "credential_process"),
    ],
)
def test_bad_aws_settings_are_one_warning_with_the_cause(cloud, caplog, profile, variables, cause):
    cloud.configure(profile, **variables)
    cache = open_cache(None, remote="s3://remote", remote_timeout=60)
    assert [cache.load(echo(text)).cache_info.origin for text in ("one", "two")] == ["built"] * 2
    assert caplog.text.count("cannot use the remote") == 1 and not cloud.logins
    (warning,) = [record.message for record in caplog.records if record.name == "kernelcache"]
    assert cause in warning and "hunter2" not in warning


def test_a_login_that_hangs_costs_one_timeout(cloud, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    cloud.configure(f"credential_process = cat {fifo}", **NO_KEYS)
    try:
        assert "longer than 0.2 s" in explain("s3://remote", remote_timeout=0.2).reason
    finally:
        os.close(os.open(fifo, os.O_WRONLY))


def test_without_botocore_variables_work_and_a_profile_says_what_it_needs(cloud, monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore.session", None)
    assert explain("s3://remote").hit
    cloud.configure(AWS_PROFILE="ci", **NO_KEYS)
    assert "`remote` extra" in explain("s3://remote").reason


@pytest.mark.parametrize(("scheme", "prefix"), credentials.PREFIXES.items())
def test_obstores_proxy_is_used(cloud, tmp_path, scheme, prefix):
    with servers.web_server(tmp_path, lambda handler: reply(handler, 404)) as proxy:
        cloud.configure(**{f"{prefix}PROXY_URL": proxy.url})
        assert not explain(f"{scheme}://remote").hit
    assert proxy.requests and not cloud.requests


@pytest.mark.parametrize("kind", ["external_account", "external_account_authorized_user"])
@pytest.mark.parametrize("variable", ["GOOGLE_APPLICATION_CREDENTIALS", "CLOUDSDK_CONFIG"])
def test_googles_logins_give_the_token(cloud, tmp_path, kind, variable):
    login = dict.fromkeys(("refresh_token", "client_id", "client_secret"), "x") | {
        "type": kind,
        "audience": "//iam.googleapis.com/projects/1/workloadIdentityPools/p/providers/p",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{cloud.url}/token",
        "credential_source": {"file": str(write(tmp_path / "jwt", "dummy"))},
    }
    file = write(tmp_path / "application_default_credentials.json", json.dumps(login))
    place = tmp_path if variable == "CLOUDSDK_CONFIG" else file
    write(tmp_path / "bin/gcloud", f"#!/bin/sh\n: >{tmp_path}/ran\n").chmod(0o755)
    cloud.configure(GOOGLE_BEARER_TOKEN=None, PATH=tmp_path / "bin", **{variable: place})
    cloud.post = lambda handler: reply(handler, 400, b'{"error": "invalid_grant"}')
    assert "refused (invalid_grant)" in explain("gs://remote", remote_timeout=60).reason
    cloud.post = lambda handler: reply(handler, 200, b'{"access_token": "t", "expires_in": 3600}')
    assert explain("gs://remote", remote_timeout=60).hit and set(cloud.logins) == {"Bearer t"}
    assert sum(request.startswith("POST") for request in cloud.requests) == 2
    assert not (tmp_path / "ran").exists()


def test_the_variables_of_azures_command_line_work(cloud):
    cloud.configure(AZURE_STORAGE_ACCOUNT_NAME=None, AZURE_STORAGE_ACCOUNT_KEY=None)
    cloud.configure(AZURE_STORAGE_ACCOUNT="one", AZURE_STORAGE_KEY=servers.AZURE_KEY)
    assert explain("az://remote").hit and cloud.logins[-1].startswith("SharedKey one:")
    string = f"AccountName=two;AccountKey={servers.AZURE_KEY};BlobEndpoint={cloud.url};"
    cloud.configure(AZURE_STORAGE_CONNECTION_STRING=string)
    assert explain("az://remote").hit and cloud.logins[-1].startswith("SharedKey two:")


@pytest.mark.parametrize(
    ("url", "body", "cause"),
    [
        ("az://remote", b"<Code>AuthenticationFailed</Code>", "wrong or expired"),
        ("s3://remote", b"<Code>RequestTimeTooSkewed</Code>", "clock"),
        ("gs://remote", b"", "what it allowed before"),
    ],
)
def test_credentials_that_lapse_are_warned_of(cloud, caplog, url, body, cause):
    cache = open_cache(None, remote=url)
    assert cache.load(echo()).cache_info.origin == "remote"
    cloud.refusal = (403, body)
    assert cache.load(echo("two")).cache_info.origin == "built" and cause in caplog.text


def test_a_listing_names_the_cause_of_a_refusal(cloud):
    cloud.refusal = (400, b"<Code>ExpiredToken</Code>")
    assert "expired" in cli("ls", "--remote", status=1, KERNELCACHE_REMOTE="s3://remote").stderr


def test_a_profiles_plain_http_endpoint_needs_signatures(cloud):
    cloud.configure("endpoint_url = http://s3.test", AWS_ENDPOINT_URL=None)
    assert (
        "plain http" in open_cache(None, remote="s3://b").builds.tiers.client.policy.needs_signature
    )
