"""A cache's dealings with its remote. A remote that fails costs time and a warning."""

import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import TypeVar

from kernelcache.base.forks import cached_property
from kernelcache.base.hashes import Key
from kernelcache.base.messages import Warnings
from kernelcache.errors import KernelCacheError, StoreError
from kernelcache.remote import signing
from kernelcache.remote.causes import Unreachable
from kernelcache.remote.layout import Remote
from kernelcache.remote.read_through import ReadThrough
from kernelcache.remote.rests import Rests
from kernelcache.remote.transport import without_secrets
from kernelcache.remote.trust import TrustPolicy
from kernelcache.settings import Settings
from kernelcache.store.disk import Store
from kernelcache.store.files import Damaged
from kernelcache.store.notes import LocalNotes
from kernelcache.store.records import Record

T = TypeVar("T")

# A write can take far longer than a read, and `warm` or `push` can afford to wait for it.
_PATIENT_TIMEOUTS = 10


class RemoteClient:
    """`failed` is told the cause of each look-up or upload that fails."""

    def __init__(
        self,
        settings: Settings,
        warnings: Warnings,
        notes: LocalNotes,
        failed: Callable[[str], None],
    ) -> None:
        assert settings.remote is not None
        self.name = without_secrets(settings.remote)
        self.settings = settings
        self._warnings = warnings
        self.remote = Remote(settings.remote, settings.remote_timeout)
        self.patient = Remote(settings.remote, settings.remote_timeout * _PATIENT_TIMEOUTS)
        self.rests = Rests(notes, self.name, settings.remote_timeout)
        self._failed = failed
        self._has_answered = False
        self._may_list = True
        self._uploaded: dict[Key, Record] = {}

    def view(self, store: Store, *, download: bool) -> ReadThrough:
        """The remote as a store, whose blobs arrive in `store` on demand."""
        return ReadThrough(store, self.remote, self.policy, self.settings.max_size, download)

    def read(self, store: Store, search: Callable[[ReadThrough], T], *, download: bool) -> T | str:
        """What `search` finds in a view, or else a message that says why the remote failed."""
        started = time.monotonic()
        try:
            with self.rests.attempt("reading"):
                found = search(view := self.view(store, download=download))
        except Unreachable as error:
            if error.status != HTTPStatus.FORBIDDEN:
                return self.complain(str(error), topic=str(error))
            cause = f"{error}. A bucket that may not be listed answers so for a missing object too"
            return f"not in {self.name}: {cause}" if self._has_answered else self.complain(cause)
        except (Damaged, KernelCacheError) as error:
            return self.complain(str(error))
        self._has_answered = True
        if (seconds := time.monotonic() - started) > self.settings.remote_timeout * view.timeouts:
            message = f"the remote {self.name} is slow: one look-up took {seconds:.1f} s"
            self._warnings.once(
                f"{self.name} is slow", f"{message}; `run --tag` fetches many at once"
            )
        return found

    def sample(self, kind: str, name: str) -> Record | None:
        """Some record of that name, for explaining a miss."""
        with suppress(Unreachable, Damaged), self.rests.attempt("reading"):
            return self.remote.sample(kind, name)
        return None

    def doubt(self) -> str | None:
        """Why the remote's address may be misspelt, if it seems to hold nothing at all."""
        with suppress(Unreachable), self.rests.attempt("reading"):
            try:
                if self._may_list and self.remote.transport.listing("v1") == {}:
                    return "is empty or does not exist"
            except Unreachable as error:
                if error.status is None:
                    raise
                self._may_list = False  # It can still be read, so this begins no rest.
        return None

    def upload(self, store: Store, record: Record, *, fresh: bool, patient: bool = True) -> bool:
        """Returns whether the remote lacked the entry. Raises KernelCacheError.

        A `fresh` build replaces what is there, which may be damaged although its size is right.
        """
        if fresh and self._uploaded.get(record.key) == record:
            return True  # `offer` has uploaded this very build.
        key, sources = self.key, self.settings.ship_sources
        try:
            with self.rests.attempt("pushing" if patient else "offering"):
                if not fresh and self.remote.holds(record, key, refresh=True, sources=sources):
                    return False
                (self.patient if patient else self.remote).put(store, record, key, sources=sources)
        except (Unreachable, Damaged, OSError) as error:
            self._failed(str(error))
            raise StoreError(f"cannot upload to {self.name}: {error}") from None
        return True

    def offer(self, store: Store, record: Record) -> None:
        """Upload a build of an ordinary load, which only warns if that fails."""
        try:
            self.upload(store, record, fresh=True, patient=False)
            self._uploaded[record.key] = record
        except KernelCacheError as error:
            self._warnings.once(f"{self.name} {str(error).partition(': ')[2]}", str(error))

    def complain(self, cause: str, topic: str = "") -> str:
        """Warns once for each `topic`, so that an early stumble does not hide a later refusal."""
        self._failed(cause)
        message = f"cannot use the remote {self.name}: {cause}"
        self._warnings.once(f"{self.name} {topic}", message)
        return message

    @cached_property
    def key(self) -> signing.SecretKey | None:
        return signing.signing_key(self.settings)

    @cached_property
    def policy(self) -> TrustPolicy:
        """Raises Unreachable."""
        return TrustPolicy.of_remote(self.settings, self.remote.transport.address())
