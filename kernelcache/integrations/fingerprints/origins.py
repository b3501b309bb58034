"""Whose code a module is: Python's, an installed package's, or the program's own."""

import functools
import hashlib
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path


@functools.cache
def release(module: str, file: str | None) -> str:
    """What stands for all of the module's package, or nothing if it is the program's own."""
    package = module.partition(".")[0]
    for folder in Path(file or "").parents:
        if folder.name in ("site-packages", "dist-packages"):
            return _recorded(folder, Path(file or "").relative_to(folder).parts[0])
    inside = file is None or file.startswith(os.path.dirname(os.__file__) + os.sep)
    return "python" if inside and package in sys.stdlib_module_names else ""


def release_unimported(module: str) -> str:
    package = module.partition(".")[0]
    spec = PathFinder.find_spec(package)
    return release(package, spec.origin if spec else None)


@functools.cache
def _recorded(site: Path, top: str) -> str:
    """The installer's hashes of the files. A version would not do, since rebuilds keep theirs."""
    start = os.fsencode(top) + (b"/" if (site / top).is_dir() else b",")
    lines = [
        line
        for record in site.glob("*.dist-info/RECORD")
        if start in (text := record.read_bytes())
        for line in text.splitlines()
        if line.startswith(start) and b".pyc," not in line
    ]
    return hashlib.sha256(b"\n".join(sorted(lines))).hexdigest() if lines else ""


@functools.cache
def content(file: str) -> str:
    with open(file, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
