"""Settings: arguments beat variables, which beat config.toml.

One small parser per setting serves all three, since a hit must not pay for importing pydantic.
"""

import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from string import Template
from typing import Any

from kernelcache.base.messages import suggest
from kernelcache.base.quantities import parse_duration, parse_size
from kernelcache.base.text import from_utf8
from kernelcache.errors import SpecError

log = logging.getLogger("kernelcache")

_SCHEMES = "s3|gs|az|https?|file"
_KEYS = ("trusted_keys", "signing_key")
_CONFIG, _DEFAULT_ROOT = "KERNELCACHE_CONFIG", "KERNELCACHE_DEFAULT_DIR"


@dataclass(frozen=True)
class Settings:
    """docs/reference/settings.md describes each."""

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
    trust_http: bool = False
    ship_sources: bool = False
    precompile_headers: bool = True
    tag: str | None = None
    verbose: bool = False

    # The rest are no settings, but facts about how these were given.
    root_is_default: bool = False
    empty_keys: frozenset[str] = frozenset()
    """The key settings that were given as empty text, as a missing CI secret is."""
    unread_config: str | None = None
    """Why config.toml, which may exist, could not be read."""
    config: Path = field(default=Path(os.devnull), compare=False)
    origins: Mapping[str, str] = field(default_factory=dict, compare=False)
    """For each setting that was given: its variable, config.toml's path or "the arguments"."""

    def doubt(self, name: str) -> str | None:
        """Why `trusted_keys` or `signing_key` may be meant to have a value, though it has none."""
        if name in self.empty_keys:
            return f"{name} is empty in {self.origins[name]}; give it a key, or the word off"
        if not self.unread_config or name in self.origins:
            return None
        if name == "signing_key" and not os.path.lexists(self.config):
            return None
        return (
            f"{self.unread_config}, and it may set {name}; make it readable, "
            f"or set {variable(name)} to a key or to the word off"
        )

    def variables(self) -> dict[str, str]:
        """What to add to a child process's variables, so that it has these same settings.

        A secret in config.toml stays there, and the child is pointed to that file. A secret key
        that only an argument holds is withheld, so the child uploads nothing.
        """
        texts = {name: _as_text(name, getattr(self, name)) for name in _PARSERS}
        texts |= {name: "" if name in self.empty_keys else texts[name] or "off" for name in _KEYS}
        secrets = ["remote"] if re.search("[@?]", self.remote or "") else []
        if isinstance(self.signing_key, str):
            secrets.append("signing_key")
            if self.signing_key not in os.environ.get(variable("signing_key"), ""):
                texts["signing_key"] = ""
        left = [name for name in secrets if self.origins.get(name) == str(self.config)]
        left += [name for name in _KEYS if self.unread_config and name not in self.origins]
        return {
            **{variable(name): text for name, text in texts.items() if name not in left},
            _CONFIG: str(self.config) if left or self.unread_config else os.devnull,
            _DEFAULT_ROOT: str(self.root) if self.root_is_default else "",
        }


def _as_text(name: str, value: object) -> str:
    if isinstance(value, tuple):
        items = list(map(str, value))
        has_separator = any(re.search(rf"[,\n{os.pathsep}]|\s$", item) for item in items)
        return json.dumps(items) if has_separator else os.pathsep.join(items)
    if name == "max_size":
        return f"{value}B"
    if name.endswith("_timeout"):
        from decimal import Decimal

        return f"{Decimal(str(value)).normalize():f}s"
    return "" if value is None else str(value)


def _path(value: object, base: Path) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in str(value):
        raise ValueError(f"{value!r} is not a path")
    try:
        os.fsencode(value)
    except UnicodeEncodeError as error:
        raise ValueError(f"{value!a} is no path in the locale's {error.encoding}") from None
    text = os.fspath(value)
    # No shell has seen config.toml, nor a variable whose value still starts with $.
    if isinstance(value, str) and (base.is_absolute() or text.startswith("$")):
        try:
            text = Template(text).substitute({n: v for n, v in os.environ.items() if v})
        except (KeyError, ValueError):
            raise ValueError(f"{text} names a variable that is not set; write $$ for $") from None
    try:
        return (base / os.path.expanduser(text)).absolute()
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


