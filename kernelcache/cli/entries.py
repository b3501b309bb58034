"""`ls` and `inspect`."""

import os
import shlex
from enum import StrEnum
from operator import itemgetter
from typing import Annotated, Any

import typer

from kernelcache.base.quantities import format_duration, format_size
from kernelcache.cache import listing
from kernelcache.cli import options, output
from kernelcache.manager import selection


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
    builds, wanted = options.open_cache(context).builds, selection(name, target, backend, key)
    if remote:
        where = builds.tiers.remote_for_command().name
        rows = listing.of_remote(builds, wanted, tag, internal)
    else:
        where = builds.store.root
        with output.progress("reading") as progress:
            rows = listing.of_stores(builds, wanted, tag, internal, progress)
    rows.sort(key=itemgetter(sort), reverse=reverse != (sort in (Order.last_used, Order.size)))
    if as_json:
        output.print_json_list(rows)
    elif not rows:
        output.say(f"No {'matching ' if wanted or tag else ''}kernels in {where}")
    else:
        _print_entries(rows, where, "PUSHED" if remote else "LAST USED")


def _print_entries(rows: list[listing.Row], where: str, time_heading: str) -> None:
    """There is a column for the layer only if some entry is not in `where`."""
    layered = any(row["store"] != where for row in rows)

    def cells(row: listing.Row) -> list[str]:
        shown = [row["key"][:12], row["name"], row["target"], row["backend"]]
        shown += [format_size(row["size"]), output.ago(row["last_used"])]
        return [*shown, "" if row["store"] == where else row["store"]] if layered else shown

    headings = ["KEY", "NAME", "TARGET", "BACKEND", "SIZE", time_heading] + ["LAYER"] * layered
    output.print_table(headings, map(cells, rows))


def inspect(
    context: typer.Context,
    key: Annotated[str, typer.Argument(help="The start of a key, or a name.")],
    as_json: options.Json = False,
) -> None:
    """Show one entry: key parts, inputs, commands, build time and source."""
    with output.progress("reading") as progress:
        report = listing.in_full(options.open_cache(context).builds, key, progress)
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


def _shown_path(item: dict[str, Any]) -> str:
    root = item["root"]
    return os.path.join(root if root.startswith("/") else f"[{root}]", item["path"])
