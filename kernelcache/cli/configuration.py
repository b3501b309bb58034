"""`dir` and `config`."""

import os
import re

import typer

from kernelcache.base.quantities import format_duration, format_size
from kernelcache.cli import options, output
from kernelcache.settings import NAMES, read_settings

_HIDDEN = "(hidden)"


def dir_(context: typer.Context, as_json: options.Json = False) -> None:
    """Print the cache's folder."""
    root = str(read_settings({"root": context.obj}, os.environ).root)
    if as_json:
        output.print_json({"root": root})
    else:
        typer.echo(os.fsencode(root))  # Scripts use it, so it is not made printable.


def config(context: typer.Context, as_json: options.Json = False) -> None:
    """Show each setting, its value and where it came from. Secrets are hidden."""
    settings = read_settings({"root": context.obj}, os.environ)
    origins = {**settings.origins, **({} if context.obj is None else {"root": "--dir"})}
    rows = {
        name: (_without_secrets(name, getattr(settings, name)), origins.get(name, "default"))
        for name in NAMES
    }
    if as_json:
        output.print_json({n: {"value": v, "origin": origin} for n, (v, origin) in rows.items()})
        return
    output.print_table(
        ("SETTING", "VALUE", "FROM"),
        ((name, _in_words(name, value), origin) for name, (value, origin) in rows.items()),
    )


def _without_secrets(name: str, value: object) -> object:
    if isinstance(value, tuple):
        return [_without_secrets(name, item) for item in value]
    if name == "remote" and isinstance(value, str):
        return re.sub(r"(?s)(?<=://)[^/]*(?=@)|(?<=[?#]).+", _HIDDEN, value)
    if name in ("signing_key", "trusted_keys") and value is not None:
        # A mistyped secret key is taken for the name of a file.
        public = name == "trusted_keys" and re.fullmatch(r"ed25519-[\w-]+", str(value))
        return value if public or os.path.exists(str(value)) else _HIDDEN
    return value


def _in_words(name: str, value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, int | float):
        return format_size(value) if name == "max_size" else format_duration(value)
    return (", ".join(map(str, value)) if isinstance(value, list) else str(value or "")) or "none"
