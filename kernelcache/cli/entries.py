"""`ls` and `inspect`."""

import os
import shlex
from dataclasses import replace
from enum import StrEnum
from typing import Annotated, Any

import typer

from kernelcache.base.quantities import format_duration, format_size
from kernelcache.base.stamps import ABSENT
from kernelcache.cache.action import Inputs
from kernelcache.cache.hit import Hit
from kernelcache.cli import options, output
from kernelcache.errors import KernelCacheError, StoreError
from kernelcache.manager import KernelCache, selection
from kernelcache.store import upkeep
from kernelcache.store.disk import RecordFile, Store
from kernelcache.store.files import Damaged
from kernelcache.store.inputs import InputSet
from kernelcache.store.records import LIBRARY
from kernelcache.store.upkeep import Entry, Selection


class Order(StrEnum):
    last_used = "last_used"
    size = "size"
    name_ = "name"
    target = "target"
    backend = "backend"


def ls(
    context: typer.Context,
    name: options.Name = None,
    target: options.Target = None,
    backend: options.Backend = None,
    key: options.Key = None,
    sort: Annotated[
        Order, typer.Option(case_sensitive=False, help="Newest, largest or A first.")
    ] = Order.last_used,
    reverse: Annotated[bool, typer.Option("--reverse", help="Turn the order around.")] = False,
    internal: Annotated[
        bool, typer.Option("--all", help="Also objects, precompiled headers and helpers.")
    ] = False,
    tag: options.Tag = None,
    remote: options.Remote = False,
    as_json: options.Json = False,
) -> None:
    """List the kernels of the root and the layers."""
    cache, wanted = options.open_cache(context), selection(name, target, backend, key)
    if remote:
        where = cache.builds.tiers.remote_for_command().name
        places = _in_remote(cache, wanted, tag, internal)
    else:
        where = cache.builds.store.root
        if tag is not None:
            wanted = replace(wanted, among=cache.builds.tiers.tagged(tag))
        with output.progress("reading") as progress, cache.builds.whole_root():
            places = [
                (entry, store.root)
                for store in _stores(cache)
                for entry in upkeep.entries(store, wanted, internal, progress)
            ]
    descending = reverse != (sort in (Order.last_used, Order.size))
    places.sort(key=lambda place: getattr(place[0], sort), reverse=descending)
    if as_json:
        output.print_json_list({**_summary(entry), "store": store} for entry, store in places)
    elif not places:
        output.say(f"No {'matching ' if wanted else ''}kernels in {where}")
    else:
        _print_entries(places, where, "PUSHED" if remote else "LAST USED")


def _in_remote(
    cache: KernelCache, wanted: Selection, tag: str | None, internal: bool
) -> list[tuple[Entry, str]]:
    from kernelcache.remote import sets
    from kernelcache.remote.layout import BLOBS

    client, places = cache.builds.tiers.remote_for_command(), []
    for file in sets.listing(client, tag):
        record = file.record
        if record and (internal or record.kind == "kernel") and wanted.matches(record):
            entry = Entry.of(Store(client.name), record, RecordFile("", *file.stat, record))
            library = f"{client.name.rstrip('/')}/{BLOBS}/{record.files[LIBRARY].name}"
            places.append((replace(entry, library=library), client.name))
    return places


def _print_entries(places: list[tuple[Entry, str]], where: str, time_heading: str) -> None:
    """There is a column for the layer only if some entry is not in `where`."""
    layered = any(store != where for _, store in places)

    def row(entry: Entry, store: str) -> list[str]:
        cells = [entry.key[:12], entry.name, entry.target, entry.backend]
        cells += [format_size(entry.size), output.ago(entry.last_used)]
        return [*cells, "" if store == where else store] if layered else cells

    headings = ["KEY", "NAME", "TARGET", "BACKEND", "SIZE", time_heading] + ["LAYER"] * layered
    output.print_table(headings, (row(*place) for place in places))


def _stores(cache: KernelCache) -> list[Store]:
    """An untrusted root is listed too, since looking runs none of its code."""
    return [cache.builds.store, *cache.builds.tiers.layers]


