"""Checking, wrapping and replacing the private names of another package."""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from kernelcache.compat.shared import ORIGINAL, note_uncached
from kernelcache.integrations.groups import Cache, FileGroup
from kernelcache.integrations.named_files import Files

Original = Callable[..., Any]
"""A framework's function, as `around` gives it to a wrapper."""


class Unsupported(Exception):
    """Why a framework keeps its own cache. Raised before anything in it has been changed."""

    advice = "look for a newer kernelcache"

    def __init__(self, reason: str, advice: str = advice) -> None:
        super().__init__(reason)
        self.advice = advice


def require_version(package: str, version: object, oldest: str) -> None:
    """A later release, or one with no number, is judged by its names and signatures alone."""
    from packaging.version import InvalidVersion, Version

    with suppress(InvalidVersion):
        if Version(str(version)).release < Version(oldest).release:
            raise Unsupported(f"{package} {version} is older than {oldest}", f"upgrade {package}")


def require(owner: Any, name: str, parameters: str | None = None) -> Any:
    """An attribute; with `parameters`, a function that takes exactly those, as in "key data"."""
    where = f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"
    if not hasattr(owner, name):
        raise Unsupported(f"{where} is gone")
    found = getattr(owner, name)
    if parameters is not None and (not callable(found) or parameters_of(found) != parameters):
        raise Unsupported(f"{where} no longer takes ({parameters.replace(' ', ', ')})")
    return found


def require_named(owner: Any, name: str, parameters: str) -> Any:
    """A function that takes those parameters among any others. Read its calls with `arguments`."""
    found = require(owner, name)
    if not (callable(found) and {*parameters.split()} <= {*parameters_of(found).split()}):
        return require(owner, name, parameters)
    return found


def parameters_of(function: Any) -> str:
    """Their names but `self`, with spaces between them."""
    return " ".join(name for name in _signature(function).parameters if name != "self")


def arguments(function: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """A call's arguments by name, with the defaults."""
    bound = _signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


_signature = functools.lru_cache(maxsize=64)(inspect.signature)


@dataclass
class Call:
    """A call of a function that a `Scope` wraps, which has not returned yet."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    held: ExitStack
    """What is released when it ends."""
    group: FileGroup | None = None
    """The group that it last claimed."""
    files: Files | None = None
    """That group's files, if it hit."""

    @property
    def arguments(self) -> dict[str, Any]:
        return arguments(self.function, *self.args, **self.kwargs)


class Scope:
    """The compile that this thread is in.

    A framework asks its cache and later fills it, in separate calls, and reports no failure. So the
    function that does both is wrapped, and a claim is held until that function ends:

        compiler.build = scope.wrap(compiler.build)
        files = scope.claim(FileGroup("myjit", key))     # Where it asks.
        scope.current.group.try_put({"out": binary})     # Where it fills.
    """

    def __init__(self) -> None:
        self._current: ContextVar[Call | None] = ContextVar("kernelcache_call", default=None)

    @property
    def current(self) -> Call | None:
        """This thread's innermost call of a function from `wrap`."""
        return self._current.get()

    def wrap(self, function: Any) -> Any:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with ExitStack() as held:
                token = self._current.set(Call(function, args, kwargs, held))
                held.callback(self._current.reset, token)
                return function(*args, **kwargs)

        return call

    def claim(self, group: FileGroup) -> Files | None:
        """Outside a wrapped function, nothing would release a lock, so none is kept."""
        if (call := self.current) is None:
            with group.claim() as files:
                return files
        call.group, call.files = group, call.held.enter_context(group.claim())
        return call.files


def around(original: Original, wrapper: Callable[..., Any]) -> Any:
    """A function to put in the original's place. It calls `wrapper` with the original first."""

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    for name in ("cache_clear", "cache_info"):
        if hasattr(original, name):
            setattr(call, name, getattr(original, name))
    return call


def replace_function(package: str, old: Any, new: Any) -> None:
    """Rebind a function in every module of `package` that has it under its own name."""
    setattr(new, ORIGINAL, old)
    attribute = old.__name__
    for name, module in sys.modules.copy().items():
        inside = name == package or name.startswith(f"{package}.")
        if inside and getattr(module, "__dict__", {}).get(attribute) is old:
            setattr(module, attribute, new)


def install_drop_ins(theirs: ModuleType, ours: ModuleType, cache: Cache) -> None:
    """Replace each function of `theirs` that `ours` exports, if all still take our parameters."""
    drop_ins = [getattr(ours, name) for name in ours.__all__]
    later = getattr(ours, "LATER_PARAMETERS", ())
    needed = [
        [name for name in parameters_of(new).split() if name not in later] for new in drop_ins
    ]
    originals = [
        require_named(theirs, name, " ".join(parameters))
        for name, parameters in zip(ours.__all__, needed, strict=True)
    ]
    for old, new in zip(originals, drop_ins, strict=True):
        new = new if cache is None else new.using(cache)
        replace_function(theirs.__name__, old, _with_signature_of(old, new, cache))


def _with_signature_of(old: Any, new: Any, cache: Cache) -> Any:
    """A later release may add parameters. A call that uses one goes to the original."""
    known, declared = _signature(new).parameters, _signature(old).parameters

    @functools.wraps(old)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = arguments(old, *args, **kwargs)
        for name in given.keys() - known.keys():
            value, parameter = given.pop(name), declared[name]
            variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if value if variadic else value is not parameter.default:
                what = f"this call to {old.__module__}.{old.__name__}"
                note_uncached(cache, what, f"it does not know the argument {name}")
                return old(*args, **kwargs)
        return new(**given)

    return call