def _listed(value: object) -> object:
    """A variable holds a JSON list where an item has a separator in it."""
    return json.loads(value) if isinstance(value, str) and value.startswith('["') else value


def _paths(value: object, base: Path) -> tuple[Path, ...]:
    if isinstance(value := _listed(value), str):
        # The colon of a URL separates nothing, so that `_root` can refuse the URL.
        value = filter(None, re.findall(rf"(?i)(?:(?:{_SCHEMES})://)?[^{os.pathsep}]*", value))
    return tuple(_root(item, base) for item in (value if isinstance(value, Iterable) else [value]))


def _on_miss(value: object, base: Path) -> str:
    choice = str(value).strip().lower()
    if choice not in ("build", "warn", "eager", "error"):
        raise ValueError(f"{value!r} is not one of build, warn, eager, error")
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
    """Lets an argument or a variable turn off what a later place turned on."""
    return lambda value, base: None if value is False or value == "" else parse(value, base)


def _remote(value: object, base: Path) -> str:
    """Its errors never quote the value, which may hold a password."""
    from urllib.parse import quote, urlsplit

    text = str(value).strip()
    if isinstance(value, os.PathLike) or (text.startswith(tuple("/.~$")) and "://" not in text):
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
            "or file:///FOLDER, or start a folder's path with / or ./"
        )
    if "@" in url.path + url.fragment:
        raise ValueError("percent-encode any / ? # or @ in a password, and @ in a path")
    if not url.scheme.startswith("http") and (url.query or "@" in url.netloc):
        raise ValueError(f"{url.scheme}:// takes credentials and options from variables only")
    return url.geturl()


def _key(value: object, base: Path) -> str | Path:
    """A key itself, or the file that holds it. `remote.signing` reads and checks either."""
    if isinstance(value, str):
        # Whatever holds a secret key is no path, since messages quote paths.
        text = value.removeprefix("\ufeff").strip()
        if "ed25519.secret-" in text.lower() or re.fullmatch(r"ed25519-[\w-]{20,}", text):
            return text
    if isinstance(value, bytes):
        raise ValueError("it must be text or a path, not bytes")
    return _path(value, base)


def _keys(value: object, base: Path) -> tuple[str | Path, ...]:
    if isinstance(value := _listed(value), str):
        # Text with no key in it is a mistake, and must not pass for "trust everything".
        items = [item.strip() for item in re.split(rf"[,\n{os.pathsep}]", value)]
        value = list(filter(None, items)) or [value]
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
    "signing_key": _key,
    "trust_pickles": _flag,
    "trust_http": _flag,
    "ship_sources": _flag,
    "precompile_headers": _flag,
    "tag": _optional(lambda value, base: parse_tag(value)),
    "verbose": _flag,
}
NAMES = tuple(_PARSERS)
# For these, an empty variable is a value. For the others it is as good as unset.
_MAY_BE_EMPTY = ("layers", "trusted_dirs", "remote", "record", "tag", *_KEYS)
# `kernelcache run` sets these for its command.
_OTHER_VARIABLES = (
    *("KERNELCACHE_SKIP", "KERNELCACHE_INTEGRATIONS", "KERNELCACHE_JOURNAL", "KERNELCACHE_NVCC"),
    *("KERNELCACHE_RESTORING", _CONFIG, _DEFAULT_ROOT),
    *("KERNELCACHE_COMPILERS", "KERNELCACHE_STAND_INS"),
)


def variable(name: str) -> str:
    return "KERNELCACHE_DIR" if name == "root" else f"KERNELCACHE_{name.upper()}"


def _config_path(environ: Mapping[str, str]) -> Path:
    if named := environ.get(_CONFIG):
        return Path(os.path.abspath(os.path.expanduser(named)))
    return Path(user_folder("config"), "config.toml")


