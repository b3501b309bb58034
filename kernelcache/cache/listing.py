"""What `kernelcache ls` and `kernelcache inspect` show, as `--json` prints it."""

from dataclasses import replace
from typing import Any

from kernelcache.base.stamps import ABSENT
from kernelcache.cache import packages
from kernelcache.cache.action import Inputs
from kernelcache.cache.build_cache import BuildCache
from kernelcache.cache.hit import Hit
from kernelcache.errors import KernelCacheError, StoreError
from kernelcache.store import upkeep
from kernelcache.store.disk import RecordFile, Store
from kernelcache.store.files import Damaged
from kernelcache.store.inputs import InputSet
from kernelcache.store.records import LIBRARY, Record
from kernelcache.store.upkeep import Entry, Progress, Selection

Row = dict[str, Any]

_SHOWN = 20


def of_stores(
    builds: BuildCache, wanted: Selection, tag: str | None, internal: bool, progress: Progress
) -> list[Row]:
    """The entries of the root and the layers."""
    if tag is not None:
        wanted = replace(wanted, among=builds.tiers.tagged(tag))
    with builds.whole_root():
        return [
            _row(entry, store.root)
            for store in _stores(builds)
            for entry in upkeep.entries(store, wanted, internal, progress)
        ]


def of_remote(builds: BuildCache, wanted: Selection, tag: str | None, internal: bool) -> list[Row]:
    from kernelcache.remote import sets
    from kernelcache.remote.layout import BLOBS

    client, rows = builds.tiers.remote_for_command(), []
    for file in sets.listing(client, tag):
        record = file.record
        if record and (internal or record.kind == "kernel") and wanted.matches(record):
            entry = Entry.of(Store(client.name), record, RecordFile("", *file.stat, record))
            library = f"{client.name.rstrip('/')}/{BLOBS}/{record.files[LIBRARY].name}"
            rows.append(_row(replace(entry, library=library), client.name))
    return rows


def in_full(builds: BuildCache, wanted: str, progress: Progress) -> Row:
    """The one kernel of that name, or else the one entry whose key starts so."""
    store, file, record = _find(_stores(builds), wanted, progress)
    try:
        inputs = [
            {"group": group, "root": root, "path": path, "sha256": None if sha == ABSENT else sha}
            for group, blob in record.inputs.items()
            for root, path, sha in InputSet.decode(store.read_blob(blob))
        ]
        details = Hit(store, record, Inputs()).details
    except (Damaged, ValueError) as error:
        advice = "run `kernelcache verify --repair`"
        raise StoreError(f"{wanted} is damaged ({error}); {advice}") from None
    return {
        **_row(Entry.of(store, record, file), store.root),
        "created": record.created,
        "build_seconds": record.seconds,
        **{name: getattr(record, name) for name in ("parts", "toolchain", "abi", "metadata")},
        "inputs": inputs,
        **details,
    }


def _stores(builds: BuildCache) -> list[Store]:
    """Untrusted ones too, since looking runs none of their code."""
    return [builds.store, *builds.tiers.layers, *packages.offered(builds.warnings)]


def _row(entry: Entry, store: str) -> Row:
    names = ("key", "name", "target", "backend", "kind", "size", "last_used")
    return {**{n: getattr(entry, n) for n in names}, "library_path": entry.library, "store": store}


def _find(stores: list[Store], wanted: str, progress: Progress) -> tuple[Store, RecordFile, Record]:
    by_name, by_key = Selection(name=wanted), Selection(key=wanted)
    named, keyed = {}, {}
    for store in reversed(stores):  # Where two have one entry, the first is used.
        for file in store.scan(progress):
            if (record := file.record) and record.kind == "kernel" and by_name.matches(record):
                named[record.key] = (store, file, record)
            elif record and by_key.matches(record):
                keyed[record.key] = (store, file, record)
    if not (found := list((named or keyed).values())):
        root = stores[0].root
        raise KernelCacheError(f"no key or name {wanted!r} in {root}; see `kernelcache ls`")
    if len(found) > 1:
        listed = [f"  {each.key[:12]}  {each.name}  {each.target}" for _, _, each in found]
        heading = f"{wanted!r} fits {len(found)} entries; give one of these keys:"
        raise KernelCacheError("\n".join([heading, *listed[:_SHOWN]]))
    return found[0]
