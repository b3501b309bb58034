"""Repeating a hit without importing the cache, whose imports are two thirds of a hit's time.

A shortcut is a note in the root's `local/` folder, written after a hit or a build (see
`shortcut_writer`). It names the entry, and all that the cache's answer depended on:

    variables   name -> a hash of the value
    stamps      path -> stamp, or None where there was no file
    contents    path -> SHA-256, for files that were too new for a stamp, or in the working folder

If anything differs, the cache is asked, so a shortcut can only give the cache's own answer.
"""

import os
import stat
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from hashlib import sha256
from typing import Any

from kernelcache.base.hashes import digest, to_bytes
from kernelcache.base.stamps import Stamps, Watch
from kernelcache.launcher.replay import replay
from kernelcache.launcher.request import Request
from kernelcache.store import files
from kernelcache.store.files import Damaged

TOPIC = "shortcut"
_MAX_BYTES = 64 * 1024**2
# Past this size the cache is asked instead, since only it sums the counters' lines into one.
_MAX_COUNTER_BYTES = 64 * 1024


def usual_root(environ: Mapping[str, str]) -> str:
    """The root, unless config.toml moves it. Only a root that is there has shortcuts."""
    caches = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    default = os.path.join(environ.get("XDG_CACHE_HOME") or caches, "kernelcache")
    return os.path.abspath(os.path.expanduser(environ.get("KERNELCACHE_DIR") or default))


def name_of(request: Request, environ: Mapping[str, str]) -> str:
    command = request.command
    settings = {name: value for name, value in environ.items() if name.startswith("KERNELCACHE_")}
    places = {r: f if f == "." else f"{f}\0{os.path.realpath(f)}" for r, f in request.roots.items()}
    tools = {"compiler": command.compiler, "host compiler": command.host_compiler}
    return "1 " + digest(request.parts | places | tools | settings)  # The format's number.


def hashed_variables(names: Iterable[str], environ: Mapping[str, str]) -> dict[str, str]:
    return {name: digest({name: environ[name]}) if name in environ else "" for name in names}


def follow(request: Request, environ: Mapping[str, str]) -> bool:
    """Whether there was a shortcut that holds. If so, the command's work is done."""
    root, name = usual_root(environ), sha256(to_bytes(name_of(request, environ))).hexdigest()
    base = f"{root}/v1"
    try:
        note = files.unseal(files.read(f"{base}/local/{TOPIC}-{name[:32]}.json", _MAX_BYTES))
        folders = (root, base, *(f"{base}/{child}" for child in ("local", "records", "blobs")))
        if not (all(map(_is_ours, folders)) and _holds(note, request, environ)):
            return False
        if os.path.getsize(counters := f"{base}/local/counters") > _MAX_COUNTER_BYTES:
            return False
        output, saved = (_read_blob(base + path, size) for path, size in note["blobs"])
        os.utime(base + note["record"])  # It fails if the entry has been removed.
        replay(request.command, [output], saved, note["system_roots"])
    except (OSError, Damaged):
        return False
    with suppress(OSError):
        files.append(counters, f"disk_hits=1 saved_ms={note['saved_ms']}\n".encode())
    return True


def _holds(note: Mapping[str, Any], request: Request, environ: Mapping[str, str]) -> bool:
    watch, stamps = Watch(), Stamps()
    watch.stamps = {path: known and tuple(known) for path, known in note["stamps"].items()}
    return (
        hashed_variables(note["variables"], environ) == note["variables"]
        and request.is_in_place(note["pinned"])
        and watch.holds()
        and all(stamps.digest(path) == known for path, known in note["contents"].items())
    )


def _is_ours(folder: str) -> bool:
    status = os.stat(folder)
    return status.st_uid == os.geteuid() and not status.st_mode & stat.S_IWOTH


def _read_blob(path: str, size: int) -> bytes:
    data = files.read(path, size)
    if not os.path.basename(path).startswith(sha256(data).hexdigest()):
        raise Damaged("it does not match its checksum")
    return data
