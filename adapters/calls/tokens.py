"""A name for each loaded module, since a torch graph can hold text but no object.

A token is `NAME.KEY`. The name says what the user asked for: the request, and the content of their
own headers and libraries. The key is the entry's, and tells apart the modules that one name has for
two compilers or GPUs. So a graph that was saved finds the same kernel in another process, whatever
built it there and in whichever order it was loaded.
"""

from typing import Any
from weakref import WeakValueDictionary

from kernelcache.base.forks import KeyedLocks
from kernelcache.base.hashes import digest
from kernelcache.base.stamps import ABSENT
from kernelcache.cache.action import Inputs

_assigning = KeyedLocks()
_modules: WeakValueDictionary[str, Any] = WeakValueDictionary()
_kept: dict[str, Any] = {}


def name_for(request: str, inputs: Inputs) -> str:
    read = {f"{root}/{path}": content for root, path, content in inputs.user if content != ABSENT}
    return (digest({"": request, **read}) if read else request)[:16]


def assign(module: object, name: str, key: str) -> str:
    """Two caches may each have a module of one entry. Those are numbered."""
    token, number = f"{name}.{key[:8]}", 0
    with _assigning.hold(name):
        while _modules.setdefault(token, module) is not module:
            number += 1
            token = f"{name}.{key[:8]}.{number}"
    return token


def keep(token: str) -> Any:
    """The module. It now lives as long as the process, since a graph may name it."""
    if token not in _kept:
        _kept[token] = _only_match(token) if (module := _modules.get(token)) is None else module
    return _kept[token]


def _only_match(token: str) -> Any:
    start = token.partition(".")[0] + "."
    found = {
        t.split(".")[1]: module for t, module in _modules.copy().items() if t.startswith(start)
    }
    if len(found) == 1:
        return found.popitem()[1]
    why = (
        "which is loaded for several compilers or GPUs; load only the one that the graph is for"
        if found
        else "which is not loaded; load the same spec first, with the same headers, and keep the "
        "module. If those have changed, export the program again"
    )
    raise LookupError(f"this graph calls a kernel of the module {token}, {why}")
