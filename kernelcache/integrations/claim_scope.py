"""Holding a claim from one of a framework's hooks until its compile ends, however that ends.

A framework asks its cache and later fills it, in separate calls, and reports no failure. So the
function that does both is wrapped, and the wrapper owns the claim.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from kernelcache.integrations.groups import FileGroup
from kernelcache.integrations.named_files import Files

current: ContextVar[ExitStack | None] = ContextVar("kernelcache_compile", default=None)
"""What is released when the innermost wrapped compile ends."""


@contextmanager
def compiling() -> Iterator[None]:
    with ExitStack() as stack:
        token = current.set(stack)
        try:
            yield
        finally:
            current.reset(token)


def claim(group: FileGroup) -> Files | None:
    """Outside a wrapped compile, nothing would release a lock, so none is kept."""
    stack = current.get()
    return group.get() if stack is None else stack.enter_context(group.claim())
