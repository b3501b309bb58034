"""The figures of `kernelcache stats`, as `--json` prints them."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from kernelcache.cache.build_cache import BuildCache
from kernelcache.cache.counters import summarize
from kernelcache.store import work_folders
from kernelcache.store.notes import LocalNotes
from kernelcache.store.records import Record


def of_root(
    builds: BuildCache, progress: Callable[[float], None] | None, *, reset: bool
) -> dict[str, Any]:
    """With `reset`, the counts then start again from zero."""
    max_size = builds.settings.max_size
    with builds.whole_root() as store:
        contents = _contents((file.size, file.record) for file in store.scan(progress))
        working = sum(folder.measure() for folder in work_folders.folders(store))
    contents |= {"size": contents["size"] + working, "working_size": working}
    # `store` need not be the cache's own root. Only its counts are read, and no note.
    notes = LocalNotes(store, max_size, allowed=lambda: False)
    counts = summarize(notes.totals())
    if reset:
        notes.reset_totals()
    return {"root": store.root, **contents, "max_size": max_size, **counts}


def of_remote(builds: BuildCache) -> dict[str, Any]:
    from kernelcache.remote import sets

    client = builds.tiers.remote_for_command()
    listed = ((file.stat.size, file.record) for file in sets.listing(client, None))
    return {"remote": client.name, **_contents(listed)}


def _contents(files: Iterable[tuple[int, Record | None]]) -> dict[str, Any]:
    backends: Counter[str] = Counter()
    blobs: dict[str, int] = {}
    size = 0
    for record_size, record in files:
        size += record_size
        if record is not None:
            backends[record.backend] += record.kind == "kernel"
            blobs.update(record.blobs)
    size += sum(blobs.values())
    return {"entries": backends.total(), "entries_by_backend": dict(+backends), "size": size}
