"""Using a result under another temporary name, by writing that name over the old one.

A program that compiles in `mkdtemp()` with -g, as setuptools does, never repeats a path. The names
have one length, so nothing else in the file moves, and the build ID stays as it was.
`pins.loose_names` says where this is right.
"""

import os
import re
import shlex
from collections.abc import Mapping, Sequence

from kernelcache.launcher.routing import SOURCES

_LOOSE = "temporary"
_NAME = re.compile(r"[\w.+-]{8,}", re.ASCII)


def temporary_names(path: str) -> list[str]:
    """The names in a path that `tempfile` or `mktemp` may have chosen."""
    inside = os.path.join(os.environ.get("TMPDIR") or "/tmp", "")
    first = path[len(inside) :].split("/")[:1] if path.startswith(inside) else []
    names = [*first, *(name for name in path.split("/") if name.startswith("tmp"))]
    return list(filter(_NAME.fullmatch, names))


def pins(loose: Sequence[str]) -> list[str]:
    """What an entry's pins say of the names that may be replaced."""
    return [f"{_LOOSE}={'/'.join(loose)}"] if loose else []


def needed(pinned: str, here: Mapping[str, str]) -> dict[str, str] | None:
    """The new name for each old one, to make an entry's pins true `here`. None if none would do."""
    old = dict(pin.split("=", 1) for pin in shlex.split(pinned))
    loose, renames = old.pop(_LOOSE, "").split("/"), dict[str, str]()
    for place, path in old.items():
        before, now = path.split("/"), here.get(place, path).split("/")
        if len(before) != len(now):
            return None
        for name, new in zip(before, now, strict=True):
            fits = name == new or (name in loose and len(name) == len(new) and _NAME.fullmatch(new))
            if not fits or renames.setdefault(name, new) != new:
                return None
    return {name: new for name, new in renames.items() if name != new}


def apply(renames: Mapping[str, str], output: bytes) -> bytes:
    # The symbol table has a source's name without its folder.
    patterns = ("(?<=/)" * (not old.endswith(SOURCES)) + re.escape(old) for old in renames)
    pattern = rf"(?:{'|'.join(patterns)})(?=[/\0])".encode()
    return re.sub(pattern, lambda match: renames[match[0].decode()].encode(), output)
