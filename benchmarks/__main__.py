"""Runs the suites and prints one table."""

import argparse
import importlib
import json
import re
import tempfile
from dataclasses import asdict
from pathlib import Path

from benchmarks.harness import Row, Unavailable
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
    "drop_ins",
    "cuda_builds",
    "gpu",
    "cold_start",
)
_WITH_PARTS = ("cold_start:", "drop_ins:")


def _save(file: Path, name: str, rows: list[Row], *, is_part: bool) -> None:
    """The rows of a part of a suite join the others from this hardware."""
    results = json.loads(file.read_text()) if file.exists() else {}
    here, old = hardware(name), results.get(name, {})
    kept = old["rows"] if is_part and old.get("hardware") == here else []
    kept = [row for row in kept if row["work"] not in {new.work for new in rows}]
    results[name] = {"hardware": here, "rows": [*kept, *map(asdict, rows)]}
    file.write_text(json.dumps(results, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    valid = f"{', '.join(SUITES)}, cold_start:PROGRAM,PROGRAM, or drop_ins:tvm or :torch"
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {valid}")
    parser.add_argument("--json", type=Path, metavar="FILE", help="merge the results into FILE")
    arguments = parser.parse_args()
    if unknown := {s for s in arguments.suites if not s.startswith(_WITH_PARTS)} - set(SUITES):
        parser.error(f"unknown suite {min(unknown)}; valid: {valid}")

    for name, *parts in (re.split("[:,]", suite) for suite in arguments.suites or SUITES):
        print(f"\n{name}: {hardware(name)}\n\n{HEADING}", flush=True)
        rows = []
        try:
            with tempfile.TemporaryDirectory(prefix="kernelcache-bench-") as folder:
                for row in importlib.import_module(f"benchmarks.{name}").run(Path(folder), *parts):
                    rows.append(row)
                    print(line(row), flush=True)
                    if arguments.json:
                        _save(arguments.json, name, rows, is_part=bool(parts))
        except Unavailable as error:
            print(f"not run: {error}")


main()
