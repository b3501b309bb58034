"""What a helper does for a tag while the command imports its packages.

It fetches the tag's entries. Then it identifies their compilers and hashes their headers, which a
new machine would otherwise do at its first look-ups. All of that is a guess at what the command
will ask for, and leaves only notes and stamps, which the command checks as it checks its own.
"""

import logging
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec

from kernelcache.adapters import platforms, targets
from kernelcache.adapters.toolchain.compilers import header_roots
from kernelcache.errors import KernelCacheError
from kernelcache.integrations import find_tools, frameworks
from kernelcache.manager import KernelCache
from kernelcache.store import tags
from kernelcache.store.disk import Store
from kernelcache.store.files import Damaged
from kernelcache.store.inputs import InputSet
from kernelcache.store.records import Record


def fetch(cache: KernelCache) -> list[tags.Member]:
    """The entries of the remote's tag. From here on, the helper logs only under -v.

    The command's first miss waits for the same pull, and its look-ups report any failure.
    """
    if not cache.settings.verbose:
        logging.disable()
    with suppress(KernelCacheError):
        if cache.builds.settings.remote:
            return list(cache.builds.tiers.pull(cache.settings.tag))
    return []


def prepare(cache: KernelCache, skipped: Collection[str]) -> None:
    entries = [(store, record) for store, record in _tagged(cache) if record.backend not in skipped]
    compilers = _identify_compilers(cache, [record for _, record in entries])
    alike = {(record.backend, *record.inputs.items()): (store, record) for store, record in entries}
    for store, record in alike.values():
        with suppress(KernelCacheError, Damaged, ValueError):
            _hash_inputs(cache, store, record, compilers)
    for name in filter(str.isidentifier, {record.backend for _, record in entries}):
        if find_spec(module := f"{frameworks.__name__}.{name}"):
            getattr(import_module(module), "prepare", bool)(cache)


def _tagged(cache: KernelCache) -> Iterator[tuple[Store, Record]]:
    members, stores = set(fetch(cache)), list(cache.builds.tiers.local())
    for member in members.union(*(tags.members(s, str(cache.settings.tag)) for s in stores)):
        yield from ((store, record) for store in stores if (record := store.find(*member)))


def _identify_compilers(cache: KernelCache, records: list[Record]) -> dict[str, str]:
    """Returns their header folders. Each name of a compiler is identified apart."""
    needed = {name for record in records for name in record.toolchain}
    folders: dict[str, str] = {}
    for command in dict.fromkeys([None, "g++", os.environ.get("CC")] * ("compiler" in needed)):
        if tools := find_tools(command, cache):
            folders = tools.headers | folders
    if "nvcc" in needed:
        from kernelcache.adapters.cuda.toolkit import find_compilers

        with suppress(KernelCacheError):
            folders |= header_roots(find_compilers(cache.planner.context))
    cache.builds.stamps.save()
    return folders


def _hash_inputs(
    cache: KernelCache, store: Store, record: Record, compilers: Mapping[str, str]
) -> None:
    builds, target, needs = cache.builds, targets.parse(record.target), None
    if record.backend in platforms.backends_of(target.kind):
        needs = cache.planner.backend(target.kind, record.backend).needs(target)
    for group, blob in record.inputs.items():
        inputs = InputSet.decode(store.read_blob(blob))
        roots = needs.roots if needs else _find_roots(cache, record, inputs, compilers)
        if group == "system":
            builds.tiers.matcher.system_change(store, blob, roots)
        else:
            inputs.first_change(roots, builds.stamps.digest)
    builds.stamps.save()


def _find_roots(
    cache: KernelCache, record: Record, inputs: InputSet, known: Mapping[str, str]
) -> dict[str, str]:
    """Only a framework knows its roots, and it is slow to import. So its packages are searched."""
    roots = dict(known)
    samples = {
        root: (f"/{os.path.normpath(path)}", digest)
        for root, path, digest in inputs
        if digest and root not in known and not root.startswith("/")
    }
    for package in filter(str.isidentifier, record.metadata.get("keyed", ()) if samples else ()):
        for top in getattr(find_spec(package), "submodule_search_locations", None) or ():
            for folder, _, names in os.walk(top):
                for root, (path, digest) in samples.items():
                    file = f"{folder}/{(name := path.rpartition('/')[2])}"
                    is_there = name in names and file.endswith(path)
                    if is_there and cache.builds.stamps.digest(file) == digest:
                        roots.setdefault(root, file.removesuffix(path))
    return roots
