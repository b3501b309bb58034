"""From a name in `functions` to the symbol that exports it, and advice where that fails."""

import re
from collections.abc import Iterable
from hashlib import sha256
from itertools import filterfalse

from kernelcache.errors import SpecError, Unloadable

_NAME = re.compile(r"(?:::)?[A-Za-z_]\w*(?:::\w+)*(?:<[\w :,<>*+.()-]*>)?", re.ASCII)

BINDING_FILE = "<kernelcache binding>"
"""What diagnostics call the text that is generated from `functions`."""


def check_function_names(names: Iterable[str]) -> None:
    """Each is written into generated source, so it may be nothing but a name."""
    for name in filterfalse(_NAME.fullmatch, names):
        raise SpecError(
            f"{name!r} in functions is not a function's name; "
            "write each one like add, ops::add or add<float>, as a list"
        )


def binding_advice(log: str) -> str:
    """The end of a compile error's message, if the first error is in the generated text."""
    first = re.search(r"(?m)^.*\berror\b ?[:#].*", log)
    generated = (BINDING_FILE, "__nv_name_map")  # The second is NVRTC's own.
    if first is None or not first[0].startswith(generated) or "cannot bind" in first[0]:
        return ""
    return (
        "; check that each name in functions is one function of the source, with its namespace "
        "and template arguments, and is not overloaded"
    )


def unloadable(path: object, error: object) -> Unloadable:
    advice = "; if it links a library of yours, add -Wl,-rpath,FOLDER to link_flags"
    lacks_library = re.search("cannot open shared object|Library not loaded", str(error))
    return Unloadable(f"cannot load {path}: {error}{advice if lacks_library else ''}")


def symbol_of(name: str) -> str:
    if name.isidentifier():
        return name
    return re.sub(r"\W+", "_", name).strip("_") + "_" + sha256(name.encode()).hexdigest()[:8]
