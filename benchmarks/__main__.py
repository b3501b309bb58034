"""Runs the suites and prints one table."""

import argparse
import importlib
import json
import tempfile
from dataclasses import asdict
from pathlib import Path

from benchmarks.harness import Unavailable
from benchmarks.report import HEADING, hardware, line

SUITES = (
    "startup",
    "plain",
    "headers",
    "scale",
    "warming",
    "remote",
    "launcher",
    "frameworks",
    "gpu",
    "cold_start",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}")
    parser.add_argument("--json", type=Path, metavar="FILE", help="merge the results into FILE")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"unknown suite {min(unknown)}; valid: {', '.join(SUITES)}")

    for name in arguments.suites or SUITES:
        print(f"\n{name}: {hardware(name)}\n\n{HEADING}", flush=True)
        rows = []
        try:
            with tempfile.TemporaryDirectory(prefix="kernelcache-bench-") as folder:
                for row in importlib.import_module(f"benchmarks.{name}").run(Path(folder)):
                    rows.append(asdict(row))
                    print(line(row), flush=True)
        except Unavailable as error:
            print(f"not run: {error}")
        if arguments.json and rows:
            results = json.loads(arguments.json.read_text()) if arguments.json.exists() else {}
            results[name] = {"hardware": hardware(name), "rows": rows}
            arguments.json.write_text(json.dumps(results, indent=1) + "\n")


main()
