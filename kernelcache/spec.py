"""`KernelSpec`: an immutable description of one kernel build.

A spec is built for every `kc.load`, so the constructor stays cheap and touches no file.
"""

import operator
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeAlias

from kernelcache.errors import SpecError


@dataclass(frozen=True)
class Source:
    """Source text with a file name, which picks its language and appears in diagnostics."""

    name: str
    text: str
    folder: str | None = field(default=None, kw_only=True)
    """Where `#include "..."` looks first, for text that stands for a file."""


SourceItem: TypeAlias = "str | os.PathLike[str] | Source"
DefineValue: TypeAlias = str | int | float | bool | None

_NO_DEFINES: Mapping[str, str] = MappingProxyType({})


@dataclass(frozen=True, init=False, eq=False)
class KernelSpec:
    """What to build. Relative paths in `source` and `include_dirs` are fixed on construction.

    `flags` and `link_flags` may each be one string, which is split into words with no shell. Their
    relative paths start from the current folder at each load. In `defines`, `None` and `True` mean
    1, and NumPy's numbers and enums stand for their values. `target` may be a `torch.device`.
    """

    source: str | Path | Source | tuple[str | Path | Source, ...]
    functions: tuple[str, ...]
    target: str | None
    backend: str
    flags: tuple[str, ...]
    link_flags: tuple[str, ...]
    defines: Mapping[str, str]
    include_dirs: tuple[Path, ...]
    name: str | None
    salt: str

    def __init__(
        self,
        source: "SourceItem | Sequence[SourceItem]",
        *,
        functions: Iterable[str] = (),
        target: str | Sequence[str] | None = None,
        backend: str = "auto",
        flags: Iterable[str] = (),
        link_flags: Iterable[str] = (),
        defines: Mapping[str, DefineValue] | None = None,
        include_dirs: "Iterable[str | os.PathLike[str]] | os.PathLike[str]" = (),
        name: str | None = None,
        salt: str = "",
    ) -> None:
        if not (isinstance(backend, str) and isinstance(salt, str)):
            raise SpecError(f"backend and salt must be text, not {backend!r} and {salt!r}")
        if not (name is None or isinstance(name, str)):
            raise SpecError(f"name must be text, not {name!r}")
        values = self.__dict__
        values["source"] = source if type(source) is str else _sources(source)
        values["functions"] = _words("functions", functions) if functions else ()
        values["target"] = target if target is None or type(target) is str else _target(target)
        values["backend"] = backend
        values["flags"] = _flags("flags", flags) if flags else ()
        values["link_flags"] = _flags("link_flags", link_flags) if link_flags else ()
        values["defines"] = pairs = _defines(defines) if defines else ()
        values["include_dirs"] = _folders(include_dirs) if include_dirs else ()
        values["name"] = name
        values["salt"] = salt
        values["_identity"] = tuple(values.values())
        values["defines"] = MappingProxyType(dict(pairs)) if pairs else _NO_DEFINES

    @property
    def sources(self) -> tuple[str | Path | Source, ...]:
        """`source`, always as a tuple."""
        return self.source if isinstance(self.source, tuple) else (self.source,)

    def replace(self, **changes: Any) -> "KernelSpec":
        """A copy with some fields changed."""
        return KernelSpec(**(self.__getstate__() | changes))

    def __hash__(self) -> int:
        return hash(self.__dict__["_identity"])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, KernelSpec):
            return NotImplemented
        return bool(self.__dict__["_identity"] == other.__dict__["_identity"])

    def __getstate__(self) -> dict[str, Any]:
        state = {item.name: getattr(self, item.name) for item in fields(self)}
        return state | {"defines": dict(self.defines)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(KernelSpec(**state).__dict__)


def _sources(source: object) -> str | Path | Source | tuple[str | Path | Source, ...]:
    if not isinstance(source, list | tuple):
        return _source(source)
    if not source:
        raise SpecError("source is an empty list; give at least one text or Path")
    return tuple(map(_source, source))


def _source(item: object) -> str | Path | Source:
    if isinstance(item, Source) and not (
        isinstance(item.name, str)
        and isinstance(item.text, str)
        and isinstance(item.folder, str | os.PathLike | None)
    ):
        raise SpecError(f"a Source's name, text and folder must be text, not {item!r:.100}")
    if isinstance(item, Source) and item.folder:
        return Source(item.name, item.text, folder=os.path.normpath(_absolute(item.folder)))
    if isinstance(item, str | Source):
        return item
    if isinstance(item, os.PathLike):
        return _absolute(item)
    raise SpecError(f"source must be text, a Path or a list of them, not {type(item).__name__}")


def _absolute(path: "str | os.PathLike[str]") -> Path:
    if isinstance(path, Path) and path.is_absolute():
        return path
    try:
        return Path(path).absolute()
    except FileNotFoundError:
        raise SpecError(f"cannot find {path}: the working folder was deleted") from None


def _items(what: str, values: object) -> tuple[object, ...]:
    if isinstance(values, str | os.PathLike):
        return (values,)
    try:
        return tuple(values)  # type: ignore[arg-type]
    except TypeError:
        raise SpecError(f"{what} must be a list, not {type(values).__name__}") from None


def _words(what: str, values: object) -> tuple[str, ...]:
    words = []
    for value in values if type(values) is list else _items(what, values):
        word = value if isinstance(value, str) or not isinstance(value, Path) else str(value)
        if not isinstance(word, str) or "\0" in word:
            raise SpecError(f"{what} must hold text without NUL characters, not {value!r}")
        words.append(word)
    return tuple(words)


def _flags(what: str, values: object) -> tuple[str, ...]:
    if isinstance(values, set | frozenset):
        raise SpecError(f"{what} must be a list, not a set: the order of flags counts")
    if isinstance(values, str):
        try:
            values = shlex.split(values)
        except ValueError as error:
            raise SpecError(f"cannot split {what} {values!r}: {error}; pass a list") from None
    return _words(what, values)


def _folders(values: object) -> tuple[Path, ...]:
    folders = []
    for value in _items("include_dirs", values):
        if not isinstance(value, str | os.PathLike) or "\0" in os.fspath(value):
            raise SpecError(f"include_dirs must hold paths, not {value!r}")
        folders.append(_absolute(value))
    return tuple(folders)


def _target(target: object) -> str:
    """A list names several architectures of one binary; anything else may be a torch.device."""
    return ",".join(map(str, target)) if isinstance(target, list | tuple) else str(target)


def _defines(defines: object) -> tuple[tuple[str, str], ...]:
    if not isinstance(defines, Mapping):
        raise SpecError(f"defines must be a mapping such as {{'N': 64}}, not {defines!r}")
    pairs = []
    for name, value in defines.items():
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
            raise SpecError(f"define name {name!r} is not a C identifier")
        text = _define_text(name, value)
        if "\n" in text or "\r" in text or "\0" in text or text.rstrip().endswith("\\"):
            raise SpecError(f"define {name} must be one line of text, with no backslash at its end")
        pairs.append((name, text))
    return tuple(sorted(pairs))


def _define_text(name: str, value: Any) -> str:
    """Goes by the value, since `str()` of an enum or an array is not C."""
    if isinstance(value, str):
        return str.__str__(value)
    if getattr(value, "shape", None) == ():  # A scalar of NumPy or torch.
        value = value.item()
    if isinstance(value, float):
        return float.__repr__(value)
    try:
        # None is a bare -DNAME, which compilers define as 1.
        return "1" if value is None else str(int(operator.index(value)))
    except TypeError:
        raise SpecError(f"define {name} must be text, a number or None, not {value!r}") from None
    except ValueError:
        raise SpecError(f"define {name} is a number with too many digits") from None
