"""`run`: a command, with every framework's kernels kept in our store.

argparse reads its options, since typer and pydantic would hold up the command by 0.2 seconds.
"""

import argparse
import os
import sys
from os.path import realpath
from typing import TYPE_CHECKING

from kernelcache.cli.output import print_table, printable, say
from kernelcache.errors import SpecError
from kernelcache.manager import KernelCache
from kernelcache.settings import parse_tag, variable

if TYPE_CHECKING:
    from kernelcache.run.report import Report

SUMMARY = "Run a program with its frameworks' kernels in this cache."
OPTIONS = {
    "--tag": ("NAME", "Note the entries that it uses under this name, and fetch them beforehand."),
    "--report": ("FILE", "Write what hit and compiled as JSON; - prints a table."),
    "--trace": ("FILE", "Write a timeline of all processes, for Perfetto."),
    "--strict": ("", "Exit 1 if anything compiled. A command that fails keeps its status."),
    "--allow": (
        "NAME",
        "Let a line of --strict pass, by its framework, its name or both; * matches. Repeatable.",
    ),
    "--verify": ("", "Compile what would hit; exit 1 if the code differs."),
    "--until": (
        "COMMAND",
        "Run this beside a server, stop the server, and exit as it did. It is split into words, "
        "but no shell runs it, and what it compiles is neither cached nor counted.",
    ),
    "--skip": ("NAME", "Leave one framework alone, such as triton or inductor. Repeatable."),
    "--folder": ("VARIABLE", "Keep the cache folder that this variable names. Repeatable."),
    "--dir": ("ROOT", "The cache [KERNELCACHE_DIR]."),
}
"""Each option's value, if it takes one, and its help."""
_REPEATABLE = ("--allow", "--skip", "--folder")


def run(words: list[str]) -> None:
    parser = _parser()
    given = parser.parse_args(words)
    command = given.command[1:] if given.command[:1] == ["--"] else given.command
    report, trace = given.report, given.trace
    if not command:
        parser.error("COMMAND is missing")
    if trace == "-" or (trace and report and realpath(trace) == realpath(report)):
        parser.error("give --trace a file of its own")
    if given.verify and given.strict:
        parser.error("--verify compiles everything, which --strict forbids; give each its own run")
    if given.allow and not given.strict:
        parser.error("--allow needs --strict")
    if given.verbose:
        os.environ[variable("verbose")] = "1"
    from kernelcache.run.command import run as run_command
    from kernelcache.run.report import ReportFile
    from kernelcache.run.supervisor import end_like

    cache = KernelCache(given.dir, tag=given.tag)  # A bad setting shows now, not at a kernel.
    try:
        asked = {"report": None if report == "-" else report, "trace": trace}
        files = [ReportFile(path, kind) for kind, path in asked.items() if path is not None]
        status, result, complaints = run_command(
            cache,
            command,
            skip=given.skip or (),
            folders=given.folder or (),
            watched=report is not None or trace is not None,
            strict=given.strict,
            allowed=given.allow or (),
            verify=given.verify,
            until=given.until,
            prints=report == "-",
        )
    except SpecError as error:
        parser.error(printable(str(error)))
    for file in files:
        file.write(result)
    if report == "-":
        _print_table(result)
    if complaints:
        heading = "kernelcache: error: --strict is set, and the command compiled, or may have:"
        print("\n  ".join([heading, *map(printable, complaints)]), file=sys.stderr)
    if given.verify:
        print("\n".join(map(printable, result.verdicts.lines())), file=sys.stderr)
    end_like(status)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "kernelcache run", "%(prog)s [OPTIONS] [--] COMMAND...", SUMMARY, allow_abbrev=False
    )
    # From the command's first word on, options are the command's own.
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="COMMAND", help="Such as: python serve.py"
    )
    for name, (value, text) in OPTIONS.items():
        if value:
            action = "append" if name in _REPEATABLE else "store"
            kind = _tag if name == "--tag" else str
            parser.add_argument(name, action=action, type=kind, metavar=value, help=text)
        else:
            parser.add_argument(name, action="store_true", help=text)
    parser.add_argument("-v", "--verbose", action="store_true", help="Log each hit and miss.")
    return parser


def _tag(text: str) -> str:
    try:
        return parse_tag(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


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
        took = f"{bytecode['seconds']:.1f} s"
        say(f"Python compiled modules that have no .pyc file for {took}; {bytecode['advice']}")
    if reasons := report.reasons():
        say("\n  ".join(["Not cached:", *reasons]))
    if lines := report.uncovered():
        say("\n  ".join(["Compiled outside the cache:", *lines]))
    else:
        say("Nothing was seen to compile outside the cache.")
