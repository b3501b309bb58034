"""Reading and writing a remote's objects through obstore, in bounded time."""

import os
import posixpath
import re
import time
from base64 import b64encode
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import suppress
from datetime import timedelta
from http import HTTPStatus
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import SplitResult, unquote, urlsplit

from kernelcache.base.forks import KeyedLocks
from kernelcache.base.threads import Pool
from kernelcache.remote import causes
from kernelcache.remote.backoff import Backoff, Tries, asked_to_wait
from kernelcache.remote.causes import Unreachable
from kernelcache.remote.credentials import PREFIXES, Account, Keys, Login
from kernelcache.store.files import Damaged

T = TypeVar("T")

# An object up to this size must arrive within the timeout. A larger one gets that much longer for
# each further piece of this size, and must never stall for a whole timeout.
_BYTES_PER_TIMEOUT = 1024**2
_NO_BUCKET = re.compile("NoSuchBucket|ContainerNotFound|specified bucket does not exist")
_FAILED_URL = re.compile(r"Error performing [A-Z]+ (https?://\S+)")
# A listing comes in pages, and gets as long as an object of this size.
_LISTING_BYTES = 8 * 1024**2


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
        self._login = Login(url, timeout)
        self._clients: dict[tuple[int, bool], tuple[Any, Account, Keys | None]] = {}
        self._connecting = KeyedLocks()
        self._backoff = Backoff(timeout)
        self._last_read: str | None = None

    def address(self) -> str:
        """The URL to which requests go."""
        return self._login.address()

    def read(self, name: str, limit: int) -> bytes | None:
        """A small object, or None if there is none. Raises Damaged past `limit`."""
        try:
            data = b"".join(self._stream(name, limit, 0))
        except FileNotFoundError:
            data = None
        except Unreachable as error:
            if error.status == HTTPStatus.FORBIDDEN and self._is_locked_out():
                cause = "it answers 403 Forbidden to what it allowed before; renew the credentials"
                raise Unreachable(cause, HTTPStatus.UNAUTHORIZED) from None
            raise
        self._last_read = name
        return data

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
            if error.status in (None, HTTPStatus.UNAUTHORIZED) or error.passing:
                raise
            if self._is_http or error.status in (403, 405, 501):
                return None
            raise
        objects = sorted(
            found["objects"], key=lambda o: (o["last_modified"], o["path"]), reverse=True
        )
        folders = {f"{posixpath.basename(path)}/": Stat(0, 0) for path in found["common_prefixes"]}
        return {posixpath.basename(each["path"]): _stat(each) for each in objects} | folders

    def write(self, name: str, content: bytes | Path) -> None:
        size = len(content) if isinstance(content, bytes) else content.stat().st_size
        multipart = False if self._is_http else None
        try:
            self._request(lambda c: c.put(name, content, use_multipart=multipart), size, True)
        except FileNotFoundError:
            raise Unreachable("its bucket or folder does not exist", 404) from None

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._request(lambda client: client.delete(name))

    def _can_list(self) -> bool:
        with suppress(FileNotFoundError, Unreachable):
            return self._request(lambda client: client.list_with_delimiter()) is not None
        return False

    def _is_locked_out(self) -> bool:
        """Tells credentials that have lapsed from a 403 that only hides a missing object."""
        name, self._last_read = self._last_read, None
        if name is None:
            return False
        try:
            with suppress(FileNotFoundError):
                self._request(lambda client: client.get(name))
        except Unreachable as error:
            return error.status == HTTPStatus.FORBIDDEN
        self._last_read = name
        return False

    def _stream(self, name: str, limit: int, expected: int) -> Iterator[bytes]:
        def begin(client: Any) -> Any:
            """Reads the first chunk, so that a small object is tried again as a whole."""
            try:
                chunks = iter(client.get(name).stream(min_chunk_size=_BYTES_PER_TIMEOUT))
            except Exception as error:
                if not (self._is_http and "content-length" in str(error).lower()):
                    raise
                chunks = self._stream_of_unknown_length(name, expected)
            return chain([next(chunks, b"")], chunks)

        chunks, received = self._request(begin, expected), 0
        while (chunk := self._try(lambda _: next(chunks, None), expected)) is not None:
            if (received := received + len(chunk)) > limit:
                raise Damaged(f"{name[:21]} is larger than it should be")
            yield bytes(chunk)

    def _stream_of_unknown_length(self, name: str, expected: int) -> Iterator[bytes]:
        """obstore refuses a chunked reply, which is what a compressing proxy gives."""
        from http.client import HTTPException
        from urllib.request import Request, urlopen

        url = self._bare._replace(path=f"{self._bare.path}/{name}").geturl()
        request, seconds = Request(url), self._timeout * (1 + expected / _BYTES_PER_TIMEOUT)
        for header in self._password_header.items():
            request.add_unredirected_header(*header)
        deadline = time.monotonic() + seconds
        try:
            with urlopen(request, timeout=self._timeout) as reply:
                while chunk := reply.read1(_BYTES_PER_TIMEOUT):
                    if time.monotonic() > deadline:
                        raise TimeoutError("timed out")
                    yield chunk
        except HTTPException as error:
            raise OSError("connection closed") from error

    def _request(self, call: Callable[[Any], T], size: int = 0, writing: bool = False) -> T:
        """`_try`, again and again while the failure may pass."""
        tries = Tries(self._backoff)
        failure = Unreachable("it has asked for a pause", HTTPStatus.TOO_MANY_REQUESTS, "throttled")
        passing = ""
        while tries.wait(passing):
            try:
                result = self._try(call, size, writing)
            except FileNotFoundError:
                self._backoff.note_answer()
                raise
            except Unreachable as error:
                if not error.passing:
                    raise
                failure, passing = error, error.passing
            else:
                self._backoff.note_answer()
                return result
        failure.wait = self._backoff.quiet_seconds
        raise failure

    def _try(self, call: Callable[[Any], T], size: int, writing: bool = False) -> T:
        """Give `call` a client whose time limit suits `size` bytes. May raise FileNotFoundError."""
        try:
            from obstore.exceptions import BaseError
        except ImportError:
            raise Unreachable(f"it needs the package obstore; {causes.INSTALL}") from None
        # Limits belong to a client, so there is one for each power of two.
        doublings = (size // _BYTES_PER_TIMEOUT).bit_length()
        slot, scheme = (doublings, writing and doublings > 0), self._url.scheme
        account, keys = self._login.current()

        def attempt() -> T:
            if scheme == "file" and not writing and not os.path.exists(self._folder):
                raise FileNotFoundError(self._folder)
            with self._connecting.hold(slot):
                try:
                    if slot not in self._clients or self._clients[slot][1:] != (account, keys):
                        client = self._connect(account, keys, 2**doublings, stalls=slot[1])
                        self._clients[slot] = (client, account, keys)
                except (BaseError, ValueError, OSError) as error:
                    secrets = (self._url.password, self._url.query)
                    raise Unreachable(causes.of_opening(error, *secrets)) from None
            return call(self._clients[slot][0])

        try:
            if scheme not in ("file", "az"):
                return attempt()
            # Nothing can interrupt a call on a stalled mount, nor obstore while it runs `az` for a
            # token, so a thread is left to wait for it.
            future = Pool(lambda: 1).submit(attempt)
            if not wait([future], self._timeout * (2**doublings + (scheme == "az"))).done:
                raise TimeoutError("timed out")
            return future.result()
        except FileNotFoundError as error:
            if _NO_BUCKET.search(str(error)):
                raise Unreachable("its bucket does not exist; check the name", 404) from None
            raise
        except (BaseError, ValueError, OSError, NotImplementedError) as error:
            cause = causes.of(error, self._timeout)
            if cause.status in (429, 503) and (url := _FAILED_URL.search(str(error))):
                proxy = account.client_options.get("proxy_url")
                header = self._password_header
                self._backoff.heed(lambda: asked_to_wait(url[1], header, proxy, self._timeout))
            raise cause from None
        except BaseException as error:
            if type(error).__name__ != "PanicException":  # Its class cannot be imported.
                raise
            raise Unreachable(causes.of_panic(PREFIXES.get(scheme, "KERNELCACHE_"))) from None

    @property
    def _bare(self) -> SplitResult:
        url = self._url
        return url._replace(netloc=url.netloc.rpartition("@")[2], path=url.path.rstrip("/"))

    @property
    def _password_header(self) -> dict[str, str]:
        if not ((url := self._url).username or url.password):
            return {}
        login = b64encode(unquote(f"{url.username}:{url.password or ''}").encode()).decode()
        return {"Authorization": f"Basic {login}"}

    @property
    def _folder(self) -> str:
        return unquote(self._url.path)

    def _connect(self, account: Account, keys: Keys | None, timeouts: int, *, stalls: bool) -> Any:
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
            **account.client_options,
        }
        # `_request` repeats a small transfer. obstore repeats one part or page of a large one.
        retries = {"max_retries": 10 if timeouts > 1 else 0, "retry_timeout": timeout / 2}
        if not self._is_http:
            return store.from_url(
                url.geturl(),
                config=account.config,
                client_options=options,
                retry_config=retries,
                # New keys get a new client, so to obstore they never expire.
                credential_provider=keys and (lambda: {**keys, "expires_at": None}),
            )
        options |= {"default_headers": self._password_header} if self._password_header else {}
        return store.HTTPStore(self._bare.geturl(), client_options=options, retry_config=retries)


def _stat(meta: Any) -> Stat:
    return Stat(int(meta["size"]), meta["last_modified"].timestamp())
