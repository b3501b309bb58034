"""The interface of a platform, and finding the platforms that are installed.

A platform is a kind of device that kernels are built for. It is a folder of this package, named
after the kind, whose `platform.py` sets `PLATFORM` to a subclass of `Platform`.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from importlib import import_module
from typing import Any, ClassVar, NamedTuple, TypeAlias

from kernelcache import adapters
from kernelcache.base.capacity import GIB
from kernelcache.base.stamps import Watch
from kernelcache.cache.action import Label
from kernelcache.store.records import Record

Abi: TypeAlias = tuple[dict[str, str], dict[str, Callable[[str], bool]]]
"""Entries for an action's `abi`, and for its `compatible`."""


class Target(NamedTuple):
    kind: str
    archs: tuple[str, ...] = ()
    device: int | None = None
    """The N of `KIND:N`. It picks a device to ask for its architecture, and is never keyed."""

    def __str__(self) -> str:
        return f"{self.kind}:{','.join(self.archs)}" if self.archs else self.kind


class Platform:
    """What differs between kinds of target. The base class serves kinds that only adapters know."""

    backends: ClassVar[Mapping[str, str]] = {}
    """Each backend's name and its class, as `module:Class`. The first is the default."""
    suffixes: tuple[str, ...] = ()
    """Of its source files. Source text is given the first."""
    header_suffixes: tuple[str, ...] = ()
    """Other suffixes that choose this platform for a spec with no target."""
    examples: tuple[str, ...] = ()
    """Targets with an architecture, to show in error messages."""
    mistaken_for: tuple[str, ...] = ()
    """Unknown kinds for which an error message suggests this one."""
    memory = GIB // 2
    """A generous guess at the peak of one of its compilers."""

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def respell(self, text: str) -> str | None:
        """`KIND[:...]`, if `text` is another way to write one of its targets."""
        return None

    def read_archs(self, text: str) -> tuple[str, ...]:
        """The architectures in `KIND:text`, in the form that is keyed. Raises SpecError."""
        return tuple(sorted({name.strip() for name in text.split(",")}))

    def resolve(self, target: Target, watch: Watch) -> Target:
        """Fill in what the target leaves to the machine."""
        return target

    def abi(self, target: Target) -> Abi:
        """The architectures as ABI, where one request is to have a variant for each."""
        return {}, {}

    def mismatch(self, target: Target) -> str | None:
        """Why this machine cannot run a binary for `target`. Any advice follows a semicolon."""
        return None

    def obstacle(self, target: Target, record: Record) -> str | None:
        """Why a stored binary that is for one of this machine's devices would not run on it."""
        return None

    def architectures(self) -> set[str]:
        """Those of this machine's devices."""
        return set()

    def model(self) -> str:
        """The model of the device that this thread would use."""
        return "none"

    def driver_release(self) -> str:
        """The exact release of the devices' driver."""
        return "none"

    def devices(self) -> list[str]:
        """Lines for `doctor`."""
        return []

    def backend_class(self, name: str) -> Any:
        return import_object(self.backends[name])


def import_object(name: str) -> Any:
    """What `module:attribute` names."""
    module, _, attribute = name.partition(":")
    return getattr(import_module(module), attribute)


def find(kind: str) -> Platform:
    """A new object for the platform of `kind`. It imports no other platform."""
    return _class_of(kind)(kind)


def backends_of(kind: str) -> Mapping[str, str]:
    return _class_of(kind).backends


def installed() -> Iterator[Platform]:
    """Every platform, the default one first. Each is imported when its turn comes."""
    yield find(adapters.DEFAULT_KIND)
    folders = {name for top in adapters.__path__ for name in os.listdir(top)}
    yield from map(find, sorted(filter(_is_installed, folders - {adapters.DEFAULT_KIND})))


def _is_installed(kind: str) -> bool:
    paths = (f"{top}/{kind}/platform.py" for top in adapters.__path__)
    return kind.isidentifier() and any(map(os.path.isfile, paths))


@lru_cache
def _class_of(kind: str) -> type[Platform]:
    name = f"{adapters.__name__}.{kind}.platform:PLATFORM"
    found: type[Platform] = import_object(name) if _is_installed(kind) else Platform
    return found


def expected_memory(label: Label) -> int:
    """A generous guess at the peak of one compiler in the build that `label` describes."""
    platform = find(label.target.partition(":")[0])
    built_in = label.backend in platform.backends
    return max(platform.memory, platform.backend_class(label.backend).memory if built_in else 0)
