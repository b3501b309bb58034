"""A remote, seen as a store, so that one matcher judges local and remote entries alike."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from kernelcache.base.hashes import RequestId
from kernelcache.base.quantities import format_size
from kernelcache.base.stamps import hash_file
from kernelcache.remote.envelope import Envelope
from kernelcache.remote.layout import Remote, at_once
from kernelcache.remote.trust import Refused, TrustPolicy
from kernelcache.store.disk import RecordFile, Store
from kernelcache.store.files import Damaged
from kernelcache.store.records import Blob, Record


class ReadThrough(Store):
    """Shows the remote's records, and brings blobs into `local` when they are asked for.

    A hit takes three round trips: the index; the record, or the summary of several; and all blobs
    of the variant that fits. Without `download`, an entry's files are only seen to exist.
    """

    def __init__(
        self, local: Store, remote: Remote, policy: TrustPolicy, max_size: int, download: bool
    ) -> None:
        super().__init__(local.root, local.top)
        self.use_summary = True
        self.has_refused = False
        self._local = local
        self._remote = remote
        self._policy = policy
        self._max_size = max_size
        self._download = download
        self._records: list[Record] = []
        self._listings: dict[str, bytes] = {}
        self._fetched: dict[Blob, Damaged | None] = {}

    @property
    def had_several(self) -> bool:
        return len(self._records) > 1

    @property
    def timeouts(self) -> float:
        """How long the look-up may take before it counts as slow: a timeout, plus one per MiB."""
        return 1 + sum(blob.size for blob in self._fetched) / 1024**2

    def variants(self, request: RequestId) -> list[RecordFile]:
        found, self._listings = self._remote.envelopes(request, summary=self.use_summary)
        files = [self.admit(name, opened) for name, opened in found.items()]
        self._records = [file.record for file in files if file.record]
        return files

    def admit(self, name: str, opened: Envelope | Damaged) -> RecordFile:
        try:
            if isinstance(opened, Damaged):
                raise opened
            record = self._policy.admit(opened)
        except (Damaged, Refused) as error:
            self.has_refused |= isinstance(error, Refused)
            return RecordFile(name, 0, 0, None, str(error))
        if (size := sum(blob.size for blob in record.blobs)) > self._max_size:
            return RecordFile(name, 0, 0, None, f"its {format_size(size)} are over max_size")
        return RecordFile(name, 0, 0, record)

    def read_blob(self, blob: Blob) -> bytes:
        """For a list of inputs, which the matcher reads before it knows that a variant fits."""
        with suppress(KeyError, Damaged):
            return b"".join(blob.checked([self._listings[blob.name]]))
        lists = [each for record in self._records for each in record.inputs.values()]
        if not self._local.has_blob(blob):
            self.fetch(lists if self.had_several else self._records[0].blobs, lists)
            self._raise_if_damaged(blob)
        return self._local.read_blob(blob)

    def check_blob(self, blob: Blob, digest_of: Callable[[str], str] = hash_file) -> None:
        if blob not in self._fetched:
            owners = [record for record in self._records if blob in record.blobs]
            # A list of inputs that many variants share does not say which of them is wanted.
            self.fetch(
                owners[0].blobs if len(owners) == 1 or blob in owners[0].files.values() else [blob]
            )
        self._raise_if_damaged(blob)

    def fetch(self, blobs: Iterable[Blob], needed_here: Iterable[Blob] = ()) -> None:
        """Get the blobs at once. Without `download`, only those `needed_here` are transferred."""
        transferred = set(needed_here)

        def one(blob: Blob) -> None:
            try:
                if not (self._download or blob in transferred):
                    if not self._remote.has(blob):
                        raise Damaged(f"blob {blob.name[:12]} is missing")
                elif not self._local.claim_blob(blob):
                    self._local.prepare()
                    self._local.put_chunks(blob.checked(self._remote.blob(blob)), blob.suffix)
                self._fetched[blob] = None
            except Damaged as error:
                self._fetched[blob] = error

        at_once(one, {blob for blob in blobs if blob not in self._fetched} | transferred)

    def _raise_if_damaged(self, blob: Blob) -> None:
        if error := self._fetched[blob]:
            raise error
