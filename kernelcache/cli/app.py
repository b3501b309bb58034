"""The table of commands. A command imports what is heavy inside its own function."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any

import typer

from kernelcache import __version__
from kernelcache.base.messages import show_log
from kernelcache.cli import (
    bundles,
    configuration,
    diagnostics,
    entries,
    remote_commands,
    run_command,
    statistics,
    upkeep,
    warm_command,
)
from kernelcache.settings import variable

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"kernelcache {__version__}")
        raise typer.Exit


def _option(kind: Any, *names: str, text: str) -> inspect.Parameter:
    annotation = Annotated[kind, typer.Option(*names, help=text)]
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(names[0][2:], keyword, default=kind(), annotation=annotation)


def _listing_of_run() -> Callable[..., None]:
    """For the list of commands and the shell's completion. `main` starts `run` without typer."""

    def run() -> None: ...

    vars(run)["__signature__"] = inspect.Signature(
        [
            _option(str if value else bool, name, text=text)
            for name, (value, text) in run_command.OPTIONS.items()
        ]
    )
    return run


def _with_verbose(command: Callable[..., None]) -> Callable[..., None]:
    """The command, with the option -v."""

    @functools.wraps(command)
    def wrapped(*, verbose: bool, **arguments: Any) -> None:
        if verbose:
            os.environ[variable("verbose")] = "1"
            show_log()
        command(**arguments)

    added = _option(bool, "--verbose", "-v", text="Log each hit, miss and build.")
    vars(wrapped)["__signature__"] = inspect.Signature(
        [*inspect.signature(command).parameters.values(), added]
    )
    return wrapped


@app.callback()
@_with_verbose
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
app.command("run", help=run_command.SUMMARY)(_listing_of_run())
app.command()(diagnostics.doctor)
app.command("dir")(configuration.dir_)
app.command()(configuration.config)
for _command in app.registered_commands:
    _command.callback = _command.callback and _with_verbose(_command.callback)
