"""`verify`, `prune` and `clear`."""

import os
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Annotated

import typer

from kernelcache.base.quantities import parse_age, parse_size
from kernelcache.cache.pruning import Pruning
from kernelcache.cli import options, output
from kernelcache.errors import KernelCacheError
from kernelcache.settings import parse_tag
from kernelcache.store.eviction import Removed
from kernelcache.store.upkeep import parse_moment


def verify(
    context: typer.Context,
    repair: Annotated[bool, typer.Option("--repair", help="Remove what is damaged.")] = False,
    as_json: options.Json = False,
) -> None:
    """Hash every stored file. Exits 1 if damage remains."""
    with output.progress("verifying") as progress:
        problems = options.open_cache(context).verify(repair=repair, progress=progress)
    if as_json:
        output.print_json({"problems": list(map(asdict, problems)), "repaired": repair})
    elif problems:
        rows = [((p.key or "")[:12], p.name or "", p.reason) for p in problems]
        output.print_table(("KEY", "NAME", "DAMAGE"), rows)
        outcome = (
            "removed; the next load rebuilds" if repair else "--repair removes what is damaged"
        )
        output.say(
            f"{len(problems):,} {'problem' if len(problems) == 1 else 'problems'}: {outcome}"
        )
    else:
        output.say("No damage found")
    if problems and not repair:
        raise typer.Exit(1)


def prune(
    context: typer.Context,
    max_size: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="Keep the most recently used, up to this (5G). Default: the setting.",
            callback=options.checked(parse_size),
        ),
    ] = None,
    older_than: Annotated[
        str | None,
        typer.Option(
            metavar="AGE",
            help="Remove what was built longer ago (30d).",
            callback=options.checked(parse_age),
        ),
    ] = None,
    unused_since: Annotated[
        str | None,
        typer.Option(
            metavar="WHEN",
            help="Remove what has not been used since (7d, 2026-01-31).",
            callback=options.checked(parse_moment),
        ),
    ] = None,
    tag: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Remove this tag's entries, unless another tag has them; with an age, old ones.",
            callback=options.checked(parse_tag),
        ),
    ] = None,
    remote: options.Remote = False,
    yes: options.Yes = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Remove old or little-used entries. At a terminal, it asks before it removes them all."""
    cache = options.open_cache(context)
    if remote and unused_since is not None:
        raise typer.BadParameter("a remote does not know what is used; give --older-than")
    pruning = Pruning(cache.builds, max_size, older_than, unused_since, tag, remote)
    if not (yes or dry_run) and os.isatty(0):
        with output.progress("reading") as progress:
            everything = pruning.if_everything(progress)
        if everything:
            _confirm(f"This removes all {_amount(everything)}. Go on?")
    with output.progress("pruning") as progress:
        removed = pruning.run(dry_run, progress)
    _report(removed, dry_run, as_json)


def _confirm(question: str) -> None:
    with suppress(typer.Abort):
        if typer.confirm(output.printable(question), err=True):
            return
    raise KernelCacheError("nothing was removed; --yes removes without asking")


def clear(
    context: typer.Context,
    name: options.Name = None,
    target: options.Target = None,
    backend: options.Backend = None,
    key: options.Key = None,
    yes: options.Yes = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Remove all entries, or those that match, and the working folders. It asks first."""
    cache = options.open_cache(context)
    remove = partial(cache.clear, name=name, target=target, backend=backend, key=key)
    if not (yes or dry_run) and (doomed := remove(dry_run=True)).entries:
        _confirm(f"Remove {_amount(doomed)} from {cache.settings.root}?")
    with output.progress("clearing") as progress:
        removed = remove(dry_run=dry_run, progress=progress)
    _report(removed, dry_run, as_json)


def _amount(removed: Removed) -> str:
    return output.amount(removed.entries, removed.size)


def _report(removed: Removed, dry_run: bool, as_json: bool) -> None:
    if as_json:
        output.print_json({**asdict(removed), "dry_run": dry_run})
    else:
        output.say(f"{'Would remove' if dry_run else 'Removed'} {_amount(removed)}")
