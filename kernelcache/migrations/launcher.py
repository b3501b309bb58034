"""Telling which of the launcher's entries from 0.2.0 may be wrong. Each is compiled again once."""

import re
from collections.abc import Iterable
from pathlib import Path

from kernelcache.store.records import Record

MARK = {"launcher": "2"}
"""In the ABI of every later entry, so that it never has the key of the one that it replaces."""

_HIDDEN_PATHS = r"-dc\b|--device-c|-rdc|--relocatable|-prefix-map|-fsanitize|-funique-internal"
_HIDDEN_INPUTS = rb"(?i:incbin)|source_location|__builtin_FILE|\b(__)?asm(__)?\b.*\binclude\b"


def is_old(record: Record) -> bool:
    return not MARK.keys() <= record.abi.keys()


def doubt(record: Record, files: Iterable[str], says_old_path: bool) -> str | None:
    """Why an old entry is not to be used. `files` are its source and the user's headers."""
    flags, compiler = record.parts["flags"], record.toolchain.get("compiler", "")
    if "-cubin" in flags and record.name != "kernel.cu":
        why = "shortened its file names"
    elif says_old_path:
        why = "its messages name a folder that has moved"
    elif re.search(_HIDDEN_PATHS, flags) or ("clang" in compiler and record.name[-2:] != ".c"):
        why = "may have missed a path that it holds"
    elif any(re.search(_HIDDEN_INPUTS, Path(path).read_bytes()) for path in files):
        why = "may have missed a file or a path that went into it"
    else:
        return None
    return f"an older release of kernelcache stored it, and {why}"
