"""Where a bucket is and who we are to it, as its cloud's own library sees that.

botocore and google-auth choose among variables, profiles and logins, and renew what expires.
obstore is only handed the result. Without them, it reads what it can by itself.
"""

import math
import os
import re
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from kernelcache.base.forks import KeyedLocks
from kernelcache.base.threads import Pool
from kernelcache.remote import causes
from kernelcache.remote.causes import Unreachable

Keys = dict[str, str | None]

PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
# obstore drops all of these variables once it is given any option for its HTTP client.
_CLIENT_OPTIONS = re.compile(
    "allow_(http|invalid_certificates)|disable_system_certificates|default_content_type|user_agent"
    "|proxy_(url|ca_certificate|excludes)|randomize_addresses|pool_(idle_timeout|max_idle_per_host)"
    "|http[12]_(only|max_frame_size|keep_alive_(interval|timeout|while_idle))"
)
_ENDPOINTS = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL",),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT", "AZURITE_BLOB_STORAGE_URL"),
}
# With one of these, the user has told obstore where the bucket is, in terms that botocore lacks.
_OBSTORES_ADDRESSES = ("AWS_ENDPOINT", "AWS_VIRTUAL_HOSTED_STYLE_REQUEST", "AWS_S3_EXPRESS")
_OBSTORES_GOOGLE_LOGINS = re.compile("(GOOGLE_)?SERVICE_ACCOUNT(_PATH|_KEY)?|GOOGLE_BEARER_TOKEN")
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/devstorage.read_write"
# The libraries renew keys minutes ahead, so an answer of theirs is good for this long.
_REUSE_SECONDS = 1
_ADVICE = {
    "CredentialRetrievalError": "its credential_process or its container's agent failed",
    "SSOTokenLoadError": "it is not logged in; run `aws sso login`",
    "TokenRetrievalError": "its SSO session has expired; run `aws sso login`",
    "DefaultCredentialsError": (
        "no valid login was found; run `gcloud auth application-default login`, or check "
        "GOOGLE_APPLICATION_CREDENTIALS"
    ),
    "TransportError": "its token service cannot be reached",
}
# The codes of OAuth 2.0 (RFC 6749 and 8693) with which a token service refuses.
_OAUTH_CODE = re.compile(r"invalid_(grant|client|request|scope|target)|unauthorized_client")


@dataclass
class Account:
    config: dict[str, Any] = field(default_factory=dict)
    """Options of obstore's store."""
    client_options: dict[str, Any] = field(default_factory=dict)
    fetch: Callable[[], Keys] | None = None
    """Gives keys that are valid now. It can take any time, and raise anything."""


