"""The table of commands. A command imports what is heavy inside its own function."""

from typing import Annotated

import typer

from kernelcache import __version__
from kernelcache.cli import (
    bundles,
    diagnostics,
    entries,
    remote_commands,
    run_command,
    statistics,
    upkeep,
    warm_command,
)

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"kernelcache {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    root: Annotated[
        str | None, typer.Option("--dir", metavar="ROOT", help="The cache [KERNELCACHE_DIR].")
    ] = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Inspect, clean, warm and ship a cache of compiled kernels."""
    context.obj = root


app.command()(entries.ls)
app.command()(entries.inspect)
app.command()(statistics.stats)
app.command()(diagnostics.explain)
app.command()(upkeep.verify)
app.command()(upkeep.prune)
app.command()(upkeep.clear)
app.command()(warm_command.warm)
app.command()(bundles.export)
app.command("import")(bundles.import_)
app.command()(remote_commands.push)
app.command()(remote_commands.pull)
app.command()(remote_commands.tags)
app.command()(bundles.keygen)
app.command(context_settings=run_command.SETTINGS)(run_command.run)
app.command()(diagnostics.doctor)
