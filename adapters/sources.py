"""From a spec's `source` to the texts that are keyed and compiled."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import TypeAlias

from kernelcache.adapters.targets import kind_of_file
from kernelcache.adapters.toolchain.texts import clean_text, read_text
from kernelcache.base.hashes import to_bytes
from kernelcache.base.stamps import Watch
from kernelcache.errors import SpecError
from kernelcache.migrations.older_kernels import SOURCE_KEYS
from kernelcache.spec import KernelSpec, Source

Hook: TypeAlias = Callable[[str, str], "str | tuple[str | bytes, str] | None"]


@dataclass(eq=False, repr=False)
class Unit:
    """One source, read and ready to key."""

    name: str
    text: str
    folder: str | None = None
    on_disk: bool = False
    """Whether `text` is what the file `name` in `folder` holds."""
    format: str | None = None
    """What a hook said it returned; None for plain source."""
    payload: bytes | None = None
    """A binary from a hook, which stands in for compiling `text`."""

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.name)[1]

    @property
    def is_c(self) -> bool:
        return self.format == "c" or (self.suffix in (".c", ".m") and self.format is None)

    @property
    def key(self) -> str:
        digest = self.digest
        return f"{self.name}:{SOURCE_KEYS.get(digest, digest)}{self.format or ''}"

    @property
    def digest(self) -> str:
        content = to_bytes(self.text) if self.payload is None else self.payload
        return sha256(content).hexdigest()


def read_units(spec: KernelSpec, suffix: str, watch: Watch) -> list[Unit]:
    """`suffix` goes into the name of a source that is given as text."""
    units = []
    for index, item in enumerate(spec.sources):
        if isinstance(item, Path):
            watch.add(str(item))
            unit = Unit(item.name, read_text(item), str(item.parent), on_disk=True)
        elif isinstance(item, Source):
            if not item.name or "/" in item.name or not item.name.isprintable():
                raise SpecError(f"a Source's name must be a plain file name, not {item.name!r}")
            unit = Unit(item.name, clean_text(item.text), item.folder)
        else:
            if _names_a_file(item):
                raise SpecError(f"a str is source text; for the file, pass Path({item!r})")
            unit = Unit(f"kernel{index or ''}{suffix}", clean_text(item))
        units.append(unit)
    return units


def _names_a_file(text: str) -> bool:
    if "\n" in text.strip() or not kind_of_file(text):
        return False
    # `v.c` can be an adapter's expression.
    return (len(text.split()) == 1 and not text.endswith(".c")) or os.path.isfile(text)


def apply_hook(hook: Hook, unit: Unit, target: str) -> Unit:
    """Whatever the hook raises reaches the caller. The backend checks a stated format."""
    result: object = hook(unit.text, target)
    if result is None or result == unit.text:
        return unit
    match result:
        case str(text):
            return replace(unit, text=clean_text(text), on_disk=False)
        case (str(text), str(format)):
            return replace(unit, text=clean_text(text), on_disk=False, format=format.lower())
        case (bytes() | bytearray() as payload, str(format)):
            return replace(unit, payload=bytes(payload), on_disk=False, format=format.lower())
        case bytes() | bytearray():
            raise SpecError(
                f"the hook returned bytes of no stated format for {unit.name}; "
                "return text for source, or (payload, format) for a binary"
            )
    raise SpecError(
        f"the hook returned {type(result).__name__} for {unit.name}; "
        "it must return None, text or (payload, format)"
    )


def check_format(unit: Unit, source_formats: set[str], binary_formats: set[str]) -> None:
    """Refuse a hook's result whose format the backend lacks, or that is the wrong type for it."""
    if unit.format is None:
        return
    if unit.format not in source_formats | binary_formats:
        valid = ", ".join(sorted(source_formats | binary_formats)) or "plain text only"
        raise SpecError(
            f"the hook returned the format {unit.format!r} for {unit.name}; "
            f"this backend takes: {valid}"
        )
    if (unit.payload is None) != (unit.format in source_formats):
        got, wanted = ("text", "bytes") if unit.payload is None else ("bytes", "text")
        raise SpecError(
            f"the hook returned {got} as {unit.format!r} for {unit.name}, "
            f"but that format is {wanted}"
        )
