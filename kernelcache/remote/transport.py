"""Reading and writing a remote's objects through obstore, in bounded time.

A failed request's text can quote signed URLs, headers and the server's reply, so none of it is
passed on: it is only searched for a cause that we then put in our own words.
"""

import os
import posixpath
import random
import re
import time
from base64 import b64encode
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import suppress
from datetime import timedelta
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import SplitResult, unquote, urlsplit

from kernelcache.base.forks import KeyedLocks
from kernelcache.base.threads import Pool
from kernelcache.remote import credentials
from kernelcache.remote.credentials import NoCredentials
from kernelcache.store.files import Damaged

T = TypeVar("T")

# An object up to this size must arrive within the timeout. A larger one gets that much longer for
# each further piece of this size, and must never stall for a whole timeout.
_BYTES_PER_TIMEOUT = 1024**2
_CAUSES = {
    "connection refused": "the connection was refused",
    "dns error": "its host name was not found",
    "certificate": "its TLS certificate was not accepted",
    "connection reset": "the connection was reset",
    "connection closed": "the connection was closed",
    "incompletemessage": "the connection was closed",
    "content-length": "its reply has no valid length",
    "permission denied": "permission was denied",
    "no space left": "it has no space left",
    "read-only file system": "it is read-only",
    "not a directory": "it is not a folder",
}
_WRONG_REGION = "the bucket is in another region; set AWS_REGION"
# A wrong key is given the status 401, since callers take a 403 for what may be a missing object.
_NAMED_IN_REPLIES = {
    "redirect without location": (_WRONG_REGION, 301),
    "authorizationheadermalformed": (_WRONG_REGION, 400),
    "illegallocationconstraint": (_WRONG_REGION, 400),
    "expiredtoken": ("its credentials have expired; renew them", 400),
    "invalidaccesskeyid": (
        "it answered 403 Forbidden to an unknown key; check the credentials",
        401,
    ),
    "signaturedoesnotmatch": (
        "it answered 403 Forbidden to a wrong key; check the credentials",
        401,
    ),
}
_NO_BUCKET = re.compile("NoSuchBucket|ContainerNotFound|specified bucket does not exist")
_CHUNK_BYTES = 1 << 18
# A listing comes in pages, and gets as long as an object of this size.
_LISTING_BYTES = 8 * 1024**2
_THROTTLED_ATTEMPTS = 8
_SECRET_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE)_.*(KEY|SECRET|TOKEN|SAS).*")


class Unreachable(Exception):
    """A request failed. The text is safe to log."""

    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(cause)
        self.status = status


