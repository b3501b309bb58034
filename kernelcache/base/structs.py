"""Dataclasses that are quick to define, for the classes that every program imports.

`dataclass` compiles the source of each method that it adds. For these classes, that would be a
quarter of kernelcache's import. The methods here are shared instead.
"""

from dataclasses import MISSING, FrozenInstanceError, dataclass, field, fields
from typing import Any, NoReturn, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(field_specifiers=(field,), eq_default=False)
def struct(cls: type[T]) -> type[T]:
    """Adds only a constructor. Its objects compare by identity.

    Only mypy checks that constructor's arguments, so a class that users construct writes its own.
    """
    cls.__doc__ = cls.__doc__ or cls.__name__  # Or else `dataclass` works out a signature.
    listed = fields(dataclass(cls, init=False, eq=False, repr=False))  # type: ignore[arg-type]
    order = [each.name for each in listed if each.init and not each.kw_only]
    defaults = {each.name: each.default for each in listed if each.default is not MISSING}
    makers = [(e.name, e.default_factory) for e in listed if e.default_factory is not MISSING]
    finish = getattr(cls, "__post_init__", None)

    def __init__(self: Any, /, *args: Any, **named: Any) -> None:
        values = self.__dict__
        values |= defaults
        values |= zip(order, args, strict=False)
        values |= named
        for name, make in makers:
            if name not in values:
                values[name] = make()
        if finish:
            finish(self)

    if "__init__" not in vars(cls):
        cls.__init__ = __init__  # type: ignore[assignment]
    return cls


@dataclass_transform(field_specifiers=(field,), frozen_default=True)
def frozen_struct(cls: type[T]) -> type[T]:
    """A `struct` that behaves like a frozen dataclass: it is compared, hashed and printed."""
    methods = {"eq": _equal, "hash": _hash, "repr": _show, "setattr": _refuse, "delattr": _refuse}
    for name, method in methods.items():
        if f"__{name}__" not in vars(cls):
            setattr(cls, f"__{name}__", method)
    return struct(cls)


def _equal(self: object, other: object) -> bool:
    return vars(self) == vars(other) if type(other) is type(self) else NotImplemented


def _hash(self: Any) -> int:
    return hash(tuple(getattr(self, each.name) for each in fields(self)))


def _show(self: Any) -> str:
    shown = (f"{each.name}={getattr(self, each.name)!r}" for each in fields(self) if each.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"


def _refuse(self: object, name: str, *_: object) -> NoReturn:
    raise FrozenInstanceError(f"cannot change the field {name!r}")
