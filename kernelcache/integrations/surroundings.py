"""What a framework's opaque key holds of the image and the machine. `explain --tag` checks it."""

import os
import sys
from collections.abc import Iterable, Mapping
from importlib import import_module
from importlib.util import find_spec

from kernelcache.adapters.machine import FACTS
from kernelcache.integrations.compilers import identify_compiler
from kernelcache.manager import KernelCache

_ABSENT = "none"


def values_here(names: Iterable[str], cache: KernelCache | None) -> dict[str, str]:
    """A name is `python`, `compiler`, `$VARIABLE`, a fact of the machine, or else a package."""
    return {name: _value(name, cache) for name in names}


def differences(stored: Mapping[str, str], here: Mapping[str, str]) -> list[str]:
    return [
        f"{name.lstrip('$')}: {value} became {here[name]}"
        for name, value in stored.items()
        # A machine with no compiler takes what any compiler built.
        if value != here[name] and (name, here[name]) != ("compiler", _ABSENT)
    ]


def _value(name: str, cache: KernelCache | None) -> str:
    if name == "python":
        return "{}.{}".format(*sys.version_info)
    if name == "compiler":
        return (identify_compiler(cache=cache) or {}).get("compiler", _ABSENT)
    if name.startswith("$"):
        return os.environ.get(name[1:]) or "unset"
    if name in FACTS:
        return FACTS[name]()
    if not (name.isidentifier() and (name in sys.modules or find_spec(name))):
        return _ABSENT
    try:
        return str(getattr(import_module(name), "__version__", "unknown"))
    except (ImportError, OSError, RuntimeError) as error:
        return f"one that cannot be imported ({error})"
