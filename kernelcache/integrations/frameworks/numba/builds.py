"""One compile of Numba's: its look-up, the functions that it calls, and its entry.

A function is compiled once for each signature, with the globals and its first caller's options of
that moment, and later callers get that code. So an entry lists the calls that its compile made. A
hit makes them again, which leaves the process as the compile would have, and fits only if each
gives code of the same identity.
"""

import functools
import io
import itertools
import logging
import pickle
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from numba.core import bytecode, errors, serialize, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.targetconfig import ConfigStack

from kernelcache.integrations import (
    Cache,
    FileGroup,
    Files,
    Unkeyable,
    compiled_outside,
    digest,
    is_installed,
)
from kernelcache.integrations.frameworks.numba.libraries import Taken
from kernelcache.integrations.frameworks.numba.values import Made, Reach, is_dispatcher

log = logging.getLogger("kernelcache")

_FILE = "function.pickle"
_open: ContextVar[tuple["Build", ...]] = ContextVar("kernelcache_numba", default=())


@dataclass(frozen=True)
class Call:
    """A request for code, from one compile to another function."""

    callee: Any
    method: str
    arguments: tuple[Any, ...]
    flags: Any = field(compare=False)
    """The caller's, some of which the callee inherits."""
    result: Made


class _Stranger(Unkeyable):
    """An object that the key does not reach, so that another process could not find it."""


class Build:
    """Subclasses say how to key, save and load one kind of code."""

    def __init__(self, owner: Any, name: str, cache: Cache) -> None:
        self.owner, self.name, self.cache = owner, name, cache
        self.reach = Reach()
        self.calls: dict[Call, None] = {}
        self.is_inner = False
        """Whether it is stored only as a part of the compile around it."""
        self.is_compiling = False
        self._held = ExitStack()
        self._group: FileGroup | None = None
        self._parts: dict[str, str] | None = None
        self._verdicts: dict[bytes, dict[str, Any] | None] = {}
        self._taken = 0

    def key(self) -> dict[str, str]:
        raise NotImplementedError

    def where(self) -> dict[str, Any]:
        """More arguments for the `FileGroup`."""
        raise NotImplementedError

    def pack(self, result: Any) -> Any:
        raise NotImplementedError

    def fits(self, packed: Any) -> bool:
        return True

    def unpack(self, packed: Any) -> Any:
        raise NotImplementedError

    listing: Callable[[Any], str] | None = None
    """Gives the code in what `pack` made, as repeatable text."""

    @contextmanager
    def running(self) -> Iterator[None]:
        """The claim is held until this ends, since Numba tells its cache of no failure."""
        with global_compiler_lock, self._held:
            self._held.callback(_open.reset, _open.set((*_open.get(), self)))
            try:
                yield
            except errors.ForceLiteralArg as request:  # Numba tries again, with these as constants.
                if hasattr(self.owner, "fold_argument_types"):
                    self._put(functools.partial(dict, literals=set(request.requested_args)))
                raise

    def through(self, compile_it: Callable[[], Any]) -> Any:
        with self.running():
            if (result := self.load()) is None:
                self.save(result := compile_it())
            return result

    def load(self) -> Any:
        result = self._look_up()
        self.is_compiling = result is None
        return result

    def _look_up(self) -> Any:
        if self.is_inner:
            return None
        why = None
        try:
            self._parts = self.key()
        except Unkeyable as error:
            why = str(error)
        if self._calls_its_caller():
            self.is_inner = True
            return None
        parts = self._parts or {"function": self.name}
        where: Any = self.where() | {"keyed": ("python", "numba", "llvmlite", "numpy")}
        where["code"] = self._code if self.listing else None
        group = FileGroup("numba", parts, name=self.name, pickles=True, cache=self.cache, **where)
        if why:
            group.refuse(why)
        if (files := self._held.enter_context(group.claim(self._accept))) is None:
            self._group = group
            # Symbols are told apart by this number, which each process would count from 1.
            bytecode.FunctionIdentity._unique_ids = itertools.count(secrets.randbits(62))
            return None
        entry: Any = self._verdicts[files[_FILE].read_bytes()]
        if "literals" in entry:
            fold = self.owner.fold_argument_types
            raise errors.ForceLiteralArg(entry["literals"], lambda *given: fold(*given)[1])
        result = self.unpack(entry["code"])
        self._mark(result, entry["identity"], stored=True)
        return result

    def save(self, result: Any) -> None:
        if self.is_inner:
            result.library.kernelcache_calls = tuple(self.calls)
            return
        identity = None

        def entry() -> dict[str, Any]:
            nonlocal identity
            calls = list(self._saved_calls())
            identities = " ".join(sorted({its for _, its in calls}))
            identity = digest({**(self._parts or {}), "calls": identities})
            return {"identity": identity, "calls": calls, "code": self.pack(result)}

        stored = self._put(entry)
        self._mark(result, identity, stored=stored)

    def _put(self, make: Callable[[], dict[str, Any]]) -> bool:
        if (group := self._group) is None:
            return False
        files, variant = {}, ""
        try:
            if self._parts:
                entry = make()
                files = {_FILE: self._dumps(entry)}
                variant = f"{entry.get('identity', '')[:16]}-{self._taken}"
        except Exception as error:
            why = str(error) if isinstance(error, Unkeyable) else f"it cannot be saved: {error!r}"
            log.debug("%s is not stored", self.name, exc_info=True)
            group.refuse(why)
        return bool(group.try_put(files, variant=variant))

    def _mark(self, result: Any, identity: str | None, *, stored: bool) -> None:
        own = {result.fndesc.mangled_name} if hasattr(result, "fndesc") else set()
        result.library.kernelcache_made = Made(identity, stored, self.called_symbols() | own)

    def called_symbols(self) -> frozenset[str]:
        return frozenset().union(*(call.result.symbols for call in self.calls))

    def _calls_its_caller(self) -> bool:
        """Two processes that began such a circle at different functions would wait for ever."""
        callers = [build.owner for build in _open.get()[:-1] if build.owner is not self.owner]
        return is_dispatcher(self.owner) and any(
            is_dispatcher(caller) and id(caller) in self.reach.places for caller in callers
        )

    def _saved_calls(self) -> Iterator[tuple[bytes, str]]:
        for call in self.calls:
            callee = call.callee
            if id(callee) not in self.reach.places:
                if is_installed(getattr(callee, "py_func", callee)):
                    continue
                raise Unkeyable(f"it calls {callee.__name__} in a way that its key cannot follow")
            with suppress(_Stranger):  # An argument was made by this compile, so none can share it.
                data = self._dumps((callee, call.method, call.arguments, call.flags))
                if call.result.identity is None:
                    raise Unkeyable(f"it calls {callee.__name__}, which could not be keyed")
                yield data, call.result.identity

    def _code(self, files: Mapping[str, Path]) -> dict[str, str]:
        entry = self._loads(files[_FILE].read_bytes())
        if self.listing and "code" in entry:
            return {"LLVM IR": self.listing(entry["code"])}
        return {"constant arguments": str(sorted(entry["literals"]))}

    def _accept(self, files: Files) -> bool:
        data = files[_FILE].read_bytes()
        if data not in self._verdicts:
            self._verdicts[data] = None
            try:
                entry = self._loads(data)
                calls = [(self._loads(call), its) for call, its in entry.get("calls", ())]
            except Exception as error:  # noqa: BLE001 - logged; unpickling can raise anything.
                log.warning("the entry of %s cannot be read, so it compiles: %r", self.name, error)
                return False
            try:
                same = all(self._repeat(*call) == its for call, its in calls)
                if same and ("literals" in entry or self.fits(entry["code"])):
                    self._verdicts[data] = entry
            except Taken:
                self._taken += 1
        return self._verdicts[data] is not None

    def _repeat(self, callee: Any, method: str, arguments: Any, flags: Any) -> str | None:
        def done() -> Iterator[Call]:
            wanted = callee, method, arguments
            return (c for c in self.calls if (c.callee, c.method, c.arguments) == wanted)

        if not any(done()):
            with (
                ConfigStack().enter(flags) if flags else nullcontext(),
                suppress(errors.NumbaError),
            ):
                getattr(callee, method)(*arguments)
        return next((call.result.identity for call in done()), None)

    def _dumps(self, value: object) -> bytes:
        def place(part: object) -> int | None:
            found = self.reach.places.get(id(part))
            if found is None and (is_dispatcher(part) or isinstance(part, types.ClassType)):
                raise _Stranger(f"its types hold {part}, which was made while it compiled")
            return found

        pickler = serialize.NumbaPickler(stream := io.BytesIO(), protocol=4)
        pickler.persistent_id = place
        pickler.dump(value)
        return stream.getvalue()

    def _loads(self, data: bytes) -> Any:
        objects = self.reach.objects

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, place: int) -> Any:
                return objects[place]

        return Unpickler(io.BytesIO(data)).load()


