"""Telling which of the launcher's entries from 0.2.0 may be wrong. Each is compiled again once."""

import re
from collections.abc import Iterable
from pathlib import Path

from kernelcache.store.records import Record

MARK = {"launcher": "2"}
"""In the ABI of every later entry, so that it never has the key of the one that it replaces."""

_OLDER = "an older release of kernelcache stored it, and"
_HIDDEN_PATHS = r"-dc\b|--device-c|-rdc|--relocatable|-prefix-map|-fsanitize|-funique-internal"
_HIDDEN_INPUTS = rb"(?i:incbin)|source_location|__builtin_FILE|\b(__)?asm(__)?\b.*\binclude\b"


def is_old(record: Record) -> bool:
    return record.kind == "kernel" and not MARK.keys() <= record.abi.keys()


def weakness(record: Record) -> str | None:
    """Why an entry is not to be used, as far as its record shows."""
    if not is_old(record):
        return None
    flags, compiler = record.parts.get("flags", ""), record.toolchain.get("compiler", "")
    if "-cubin" in flags and record.name != "kernel.cu":
        return f"{_OLDER} shortened its file names"
    if re.search(_HIDDEN_PATHS, flags) or ("clang" in compiler and record.name[-2:] != ".c"):
        return f"{_OLDER} may have missed a path that it holds"
    return None


def doubt(files: Iterable[str], says_old_path: bool) -> str | None:
    """Why an old entry is not to be used here. `files` are its source and the user's headers."""
    if says_old_path:
        return f"{_OLDER} its messages name a folder that has moved"
    if any(re.search(_HIDDEN_INPUTS, Path(path).read_bytes()) for path in files):
        return f"{_OLDER} may have missed a file or a path that went into it"
    return None
