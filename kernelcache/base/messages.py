"""Help with what users read: warnings that are given once, and hints for a mistyped name."""

import functools
import logging
from collections.abc import Iterable

log = logging.getLogger("kernelcache")


@functools.cache
def show_log() -> None:
    """Print all of our log on standard error, however the program sets up its own logging."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("kernelcache: %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    log.propagate = False


class Warnings:
    """A failing cache costs time, never the kernel, and says so once."""

    def __init__(self) -> None:
        self._given: dict[str, object] = {}

    def once(self, topic: str, message: str) -> None:
        if self._given.setdefault(topic, mine := object()) is mine:
            log.warning("%s", message)


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest valid one, then all of them."""
    from difflib import get_close_matches

    names = sorted(valid)
    nearest = "".join(f" (did you mean {name!r}?)" for name in get_close_matches(wrong, names, 1))
    return f"{nearest}; valid: {', '.join(names)}" if names else ""
