"""One repository of a container registry, reached with oras and Docker's logins."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from kernelcache.errors import SpecError, StoreError, ToolchainError
from kernelcache.remote.trust import is_open_to_the_network

try:
    import requests
    from oras.auth import get_auth_backend
    from oras.container import Container
    from oras.provider import Registry
except ImportError as error:
    raise ToolchainError(
        "container registries need the package oras; install kernelcache's `remote` extra"
    ) from error

# The grammar of the OCI distribution specification. As for Docker, a host has a dot or a port.
_PART = r"[a-z0-9]+(?:(?:\.|_|__|-+)[a-z0-9]+)*"
_REFERENCE = re.compile(
    r"(?i:oci)://(?P<host>(?:localhost|[\w-]+(?:\.[\w-]+)+|\[[\da-f:]+\])(?::\d+)?|[\w-]+:\d+)"
    rf"/(?P<repository>{_PART}(?:/{_PART})*)"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?(?:@(?P<digest>sha256:[\da-f]{64}))?",
    re.ASCII,
)
_HUB = ("docker.io", "index.docker.io", "registry-1.docker.io")
_HUB_LOGIN = "https://index.docker.io/v1/"
_SECONDS_TO_CONNECT, _SECONDS_OF_SILENCE = 15, 300


class Reference(NamedTuple):
    host: str
    repository: str
    tag: str | None
    digest: str | None

    @classmethod
    def parse(cls, text: str) -> "Reference":
        if "@" in text.partition("://")[2].partition("/")[0]:
            raise SpecError("an image's address cannot hold a password; use `docker login`")
        if not (match := _REFERENCE.fullmatch(text)):
            raise SpecError(
                f"{text} is not oci://HOST/REPOSITORY:TAG or oci://HOST/REPOSITORY@sha256:DIGEST, "
                "with a HOST such as ghcr.io and a REPOSITORY in lower case"
            )
        return cls(**match.groupdict())


class Absent(StoreError):
    """The registry has no such thing."""


class _Session(requests.Session):  # type: ignore[misc]
    """oras sets no time limit, and sends a login wherever a registry says."""

    def send(self, request: Any, **options: Any) -> Any:
        if "Authorization" in request.headers and is_open_to_the_network(request.url):
            raise StoreError("the registry asks for the login over plain http://")
        options["timeout"] = (_SECONDS_TO_CONNECT, _SECONDS_OF_SILENCE)
        return super().send(request, **options)


class Repository(Registry):  # type: ignore[misc]
    def __init__(self, reference: Reference) -> None:
        super().__init__()
        self.session = _Session()
        retries = requests.adapters.Retry(
            4,
            connect=1,
            other=0,
            backoff_factor=0.5,
            status_forcelist=(429, 500, 502, 503, 504),
            raise_on_status=False,
        )
        for scheme in ("http://", "https://"):
            self.session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=retries))
        self.session.cookies = self.auth.session.cookies  # oras's jar, which takes none.
        self._host = host = reference.host
        self._authorization: dict[str, str] = {}
        self.container = Container(f"host.invalid/{reference.repository}")
        self.container.registry = _HUB[-1] if host in _HUB else host
        self.container.tag = reference.tag or self.container.tag
        self.container.digest = reference.digest

    def connect(self) -> None:
        """As for Docker, only a registry on this machine may speak plain http."""
        if not is_open_to_the_network(f"http://{self._host}"):
            try:
                self.session.get(f"https://{self._host}/v2/")
            except requests.exceptions.SSLError as error:
                if "CERTIFICATE_VERIFY_FAILED" in str(error):
                    raise
                self.prefix = "http"

    def manifest(self, media_types: list[str]) -> Any:
        url = f"{self.prefix}://{self.container.manifest_url()}"
        return self.do_request(url, headers={"Accept": ", ".join(media_types)}, stream=True)

    def do_request(
        self, url: str, method: str = "GET", headers: dict[str, str] | None = None, **options: Any
    ) -> Any:
        """oras's own knows one kind of login at a time, and retries a wrong one for minutes."""

        def send() -> Any:
            all_headers = {**(headers or {}), **self._authorization}
            return self.session.request(method, url, headers=all_headers, **options)

        if "Www-Authenticate" in (response := send()).headers and not response.ok:
            self._authorization = self._answer(response)
            response = send()
        if response.ok or method == "HEAD":
            return response
        said = f"{response.status_code} {response.reason}{_details(response)}"
        if response.status_code in (401, 403):
            raise StoreError(f"the registry refuses ({said}); run `docker login {self._host}`")
        kind = Absent if response.status_code == 404 else StoreError
        raise kind(f"the registry answers {said}")

    def _answer(self, challenge: Any) -> dict[str, str]:
        is_basic = challenge.headers["Www-Authenticate"].lower().startswith("basic")
        backend = get_auth_backend("basic" if is_basic else "token", self.session)
        # oras's public `load_configs` reads ~/.docker even where DOCKER_CONFIG names another.
        backend._auth_config = _docker_config()  # noqa: SLF001
        host = self._host
        names = [_HUB_LOGIN] if host in _HUB else [host, f"https://{host}"]
        if not any(map(backend._load_auth, names)) and is_basic:  # noqa: SLF001
            return {}
        return dict(backend.authenticate_request(challenge, {})[0])


@contextmanager
def opened(reference: Reference) -> Iterator[Repository]:
    """Turns a failure of the network into a StoreError."""
    repository = Repository(reference)
    try:
        with repository.session:
            repository.connect()
            yield repository
    except requests.RequestException as error:
        cause: BaseException = error
        while deeper := cause.__cause__ or cause.__context__:
            cause = deeper
        raise StoreError(f"cannot reach {reference.host}: {cause}") from None


def _docker_config() -> dict[str, Any]:
    path = Path(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"), "config.json")
    try:
        return dict(json.loads(path.read_bytes().strip() or "{}"))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError) as error:
        raise StoreError(f"cannot read Docker's logins in {path}: {error}") from None


def _details(response: Any) -> str:
    try:
        return f": {response.json()['errors'][0]['message']}"
    except (ValueError, LookupError, TypeError):
        return ""