class Login:
    """Making one touches nothing."""

    def __init__(self, url: str, timeout: float) -> None:
        self._url = urlsplit(url)
        self._timeout = timeout
        self._account: Account | None = None
        self._fetching: Future[Keys] | None = None
        self._keys: Keys | None = None
        self._failure = ""
        self._answered = -math.inf
        self._turns = KeyedLocks()

    def current(self) -> tuple[Account, Keys | None]:
        """Waits one timeout at most, which threads share. Raises Unreachable."""
        with self._turns.hold(None):
            if time.monotonic() - self._answered > _REUSE_SECONDS:
                self._ask()
                self._answered = time.monotonic()
            if self._failure:
                raise Unreachable(self._failure)
            assert self._account is not None
            return self._account, self._keys

    def address(self) -> str:
        """The URL to which requests go, or the remote's own for a cloud's. Raises Unreachable."""
        try:
            with self._turns.hold(None):
                self._account = self._account or self._open()
                config = self._account.config
        except Exception as error:  # noqa: BLE001 - as in `_ask`.
            raise Unreachable(self._explained(error)) from None
        chosen = config.get("endpoint") or config.get("azure_storage_endpoint")
        given = [chosen, *map(os.environ.get, _ENDPOINTS.get(self._url.scheme, ()))]
        return next(filter(None, given), self._url.geturl())

    def _ask(self) -> None:
        try:
            self._account = self._account or self._open()
            if self._account.fetch is not None:
                self._keys = self._fetched(self._account.fetch)
            self._failure = ""
        except Exception as error:  # noqa: BLE001 - these libraries read files and run programs.
            self._failure = self._explained(error)
            if self._fetching is None:
                self._account = None  # Its files are read again, since the user may mend them.

    def _fetched(self, fetch: Callable[[], Keys]) -> Keys:
        """A fetch that is too slow goes on, so that a later call finds the keys."""
        future = self._fetching
        if future is None or future.done():  # The library has kept its keys, if they are good.
            future = self._fetching = Pool(lambda: 1).submit(fetch)
        if not wait([future], self._timeout).done:
            raise Unreachable(causes.too_slow(self._timeout))
        self._fetching = None
        return future.result()

    def _open(self) -> Account:
        if (prefix := PREFIXES.get(scheme := self._url.scheme)) is None:
            return Account()
        options = {
            name.removeprefix(prefix).lower(): value
            for name, value in os.environ.items()
            if name.startswith(prefix) and value
        }
        account = Account({}, {n: v for n, v in options.items() if _CLIENT_OPTIONS.fullmatch(n)})
        anonymous = options.get("skip_signature", "").lower() in ("1", "true", "on", "yes", "y")
        if scheme == "s3":
            _aws(account, self._url.netloc, self._timeout, anonymous)
        elif scheme == "az":
            account.config = _azure(options)
        elif not anonymous and not any(map(_OBSTORES_GOOGLE_LOGINS.fullmatch, os.environ)):
            account.fetch = _google(self._timeout)
        return account

    def _explained(self, error: Exception) -> str:
        source = {"s3": "AWS", "gs": "Google"}.get(self._url.scheme, "Azure")
        if source == "AWS" and (profile := _aws_profile()):
            source = f"the AWS profile {profile}"
        return f"{source} gives no credentials: {_cause(error)}"


def _aws_profile() -> str | None:
    return os.environ.get("AWS_DEFAULT_PROFILE") or os.environ.get("AWS_PROFILE")


def _aws(account: Account, bucket: str, timeout: float, anonymous: bool) -> None:
    """Fills in `account`. Nothing here waits for a server or a program."""
    environ = os.environ
    try:
        import botocore.session
        from botocore.config import Config
    except ImportError:
        # obstore would pass over these in silence, and act as the instance.
        files = environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")
        has_keys = anonymous or {"AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE"} & {*environ}
        if not has_keys and (_aws_profile() or os.path.isfile(os.path.expanduser(files))):
            raise Unreachable(f"profiles need botocore; {causes.INSTALL}") from None
        _trust(account, environ.get("AWS_CA_BUNDLE"))
        return
    session = botocore.session.Session()
    # AWS's command line puts AWS_REGION first, and botocore does not know it.
    for name, variable in (
        ("region", "AWS_REGION"),
        ("ec2_metadata_service_endpoint", "AWS_METADATA_ENDPOINT"),
    ):
        if value := environ.get(variable, "").strip():
            session.set_config_variable(name, value)
    proxy = account.client_options.get("proxy_url")
    session.set_default_client_config(
        Config(
            connect_timeout=timeout,
            read_timeout=timeout,
            proxies=proxy and {"http": proxy, "https": proxy},
            defaults_mode="standard",  # `auto` would ask the instance for its region.
        )
    )
    s3 = session.create_client("s3", config=Config(signature_version=botocore.UNSIGNED)).meta
    account.config = {"region": s3.region_name.replace("aws-global", "us-east-1")}
    if not any(map(environ.get, _OBSTORES_ADDRESSES)):
        endpoint = s3.endpoint_url.rstrip("/")
        if (s3.config.s3 or {}).get("addressing_style") == "virtual":
            endpoint = endpoint.replace("://", f"://{bucket}.", 1)
            account.config["virtual_hosted_style_request"] = True
        account.config["endpoint"] = endpoint
    _trust(account, session.get_config_variable("ca_bundle"))

    def refuse_to_ask(prompt: str) -> str:
        raise Unreachable(
            "its role needs an MFA code; set the variables that "
            "`aws configure export-credentials --format env` prints"
        )

    def fetch() -> Keys:
        roles = session.get_component("credential_provider").get_provider("assume-role")
        roles._prompter = refuse_to_ask  # noqa: SLF001 - no option stops it from asking.
        if (found := session.get_credentials()) is None:
            raise Unreachable(causes.NONE_FOUND)
        keys = found.get_frozen_credentials()
        # A secret that is made from a file often ends in a line break.
        return {
            "access_key_id": keys.access_key.strip(),
            "secret_access_key": keys.secret_key.strip(),
            "token": keys.token.strip() if keys.token else None,
        }

    account.fetch = None if anonymous else fetch