def without_secrets(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


class Stat(NamedTuple):
    size: int
    modified: float


class Transport:
    """Every method raises Unreachable. Making one touches nothing."""

    def __init__(self, url: str, timeout: float) -> None:
        self._url = urlsplit(url)
        self._is_http = self._url.scheme in ("http", "https")
        self._timeout = timeout
        self._clients: dict[tuple[int, bool], Any] = {}
        self._connecting = KeyedLocks()

    def read(self, name: str, limit: int) -> bytes | None:
        """A small object, or None if there is none. Raises Damaged past `limit`."""
        try:
            return b"".join(self._stream(name, limit, 0))
        except FileNotFoundError:
            return None

    def stream(self, name: str, size: int) -> Iterator[bytes]:
        """Raises Damaged if the object is absent or larger."""
        try:
            yield from self._stream(name, size, size)
        except FileNotFoundError:
            raise Damaged(f"{name[:21]} is missing") from None

    def stat(self, name: str) -> Stat | None:
        try:
            return _stat(self._request(lambda client: client.head(name)))
        except FileNotFoundError:
            return None

    def listing(self, folder: str) -> dict[str, Stat] | None:
        """A folder's objects, newest first, and its `FOLDERS/`; None if listing is refused."""
        try:
            found = self._request(lambda client: client.list_with_delimiter(folder), _LISTING_BYTES)
        except FileNotFoundError:  # A web server that cannot list may answer so too.
            return {} if not self._is_http or self._can_list() else None
        except Unreachable as error:
            if error.status is None:
                raise
            return None
        objects = sorted(
            found["objects"], key=lambda o: (o["last_modified"], o["path"]), reverse=True
        )
        folders = {f"{posixpath.basename(path)}/": Stat(0, 0) for path in found["common_prefixes"]}
        return {posixpath.basename(each["path"]): _stat(each) for each in objects} | folders

    def write(self, name: str, content: bytes | Path) -> None:
        size = len(content) if isinstance(content, bytes) else content.stat().st_size
        multipart = False if self._is_http else None
        for attempts_left in reversed(range(_THROTTLED_ATTEMPTS)):
            try:
                self._request(lambda c: c.put(name, content, use_multipart=multipart), size, True)
                return
            except FileNotFoundError:
                raise Unreachable("its bucket or folder does not exist", 404) from None
            except Unreachable as error:
                if error.status != HTTPStatus.TOO_MANY_REQUESTS or not attempts_left:
                    raise
            # GCS takes one write a second to an object.
            time.sleep(1 + random.SystemRandom().random())

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._request(lambda client: client.delete(name))

    def _can_list(self) -> bool:
        with suppress(FileNotFoundError, Unreachable):
            return self._request(lambda client: client.list_with_delimiter()) is not None
        return False

    def _stream(self, name: str, limit: int, expected: int) -> Iterator[bytes]:
        def begin(client: Any) -> Any:
            try:
                return iter(client.get(name).stream(min_chunk_size=_CHUNK_BYTES))
            except Exception as error:
                if not (self._is_http and "content-length" in str(error).lower()):
                    raise
            return self._stream_of_unknown_length(name, expected)

        chunks, received = self._request(begin, expected), 0
        while (chunk := self._request(lambda _: next(chunks, None), expected)) is not None:
            if (received := received + len(chunk)) > limit:
                raise Damaged(f"{name[:21]} is larger than it should be")
            yield bytes(chunk)

    def _stream_of_unknown_length(self, name: str, expected: int) -> Iterator[bytes]:
        """obstore refuses a chunked reply, which is what a compressing proxy gives."""
        from http.client import HTTPException
        from urllib.request import Request, urlopen

        url = self._bare._replace(path=f"{self._bare.path}/{name}").geturl()
        request, seconds = Request(url), self._timeout * (1 + expected / _BYTES_PER_TIMEOUT)
        for header in self._login.items():
            request.add_unredirected_header(*header)
        deadline = time.monotonic() + seconds
        try:
            with urlopen(request, timeout=self._timeout) as reply:
                while chunk := reply.read1(_CHUNK_BYTES):
                    if time.monotonic() > deadline:
                        raise TimeoutError("timed out")
                    yield chunk
        except HTTPException as error:
            raise OSError("connection closed") from error

    def _request(self, call: Callable[[Any], T], size: int = 0, writing: bool = False) -> T:
        """Give `call` a client whose time limit suits `size` bytes. May raise FileNotFoundError."""
        try:
            from obstore.exceptions import BaseError
        except ImportError:
            raise Unreachable(
                "it needs the package obstore; install kernelcache's `remote` extra"
            ) from None
        # Limits belong to a client, so there is one for each power of two.
        doublings = (size // _BYTES_PER_TIMEOUT).bit_length()
        slot = (doublings, writing and doublings > 0)

        def attempt() -> T:
            if self._url.scheme == "file" and not writing and not os.path.exists(self._folder):
                raise FileNotFoundError(self._folder)
            with self._connecting.hold(slot):
                try:
                    if slot not in self._clients:
                        self._clients[slot] = self._connect(2**doublings, stalls=slot[1])
                except (BaseError, ValueError, OSError, NoCredentials) as error:
                    raise Unreachable(f"it cannot be opened: {self._scrubbed(error)}") from None
            return call(self._clients[slot])

        try:
            if self._url.scheme != "file":
                return attempt()
            # Nothing can interrupt a call on a stalled mount, so a thread is left to wait for it.
            future = Pool(lambda: 1).submit(attempt)
            if not wait([future], self._timeout * 2**doublings).done:
                raise TimeoutError("timed out")
            return future.result()
        except FileNotFoundError as error:
            if _NO_BUCKET.search(str(error)):
                raise Unreachable("its bucket does not exist; check the name", 404) from None
            raise
        except (BaseError, ValueError, OSError, NotImplementedError) as error:
            raise self._explained(error) from None

    @property
    def _bare(self) -> SplitResult:
        url = self._url
        return url._replace(netloc=url.netloc.rpartition("@")[2], path=url.path.rstrip("/"))

    @property
    def _login(self) -> dict[str, str]:
        if not ((url := self._url).username or url.password):
            return {}
        login = b64encode(unquote(f"{url.username}:{url.password or ''}").encode()).decode()
        return {"Authorization": f"Basic {login}"}

    @property
    def _folder(self) -> str:
        return unquote(self._url.path)

    def _connect(self, timeouts: int, *, stalls: bool) -> Any:
        """`stalls` allows a long silence, which is all that a server offers during an upload."""
        from obstore import store

        url, timeout = self._url, timedelta(seconds=self._timeout)
        if url.scheme == "file":
            return store.LocalStore(self._folder, mkdir=True)
        options: dict[str, Any] = {
            "connect_timeout": timeout,
            "timeout": timeout * timeouts,
            "allow_http": url.scheme != "https",  # For S3 and the like, the endpoint decides.
            **({} if stalls else {"read_timeout": timeout}),
        }
        # Enough for a dropped connection or a busy server. A request that timed out is not retried.
        pause = timedelta(milliseconds=100)
        backoff = {"init_backoff": pause, "max_backoff": 2 * pause, "base": 2}
        retries = {"max_retries": 2, "retry_timeout": timeout / 2, "backoff": backoff}
        if url.scheme == "s3" and (authorities := os.environ.get("AWS_CA_BUNDLE")):
            options["root_certificate"] = Path(authorities).read_bytes()
        if not self._is_http:
            more = credentials.store_options(url.scheme)
            return store.from_url(
                url.geturl(), client_options=options, retry_config=retries, **more
            )
        options |= {"default_headers": self._login} if self._login else {}
        return store.HTTPStore(self._bare.geturl(), client_options=options, retry_config=retries)

    def _explained(self, error: Exception) -> Unreachable:
        text = str(error).lower()
        for sign, (cause, code) in _NAMED_IN_REPLIES.items():
            if sign in text:
                return Unreachable(cause, code)
        match = re.search(r"status(?: code)?: (\d{3})", text)
        if match and (status := int(match[1])) in list(HTTPStatus):
            advice = "; check the credentials" if status in (401, 403) else ""
            return Unreachable(f"it answered {status} {HTTPStatus(status).phrase}{advice}", status)
        if "169.254.169.254" in text or "metadata.google.internal" in text:
            return Unreachable("no credentials were found in the environment or on this instance")
        if re.search(r"timed ?out", text):
            return Unreachable(
                f"it took longer than {self._timeout:g} s "
                "(remote_timeout, KERNELCACHE_REMOTE_TIMEOUT)"
            )
        known = (cause for sign, cause in _CAUSES.items() if sign in text)
        return Unreachable(next(known, f"a request failed ({type(error).__name__})"))

    def _scrubbed(self, error: Exception) -> str:
        text = str(error).partition("\n")[0]
        secrets = [value for name, value in os.environ.items() if _SECRET_VARIABLE.fullmatch(name)]
        for secret in filter(None, [*secrets, self._url.password, self._url.query]):
            text = text.replace(secret, "***")
        if "builder error" in text:
            text += "; if this machine has no certificate store, install one or set SSL_CERT_FILE"
        return re.sub(r'"[^"]*"', '"***"', text)


def _stat(meta: Any) -> Stat:
    return Stat(int(meta["size"]), meta["last_modified"].timestamp())
