"""Manifests: TOML files that list kernels. docs/reference/warming.md describes them."""

import itertools
import math
import os
import re
import shlex
import tomllib
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from kernelcache.adapters import targets
from kernelcache.adapters.spec_paths import moved, split_flags
from kernelcache.base.messages import suggest
from kernelcache.base.text import from_utf8
from kernelcache.errors import SpecError
from kernelcache.spec import KernelSpec, Source
from kernelcache.warming.jobs import Job

FORMAT = 1
# Days of compiling on one machine. A matrix that is larger has an axis too many.
MAX_BUILDS = 100_000

# A `source` that holds one of these is source text, not a path.
_CODE = re.compile(r"[\n;{]|^#")


def _listed(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _as_source(value: object) -> object:
    if isinstance(value, str):
        return {"text" if _CODE.search(value) else "path": value}
    if not isinstance(value, dict) or ("text" in value) == ("path" in value):
        raise ValueError('it must be a path, or { text = "..." }')
    return value


def _define(value: object) -> object:
    if not isinstance(value, str | int | float):
        raise ValueError("it must be text, a number or a boolean")
    return value


_Value = Annotated[Any, BeforeValidator(_define)]
_Words = Annotated[list[str], BeforeValidator(_listed)]
_Flags = Annotated[
    list[str], BeforeValidator(lambda v: shlex.split(v) if isinstance(v, str) else v)
]


class _Source(BaseModel):
    model_config = ConfigDict(extra="forbid")

    path: str | None = None
    text: str | None = None
    name: str | None = None


class _Kernel(BaseModel):
    model_config = ConfigDict(extra="forbid")

    source: Annotated[
        list[Annotated[_Source, BeforeValidator(_as_source)]],
        Field(min_length=1),
        BeforeValidator(_listed),
    ]
    functions: _Words = []
    target: _Words = []
    backend: str = "auto"
    flags: _Flags = []
    link_flags: _Flags = []
    defines: dict[str, _Value] = {}
    include_dirs: _Words = []
    name: str | None = None
    salt: str = ""
    matrix: dict[str, Annotated[list[_Value], Field(min_length=1), BeforeValidator(_listed)]] = {}


def read_manifest(path: Path) -> list[Job]:
    """Raises SpecError with every mistake in the file."""
    try:
        document = _with_plain_names(tomllib.loads(from_utf8(path.read_bytes())))
    except OSError as error:
        raise SpecError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise SpecError(f"{path} is not valid TOML: {error}") from None
    if (version := document.pop("format", FORMAT)) != FORMAT:
        raise SpecError(
            f"{path} has format {version!r}, not the number {FORMAT}; "
            "correct it, or upgrade kernelcache"
        )
    if unknown := sorted(document.keys() - {"kernel"}):
        raise SpecError(
            f"{path}: unknown name {unknown[0]!r}{suggest(unknown[0], ['kernel', 'format'])}; "
            "each kernel's fields go under a line [[kernel]]"
        )
    if document.get("kernel", []) == []:
        raise SpecError(f"{path} lists no kernel; begin each one with a line [[kernel]]")

    tables = document["kernel"] if isinstance(document["kernel"], list) else [document["kernel"]]
    jobs: list[Job] = []
    mistakes: list[str] = []
    for number, table in enumerate(tables, 1):
        table = _with_plain_names(table) if isinstance(table, dict) else table
        where = f"{path}, kernel {number}{_hint(table)}"
        try:
            jobs += _expand(_Kernel.model_validate(table), path.absolute().parent, where, len(jobs))
        except ValidationError as error:
            mistakes += [f"{where}: {_in_words(detail)}" for detail in error.errors()]
        except SpecError as error:
            mistakes.append(f"{where}: {error}")
    if mistakes:
        raise SpecError("\n".join(mistakes))
    return jobs


def _with_plain_names(table: dict[str, Any]) -> dict[str, Any]:
    plain = {name.lower().replace("-", "_"): value for name, value in table.items()}
    return plain if len(plain) == len(table) else table


def _hint(table: object) -> str:
    names = (table.get("name"), table.get("source")) if isinstance(table, dict) else ()
    return next((f" ({n})" for n in names if isinstance(n, str) and not _CODE.search(n)), "")


def _in_words(detail: Any) -> str:
    place = [part for part in detail["loc"] if isinstance(part, str)]
    field = ".".join(place)
    if detail["type"] == "extra_forbidden":
        model = _Source if len(place) > 1 else _Kernel
        return f"unknown field {field!r}{suggest(place[-1], model.model_fields)}"
    if detail["type"] == "missing":
        return f"the field {field!r} is missing"
    if not place:
        return "it must be a table; begin it with a line [[kernel]]"
    expected = {
        "dict_type": "it must be a table, such as { N = 64 }",
        "string_type": "it must be text in quotes",
        "list_type": "it must be a list",
        "too_short": "it must hold at least one value",
    }.get(detail["type"], detail["msg"].removeprefix("Value error, "))
    return f"{field}: {expected}; got {detail['input']!r:.60}"


def _expand(kernel: _Kernel, base: Path, where: str, so_far: int) -> Iterator[Job]:
    if both := kernel.matrix.keys() & kernel.defines.keys():
        raise SpecError(f"matrix: {min(both)} is in defines too; keep one of them")
    count = math.prod(map(len, kernel.matrix.values())) * (len(kernel.target) or 1)
    if so_far + count > MAX_BUILDS:
        raise SpecError(f"matrix: its {count:,} builds pass the limit of {MAX_BUILDS:,} in a file")
    for target in kernel.target:
        try:
            targets.parse(target)
        except SpecError as error:
            raise SpecError(f"target: {error}") from None

    sources = [_source(item, base) for item in kernel.source]
    spec = KernelSpec(
        sources if len(sources) > 1 else sources[0],
        include_dirs=[base / os.path.expanduser(folder) for folder in kernel.include_dirs],
        **kernel.model_dump(exclude={"source", "include_dirs", "target", "matrix"}),
    )
    problem = next(filter(None, map(_absence, sources)), None)
    for target in kernel.target or [""]:
        aimed = spec.replace(target=target or None)
        # Paths in flags and in response files (@FILE) start at the manifest, so they are fixed now.
        flags = split_flags(aimed, str(base))
        if flags.roots or any("@" in word for word in spec.flags + spec.link_flags):
            aimed = moved(aimed, flags, str)
        for values in itertools.product(*kernel.matrix.values()):
            chosen = dict(zip(kernel.matrix, values, strict=True))
            each = aimed.replace(defines=kernel.defines | chosen)
            variant = " ".join(f"{name}={each.defines[name]}" for name in chosen)
            yield Job(each, where, variant, problem)


def _source(item: _Source, base: Path) -> str | Path | Source:
    if item.text is None:
        return base / os.path.expanduser(item.path or "")
    return Source(item.name, item.text) if item.name else item.text


def _absence(source: str | Path | Source) -> str | None:
    if not isinstance(source, Path) or os.path.exists(source):
        return None
    neighbours = os.listdir(source.parent) if os.access(source.parent, os.R_OK | os.X_OK) else []
    nearest = "".join(
        f" (did you mean {n!r}?)" for n in get_close_matches(source.name, neighbours, 1)
    )
    return f"source: there is no file {source}{nearest}; paths are relative to the manifest"
