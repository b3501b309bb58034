"""From a name in `functions` to the symbol that exports it."""

import re
from hashlib import sha256

from kernelcache.errors import SpecError

_NAME = re.compile(r"(?:::)?[A-Za-z_]\w*(?:::\w+)*(?:<[\w :,<>*+.()-]*>)?", re.ASCII)


def check_function_name(name: str) -> None:
    """The name is written into generated source, so it can be nothing but a name."""
    if not _NAME.fullmatch(name):
        raise SpecError(
            f"{name!r} in functions is not a function's name; "
            "write each one like add, ops::add or add<float>, as a list"
        )


def symbol_of(name: str) -> str:
    if name.isidentifier():
        return name
    return re.sub(r"\W+", "_", name).strip("_") + "_" + sha256(name.encode()).hexdigest()[:8]
