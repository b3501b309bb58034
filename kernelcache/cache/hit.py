"""The two results of a look-up, and turning a build's outputs into a hit."""

import json
import math
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from kernelcache.base.forks import cached_property
from kernelcache.base.quantities import format_size
from kernelcache.cache.action import Action, Inputs, Library, Outputs
from kernelcache.errors import StoreError
from kernelcache.store import files
from kernelcache.store.disk import Store
from kernelcache.store.records import EXTRA, LIBRARY, Record, key_of

# Enough of a compiler's warnings to be useful in `inspect`.
_KEPT_LOG_CHARACTERS = 64 * 1024

ABOUT = "about"
"""The field of a record's metadata that holds its action's `about`."""


class Miss(NamedTuple):
    category: str
    reason: str


NEW = Miss("new", "not built before")


def unstorable(why: str) -> Miss:
    return Miss("untracked", f"it cannot be stored: {why}")


@dataclass(eq=False, repr=False)
class Hit:
    """An entry whose files were whole a moment ago. An eviction can take them at any time."""

    store: Store
    record: Record
    inputs: Inputs
    origin: str = "disk"
    """`disk`, `remote` or `built`."""
    problem: str | None = None
    """Why the files are in a temporary store, and not in the root."""

    @cached_property
    def library(self) -> Library:
        extras = {n.removeprefix(EXTRA): self.path(n) for n in self.record.files if n != LIBRARY}
        return Library(self.path(LIBRARY), extras=extras, metadata=self.record.metadata)

    @property
    def details(self) -> dict[str, Any]:
        """The build's `sources`, `commands` and `log`. Raises Damaged."""
        return dict(json.loads(self.store.read_blob(self.record.details)))

    def path(self, name: str) -> Path:
        return self.store.path_for_loading(self.record.files[name])

    def copy(self, name: str, destination: Path) -> Path:
        """Write a checked copy of one file, which no eviction can take. Raises Damaged."""
        files.write_atomically(destination, self.store.stream_blob(self.record.files[name]))
        return destination

    def copied_into(self, store: Store) -> "Hit":
        """The same entry, with its files in another store. Raises Damaged."""
        store.prepare()
        for blob in self.record.files.values():
            if not store.has_blob(blob):
                store.put_chunks(self.store.stream_blob(blob), blob.suffix)
        return replace(self, store=store)


def store_outputs(
    store: Store, action: Action, outputs: Outputs, seconds: float, max_size: float = math.inf
) -> Hit:
    """Store the blobs. They become an entry once the hit's record is committed."""
    library = outputs.library
    paths = {LIBRARY: library.path} | {EXTRA + name: path for name, path in library.extras.items()}
    if (size := sum(path.stat().st_size for path in paths.values())) > max_size:
        raise StoreError(
            f"{action.label.name} takes {format_size(size)}, more than the whole cache may "
            f"({format_size(max_size)}); raise max_size (KERNELCACHE_MAX_SIZE)"
        )
    store.prepare()
    inputs = {name: store.put_bytes(data, ".json") for name, data in outputs.inputs.listings()}
    details = {
        "sources": [{"name": unit.name, "text": unit.text} for unit in action.units],
        "commands": outputs.commands,
        "log": outputs.log[:_KEPT_LOG_CHARACTERS],
    }
    about = action.about()
    record = Record(
        key=key_of(action.request, action.toolchain, action.abi, inputs),
        request=action.request,
        parts=dict(action.parts),
        toolchain=dict(action.toolchain),
        abi=dict(action.abi),
        inputs=inputs,
        files={name: store.put_chunks(files.chunks_of(p), p.suffix) for name, p in paths.items()},
        details=store.put_bytes(json.dumps(details).encode(), ".json"),
        metadata={**library.metadata, **({ABOUT: dict(about)} if about else {})},
        seconds=round(seconds, 3),
        created=round(time.time(), 3),
        **asdict(action.label),
    )
    return Hit(store, record, outputs.inputs, origin="built")
