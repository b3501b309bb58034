"""Whose code a module is: Python's, an installed package's, or the program's own."""

import functools
import hashlib
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from kernelcache.base.installed import package_infos, recorded_files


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
    """A digest of the installer's hashes of the files of one top-level module or package."""
    start = os.fsencode(top) + (b"/" if (site / top).is_dir() else b",")
    rows = sorted(row for info in package_infos([site]) for row in recorded_files(info, start))
    return hashlib.sha256(b"\n".join(rows)).hexdigest() if rows else ""


@functools.cache
def content(file: str) -> str:
    with open(file, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
