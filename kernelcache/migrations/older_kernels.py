"""What lets the kernels that releases 0.1.0 and 0.2.0 stored hit and run today.

Release 0.1.0 built by recipe 1 and binding version 1, and its entries name no binding. They are
right unless a precompiled header went into them: those could lose macros and pragmas.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

from kernelcache.base.text import split_words
from kernelcache.store.disk import Store
from kernelcache.store.records import Record

COMPATIBLE: dict[str, Callable[[str], bool]] = {"binding": {""}.__contains__}
"""For `Needs.compatible`: today's Python can call binding version 1."""

SOURCE_KEYS = {
    "ca5ac69cb1ea12be6ef53011b4dca77c91b60caca11e6afce05a4789ca7a4712": (
        "d5553901dd1ecd13b43478ff514ba6b606fbba35269c59ce2748d5c29a5908bd"
    )
}
"""A source's digest, and the one that it is stored under. Both releases keyed the launcher so."""

_NOT_IN_RECIPE_1 = ("recipe", "environment folders")
_STRUCT = 7


def is_of_recipe_1(record: Record) -> bool:
    native = (
        record.backend in ("tvm_ffi", "ctypes", "torch_extension") and "adapter" not in record.parts
    )
    return native and record.kind == "kernel" and record.toolchain.get("recipe") == "1"


def has_same_tools(record: Record, toolchain: Mapping[str, str]) -> bool:
    """Whether 0.1.0 built a kernel with the very compilers of `toolchain`."""
    names = {*record.toolchain, *toolchain}.difference(_NOT_IN_RECIPE_1)
    same = all(record.toolchain.get(name) == toolchain.get(name) for name in names)
    return same and "recipe" in toolchain and is_of_recipe_1(record)


def fault(record: Record, store: Store) -> str | None:
    """Why a kernel must be built again where there is a compiler, if so. Raises Damaged."""
    if not is_of_recipe_1(record):
        return None
    commands = json.loads(store.read_blob(record.details)).get("commands", ())
    plain = [c for c in commands if "-c" in c and not any("kc.opening.h" in word for word in c)]
    if len(plain) == len(split_words(record.parts["source"])):  # A stored object left no command.
        return None
    return "kernelcache 0.1.0 built it, whose precompiled headers could change what a kernel means"


def or_first_binding(obstacle: Callable[[Record], str | None]) -> Callable[[Record], str | None]:
    """An obstacle for a cache that may build, since it gets a kernel that can do more."""
    why = "kernelcache 0.1.0 built it, by a recipe whose kernels take no kc.ptr and are not traced"
    return lambda record: why if is_of_recipe_1(record) else obstacle(record)


def type_code(code: int) -> int:
    """Binding version 1 described a struct as no kind of type, with its size in bits."""
    return code if code & 15 else _STRUCT | code >> 19 << 16


def seeing_tracers(
    native: Callable[..., Any], python: Callable[..., Any], is_tracing: Callable[[], bool]
) -> Callable[..., Any]:
    """Release 0.2.0's native calls run at once under a tracer that uses real tensors."""

    def call(*args: Any, **options: Any) -> Any:
        return (python if is_tracing() else native)(*args, **options)

    return call
