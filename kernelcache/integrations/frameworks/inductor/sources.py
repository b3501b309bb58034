"""Mending the source files in Inductor's folder. Inductor never rewrites one that exists."""

from pathlib import Path
from typing import Any

from torch._inductor.codecache import write_atomic

from kernelcache.integrations.patches import Original


def write(original: Original, /, content: str | bytes, *args: Any, **kwargs: Any) -> Any:
    _, path = result = original(content, *args, **kwargs)
    _mend(path, content)
    return result


def write_graph(original: Original, /, graph: Any) -> Any:
    _mend(path := original(graph), graph.source_code)
    return path


def _mend(path: str, content: str | bytes) -> None:
    wanted = content.encode() if isinstance(content, str) else content
    if Path(path).read_bytes().strip() != wanted.strip():  # As Inductor's hash of it is.
        write_atomic(path, wanted)
