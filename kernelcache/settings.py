"""Settings: arguments beat variables, which beat config.toml.

One small parser per setting serves all three, since a hit must not pay for importing pydantic.
"""

import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernelcache.base.messages import suggest
from kernelcache.base.quantities import parse_duration, parse_size
from kernelcache.base.text import decode
from kernelcache.errors import SpecError

_SCHEMES = "s3|gs|az|https?|file"


@dataclass(frozen=True)
class Settings:
    root: Path
    max_size: int = 10 * 1024**3
    on_miss: str = "build"
    layers: tuple[Path, ...] = ()
    trusted_dirs: tuple[Path, ...] = ()
    # The largest CUTLASS builds take tens of minutes; this only has to end a hung compiler.
    compile_timeout: float = 4 * 3600
    remote: str | None = field(default=None, repr=False)  # It may hold a password.
    remote_upload: bool = False
    # Above a cold request across an ocean, and about what one small CUDA kernel takes to build.
    remote_timeout: float = 3
    record: Path | None = None
    trusted_keys: tuple[str | Path, ...] = ()
    signing_key: str | Path | None = field(default=None, repr=False)
    trust_pickles: bool = False
    precompile_headers: bool = True
    tag: str | None = None


def _path(value: object, base: Path) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in str(value):
        raise ValueError(f"{value!r} is not a path")
    os.fsencode(value)  # Raises ValueError for text that no file name can hold.
    try:
        return (base / os.path.expanduser(value)).absolute()
    except FileNotFoundError:
        raise ValueError(f"{value} is relative, and the working folder was deleted") from None


def _root(value: object, base: Path) -> Path:
    scheme, is_url, _ = str(value).partition(":/")
    if is_url and re.fullmatch(_SCHEMES, scheme, re.IGNORECASE):
        raise ValueError("a cache's root is a folder; give a URL as remote (KERNELCACHE_REMOTE)")
    return _path(value, base)


def parse_tag(value: object) -> str:
    if not (isinstance(value, str) and re.fullmatch(r"\w[\w.:/@+=-]{0,79}", value, re.ASCII)):
        raise ValueError(
            f"{value!r} is not a tag; use up to 80 letters, digits and . _ - : / @ + ="
        )
    return value


def _paths(value: object, base: Path) -> tuple[Path, ...]:
    if isinstance(value, str):
        # The colon of a URL separates nothing, so that `_root` can refuse the URL.
        value = filter(None, re.findall(rf"(?i)(?:(?:{_SCHEMES})://)?[^{os.pathsep}]*", value))
    return tuple(_root(item, base) for item in (value if isinstance(value, Iterable) else [value]))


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


def _flag(value: object, base: Path) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError(f"{value!r} is neither true nor false")
    return word in ("1", "true", "yes", "on")


def _optional(parse: Callable[[object, Path], Any]) -> Callable[[object, Path], Any]:
    """Lets an argument turn off what a variable or config.toml turned on."""
    return lambda value, base: None if value is False or value == "" else parse(value, base)


def _remote(value: object, base: Path) -> str:
    """Its errors never quote the value, which may hold a password."""
    from urllib.parse import quote, urlsplit

    text = str(value).strip()
    if isinstance(value, os.PathLike) or (text.startswith(("/", ".", "~")) and "://" not in text):
        return _path(value, base).as_uri()
    try:
        url = urlsplit(text)
        _ = url.port
    except ValueError:
        raise ValueError("it is not a URL; percent-encode any / ? # or @ in a password") from None
    if url.scheme == "file" and text[4:8] == ":///":
        return "file://" + quote(text[7:], safe="/%")
    if url.scheme not in ("s3", "gs", "az", "http", "https") or not url.hostname:
        raise ValueError(
            "write it like s3://BUCKET/PREFIX, gs://BUCKET, az://CONTAINER, https://HOST/PATH "
            "or file:///FOLDER"
        )
    if "@" in url.path + url.fragment:
        raise ValueError("percent-encode any / ? # or @ in a password, and @ in a path")
    if not url.scheme.startswith("http") and (url.query or "@" in url.netloc):
        raise ValueError(f"{url.scheme}:// takes credentials and options from variables only")
    return url.geturl()