def current() -> Build | None:
    return next(reversed(_open.get()), None)


def is_compiling() -> bool:
    """Whether this thread is inside a compile that is counted or reported."""
    return bool((build := current()) and build.is_compiling)


@contextmanager
def apart() -> Iterator[None]:
    """What compiles inside is no part of the compile around it."""
    with ExitStack() as stack:
        stack.callback(_open.reset, _open.set(()))
        yield


def note_call(callee: Any, method: str, arguments: tuple[Any, ...], result: Made) -> None:
    if build := current():
        build.calls[Call(callee, method, arguments, ConfigStack.top_or_none(), result)] = None


def replace_cache(dispatchers: Any, attribute: str) -> None:
    """A compile neither reads nor writes Numba's own cache, which overlooks callees and globals."""

    def ours(dispatcher: Any) -> Any:
        if (build := current()) is None or build.owner is not dispatcher:
            return vars(dispatcher)[attribute]
        return SimpleNamespace(
            load_overload=lambda signature, context: build.load(),
            save_overload=lambda signature, result: build.save(result),
        )

    setattr(dispatchers, attribute, property(ours, lambda d, c: vars(d).update({attribute: c})))


def report_other_compiles(compilers: Any, cache: Cache) -> None:
    """Every pipeline of Numba's runs through this method."""
    run = compilers._compile_core

    @functools.wraps(run)
    def compile_core(self: Any) -> Any:
        if is_compiling():
            return run(self)
        advice = "only functions in nopython mode and whole CUDA kernels are stored"
        with outside(self.state.func_id.func_qualname, advice, cache):
            return run(self)

    compilers._compile_core = compile_core


@contextmanager
def outside(name: str, advice: str, cache: Cache) -> Iterator[None]:
    """A compile that is reported once, with all that Numba compiles for it."""
    compiled_outside("numba", f"Numba compiled {name}", advice, cache)
    build = Build(None, name, cache)
    build.is_compiling = True
    with build.running():
        yield