def _summary(entry: Entry) -> dict[str, Any]:
    return {
        "key": entry.key,
        "name": entry.name,
        "target": entry.target,
        "backend": entry.backend,
        "kind": entry.kind,
        "size": entry.size,
        "last_used": entry.last_used,
        "library_path": entry.library,
    }


def inspect(
    context: typer.Context,
    key: Annotated[str, typer.Argument(help="The start of a key, or a name.")],
    as_json: options.Json = False,
) -> None:
    """Show one entry: key parts, inputs, commands, build time and source."""
    store, file = _find(_stores(options.open_cache(context)), key)
    try:
        report = _report(store, file)
    except (Damaged, ValueError) as error:
        raise StoreError(f"{key} is damaged ({error}); run `kernelcache verify --repair`") from None
    if as_json:
        output.print_json(report)
        return
    overview = {
        name: report[name] for name in ("key", "name", "target", "backend", "store", "library_path")
    }
    overview |= {
        "size": format_size(report["size"]),
        "built": f"{output.ago(report['created'])}, in {format_duration(report['build_seconds'])}",
        "last used": output.ago(report["last_used"]),
    }
    inputs = report["inputs"]
    present = [item for item in inputs if item["sha256"]]
    own = [f"{i['sha256'][:12]}  {_shown_path(i)}" for i in present if i["group"] == "user"]
    rest = f"{len(present) - len(own)} system files and {len(inputs) - len(present)} absent places"
    sections = {
        "entry": output.fields(overview),
        "key parts": output.fields(report["parts"]),
        "toolchain": output.fields(report["toolchain"]),
        "machine": output.fields(report["abi"]),
        "inputs": [*own, f"{rest} (--json lists them)"],
        "commands": list(map(shlex.join, report["commands"])),
        "compiler output": report["log"].splitlines(),
        **{f"source {unit['name']}": unit["text"].splitlines() for unit in report["sources"]},
    }
    for title, lines in sections.items():
        if lines:
            print(output.printable(title))
            print(*(f"  {output.printable(line.expandtabs())}" for line in lines), sep="\n")


def _find(stores: list[Store], wanted: str) -> tuple[Store, RecordFile]:
    by_name, by_key = Selection(name=wanted), Selection(key=wanted)
    named, keyed = {}, {}
    with output.progress("reading") as progress:
        for store in reversed(stores):  # Where two have one entry, the first is used.
            for file in store.scan(progress):
                if file.record and file.record.kind == "kernel" and by_name.matches(file.record):
                    named[file.record.key] = (store, file)
                elif file.record and by_key.matches(file.record):
                    keyed[file.record.key] = (store, file)
    found = list((named or keyed).values())
    if not found:
        root = stores[0].root
        raise KernelCacheError(f"no key or name {wanted!r} in {root}; see `kernelcache ls`")
    if len(found) > 1:
        listed = [
            f"  {f.record.key[:12]}  {f.record.name}  {f.record.target}"
            for _, f in found
            if f.record
        ]
        heading = f"{wanted!r} fits {len(found)} entries; give one of these keys:"
        raise KernelCacheError("\n".join([heading, *listed[:20]]))
    return found[0]


def _report(store: Store, file: RecordFile) -> dict[str, Any]:
    record = file.record
    assert record is not None
    inputs = [
        {"group": group, "root": root, "path": path, "sha256": None if digest == ABSENT else digest}
        for group, blob in record.inputs.items()
        for root, path, digest in InputSet.decode(store.read_blob(blob))
    ]
    return {
        **_summary(Entry.of(store, record, file)),
        "store": store.root,
        "created": record.created,
        "build_seconds": record.seconds,
        "parts": record.parts,
        "toolchain": record.toolchain,
        "abi": record.abi,
        "metadata": record.metadata,
        "inputs": inputs,
        **Hit(store, record, Inputs()).details,
    }


def _shown_path(item: dict[str, Any]) -> str:
    root = item["root"]
    return os.path.join(root if root.startswith("/") else f"[{root}]", item["path"])
