"""`stats`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import typer

from kernelcache.base.quantities import format_duration, format_size
from kernelcache.cache.counters import summarize
from kernelcache.cli import options, output
from kernelcache.store.notes import LocalNotes
from kernelcache.store.records import Record

_TIERS = ("memory", "disk", "remote")


def stats(
    context: typer.Context,
    reset: Annotated[bool, typer.Option("--reset", help="Then set the counts to zero.")] = False,
    remote: options.Remote = False,
    prometheus: Annotated[
        bool, typer.Option("--prometheus", help="Print Prometheus's text format.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Show the cache's size, and the hits and misses of all processes that use it."""
    cache = options.open_cache(context)
    if remote:
        from kernelcache.remote import sets

        client = options.remote_of(cache)
        listed = ((file.stat.size, file.record) for file in sets.listing(client, None))
        report = {"remote": client.name, **_contents(listed)}
    else:
        with output.progress("reading") as progress, cache.builds.whole_root() as store:
            contents = _contents((file.size, file.record) for file in store.scan(progress))
        report = {"root": store.root, **contents, "max_size": cache.settings.max_size}
        # `store` need not be the cache's own root. Only its counts are read, and no note.
        notes = LocalNotes(store, cache.settings.max_size, allowed=lambda: False)
        report |= summarize(notes.totals())
        if reset:
            notes.reset_totals()
    if as_json:
        output.print_json(report)
    else:
        output.say("\n".join(_metrics(report) if prometheus else output.fields(_in_words(report))))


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


def _in_words(report: dict[str, Any]) -> dict[str, str]:
    entries = f"{report['entries']:,}{_breakdown(report['entries_by_backend'])}"
    if "remote" in report:
        return {"remote": report["remote"], "entries": entries, "size": format_size(report["size"])}
    return {
        "root": report["root"],
        "entries": entries,
        "size": f"{format_size(report['size'])} of {format_size(report['max_size'])}",
        "hits": ", ".join(f"{report[f'{tier}_hits']:,} {tier}" for tier in _TIERS),
        "misses": f"{report['misses']:,}{_breakdown(report['misses_by_reason'])}",
        "builds": f"{report['builds']:,} in {format_duration(report['build_seconds'])}",
        "compile time saved": format_duration(report["saved_seconds"]),
    }


def _breakdown(counts: dict[str, int]) -> str:
    return f" ({', '.join(f'{n:,} {name}' for name, n in counts.items())})" if counts else ""


def _metrics(report: dict[str, Any]) -> Iterator[str]:
    hits = {tier: report[f"{tier}_hits"] for tier in _TIERS} if "root" in report else None
    for name, meaning, label, values in (
        ("entries", "Stored kernels.", "backend", report["entries_by_backend"]),
        ("size_bytes", "Size of all entries.", "", report["size"]),
        ("max_size_bytes", "The limit on that size.", "", report.get("max_size")),
        ("hits_total", "Loads that needed no build.", "tier", hits),
        ("misses_total", "Look-ups that found nothing.", "reason", report.get("misses_by_reason")),
        ("builds_total", "Kernels built.", "", report.get("builds")),
        ("build_seconds_total", "Time spent building.", "", report.get("build_seconds")),
        ("saved_seconds_total", "Build time that hits saved.", "", report.get("saved_seconds")),
    ):
        if values is None:
            continue
        yield f"# HELP kernelcache_{name} {meaning}"
        yield f"# TYPE kernelcache_{name} {'counter' if name.endswith('_total') else 'gauge'}"
        if not label:
            yield f"kernelcache_{name} {values}"
        for text, value in values.items() if label else ():
            quoted = output.printable(text).replace("\\", "\\\\").replace('"', '\\"')
            yield f'kernelcache_{name}{{{label}="{quoted}"}} {value}'
