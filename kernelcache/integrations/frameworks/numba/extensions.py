"""Keying what other code has taught Numba, such as an `@overload`.

An extension of a function counts only for code that reaches that function. Any other counts for
all code, since a method, an operator or one of NumPy's functions can be used without being named.
"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from numba.core import pythonapi, rewrites, types
from numba.core.typing.typeof import typeof_impl

from kernelcache.integrations import Unkeyable, is_installed
from kernelcache.integrations.frameworks.numba.values import KEYED, Reach, package_of

_TEMPLATE_DATA = ("_jit_options", "_attr", "cases", "prefer_literal", "metadata")


@dataclass
class _Extension:
    target: Any
    code: list[Any]
    details: object
    first: str | None = None
    """Its fingerprint when it first counted."""

    @property
    def is_named(self) -> bool:
        named = callable(self.target) and not isinstance(self.target, types.Type)
        is_type = isinstance(self.target, type) and issubclass(self.target, types.Type)
        return named and not is_type and _is_foreign(self.target)

    def key(self, reach: Reach) -> str:
        value = self.target, self.code, self.details
        if not self.is_named and all(map(is_installed, self.code)):  # A package may have hundreds.
            self.first = self.first or Reach().key(value)
            return self.first
        now = reach.key(value)
        self.first = self.first or now
        if now != self.first:  # Numba keeps what it compiled for the extension then.
            name = getattr(self.code[0], "__qualname__", "an extension")
            raise Unkeyable(f"a value that {name} reads has changed since its first use")
        return now


class Extensions:
    """Those of one target. Numba's registries only grow, so each row is read once."""

    def __init__(self) -> None:
        self._read: dict[int, int] = {}
        self._found: list[_Extension] = []

    def keys(self, context: Any, reach: Reach) -> list[str]:
        self._update(context)
        keys, waiting = [], self._found
        while due := [e for e in waiting if not e.is_named or id(e.target) in reach.seen]:
            keys += [extension.key(reach) for extension in due]
            done = set(map(id, due))
            waiting = [extension for extension in waiting if id(extension) not in done]
        return sorted(keys)

    def _update(self, context: Any) -> None:
        for registry in context.typing_context._registries:
            for template in (*self._new(registry.functions), *self._new(registry.attributes)):
                self._add(getattr(template, "key", None), template)
            for value, kind in self._new(registry.globals):
                for template in getattr(kind, "templates", ()):
                    self._add(value, template)
        for registry in context._registries:
            for code, target, signature in self._new(registry.functions):
                self._add(target, code, signature)
            for rows in (registry.getattrs, registry.setattrs, registry.casts, registry.constants):
                for code, *details in self._new(rows):
                    self._add(None, code, details)
        models = context.data_model_manager._handlers
        converters = pythonapi._boxers, pythonapi._unboxers, pythonapi._reflectors
        tables = [*getattr(models, "maps", [models]), typeof_impl.registry]
        for table in (*tables, *(converter.functions for converter in converters)):
            for kind, code in self._new(table):
                self._add(None, code, kind)
        for rows in rewrites.rewrite_registry.rewrites.values():
            for code in self._new(rows):
                self._add(None, code)

    def _new(self, rows: Any) -> list[Any]:
        start, self._read[id(rows)] = self._read.get(id(rows), 0), len(rows)
        if start == len(rows):
            return []
        return list(rows.items() if hasattr(rows, "items") else rows)[start:]

    def _add(self, target: Any, implementation: Any, details: object = None) -> None:
        if code := list(_foreign_code(implementation, 3)):
            data = [getattr(implementation, name, None) for name in _TEMPLATE_DATA]
            data.append(getattr(getattr(implementation, "_inline", None), "value", None))
            self._found.append(_Extension(target, code, (details, data)))


def _is_foreign(value: object) -> bool:
    package = package_of(value)
    return package not in KEYED and not (package in sys.stdlib_module_names and is_installed(value))


def _foreign_code(value: Any, depth: int) -> Iterator[Any]:
    """The functions and classes that are not Numba's, inside the wrappers that Numba makes."""
    value = value.__func__ if isinstance(value, staticmethod) else value
    if not isinstance(value, FunctionType | type):
        return
    if _is_foreign(value):
        yield value
    elif depth and isinstance(value, type):
        members = [member for name, member in vars(value).items() if name != "key"]
        for member in (*members, *value.__bases__):
            yield from _foreign_code(member, depth - 1)
    elif depth and isinstance(value, FunctionType):
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # Not yet assigned.
                yield from _foreign_code(cell.cell_contents, depth - 1)
