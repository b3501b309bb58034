"""Reading an installed package's files without importing it, which can take seconds."""

import os
import sys
from importlib.machinery import PathFinder


def find_package(name: str) -> str | None:
    """The folder of a top-level package."""
    spec = getattr(sys.modules.get(name), "__spec__", None) or PathFinder.find_spec(name)
    return os.path.dirname(spec.origin) if spec and spec.origin else None


def read_constants(path: str) -> dict[str, str]:
    """The quoted values of a generated file's lines such as `a = b = "1.0"`. Raises OSError."""
    constants: dict[str, str] = {}
    with open(path, encoding="utf-8", errors="replace") as lines:
        for line in lines:
            *names, value = (part.strip() for part in line.split("="))
            if value.startswith(("'", '"')):
                constants |= {name.partition(":")[0]: value.strip("'\"") for name in names}
    return constants
