"""`explain` and `doctor`."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelcache.cache.explanations import Explanation
from kernelcache.cli import options, output
from kernelcache.errors import KernelCacheError
from kernelcache.manager import KernelCache
from kernelcache.settings import parse_tag
from kernelcache.spec import KernelSpec

_Words = list[str] | None


def explain(
    context: typer.Context,
    files: Annotated[
        list[Path] | None,
        typer.Argument(help="The source files of one kernel; or manifests and recordings."),
    ] = None,
    tag: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Check this tag against this image and machine. Exit 1 if it will not serve.",
            callback=options.checked(parse_tag),
        ),
    ] = None,
    functions: Annotated[_Words, typer.Option("--function", "-f", help="A name to export.")] = None,
    target: Annotated[str | None, typer.Option(help="Default: by file suffix.")] = None,
    backend: Annotated[str, typer.Option(help="The backend.")] = "auto",
    flags: Annotated[_Words, typer.Option("--flag", help="A flag: --flag=-O2.")] = None,
    link_flags: Annotated[_Words, typer.Option("--link-flag", help="A link flag.")] = None,
    defines: Annotated[_Words, typer.Option("--define", "-D", help="NAME or NAME=VALUE.")] = None,
    include_dirs: Annotated[_Words, typer.Option("--include-dir", "-I", help="A folder.")] = None,
    name: Annotated[str | None, typer.Option(help="Compare with entries of this name.")] = None,
    salt: Annotated[str, typer.Option(help="The caller's own part of the key.")] = "",
    as_json: options.Json = False,
) -> None:
    """Say whether a kernel or a tag would hit and, if not, what differs. Builds nothing."""
    given = (functions, flags, link_flags, defines, include_dirs, name, salt, backend != "auto")
    if tag is not None:
        if files or target or any(given):
            raise typer.BadParameter("--tag takes only --json")
        _explain_tag(options.open_cache(context), tag, as_json)
        return
    if not files:
        raise typer.BadParameter("name a kernel's files, a manifest, a recording, or --tag NAME")
    if any(file.suffix.lower() in (".toml", ".jsonl") for file in files):
        if any(given):
            raise typer.BadParameter("a manifest or recording takes only --target and --json")
        _explain_each(options.open_cache(context), files, target, as_json)
        return
    pairs = (define.partition("=") for define in defines or ())
    spec = KernelSpec(
        files,
        functions=functions or (),
        target=target,
        backend=backend,
        flags=flags or (),
        link_flags=link_flags or (),
        defines={macro: value if equals else None for macro, equals, value in pairs},
        include_dirs=include_dirs or (),
        name=name,
        salt=salt,
    )
    explanation = options.open_cache(context).explain(spec)
    if as_json:
        output.print_json(asdict(explanation))
    else:
        output.say(str(explanation))


def _explain_each(cache: KernelCache, files: list[Path], target: str | None, as_json: bool) -> None:
    from kernelcache.warming.reading import read_jobs

    rows: list[dict[str, Any]] = []
    for job in read_jobs(files, [target] if target else []):
        try:
            shown, explanation = job.plan(cache).label.target, cache.explain(job.spec)
        except KernelCacheError as error:
            shown, explanation = job.spec.target or "auto", Explanation(False, str(error))
        rows.append({"name": job.label, "target": shown, **asdict(explanation)})
        if not as_json:
            output.say(f"{job.label} ({shown}): {explanation}")
    if as_json:
        output.print_json(rows)


def _explain_tag(cache: KernelCache, tag: str, as_json: bool) -> None:
    from kernelcache.bundles.rollout import judge_tag

    findings = judge_tag(cache, tag)
    counts = Counter(finding.fits for finding in findings)
    if as_json:
        output.print_json(list(map(asdict, findings)))
    else:
        alike: dict[tuple[str, str, str], list[str]] = {}
        for row in sorted(findings, key=lambda row: row.fits is False):
            verdict = {True: "yes", False: "no", None: "needs a run"}[row.fits]
            reason = row.reason if row.fits is False else ""
            alike.setdefault((verdict, row.backend, reason), []).append(row.name or row.key[:12])
        rows = [(fits, by, _some(names), why) for (fits, by, why), names in alike.items()]
        output.print_table(("FITS", "BACKEND", "ENTRIES", "WHAT DIFFERS"), rows)
        if counts[False]:
            output.say(f"{tag} will not serve here: {counts[False]} of {len(findings)} do not fit.")
        else:
            output.say(f"Nothing in {tag} is known to differ from this image and machine.")
        if counts[None]:
            output.say(
                f"Only a run can judge {counts[None]} of {len(findings)}: their keys also hold the "
                "program's code, shapes and settings. Check those with `kernelcache run --strict`."
            )
    if counts[False]:
        raise typer.Exit(1)


def _some(names: list[str]) -> str:
    return min(names) + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def doctor(
    context: typer.Context,
    as_json: options.Json = False,
    self_test: Annotated[
        bool, typer.Option("--self-test", help="Build, reload and check a kernel on each backend.")
    ] = False,
) -> None:
    """Check the backends, devices, layers, remote, keys and integrations. Exit 1 on a fault."""
    from kernelcache.doctor.findings import examine

    report, has_fault = examine(options.open_cache(context), self_test=self_test)
    (output.print_json if as_json else _print_report)(report)
    if has_fault:
        raise typer.Exit(1)


def _print_report(report: dict[str, Any]) -> None:
    output.say(
        "kernelcache {version}, Python {python}, {platform}\n"
        "config   {config}\n"
        "root     {root}".format(**report)
    )
    if report["root_problem"]:
        output.say(f"         {report['root_problem']}")
    output.say(f"devices  {'; '.join(report['devices'])}\n")
    output.print_table(
        ("TARGET", "BACKEND", "WORKS", "DETAIL"),
        (
            (row["target"], row["backend"], "yes" if row["available"] else "no", row["detail"])
            for row in report["backends"]
        ),
    )
    if rows := [(c["check"], "yes" if c["ok"] else "no", c["detail"]) for c in report["checks"]]:
        print()
        output.print_table(("CHECK", "WORKS", "DETAIL"), rows)
    if "self_test" in report:
        _print_self_test(report["self_test"])


def _print_self_test(rows: list[dict[str, Any]]) -> None:
    words = {True: "passed", False: "FAILED", None: "skipped"}
    print()
    output.print_table(
        ("TARGET", "BACKEND", "SELF-TEST", "DETAIL"),
        ((row["target"], row["backend"], words[row["ok"]], row["detail"]) for row in rows),
    )
    for row in rows:
        if row.get("log"):
            output.say("\n{target} {backend}:\n{log}".format(**row))
