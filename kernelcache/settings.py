"""Settings: arguments beat variables, which beat config.toml.

One small parser per setting serves all three, since a hit must not pay for importing pydantic.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs

from kernelcache.errors import SpecError
from kernelcache.units import parse_duration, parse_size


@dataclass(frozen=True)
class Settings:
    root: Path
    max_size: int = 10 * 1024**3
    on_miss: str = "build"
    layers: tuple[Path, ...] = ()
    trusted_dirs: tuple[Path, ...] = ()
    # The largest CUTLASS builds take tens of minutes; this only has to end a hung compiler.
    compile_timeout: float = 4 * 3600


def _path(value: object, base: Path) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in str(value):
        raise ValueError(f"{value!r} is not a path")
    return (base / os.path.expanduser(value)).absolute()


def _paths(value: object, base: Path) -> tuple[Path, ...]:
    if isinstance(value, str):
        value = filter(None, value.split(os.pathsep))
    return tuple(_path(item, base) for item in (value if isinstance(value, Iterable) else [value]))


def _on_miss(value: object, base: Path) -> str:
    choice = str(value).strip().lower()
    if choice not in ("build", "warn", "error"):
        raise ValueError(f"{value!r} is not one of build, warn, error")
    return choice


def _positive(parse: Callable[[object], float]) -> Callable[[object, Path], float]:
    def parser(value: object, base: Path) -> float:
        if (number := parse(value)) <= 0:
            raise ValueError("it must be above zero")
        return number

    return parser


# Each parser gets the value and the folder that a relative path starts from.
_PARSERS: dict[str, Callable[[object, Path], Any]] = {
    "root": _path,
    "max_size": _positive(parse_size),
    "on_miss": _on_miss,
    "layers": _paths,
    "trusted_dirs": _paths,
    "compile_timeout": _positive(parse_duration),
}


def variable(name: str) -> str:
    return "KERNELCACHE_DIR" if name == "root" else f"KERNELCACHE_{name.upper()}"


def config_path() -> Path:
    return Path(_user_folder(platformdirs.user_config_dir), "config.toml")


def _user_folder(find: Callable[[str], str]) -> str:
    try:
        folder = find("kernelcache")
    except RuntimeError:
        folder = ""
    # With no HOME and a user id that has no name, there is no such folder. The stand-in cannot be
    # created, so builds go to a private temporary folder with a warning that names the setting.
    return folder if os.path.isabs(folder) else os.path.join(os.devnull, "no-home-folder")


def read_settings(arguments: Mapping[str, object], environ: Mapping[str, str]) -> Settings:
    config = config_path()
    found = {name: (value, str(config), config.parent) for name, value in _read(config).items()}
    for name in _PARSERS:
        if value := environ.get(variable(name)):
            found[name] = (value, variable(name), Path())
    found |= {n: (v, "the arguments", Path()) for n, v in arguments.items() if v is not None}

    values = {}
    for name, (raw, origin, base) in found.items():
        if name not in _PARSERS:
            raise SpecError(f"unknown setting {name!r} in {origin}{suggest(name, _PARSERS)}")
        try:
            values[name] = _PARSERS[name](raw, base)
        except ValueError as error:
            raise SpecError(f"bad {name} in {origin}: {error}") from None
    if "root" not in values:
        values["root"] = Path(_user_folder(platformdirs.user_cache_dir))
    return Settings(**values)


def _read(config: Path) -> dict[str, object]:
    if not os.access(config, os.R_OK):
        return {}
    return {name.lower().replace("-", "_"): value for name, value in read_toml(config).items()}


def read_toml(path: Path) -> dict[str, Any]:
    import tomllib

    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SpecError(f"cannot read {path}: {error}") from None


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest valid one, then all of them."""
    from difflib import get_close_matches

    names = sorted(valid)
    nearest = "".join(f" (did you mean {name!r}?)" for name in get_close_matches(wrong, names, 1))
    return f"{nearest}; valid: {', '.join(names)}"
