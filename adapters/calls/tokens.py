"""A name for each loaded module, since a torch graph can hold text but no object.

A token is made from the module's request, so a graph that was saved or cached finds the same
kernel in another process. Live modules of one request, such as before and after a header was
edited, are numbered.
"""

from typing import Any
from weakref import WeakValueDictionary

from kernelcache.base.forks import KeyedLocks

_assigning = KeyedLocks()
_modules: WeakValueDictionary[str, Any] = WeakValueDictionary()
_kept: dict[str, Any] = {}


def assign(module: object, request: str) -> str:
    token, number = request[:16], 0
    with _assigning.hold(request):
        while _modules.setdefault(token, module) is not module:
            number += 1
            token = f"{request[:16]}.{number}"
    return token


def keep(token: str) -> Any:
    """The module. It now lives as long as the process, since a graph may name it."""
    if token not in _kept:
        if (module := _modules.get(token)) is None:
            raise LookupError(
                f"this graph calls a kernel of the module {token}, which is not loaded; "
                "load the same spec first, and keep the module"
            )
        _kept[token] = module
    return _kept[token]
