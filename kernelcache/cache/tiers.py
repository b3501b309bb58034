"""The places where a cache looks, in order: its root, its read-only layers, and its remote."""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from kernelcache.base.forks import cached_property
from kernelcache.base.hashes import digest
from kernelcache.base.messages import Warnings, suggest
from kernelcache.base.stamps import Stamps
from kernelcache.cache import journal, packages
from kernelcache.cache.action import Action
from kernelcache.cache.events import Event, Reader
from kernelcache.cache.hit import NEW, Hit, Miss
from kernelcache.cache.matcher import Matcher, closest
from kernelcache.errors import KernelCacheError, SpecError, StoreError
from kernelcache.settings import Settings
from kernelcache.store import shared_roots, tags
from kernelcache.store.disk import Store
from kernelcache.store.locks import build_lock
from kernelcache.store.notes import LocalNotes
from kernelcache.store.records import Record
from kernelcache.store.tags import Member

if TYPE_CHECKING:
    from kernelcache.remote.client import RemoteClient
    from kernelcache.remote.read_through import ReadThrough
    from kernelcache.remote.sets import Transfer

log = logging.getLogger("kernelcache")


class Tiers:
    def __init__(self, settings: Settings, warnings: Warnings, emit: Reader) -> None:
        self._settings = settings
        self._warnings = warnings
        self._emit = emit
        self._trusted: set[str] = set()
        self.root, *self.layers = self._stores_in(str(settings.root), writing=True)
        trusted = map(os.path.realpath, settings.trusted_dirs)
        self.root.set_access(
            private=settings.root_is_default,
            trusts_group=any(path == os.path.realpath(self.root.root) for path in trusted),
        )
        self.layers += [store for path in settings.layers for store in self._stores_in(str(path))]
        self.notes = LocalNotes(self.root, settings.max_size, lambda: not self.distrust(self.root))
        self.stamps = Stamps(self.notes)
        self.matcher = Matcher(self.notes, self.stamps, self.objection)
        self._has_pulled_tag = False

    @cached_property
    def temporary(self) -> Store:
        """Holds what the root cannot, until the process ends. It is never searched."""
        from kernelcache.base.scratch import Scratch

        (scratch := Scratch(executable=True)).keep()
        return Store(scratch.path)

    def _stores_in(self, path: str, *, writing: bool = False) -> list[Store]:
        """The store at `path`. If others can write there, this user's and the superuser's in it."""
        plain = Store(path)
        can_write = os.access(plain.base, os.W_OK, effective_ids=True)
        closed = writing and not can_write and os.path.isdir(plain.base)
        if not shared_roots.is_shared(path) or not (closed or self.distrust(plain)):
            return [plain]
        own = shared_roots.store_of_user(path, os.geteuid(), create=writing)
        stores = [own] if own else [plain] if writing else []
        if os.geteuid() and (superusers := shared_roots.store_of_user(path, 0)):
            stores.append(superusers)
        # A cache in the shared folder itself is listed too, so that `local` warns of skipping it.
        if plain not in stores and not (stores and plain.absence()):
            stores.append(plain)
        return stores

    def root_for_upkeep(self) -> Store:
        """The root; or the shared folder's own cache, while this user's store in it is unused.

        So `sudo kernelcache --dir ROOT prune` works on the cache of ROOT's owner.
        """
        plain = Store(self._settings.root)
        return plain if self.root.absence() and not plain.absence() else self.root

    def find(self, action: Action, *, download: bool) -> Hit | Miss:
        found = self.find_locally(action)
        if isinstance(found, Hit) or (remote := self.remote(action)) is None:
            return found
        if (
            download
            and self._pull_tag_once()
            and isinstance(pulled := self.find_locally(action), Hit)
        ):
            return pulled
        if download:
            theirs = self._download(remote, action)
        else:
            from kernelcache.base.scratch import Scratch

            with Scratch() as scratch:  # For the lists of inputs, which matching has to read.
                theirs = self._find_remotely(remote, action, Store(scratch.path), download=False)
        if isinstance(theirs, Hit) or found == NEW:
            return theirs
        if theirs.category in ("remote", "untrusted"):  # It may hold the variant that fits.
            return Miss(theirs.category, f"{found.reason}; {theirs.reason}")
        return found

    def find_locally(self, action: Action) -> Hit | Miss:
        misses = []
        for store in self.local():
            found = self.matcher.find(store, action)
            if isinstance(found, Hit):
                self.stamps.save()
                return found
            misses.append(found)
        return closest(misses)

    def local(self) -> Iterator[Store]:
        """The root and the layers, as far as they are trusted; then the layers of packages."""
        for store in (self.root, *self.layers):
            if why := self.distrust(store):
                self._warnings.once(store.root, why)
            else:
                yield store
        yield from self._packaged

    @cached_property
    def _packaged(self) -> list[Store]:
        """The search takes longer than a hit, so only a miss in all other layers starts it."""
        return list(packages.offered(self._warnings))

    def distrust(self, store: Store) -> str | None:
        """Why nothing may be read from or written to `store`, with the way out; else None."""
        if store.root in self._trusted:
            return None
        existed, reason = os.access(store.base, os.F_OK), store.distrust()
        allowed = map(os.path.realpath, self._settings.trusted_dirs)
        if reason and os.path.realpath(store.root) not in allowed:
            return (
                f"{reason}, so nothing in it is loaded; if you trust everyone who can write "
                f"there, add {store.root} to trusted_dirs (KERNELCACHE_TRUSTED_DIRS)"
            )
        if existed:  # A store that does not exist yet might be created by anyone.
            self._trusted.add(store.root)
        return None

    def remote(self, action: Action) -> "RemoteClient | None":
        """The remote, if there is one. The steps of a build do not travel."""
        return self.client if self._settings.remote and action.label.kind != "step" else None

    @cached_property
    def client(self) -> "RemoteClient":
        from kernelcache.remote.client import RemoteClient

        def failed(cause: str) -> None:
            self._emit(Event("remote_error", "", "", kind="note", reason=cause))

        return RemoteClient(self._settings, self._warnings, self.notes, failed)

    def remote_for_command(self) -> "RemoteClient":
        """It is tried even if other processes have just found it down. Raises SpecError."""
        if not self._settings.remote:
            raise SpecError(
                "no remote is set; set KERNELCACHE_REMOTE, such as to s3://BUCKET/PREFIX"
            )
        self.client.rests.heeds_others = False
        return self.client

    def tagged(self, tag: str) -> set[Member]:
        """A tag's entries, by the root and the layers. Raises SpecError if none of them has it."""
        stores = list(self.local())
        known = {name for store in stores for name in tags.names(store)}
        if tag in known:
            return set().union(*(tags.members(store, tag) for store in stores))
        hint = suggest(tag, known) if known else f"; `kernelcache run --tag {tag}` makes it"
        raise SpecError(f"{self.root.root} has no tag {tag!r}{hint}")

    def open_tag(self) -> None:
        """Note that a run begins under the settings' tag, if there is one."""
        if self._settings.tag and not self.distrust(self.root):
            with suppress(OSError):  # Adding an entry will warn.
                tags.begin_run(self.root, self._settings.tag)

    def objection(self, record: Record) -> str | None:
        """Why the keys that are trusted now rule out a stored entry, if they do."""
        if record.signers is None:
            return None
        from kernelcache.remote import signing

        return signing.objection(self._settings, record.signers)

    def trust(self) -> dict[str, str]:
        """The trusted keys, as part of a name. Empty where `objection` objects to nothing."""
        if not (self._settings.trusted_keys or "trusted_keys" in self._settings.empty_keys):
            return {}
        from kernelcache.remote import signing

        keys: tuple[str, ...] = ()
        with suppress(KernelCacheError):
            keys = signing.trusted_keys(self._settings)
        return {"trusted keys": " ".join(sorted(keys))}

    def pull(self, tag: str | None, *, keep_tag: bool = False) -> "dict[Member, Transfer]":
        """Fetch a tag's entries at once. Raises KernelCacheError.

        `keep_tag` adds them to the root's own tag. A run leaves it off, and adds what it uses.
        """
        from kernelcache.remote import sets

        if why := self.distrust(self.root):
            raise StoreError(f"cannot pull: {why}")
        lock = build_lock(self.root, digest({"pull": tag or ""}), f"the tag {tag}")
        with journal.phase("fetching", "", f"the tag {tag}"), lock:
            return sets.pull(self.client, list(self.local()), tag, self.notes, keep_tag=keep_tag)

    def was_prefetched(self, hit: Hit) -> bool:
        """Whether this is the first use, in any process, of an entry that a run's tag fetched."""
        settings = self._settings
        return bool(settings.tag and settings.remote) and self.notes.take("pulled", hit.record.key)

    def _pull_tag_once(self) -> bool:
        """At the first miss under a tag, fetch the whole tag and return True."""
        if self._has_pulled_tag or (tag := self._settings.tag) is None:
            return False
        try:
            self.pull(tag)
        except KernelCacheError as error:  # The first run under a tag finds none.
            log.info("%s", error)
        self._has_pulled_tag = True
        return True

    def _download(self, remote: "RemoteClient", action: Action) -> Hit | Miss:
        """Never raises, since the caller can still build."""
        from kernelcache.store import eviction

        if not (problem := self.distrust(self.root)):
            try:
                found = self._find_remotely(remote, action, self.root)
                if isinstance(found, Hit):
                    eviction.commit(self.root, found.record, self._settings.max_size)
                return found
            except OSError as error:
                self._warnings.once(self.root.root, problem := self.root.unwritable(error))
        try:
            found = self._find_remotely(remote, action, self.temporary)
        except (OSError, StoreError) as error:
            return Miss("remote", remote.complain(f"there is nowhere to download to: {error}"))
        return replace(found, problem=problem) if isinstance(found, Hit) else found

    def _find_remotely(
        self, remote: "RemoteClient", action: Action, store: Store, *, download: bool = True
    ) -> Hit | Miss:
        def search(view: "ReadThrough") -> Hit | Miss:
            found = self.matcher.find(view, action)
            if isinstance(found, Miss) and found.category == "damaged" and view.had_several:
                view.use_summary = False  # It may describe a record that has since been replaced.
                found = self.matcher.find(view, action)
            if isinstance(found, Hit):
                for blob in found.record.blobs:  # The matcher asks only for what it needs.
                    view.check_blob(blob)
            elif found.category == "damaged" and view.has_refused:
                return Miss("untrusted", found.reason)
            return found

        with journal.phase("fetching", action.label.backend, action.label.name):
            found = remote.read(store, search, download=download)
        if isinstance(found, Hit):
            return replace(found, store=store, origin="remote")
        if isinstance(found, str):
            return Miss("remote", found)
        if found.category in ("damaged", "untrusted"):
            cause = found.reason.removeprefix("damaged: ")
            category = "untrusted" if found.category == "untrusted" else "remote"
            return Miss(category, remote.complain(f"{action.label.name}: {cause}"))
        return found if found == NEW else Miss(found.category, f"in {remote.name}: {found.reason}")