def _key(value: object, base: Path) -> str | Path:
    """A key itself, or the file that holds it. `remote.signing` reads and checks either."""
    if isinstance(value, str) and re.match(r"\s*ed25519(\.secret-|-[\w-]{20,}\s*$)", value):
        return value.strip()
    if isinstance(value, bytes):
        raise ValueError("it must be text or a path, not bytes")
    return _path(value, base)


def _keys(value: object, base: Path) -> tuple[str | Path, ...]:
    if isinstance(value, str):
        # Text with no key in it is a mistake, and must not pass for "trust everything".
        items = [item.strip() for item in re.split(rf"[,\n{os.pathsep}]", value)]
        value = list(filter(None, items)) or ([value] if value else [])
    return tuple(_key(item, base) for item in (value if isinstance(value, Iterable) else [value]))


# Each parser gets the value and the folder that a relative path starts from.
_PARSERS: dict[str, Callable[[object, Path], Any]] = {
    "root": _root,
    "max_size": _positive(parse_size),
    "on_miss": _on_miss,
    "layers": _paths,
    "trusted_dirs": _paths,
    "compile_timeout": _positive(parse_duration),
    "remote": _optional(_remote),
    "remote_upload": _flag,
    "remote_timeout": _positive(parse_duration),
    "record": _optional(_path),
    "trusted_keys": _keys,
    "signing_key": _optional(_key),
    "trust_pickles": _flag,
    "precompile_headers": _flag,
    "tag": _optional(lambda value, base: parse_tag(value)),
}
# `kernelcache run` sets these for its command.
_OTHER_VARIABLES = (
    *("KERNELCACHE_SKIP", "KERNELCACHE_INTEGRATIONS", "KERNELCACHE_JOURNAL", "KERNELCACHE_NVCC"),
)


def variable(name: str) -> str:
    return "KERNELCACHE_DIR" if name == "root" else f"KERNELCACHE_{name.upper()}"


def config_path() -> Path:
    return Path(user_folder("config"), "config.toml")


def user_folder(kind: str) -> str:
    """Our folder in the user's `config` or `cache` folder."""
    # Importing platformdirs would be a fifth of our start, so the usual case does without it.
    in_home = os.path.join(os.environ.get("HOME", ""), f".{kind}")
    usual = os.environ.get(f"XDG_{kind.upper()}_HOME") or in_home
    if sys.platform == "linux" and usual.startswith("/") and usual == usual.strip():
        return os.path.join(usual, "kernelcache")
    import platformdirs

    try:
        folder: str = getattr(platformdirs, f"user_{kind}_dir")("kernelcache")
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
    known = {*map(variable, _PARSERS), *_OTHER_VARIABLES}
    for name in environ:
        if name.startswith("KERNELCACHE_") and name not in known:
            meant = variable(name.removeprefix("KERNELCACHE_").lower())  # ROOT means DIR.
            hint = suggest(meant, known).partition(";")[0]
            logging.getLogger("kernelcache").warning("%s is not a setting%s", name, hint)
    found |= {n: (v, "the arguments", Path()) for n, v in arguments.items() if v is not None}

    values = {}
    for name, (raw, origin, base) in found.items():
        if name not in _PARSERS:
            raise SpecError(f"unknown setting {name!r} in {origin}{suggest(name, _PARSERS)}")
        try:
            values[name] = _PARSERS[name](raw, base)
        except (ValueError, OverflowError) as error:
            raise SpecError(f"bad {name} in {origin}: {error}") from None
    if "root" not in values:
        values["root"] = Path(user_folder("cache"))
    return Settings(**values)


def _read(config: Path) -> dict[str, object]:
    if not os.access(config, os.R_OK):
        return {}
    return {name.lower().replace("-", "_"): value for name, value in read_toml(config).items()}


def read_toml(path: Path) -> dict[str, Any]:
    import tomllib

    try:
        return tomllib.loads(decode(path.read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        raise SpecError(f"cannot read {path}: {error}") from None