def user_folder(kind: str) -> str:
    """Our folder in the user's `config` or `cache` folder."""
    import platformdirs  # Some 5 ms, which a process whose variables name both can skip.

    try:
        folder: str = getattr(platformdirs, f"user_{kind}_dir")("kernelcache")
    except RuntimeError:
        folder = ""
    # With no HOME and a user id that has no name, there is no such folder. The stand-in cannot be
    # created, so builds go to a private temporary folder with a warning that names the setting.
    return folder if os.path.isabs(folder) else os.path.join(os.devnull, "no-home-folder")


def read_settings(arguments: Mapping[str, object], environ: Mapping[str, str]) -> Settings:
    config = _config_path(environ)
    unread, in_config = None, {}
    try:
        in_config = _read(config, named=bool(environ.get(_CONFIG)))
    except OSError as error:  # A program can build and run without it; see `Settings.doubt`.
        unread = f"{config} cannot be read ({error.strerror})"
        if environ.get(_CONFIG) or os.path.lexists(config):
            log.warning("%s, so its settings are not applied", unread)
    found = {name: (value, str(config), config.parent) for name, value in in_config.items()}
    for name in _PARSERS:
        given = environ.get(variable(name))
        given = given and given.removesuffix("\r")  # A shell keeps it from a file with CRLF.
        if given or (given == "" and name in _MAY_BE_EMPTY):
            found[name] = (given, variable(name), Path())
    known = {*map(variable, _PARSERS), *_OTHER_VARIABLES}
    for name in environ:
        if name.startswith("KERNELCACHE_") and name not in known:
            meant = variable(name.removeprefix("KERNELCACHE_").lower())  # ROOT means DIR.
            log.warning("%s is not a setting%s", name, suggest(meant, known).partition(";")[0])
    found |= {n: (v, "the arguments", Path()) for n, v in arguments.items() if v is not None}

    values, empty_keys = {}, set()
    for name, (raw, origin, base) in found.items():
        if name not in _PARSERS:
            raise SpecError(f"unknown setting {name!r} in {origin}{suggest(name, _PARSERS)}")
        if name in _KEYS and (raw is False or str(raw).strip().lower() in ("", "off")):
            empty_keys |= set() if str(raw).strip() else {name}
            continue
        try:
            values[name] = _PARSERS[name](raw, base)
        except (ValueError, OverflowError) as error:
            raise SpecError(f"bad {name} in {origin}: {error}") from None
    is_default = "root" not in values or str(values["root"]) == environ.get(_DEFAULT_ROOT)
    if "root" not in values:
        values["root"] = Path(user_folder("cache"))
    return Settings(
        **values,
        root_is_default=is_default,
        empty_keys=frozenset(empty_keys),
        unread_config=unread,
        config=config,
        origins={name: origin for name, (_, origin, _) in found.items()},
    )


def _read(config: Path, *, named: bool) -> dict[str, object]:
    """Raises OSError for a file that may be there but cannot be opened."""
    try:
        os.close(os.open(config, os.O_RDONLY | os.O_NONBLOCK))
    except (FileNotFoundError, NotADirectoryError):
        if named or os.path.lexists(config):
            raise
        return {}
    if str(config) == os.devnull:  # Every child comes here, and need not import a parser.
        return {}
    values: dict[str, object] = {}
    for written, value in read_toml(config).items():
        if (name := written.lower().replace("-", "_")) in values:
            raise SpecError(f"{config} sets {name} twice")
        values[name] = value
    if "max_size" in values:  # People write this file, so a number in it is judged as text is.
        values["max_size"] = str(values["max_size"])
    return values


def read_toml(path: Path) -> dict[str, Any]:
    import tomllib

    try:
        return tomllib.loads(text := from_utf8(path.read_bytes()))
    except tomllib.TOMLDecodeError as error:
        raise SpecError(f"cannot read {path}: {error}{_look_alike(text, str(error))}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise SpecError(f"cannot read {path}: {error}") from None


def _look_alike(text: str, error: str) -> str:
    """Names a curly quote or the like where the error is. The line itself may hold a secret."""
    import unicodedata

    if not (place := re.search(r"line (\d+), column (\d+)", error)):
        return ""
    found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
    return "" if found.isascii() else f"; that is a {unicodedata.name(found, ascii(found))}"
