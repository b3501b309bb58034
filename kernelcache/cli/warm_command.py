"""`warm`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kernelcache.adapters import targets
from kernelcache.base.quantities import format_duration
from kernelcache.cli import options, output
from kernelcache.warming.jobs import parse_shard
from kernelcache.warming.report import STATUSES, Outcome, Report

if TYPE_CHECKING:
    from concurrent.futures import Executor

_JSON_FIELDS = ("name", "target", "backend", "status", "key", "origin", "uploaded", "seconds")


def warm(
    context: typer.Context,
    files: Annotated[list[Path], typer.Argument(help="Manifests (.toml), recordings (.jsonl).")],
    target: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TARGET",
            help="Build kernels of this kind for this target instead. Can be repeated.",
            callback=options.checked(targets.parse),
        ),
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option(
            "--jobs", "-j", metavar="N", min=1, help="Builds at once. Default: by cores and memory."
        ),
    ] = None,
    shard: Annotated[
        str | None,
        typer.Option(
            metavar="I/N",
            help="Only every Nth kernel, from the Ith.",
            callback=options.checked(parse_shard),
        ),
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Build on this Dask cluster.")
    ] = None,
    upload: Annotated[bool, typer.Option(help="Upload to the remote, if one is set.")] = True,
    check: Annotated[
        bool, typer.Option("--check", help="Build nothing; exit 1 if anything is missing.")
    ] = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Build and store every kernel of a manifest or recording. Exits 1 if any fails.

    For --check and --dry-run, a kernel in a layer or in the remote is not missing. --check also
    fails for a recording that is empty or has a line that is cut short.
    """
    from kernelcache.warming.reading import read_jobs
    from kernelcache.warming.runner import Warming

    listed = read_jobs(files, target or (), whole=check)
    if shard is not None:
        index, count = parse_shard(shard)
        listed = listed[index - 1 :: count]
    build = not (check or dry_run)
    cache = options.open_cache(context, **({} if upload else {"remote_upload": False}))
    with ExitStack() as stack:
        executor: Executor | None = None
        if scheduler is not None and build:
            from kernelcache.warming.executors import dask_executor

            executor = stack.enter_context(dask_executor(scheduler))
        tell = stack.enter_context(_progress(len(listed)))
        report = Warming(cache, jobs, executor, upload).run(listed, tell, build=build)
    _print(report, STATUSES if build else ("missing", *STATUSES[1:]), as_json)
    if report.failed or (check and report.having("missing")):
        raise typer.Exit(1)


@contextmanager
def _progress(total: int) -> Iterator[Callable[[Outcome], None]]:
    """A bar on a terminal. A log gets a line for each kernel that took any work."""
    done = 0

    def line(outcome: Outcome) -> str:
        nonlocal done
        done = min(done + 1, total)
        head = f"[{done}/{total}] {outcome.status} {outcome.name} ({outcome.target})"
        if outcome.status == "failed":
            return f"{output.printable(head)}: {output.printable(outcome.detail, lines=True)}"
        if outcome.status == "built":
            return output.printable(f"{head} in {format_duration(outcome.seconds)}")
        return output.printable(f"{head} from the remote") if outcome.origin == "remote" else ""

    if not sys.stderr.isatty():
        yield lambda o: print(text, file=sys.stderr, flush=True) if (text := line(o)) else None
        return

    with output.progress_bar("warming", total) as bar:

        def advance(outcome: Outcome) -> None:
            text = line(outcome)
            if outcome.status == "failed":
                bar.console.print(text, soft_wrap=True)
            bar.update(bar.task_ids[0], completed=done)

        yield advance


def _print(report: Report, statuses: tuple[str, ...], as_json: bool) -> None:
    if as_json:
        counts = {s.replace("-", "_"): len(report.having(s)) for s in (*STATUSES, "missing")}
        kernels = [
            {
                **{name: getattr(outcome, name) for name in (*_JSON_FIELDS, "detail")},
                "defines": dict(outcome.spec.defines),
            }
            for outcome in report.outcomes
        ]
        output.print_json({**counts, "kernels": kernels})
        return
    if report.outcomes:
        output.print_table(
            ("STATUS", "NAME", "TARGET", "BACKEND", "DETAIL"),
            ((o.status, o.name, o.target, o.backend, _detail(o)) for o in report.outcomes),
        )
    output.say(", ".join(f"{len(report.having(status)):,} {status}" for status in statuses))


def _detail(outcome: Outcome) -> str:
    if outcome.status == "memory-only":
        return "compiles in each process; nothing to store"
    notes = ["in the remote"] * (outcome.origin == "remote") + ["uploaded"] * outcome.uploaded
    return outcome.detail.partition("\n")[0] or ", ".join([(outcome.key or "")[:12], *notes])
