"""The entries of older releases whose keys have proved too weak. Each is rebuilt once.

They still list, verify and travel. Most such entries need no rule here, since today's request has
a part that theirs lacks. A rule is for one that would otherwise be found.
"""

from collections.abc import Callable

from kernelcache.store.records import Record

# By framework: what a weak record left out, and the test for one.
_RULES: dict[str, list[tuple[str, Callable[[Record], bool]]]] = {
    "jax": [
        ("the number of cores", lambda record: record.target == "cpu" and "cores" not in record.abi)
    ],
    "tilelang": [("its headers", lambda record: "folders" not in record.parts)],
    "triton": [
        (
            "the GPU's model",
            lambda record: record.name.endswith(".autotune") and "gpu" not in record.abi,
        )
    ],
}


def weakness(record: Record) -> str | None:
    """Why the entry must not be used, if so."""
    for left_out, is_weak in _RULES.get(record.backend, ()):
        if is_weak(record):
            return f"an older release of kernelcache stored it, and left {left_out} out of its key"
    return None
