"""A struct behaves as the dataclass that it stands for."""

import copy
import dataclasses
from dataclasses import KW_ONLY, FrozenInstanceError, dataclass, field
from pathlib import Path

import pytest

import kernelcache as kc
from kernelcache.base.structs import frozen_struct, struct


def define(decorate):
    @decorate
    class Base:
        first: int
        rule: object = len
        _: KW_ONLY
        named: tuple = field(default_factory=tuple)

    @decorate
    class Derived(Base):
        secret: str = field(default="", repr=False)

    return Derived


@pytest.mark.parametrize(
    ("ours", "theirs"), [(struct, dataclass), (frozen_struct, dataclass(frozen=True))]
)
def test_the_fields_are_filled_alike(ours, theirs):
    def made(cls):
        full = cls(1, abs, "key", named=(2,))
        return list(map(vars, [cls(1), cls(first=2), full, dataclasses.replace(full, first=3)]))

    assert made(define(ours)) == made(define(theirs))


def test_a_frozen_struct_is_a_value():
    ours, theirs = define(frozen_struct), define(dataclass(frozen=True))
    one = ours(1, secret="key")
    assert repr(one) == repr(theirs(1, secret="key")) and "key" not in repr(one)
    assert one == copy.deepcopy(one) != ours(1) and one != theirs(1, secret="key")
    assert len({one, ours(1, len, "key"), ours(2)}) == 2
    with pytest.raises(FrozenInstanceError):
        one.first = 2


def test_the_public_values_check_their_arguments():
    assert kc.Source("a.c", "x") == kc.Source(name="a.c", text="x", folder=None)
    assert kc.Library("a") == dataclasses.replace(kc.Library(Path("b")), path=Path("a"))
    for wrong in (lambda: kc.Source("a.c"), lambda: kc.Library("a", {}), lambda: kc.Library(a=1)):
        with pytest.raises(TypeError):
            wrong()
