"""`push`, `pull` and `tags`."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from kernelcache.base.quantities import format_size
from kernelcache.cli import options, output
from kernelcache.manager import selection
from kernelcache.store.tags import summaries

if TYPE_CHECKING:
    from kernelcache.remote.sets import Transfer


def push(
    context: typer.Context,
    tag: options.Tag = None,
    name: options.Name = None,
    target: options.Target = None,
    backend: options.Backend = None,
    key: options.Key = None,
    check: Annotated[
        bool, typer.Option("--check", help="Upload nothing; exit 1 if the remote lacks anything.")
    ] = False,
    replace: Annotated[
        bool,
        typer.Option("--replace", help="Make the tag exactly what has run since its last push."),
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Upload the entries that the remote lacks. Exits 1 if it cannot."""
    from kernelcache.bundles import exports

    wanted = selection(name, target, backend, key)
    if replace and (tag is None or wanted or check):
        raise typer.BadParameter("--replace needs --tag, and takes no filter and no --check")
    done = exports.push(options.open_cache(context), wanted, tag, check=check, replace=replace)
    _report(done, ("missing" if check else "pushed", "present", "failed"), as_json)


def pull(context: typer.Context, tag: options.Tag = None, as_json: options.Json = False) -> None:
    """Download a tag's entries, or else all of the remote. Exits 1 if any is lost or refused."""
    cache = options.open_cache(context)
    cache.builds.tiers.remote_for_command()
    done = cache.builds.tiers.pull(tag, keep_tag=True).values()
    _report(list(done), ("pulled", "present", "missing", "failed"), as_json)


def tags(
    context: typer.Context, remote: options.Remote = False, as_json: options.Json = False
) -> None:
    """List the tags, with their entries, size and last change or push."""
    cache = options.open_cache(context)
    if remote:
        from kernelcache.remote import sets

        found = sets.tag_summaries(cache.builds.tiers.remote_for_command())
    else:
        with cache.builds.whole_root():
            found = summaries(list(cache.builds.tiers.local()))
    if as_json:
        output.print_json_list(tag._asdict() for tag in found)
    elif not found:
        output.say(f"No tags; `kernelcache {'push' if remote else 'run'} --tag NAME` makes one")
    else:
        output.print_table(
            ("NAME", "ENTRIES", "MISSING", "SIZE", "LAST PUSH" if remote else "CHANGED"),
            [
                (name, f"{entries:,}", f"{missing:,}", format_size(size), output.ago(changed))
                for name, entries, missing, size, changed in found
            ],
        )


def _report(done: Sequence["Transfer"], actions: Sequence[str], as_json: bool) -> None:
    counts = Counter(row.action for row in done)
    wrong = [row for row in done if row.action in ("missing", "failed")]
    if as_json:
        totals = {action: counts[action] for action in actions}
        output.print_json({**totals, "entries": [row._asdict() for row in done]})
    else:
        if wrong:
            rows = [(row.key[:12], row.name, row.action, row.detail) for row in wrong]
            output.print_table(("KEY", "NAME", "STATUS", "DETAIL"), rows)
        output.say(", ".join(f"{counts[action]:,} {action}" for action in actions))
    if wrong:
        raise typer.Exit(1)
