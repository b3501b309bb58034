"""Options that several commands share."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from kernelcache.adapters import targets
from kernelcache.errors import SpecError
from kernelcache.manager import KernelCache
from kernelcache.settings import parse_tag


def checked(parse: Callable[[str], object]) -> Callable[[Any], Any]:
    """A callback that makes a value which `parse` refuses a wrong call (exit 2)."""

    def callback(given: str | list[str] | None) -> str | list[str] | None:
        try:
            for value in [given] if isinstance(given, str) else given or ():
                parse(value)
        except (ValueError, SpecError) as error:
            raise typer.BadParameter(str(error)) from None
        return given

    return callback


Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only say what would be done.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
Name = Annotated[str | None, typer.Option(help="Only this name; * and ? match.")]
Target = Annotated[
    str | None,
    typer.Option(help="Only this target: cuda, or cuda:sm_90.", callback=checked(targets.parse)),
]
Backend = Annotated[str | None, typer.Option(help="Only this backend.")]
Key = Annotated[str | None, typer.Option(help="Only keys that start like this.")]
Tag = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Only the entries of this tag.", callback=checked(parse_tag)),
]
Remote = Annotated[bool, typer.Option("--remote", help="Work on the remote, not on this machine.")]


def open_cache(context: typer.Context, **settings: Any) -> KernelCache:
    return KernelCache(context.obj, **settings)
