"""`stats`."""

from types import SimpleNamespace
from typing import Annotated, Any

import typer

from kernelcache.base.quantities import format_duration, format_size
from kernelcache.cache import statistics
from kernelcache.cache.counters import label_of
from kernelcache.cache.matcher import CAUSES
from kernelcache.cli import options, output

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
        report = statistics.of_remote(cache.builds)
    else:
        with output.progress("reading") as progress:
            report = statistics.of_root(cache.builds, progress, reset=reset)
    if as_json:
        output.print_json(report)
    elif prometheus:
        from kernelcache.integrations.registry import framework_names

        backends = {backend for _, backend in cache.planner.pairs()}
        print(_metrics(report, sorted(backends | framework_names())), end="")
    else:
        output.say("\n".join(output.fields(_in_words(report))))


def _in_words(report: dict[str, Any]) -> dict[str, str]:
    entries = f"{report['entries']:,}{_breakdown(report['entries_by_backend'])}"
    if "remote" in report:
        return {"remote": report["remote"], "entries": entries, "size": format_size(report["size"])}
    return {
        "root": report["root"],
        "entries": entries,
        "size": f"{format_size(report['size'])} of {format_size(report['max_size'])}",
        "working folders": format_size(report["working_size"]),
        "hits": ", ".join(f"{report[f'{tier}_hits']:,} {tier}" for tier in _TIERS),
        "misses": f"{report['misses']:,}{_breakdown(report['misses_by_reason'])}",
        **({"run uncompiled": f"{report['eager']:,}"} if report["eager"] else {}),
        "remote errors": f"{report['remote_errors']:,}",
        "builds": f"{report['builds']:,} in {format_duration(report['build_seconds'])}",
        "compile time saved": format_duration(report["saved_seconds"]),
    }


def _breakdown(counts: dict[str, int]) -> str:
    return f" ({', '.join(f'{n:,} {name}' for name, n in counts.items())})" if counts else ""


def _metrics(report: dict[str, Any], backends: list[str]) -> str:
    """Each series is there from zero, so that `increase()` sees its first step."""
    from prometheus_client import Metric, generate_latest

    families = []

    def add(name: str, meaning: str, values: Any, by: str = "", **labels: str) -> None:
        name, kind = f"kernelcache_{name}", "counter" if name.endswith("_total") else "gauge"
        families.append(family := Metric(name.removesuffix("_total"), meaning, kind))
        for key, value in values.items() if by else [((), values)]:
            texts = map(output.printable, [key] if isinstance(key, str) else key)
            family.add_sample(name, labels | dict(zip(by.split(), texts, strict=True)), value)

    where = "remote" if "remote" in report else "local"
    entries = dict.fromkeys(backends, 0) | report["entries_by_backend"]
    add("entries", "Stored kernels.", entries, "backend", store=where)
    add("size_bytes", "Size of all entries and working folders.", report["size"], store=where)
    if where == "local":
        hits = {tier: report[f"{tier}_hits"] for tier in _TIERS}
        counted = report["misses_by_framework"]
        frameworks = sorted({*map(label_of, entries), *counted})
        misses = {(framework, cause): 0 for framework in frameworks for cause in CAUSES}
        misses |= {(name, cause): n for name in counted for cause, n in counted[name].items()}
        add("working_size_bytes", "Size of the working folders.", report["working_size"])
        add("max_size_bytes", "The limit on the cache's size.", report["max_size"])
        add("hits_total", "Loads that needed no build.", hits, "tier")
        add("misses_total", "Look-ups that found nothing.", misses, "framework reason")
        add("eager_total", "Graphs that missed and ran uncompiled.", report["eager"])
        add("remote_errors_total", "Look-ups and uploads that failed.", report["remote_errors"])
        add("builds_total", "Kernels built.", report["builds"])
        add("support_builds_total", "Builds of what kernels need.", report["support_builds"])
        add("build_seconds_total", "Time spent building.", report["build_seconds"])
        add("saved_seconds_total", "Build time that hits saved.", report["saved_seconds"])
    return generate_latest(SimpleNamespace(collect=lambda: families)).decode()
