"""`triton_key`, Triton's hash of its own files. Each process would read all of libtriton for it."""

import functools
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from kernelcache.integrations import Cache, folder_hash
from kernelcache.integrations.patches import replace_function

# All that the function mentions in the releases whose key is known to hold only their own files.
_NAMES = {
    *("os", "path", "dirname", "abspath", "join", "split", "append", "__file__", "__version__"),
    *("pkgutil", "walk_packages", "module_finder", "find_spec", "name", "origin", "open", "read"),
    *("hashlib", "sha256", "update", "hexdigest", "sysconfig", "get_config_var"),
}


def attach(triton: Any, cache: Cache) -> None:
    original = getattr(import_module("triton.runtime.cache"), "triton_key", None)
    code = getattr(getattr(original, "__wrapped__", original), "__code__", None)
    if original and code and set(code.co_names) <= _NAMES:

        @functools.cache
        def triton_key() -> str:
            key = folder_hash(triton.__path__[0], original, cache)
            # It begins with the release that a process has imported, which an upgrade leaves old.
            return key if key.startswith(triton.__version__) else str(original())

        replace_function("triton", original, triton_key)


def prepare(cache: Cache) -> None:
    """Imports Triton only if the hash is not known."""
    if (spec := find_spec("triton")) and (folders := spec.submodule_search_locations):
        folder_hash(folders[0], lambda: import_module("triton.runtime.cache").triton_key(), cache)
