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
    parents = Path(file or "").parents
    sites = [folder for folder in parents if folder.name in ("site-packages", "dist-packages")]
    inside = file is None or file.startswith(os.path.dirname(os.__file__) + os.sep)
    if inside and not sites:
        return "python" if package in sys.stdlib_module_names else ""
    # `pip install --target` makes a site of any folder.
    tops = (top for top in (Path(file or ""), *parents) if top.name.partition(".")[0] == package)
    found = (
        _recorded(site, Path(file or "").relative_to(site).parts[0])
        for site in sites[:1] or [top.parent for top in tops]
    )
    return next(filter(None, found), "")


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
