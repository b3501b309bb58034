"""The walk from a value to all that it depends on.

What the program's own code reaches is keyed *whole*, or refused. What only a library reaches is
keyed *lightly*, since libraries hold connections, counters and caches that differ in each process:
plain data and functions count, but of another object only the plain attributes that the code names.
"""

import builtins
import copyreg
import enum
import hashlib
import inspect
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from importlib.machinery import EXTENSION_SUFFIXES
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from kernelcache.errors import KernelCacheError
from kernelcache.integrations.fingerprints import origins
from kernelcache.integrations.fingerprints.bytecode import Import, Listing, Read, listing
from kernelcache.integrations.fingerprints.lookups import ABSENT, closure, member, stand_in, state

_PLAIN = (type(None), bool, int, float, complex, str, bytes, type(...), type(NotImplemented))
# What Python itself notes in a class or a module. Some of it appears only with use.
_BOOKKEEPING = {
    *("__doc__", "__module__", "__dict__", "__weakref__", "__firstlineno__", "__slotnames__"),
    *("__builtins__", "__cached__", "__file__", "__loader__", "__name__", "__package__"),
    *("__path__", "__spec__", "__warningregistry__", "_abc_impl", "_value2member_map_"),
}
_UNSEEN_CODE = {"eval", "exec", "__import__", "importlib.import_module", "sys.modules"}
_FILE_READERS = {
    *("open", "io.open", "torch.load", "numpy.load", "numpy.loadtxt", "numpy.fromfile"),
    *("numpy.genfromtxt", "numpy.memmap"),
}


class Unkeyable(KernelCacheError):
    """A value has no encoding that is the same in every process. The message says which."""


def fingerprint(
    value: object,
    *,
    keyed: Collection[str] = (),
    reduce: Callable[[Any], object] = lambda value: NotImplemented,
) -> str:
    """A digest of `value` that changes with anything that using or calling it depends on.

    It is the same in every process, wherever the project lies. Code of the standard library and of
    the packages in `keyed` counts by name, and another package by its files, functions and plain
    data. `reduce` sees each object but plain data first, and returns what to key in its place, or
    `NotImplemented`. Raises `Unkeyable`, as for code that reads a file or calls `eval`.
    """
    walk = _Walk(keyed, reduce)
    try:
        return _digest([sys.version_info[:2], walk.key(value, True), walk.named_values()])
    except RecursionError:
        raise walk.refusal("is nested too deeply to be keyed") from None
    except Unkeyable:
        raise
    except Exception as error:  # An import, or an object's own methods, can raise anything.
        raise walk.refusal(f"cannot be keyed ({type(error).__name__}: {error})") from error


def is_installed(value: object) -> bool:
    """Whether the code of a function, class, module or object is Python's or a package's."""
    return bool(origins.release(*_module_of(value)))


