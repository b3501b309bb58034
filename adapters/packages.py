"""Reading an installed package's files without importing it, which can take seconds."""

import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader
from types import ModuleType


def find_package(name: str) -> str | None:
    """The folder of a top-level package."""
    spec = getattr(sys.modules.get(name), "__spec__", None) or PathFinder.find_spec(name)
    return os.path.dirname(spec.origin) if spec and spec.origin else None


def run_file(path: str) -> ModuleType:
    """One file of a package that imports nothing of it, such as its version. Raises OSError."""
    module = ModuleType("file")
    SourceFileLoader(module.__name__, path).exec_module(module)
    return module
