"""A folder's files and links as one tar file, so that their number and their names are free."""

import os
import shutil
import tarfile
from collections.abc import Mapping
from pathlib import Path

from kernelcache.base.stamps import hash_file
from kernelcache.errors import StoreError

STAGING = ".kernelcache-restoring"
"""The subfolder in which files wait until all of them are there."""


def digest_of(path: Path) -> str:
    return f"link {_target(path)}" if path.is_symlink() else hash_file(str(path))


def pack(paths: Mapping[str, Path], archive: Path) -> None:
    with tarfile.open(archive, "w") as tar:
        for name, path in paths.items():
            member, status = tarfile.TarInfo(name), path.lstat()
            member.mode, member.mtime = status.st_mode & 0o777, status.st_mtime
            if path.is_symlink():
                member.type, member.linkname = tarfile.SYMTYPE, _target(path)
                tar.addfile(member)
            else:
                member.size = status.st_size
                with open(path, "rb") as file:
                    tar.addfile(member, file)


def unpack(archive: Path, folder: Path) -> None:
    """All of it, or nothing. Raises StoreError."""
    staging = folder.resolve() / STAGING
    try:
        with tarfile.open(archive, "r:") as tar:
            # Links come last, so that no file is written through one.
            for member in sorted(tar, key=tarfile.TarInfo.issym):
                place = _inside(staging, staging / member.name)
                place.parent.mkdir(parents=True, exist_ok=True)
                if member.issym():
                    place.symlink_to(member.linkname)
                elif member.isreg() and (content := tar.extractfile(member)):
                    mode = 0o600 | member.mode & 0o777
                    with open(os.open(place, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
                        shutil.copyfileobj(content, file)
                    os.utime(place, (member.mtime, member.mtime))
            for link in filter(tarfile.TarInfo.issym, tar):
                _inside(staging, staging / link.name)
        _move(staging, staging.parent)
    except (OSError, ValueError, tarfile.TarError) as error:
        raise StoreError(str(error)) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _move(source: Path, target: Path) -> None:
    for child in list(source.iterdir()):
        if (target / child.name).is_dir():  # A folder with no files counts as empty.
            _move(child, target / child.name)
        else:
            child.rename(target / child.name)


def _inside(top: Path, place: Path) -> Path:
    if not Path(os.path.realpath(place)).is_relative_to(top):
        raise ValueError(f"{os.path.relpath(place, top)} leads out of the folder")
    return place


def _target(link: Path) -> str:
    """Relative, so that it still holds when the folder is at another path."""
    return os.path.relpath(os.path.realpath(link), os.path.realpath(link.parent))
