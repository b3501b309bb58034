"""Reading a recording, perhaps in another checkout. `recorder` describes the format."""

import codecs
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from kernelcache.adapters.spec_paths import moved
from kernelcache.adapters.toolchain.flags import Flags
from kernelcache.base.host import working_folder
from kernelcache.base.text import from_utf8
from kernelcache.errors import SpecError
from kernelcache.recorder import FORMAT
from kernelcache.spec import KernelSpec, Source
from kernelcache.warming.jobs import Job

log = logging.getLogger("kernelcache")

_START = '{"format"'
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(.+)")


class _Source(BaseModel):
    path: str | None = None
    text: str | None = None
    name: str | None = None
    folder: str | None = None


class _Line(BaseModel):
    folder: str
    cwd: str
    source: Annotated[list[_Source], Field(min_length=1)]
    roots: dict[str, str] = {}
    functions: list[str] = []
    target: str | None = None
    backend: str = "auto"
    flags: list[str] = []
    link_flags: list[str] = []
    defines: dict[str, str] = {}
    include_dirs: list[str] = []
    name: str | None = None
    salt: str = ""


def is_recording(path: Path) -> bool:
    try:
        with open(path, "rb") as file:
            start = file.read(64)
    except OSError as error:
        raise SpecError(f"cannot read {path}: {error.strerror}") from None
    start = start.removeprefix(codecs.BOM_UTF8).lstrip()
    return path.suffix.lower() == ".jsonl" or start.startswith(b"{")


def read_recording(path: Path, *, whole: bool = False) -> list[Job]:
    """A line that a killed writer cut short is skipped, with a warning.

    With `whole`, such a line is an error unless it was recorded again, and so is an empty file.
    """
    try:
        lines = re.split(r"\r\n?|\n", from_utf8(path.read_bytes()))
    except (OSError, ValueError) as error:
        raise SpecError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    jobs, here = [], os.path.realpath(path.absolute().parent)
    for number, raw in enumerate(lines, 1):
        where = f"{path}, line {number}"
        if not (raw := raw.removeprefix("\ufeff").strip()):
            continue
        if line := _parse(raw, where):
            try:
                spec = _spec(line, here)
            except (SpecError, ValueError) as error:
                raise SpecError(f"{where}: {error}") from None
            jobs.append(Job(spec, where, " ".join(map("=".join, spec.defines.items()))))
        elif whole and not any(later.startswith(raw) for later in lines[number:]):
            raise SpecError(f"{where} is cut short, so its kernel cannot be checked; record again")
        else:
            log.warning("%s is cut short, as by a process killed while writing; skipping it", where)
    if whole and not jobs:
        raise SpecError(f"{path} is empty, so there is nothing to check; record again")
    if not jobs:
        log.warning("%s is empty; only kernels that are loaded from a spec are recorded", path)
    return jobs


def _parse(raw: str, where: str) -> _Line | None:
    """None for a line that is cut short."""
    try:
        value = json.loads(raw)
    except (ValueError, RecursionError) as error:
        if isinstance(error, json.JSONDecodeError) and _START.startswith(raw[: len(_START)]):
            # JSON that is cut short fails at its end, in its last string or in its last escape.
            in_escape = error.msg.startswith("Invalid \\u") and error.pos >= len(raw) - 12
            if error.pos == len(raw) or error.msg.startswith("Unterminated") or in_escape:
                return None
        raise SpecError(f"{where} is not JSON; remove it, or record again") from None
    if isinstance(value, dict):
        # Unknown fields are ignored, so `Defines` would otherwise build another kernel.
        value = {name.lower(): field for name, field in value.items()}
        if (version := value.get("format", FORMAT)) != FORMAT:
            raise SpecError(
                f"{where} has format {version!r}, not the number {FORMAT}; "
                "record again, or upgrade kernelcache"
            )
    try:
        return _Line.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"])) or "the line"
        raise SpecError(f"{where}: {field}: {first['msg']}; remove it, or record again") from None


def _spec(line: _Line, here: str) -> KernelSpec:
    named = [item.path or item.folder for item in line.source]
    locate = _locator(line, here, [*filter(None, named), *line.include_dirs, *line.roots.values()])

    def source(item: _Source) -> str | Path | Source:
        if item.path is not None:
            path = Path(locate(item.path))
            if item.text is None or path.exists():
                return path
            return Source(path.name, item.text, folder=str(path.parent))
        if item.text is None:
            raise SpecError("a source has neither a path nor a text")
        if item.name is None:
            return item.text
        return Source(item.name, item.text, folder=item.folder and locate(item.folder))

    sources = list(map(source, line.source))
    spec = KernelSpec(
        sources if len(sources) > 1 else sources[0],
        include_dirs=list(map(locate, line.include_dirs)),
        **line.model_dump(include={"functions", "target", "backend", "defines", "name", "salt"}),
    )
    roots = {name: locate(folder) for name, folder in line.roots.items()}
    return moved(spec, Flags(line.flags, line.link_flags, roots), str)


class _Move(NamedTuple):
    old: str
    new: str

    def of(self, path: str) -> str:
        return os.path.normpath(os.path.join(self.new, os.path.relpath(path, self.old)))

    def evidence(self, paths: Sequence[str]) -> int:
        """How many of the paths it leads to. The folder itself and its parents prove nothing."""
        telling = (path for path in paths if os.path.commonpath([path, self.old]) != path)
        return sum(os.path.exists(self.of(path)) for path in telling)


def _locator(line: _Line, here: str, paths: Sequence[str]) -> Callable[[str], str]:
    """The project went either where the recording went, or where the working folder now is.

    An installed package's file is first sought on `sys.path`. The recorded path is tried last.
    """

    def original(path: str) -> str:
        return os.path.normpath(os.path.join("/", line.folder, path))

    originals = [path for path in map(original, paths) if not _INSTALLED.fullmatch(path)]
    with_recording, with_cwd = (
        _Move(original("."), here),
        _Move(original(line.cwd), working_folder()),
    )
    by_recording, by_cwd = with_recording.evidence(originals), with_cwd.evidence(originals)
    # A recording that stayed put still leads to the old checkout, so a tie goes to the new one.
    stayed = with_recording.old == with_recording.new
    move = (
        with_cwd
        if by_cwd > by_recording or (stayed and by_cwd == by_recording > 0)
        else with_recording
    )

    def locate(path: str) -> str:
        path = original(path)
        installed = _INSTALLED.fullmatch(path)
        packages = (
            [os.path.join(working_folder(), at, installed[1]) for at in sys.path]
            if installed
            else []
        )
        return next(filter(os.path.exists, [*packages, move.of(path), path]), move.of(path))

    return locate
