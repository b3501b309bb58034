"""What the drop-ins share: reading their arguments, building, and giving way to the original."""

import functools
import logging
import os
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from kernelcache.adapters.cuda.architectures import from_flag
from kernelcache.adapters.interface import Plan
from kernelcache.adapters.toolchain.arguments import Role, parse
from kernelcache.adapters.toolchain.host_compiler import find_host_compiler
from kernelcache.compat import views
from kernelcache.default import default_cache
from kernelcache.errors import CompileError, SpecError, ToolchainError
from kernelcache.manager import KernelCache
from kernelcache.spec import KernelSpec, Source
from kernelcache.store.files import chunks_of, write_atomically

log = logging.getLogger("kernelcache")

P = ParamSpec("P")
T = TypeVar("T")

ORIGINAL = "_kernelcache_original"
"""The attribute in which a replacement keeps the function that it replaced."""

_PLAIN_FLAG = re.compile(r"[\w@%+=:,./-]+", re.ASCII)


class NotCached(Exception):
    """Why a call goes to the original."""


class BuildError(CompileError, RuntimeError):
    """The originals raise RuntimeError, and their callers catch it."""


def current_cache() -> KernelCache:
    return views.current().cache


def note_uncached(cache: KernelCache | None, what: str, why: str) -> None:
    """Say that a compile is left to its framework: as a warning, if `on_miss` expects none."""
    builds = (cache or default_cache()).builds
    message = f"kernelcache does not cache {what}: {why}"
    if builds.settings.on_miss == "build":
        log.info("%s", message)
    else:
        builds.warnings.once(why, message)


def drop_in(
    module: str, variables: Callable[[], dict[str, str]] = dict, cache: KernelCache | None = None
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Make a function give way to the one of the same name in `module`.

    `variables` gives those that the original takes from elsewhere than the environment.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            builds = (cache or default_cache()).builds  # A bad setting is no reason to give way.
            try:
                with views.calling(cache or default_cache(), variables()):
                    return function(*args, **kwargs)
            except CompileError as error:
                raise BuildError(error.args[0], error.command, error.log) from None
            except (NotCached, SpecError, ToolchainError) as error:
                message = f"kernelcache leaves this call to {module}.{function.__name__}: {error}"
                if isinstance(error, ToolchainError):
                    views.forget()
                if isinstance(error, NotCached) and builds.settings.on_miss == "build":
                    log.info("%s", message)
                else:
                    # By reason, since an original `load` goes on to call the replaced `build`.
                    builds.warnings.once(f"{module}: {error}", message)
            theirs = getattr(import_module(module), function.__name__)
            result: T = getattr(theirs, ORIGINAL, theirs)(*args, **kwargs)
            return result

        call.using = lambda other: drop_in(module, variables, other)(function)  # type: ignore[attr-defined]
        return call

    return decorate


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return [value] if isinstance(value, str | os.PathLike) else list(value)


def shell_words(flags: Iterable[str] | None) -> list[str]:
    """The originals write flags into a shell command, so one item may be several words."""
    words: list[str] = []
    for flag in as_list(flags):
        if _PLAIN_FLAG.fullmatch(flag):
            words.append(flag)
            continue
        if "$" in flag or "`" in flag:
            raise NotCached(f"only a shell can expand the flag {flag!r}")
        try:
            words += shlex.split(flag)
        except ValueError:
            raise NotCached(f"the flag {flag!r} has an open quote") from None
    return words


def inline_source(name: str, headers: Sequence[str], body: Iterable[str], folder: Any) -> Source:
    """Source text after its implicit headers."""
    lines = [f"#include <{header}>" for header in headers]
    if lines:
        # It renumbers nothing. It ends the includes that are precompiled, so that one
        # precompiled header serves all sources, whatever else each includes.
        lines.append(f"#line {len(lines) + 2}")
    return Source(name, "\n".join([*lines, *body, ""]), folder=folder and os.fspath(folder))


def take_architectures(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split nvcc's flags into the architectures that they name, and the rest."""
    archs: list[str] = []
    rest: list[str] = []
    for role, value, written in parse(words):
        if role is not Role.ARCHITECTURE:
            rest += written
        elif named := from_flag(value):
            archs += named
        else:
            raise NotCached(f"{' '.join(written)} is not an architecture that it can key")
    return archs, rest


def require_same_compiler(command: str, use: str) -> None:
    """The original has `command` do what we have CXX do, so the two must be one release."""
    context = current_cache().planner.context
    try:
        ours = find_host_compiler(context).identity.get("compiler")
    except ToolchainError:  # Nothing can be built here, and any entry fits.
        return
    if (
        " " in command.strip()
        or find_host_compiler(context, command).identity.get("compiler") != ours
    ):
        raise NotCached(f"{use} is {command}, which is another compiler than CXX ({ours})")


def library_path(spec: KernelSpec, known: Path | None = None) -> Path:
    """The library as `load` would find or build it, without loading it.

    `known` is where a loaded module came from, which holds unless it has been evicted since.
    """
    if known is not None and known.exists():
        return known
    cache = current_cache()
    plan, builds = cache.plan(spec), cache.builds
    assert isinstance(plan, Plan)
    on_miss = "build" if known else builds.settings.on_miss
    return builds.get_or_build(plan, plan.build, builds.usable, on_miss).library.path


def copy_out(spec: KernelSpec, library: Path, destination: Path) -> str:
    """Leave the library, and any inline sources beside it, where the original would."""
    for source in spec.sources:
        if isinstance(source, Source) and source.name in ("main.cpp", "cuda.cu"):
            _write(destination.parent / source.name, source.text.encode("utf-8", "surrogateescape"))
    stamps = current_cache().builds.stamps
    # A stored file is named by its hash.
    if stamps.digest(str(destination)) != library.name.partition(".")[0]:
        write_atomically(destination, chunks_of(library_path(spec, library)))
    stamps.save()
    return str(destination)


def _write(path: Path, content: bytes) -> None:
    if not (path.is_file() and path.read_bytes() == content):
        write_atomically(path, [content])