def _trust(account: Account, authorities: str | None) -> None:
    if authorities:
        account.client_options["root_certificate"] = Path(authorities).expanduser().read_bytes()


def _google(timeout: float) -> Callable[[], Keys] | None:
    try:
        import google.auth
        from google.auth._cloud_sdk import get_application_default_credentials_path as gclouds_file
        from google.auth.credentials import with_scopes_if_required
        from google.auth.transport.requests import Request
    except ImportError:
        return None
    send, login = Request(), None

    def request(*arguments: Any, **options: Any) -> Any:
        return send(*arguments, **options | {"timeout": timeout})

    def find() -> Any:
        """We need no project, whose name `default` would get from `gcloud`, which takes seconds.

        Given scopes, either function would ask a server for it.
        """
        named = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
        if not named and not os.path.isfile(gclouds_file()):
            return google.auth.default()[0]
        with warnings.catch_warnings(action="ignore"):  # Of files that are not the user's own.
            return google.auth.load_credentials_from_file(named or gclouds_file())[0]

    def fetch() -> Keys:
        nonlocal login
        login = login or with_scopes_if_required(find(), [_GOOGLE_SCOPE])
        if not login.valid:
            login.refresh(request)
        return {"token": login.token}

    return fetch


def _azure(variables: dict[str, str]) -> dict[str, str]:
    """What the variables of Azure's command line say, in obstore's terms. obstore's own win."""
    parts = (p.partition("=") for p in variables.get("storage_connection_string", "").split(";"))
    given = {name.strip().lower(): value for name, _, value in parts}
    name = given.get("accountname") or variables.get("storage_account")
    endpoint = given.get("blobendpoint") or variables.get("storage_service_endpoint")
    if not endpoint and name and (suffix := given.get("endpointsuffix")):
        endpoint = f"{given.get('defaultendpointsprotocol', 'https')}://{name}.blob.{suffix}"
    config = {
        "account_name": name or (endpoint and urlsplit(endpoint).netloc.partition(".")[0]),
        "account_key": given.get("accountkey") or variables.get("storage_key"),
        "sas_token": given.get("sharedaccesssignature"),
        "endpoint": endpoint,
    }
    return {
        f"azure_storage_{option}": value.strip()
        for option, value in config.items()
        if value and f"storage_{option}" not in variables
    }


def _cause(error: Exception) -> str:
    """Never a server's reply or a program's output, which can hold secrets."""
    kind, text = type(error).__name__, str(error)
    if kind in _ADVICE:
        return _ADVICE[kind]
    if isinstance(reply := getattr(error, "response", None), dict):  # botocore's, from a server.
        code = str(reply.get("Error", {}).get("Code"))
        return f"its token service answered {code if code.isalnum() else kind}"
    if kind in ("RefreshError", "OAuthError"):
        code = match[0] if (match := _OAUTH_CODE.search(text)) else kind
        return f"the login was refused ({code}); log in again"
    if text.startswith("Invalid endpoint"):
        return "its endpoint is not a URL that starts with https:// or http://"
    is_botocores = type(error).__module__ == "botocore.exceptions"
    if is_botocores or isinstance(error, Unreachable | RuntimeError | OSError):
        return causes.scrubbed(text)
    return f"what it was given is malformed ({kind})"