def _digest(parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


class _Walk:
    def __init__(self, keyed: Collection[str], reduce: Callable[[Any], object]) -> None:
        self._keyed, self._reduce = {*keyed, "kernelcache"}, reduce
        self._seen: dict[object, tuple[str, object]] = {}  # Holds each value, so ids stay unique.
        self._place = "the value"
        self._texts: set[str] = set()
        self._attributes: set[str] = set()
        self._light_objects: list[object] = []
        self._variables: set[str] = set()
        self._variable_tests: set[Callable[[str, str], bool]] = set()

    def refusal(self, why: str) -> Unkeyable:
        return Unkeyable(f"{self._place} {why}")

    def key(self, value: Any, whole: bool) -> str:
        kind = type(value)
        if kind is str:
            self._texts.add(value)
        if kind in (bytes, bytearray):
            return f"{kind.__name__} {hashlib.sha256(value).hexdigest()}"
        if kind in _PLAIN:
            return hex(value) if kind is int else repr(value)
        parts = (value.__func__, value.__self__) if kind is MethodType else (value,)
        identity = (*map(id, parts), whole)
        if identity not in self._seen:
            self._seen[identity] = f"cycle {len(self._seen)}", value
            self._seen[identity] = _digest(self._describe(value, whole)), value
            if kind in (tuple, frozenset):  # Python shares equal ones or not, as it likes.
                return self._seen.pop(identity)[0]
        return self._seen[identity][0]

    def named_values(self) -> object:
        """The environment variables, and libraries' attributes, that the code has names for."""
        names = self._attributes | self._texts
        attributes = [
            sorted((n, repr(v)) for n, v in state(o).items() if n in names and type(v) in _PLAIN)
            for o in self._light_objects
        ]
        variables = [
            (name, value)
            for name, value in sorted(os.environ.items())
            if name in self._variables
            or any(test(name, text) for test in self._variable_tests for text in self._texts)
        ]
        return sorted(filter(None, attributes)), variables

    def _describe(self, value: Any, whole: bool) -> object:
        kind = type(value)
        if kind in (tuple, list):
            return kind.__name__, [self.key(item, whole) for item in value]
        if value is sys.modules:
            return "modules"
        if kind is dict:
            return [(self.key(k, whole), self.key(v, whole)) for k, v in list(value.items())]
        if kind in (set, frozenset):
            items = sorted(value, key=lambda item: str(getattr(item, "__qualname__", "")))
            return kind.__name__, sorted(self.key(item, whole) for item in items)
        if (other := self._reduce(value)) is not NotImplemented:
            return "reduced", self.key(other, whole)
        if value is os.environ or value is os.getenv:
            self._variable_tests.add(_may_name if whole else str.__eq__)
            return "environment"
        if kind is FunctionType:
            return self._function(value, whole)
        if kind is MethodType and self._is_followed(value.__func__):
            return self._function(value.__func__, whole, value.__self__)
        if kind is MethodType:
            return self.key((value.__func__, value.__self__), whole)
        if issubclass(kind, ModuleType):
            return self._module(value)
        if issubclass(kind, type):
            return self._class(value, whole)
        if kind is BuiltinFunctionType or hasattr(kind, "__objclass__"):
            owner = getattr(value, "__self__", None)
            # pybind11 binds a plain function to a record of its own.
            if isinstance(owner, ModuleType) or getattr(value, "__module__", None):
                owner = None
            return value.__name__, self._home(value), self.key(owner, whole)
        if (other := stand_in(value, bulk=whole)) is not NotImplemented:
            return self.key((kind, other), whole)
        return self._instance(value, whole)

    def _instance(self, value: Any, whole: bool) -> object:
        kind: Any = type(value)
        if isinstance(value, enum.Enum):
            public = {name: item for name, item in state(value).items() if name[0] != "_"}
            return self.key((kind, value.name, value.value, public), whole)
        wrapped = state(value).get("__wrapped__")
        is_data = isinstance(value, tuple | list | dict | set) or (
            kind.__hash__ is not None and kind.__eq__ is not object.__eq__
        )
        if not (whole or is_data):
            self._light_objects.append(value)
            return self.key((kind, wrapped), False)
        if isinstance(value, set | frozenset):  # Their recipe lists them in the order of hashes.
            return self.key((kind, set(value), state(value)), whole)
        try:
            # The recipe that `copy` follows is the one way to see inside any class.
            reducer = copyreg.dispatch_table.get(kind)
            recipe: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception as error:  # A class refuses with the exception that it likes.
            if not whole:
                return self.key(kind, False)
            raise self.refusal(f"holds a {kind.__qualname__}, which cannot be keyed") from error
        if not isinstance(recipe, str):
            recipe = [list(part) if isinstance(part, Iterator) else part for part in recipe]
        left_out = None if self._release(kind) else state(value)  # By its `__getstate__`.
        return self._home(value), self.key((kind, recipe, wrapped, left_out), whole)

    def _module(self, module: ModuleType) -> object:
        if not self._release(module):
            return self._home(module), self._members(module.__name__, vars(module), True)
        if self._release(module) not in ("python", "keyed"):
            self._light_objects.append(module)
        return module.__name__, self._release(module)

    def _class(self, kind: type, whole: bool) -> object:
        release = self._release(kind)
        if release in ("python", "keyed") or (release and not whole):
            return kind.__module__, kind.__qualname__, self._home(kind)
        members = self._members(kind.__qualname__, vars(kind), not release)
        bases = self.key((type(kind), *kind.__bases__), True)
        return kind.__qualname__, self._home(kind), bases, members

    def _members(self, owner: str, members: Mapping[str, object], whole: bool) -> object:
        return [
            (name, self._at(f"{owner}.{name}", value, whole))
            for name, value in list(members.items())
            if name not in _BOOKKEEPING
        ]

    def _function(self, function: FunctionType, whole: bool, bound: object = ABSENT) -> object:
        release, name = self._release(function), function.__qualname__
        given = function.__defaults__, function.__kwdefaults__
        cells = closure(function)
        if _module_of(function)[0].startswith("kernelcache.") and hasattr(function, "__wrapped__"):
            return self.key(function.__wrapped__, whole)  # An integration changes no result.
        if not self._is_followed(function):  # It may be a decorator's wrapper.
            wrapped = self.key(vars(function).get("__wrapped__"), whole)
            code_name = function.__globals__["__name__"], function.__code__.co_qualname
            return code_name, wrapped, self.key(cells, False)
        code = listing(function.__code__)
        self._attributes |= code.attributes
        own, whole = not release, whole or not release
        receiver = function.__code__.co_varnames[: function.__code__.co_argcount][:1]
        if bound is not ABSENT and receiver:
            cells[receiver[0]] = bound
        unnamed = bound if not receiver or Read("super", True) in code.reads else ABSENT
        parts: list[object] = [release, _digest(code.steps), self.key(code.constants, True)]
        parts.append(self._at(f"a default argument of {name}", given, whole))
        parts.append(self._at(name, (unnamed, vars(function) if own else None), whole))
        if own and _reads_by_method(code):
            raise Unkeyable(f"{name} reads a file, whose content cannot be keyed")
        outer = self._place
        for read in code.reads:
            self._place = f"{'.'.join((read.name, *read.attributes))}, which {name} reads,"
            for imported in code.imports.get(read.name, ()):
                parts.append(self._imported(function, imported, read, code))
            if read.is_global and read.name not in code.imports:
                scope = function.__globals__
                if read.name == "globals" and own:
                    parts.append(self._members(scope.get("__name__", ""), scope, True))
                elif read.name in scope:
                    parts.append(self._chain(scope[read.name], read, code, own, own))
                else:
                    read = read._replace(attributes=(read.name, *read.attributes))
                    parts.append(self._chain(builtins, read, code, own, own))
            elif read.name in cells:
                parts.append(self._chain(cells[read.name], read, code, own, whole))
        self._place = outer
        return parts

    def _imported(self, function: FunctionType, what: Import, read: Read, code: Listing) -> object:
        # A library imports late what is slow to import, or harmful on this machine.
        if self._release(function):
            return "" if what.level else origins.release_unimported(what.module)
        try:
            module = __import__(what.module, function.__globals__, None, what.members, what.level)
        except ImportError:
            return ABSENT
        read = read._replace(attributes=what.attributes + read.attributes)
        return self._chain(module, read, code, True, True)

    def _chain(self, value: Any, read: Read, code: Listing, own: bool, whole: bool) -> object:
        """The value at the end of a read's attributes, or as far as they can be followed."""
        releases = []
        for name in read.attributes:
            if value is os.environ or type(value) in (FunctionType, MethodType):
                break
            if value is sys and not own:  # Its paths and arguments differ between processes.
                break
            if (found := member(value, name, self._is_followed)) is NotImplemented:
                break
            if isinstance(value, ModuleType):
                releases.append(self._release(value))
                whole = not releases[-1]
                if own:
                    self._check(f"{value.__name__}.{name}".removeprefix("builtins."), code)
            value = found
        if value is os.environ or value is os.getenv:
            if read.argument:
                self._variables.add(read.argument)
            else:
                self._variable_tests.add(_may_name if own else str.__eq__)
            return "environment"
        if own and inspect.isroutine(value):
            self._check(
                f"{getattr(value, '__module__', '')}.{getattr(value, '__name__', '')}", code
            )
        return releases, self.key(value, whole)

    def _check(self, name: str, code: Listing) -> None:
        if name in _UNSEEN_CODE:
            raise self.refusal("reaches code that is known only when it runs")
        if name in _FILE_READERS and not (name.endswith("open") and _only_writes(code)):
            raise self.refusal("opens a file, whose content cannot be keyed")

    def _at(self, place: str, value: object, whole: bool) -> str:
        outer, self._place = self._place, place
        found = self.key(value, whole)
        self._place = outer
        return found

    def _is_followed(self, function: object) -> bool:
        return type(function) is FunctionType and self._release(function) not in ("python", "keyed")

    def _release(self, value: object) -> str:
        name, file = _module_of(value)
        return "keyed" if name.partition(".")[0] in self._keyed else origins.release(name, file)

    def _home(self, value: object) -> object:
        """What stands for the code of a value that is not read as bytecode."""
        release, (name, file) = self._release(value), _module_of(value)
        if release:
            return name, release
        return origins.content(file) if file and file.endswith(tuple(EXTENSION_SUFFIXES)) else ""


def _module_of(value: object) -> tuple[str, str | None]:
    """The name and the file of the module that holds a value's code."""
    if type(value) is FunctionType:
        scope = value.__globals__  # A decorator copies `__module__` from what it wraps.
        name = scope.get("__name__")
    elif isinstance(value, ModuleType):
        scope = state(value)
        name = scope.get("__name__", type(value).__module__)
    else:
        name = getattr(value, "__module__", None) or type(value).__module__
        scope = state(sys.modules.get(name))
    # A part of a compiled module has no file of its own.
    package = state(sys.modules.get(str(name).partition(".")[0]))
    return str(name), scope.get("__file__") or package.get("__file__")


def _reads_by_method(code: Listing) -> bool:
    """A field of an argument, as in `price.open`, opens nothing."""
    outer = [read.attributes for read in code.reads if read.is_global or read.name in code.imports]
    readers = {"read_text", "read_bytes"} | (set() if _only_writes(code) else {"open"})
    return not readers.isdisjoint(code.methods.union(*outer))


def _only_writes(code: Listing) -> bool:
    """Whether each file that it opens is one that it writes, such as a log."""
    return code.opens_to_write == {True}


def _may_name(variable: str, text: str) -> bool:
    """Whether code that works out a variable's name could make this one from `text`."""
    return variable == text.upper() or (len(text) > 2 and variable.startswith(text))
