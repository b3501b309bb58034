"""Whether this thread is building an entry. A compiler that it starts then is not outside."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_this_thread = threading.local()
"""Has an attribute for each request that this thread is building."""


@contextmanager
def until_end(request: str) -> Iterator[None]:
    """It lasts until `end` or an error, since a framework may ask and store in separate calls."""
    vars(_this_thread)[request] = True
    try:
        yield
    except BaseException:
        end(request)
        raise


def end(request: str) -> None:
    vars(_this_thread).pop(request, None)


def is_building() -> bool:
    return bool(vars(_this_thread))
