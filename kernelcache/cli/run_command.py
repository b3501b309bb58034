"""`run`: a command, with every framework's kernels kept in our store."""

import sys
from os.path import realpath
from typing import TYPE_CHECKING, Annotated

import typer

from kernelcache.cli.options import checked, open_cache
from kernelcache.cli.output import print_table, printable, say
from kernelcache.errors import SpecError
from kernelcache.settings import parse_tag

if TYPE_CHECKING:
    from kernelcache.run.report import Report

SETTINGS = {"allow_interspersed_args": False}
"""From the command's first word on, options are the command's own."""


def run(
    context: typer.Context,
    command: Annotated[
        list[str], typer.Argument(metavar="COMMAND", help="Such as: -- python serve.py")
    ],
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Leave one framework alone, such as triton or inductor."),
    ] = None,
    folder: Annotated[
        list[str] | None,
        typer.Option(metavar="VARIABLE", help="Keep the cache folder that this variable names."),
    ] = None,
    report: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Write what hit and compiled as JSON; - prints a table."),
    ] = None,
    trace: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Write a timeline of all processes, for Perfetto."),
    ] = None,
    tag: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Note the entries that it uses under this name, and fetch them from the remote.",
            callback=checked(parse_tag),
        ),
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 if anything compiled.")] = False,
    allow: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Let this compile or framework pass --strict; * matches."
        ),
    ] = None,
    verify: Annotated[
        bool, typer.Option("--verify", help="Compile what would hit; exit 1 if the code differs.")
    ] = False,
    until: Annotated[
        str | None,
        typer.Option(
            metavar="COMMAND", help="Run this beside a server, stop the server, and exit as it did."
        ),
    ] = None,
) -> None:
    """Run a program with its frameworks' kernels in this cache."""
    if report == "--":
        raise typer.BadParameter("give it a file, or - for a table", param_hint="--report")
    if trace in ("-", "--") or (trace and report and realpath(trace) == realpath(report)):
        raise typer.BadParameter("give it a file of its own", param_hint="--trace")
    if verify and strict:
        why = "it compiles everything, which --strict forbids; give each a run of its own"
        raise typer.BadParameter(why, param_hint="--verify")
    if allow and not strict:
        raise typer.BadParameter("it needs --strict", param_hint="--allow")
    from kernelcache.run.command import run as run_command
    from kernelcache.run.report import ReportFile
    from kernelcache.run.supervisor import end_like

    cache = open_cache(context, tag=tag)  # A bad setting shows now, not at the first kernel.
    try:
        asked = {"report": None if report == "-" else report, "trace": trace}
        files = [ReportFile(path, kind) for kind, path in asked.items() if path is not None]
        status, result, complaints = run_command(
            cache,
            command,
            skip=skip or (),
            folders=folder or (),
            watched=report is not None or trace is not None,
            strict=strict,
            allowed=allow or (),
            verify=verify,
            until=until,
            prints=report == "-",
        )
    except SpecError as error:
        raise typer.BadParameter(str(error)) from None
    for file in files:
        file.write(result)
    if report == "-":
        _print_table(result)
    if complaints:
        heading = "kernelcache: error: --strict is set, and the command compiled, or may have:"
        print("\n  ".join([heading, *map(printable, complaints)]), file=sys.stderr)
    if verify:
        print("\n".join(map(printable, result.verdicts.lines())), file=sys.stderr)
    end_like(status)


def _print_table(report: "Report") -> None:
    rows = [
        (name, str(tally.hits), str(tally.misses), str(tally.builds))
        for name, tally in report.frameworks.items()
    ]
    print_table(("FRAMEWORK", "HITS", "MISSES", "BUILDS"), rows)
    if eager := sum(tally.eager for tally in report.frameworks.values()):
        say(f"Of the misses, {eager} ran uncompiled.")
    phases = report.timeline.seconds().items()
    say(f"Seconds: {', '.join(f'{phase} {seconds:.1f}' for phase, seconds in phases)}")
    if (bytecode := report.bytecode())["advice"]:
        say(
            "Python compiled modules that have no .pyc file for {seconds:.1f} s; {advice}".format(
                **bytecode
            )
        )
    if reasons := report.reasons():
        say("\n  ".join(["Not cached:", *reasons]))
    if lines := report.uncovered():
        say("\n  ".join(["Compiled outside the cache:", *lines]))
    else:
        say("Nothing was seen to compile outside the cache.")
