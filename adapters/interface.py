"""The vocabulary between the manager and the backends.

A backend turns a `Request` into a plan: what is keyed, and how to build and load it. It never
sees the store. The manager runs the plan, and never sees a compiler.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from kernelcache.adapters.platforms import Platform, Target
from kernelcache.adapters.sources import Unit
from kernelcache.adapters.steps import Step, Steps
from kernelcache.adapters.toolchain.compilers import ToolContext
from kernelcache.adapters.toolchain.flags import Flags, read_flags
from kernelcache.adapters.toolchain.roots import Root
from kernelcache.base.hashes import join
from kernelcache.base.stamps import Watch
from kernelcache.cache.action import Action, Inputs, Label, Library, Needs
from kernelcache.spec import KernelSpec


class _Adapter(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def targets(self) -> Sequence[str]:
        """Kinds of target. `backend="auto"` picks the only adapter for a kind that is new.

        For `cuda` or `cuda:N`, `spec.target` names that GPU's architecture, and an entry is used
        for exactly that one. For a new kind, such as `wasm:1`, it keeps the device's number.
        """

    def identity(self, spec: KernelSpec) -> Mapping[str, str]:
        """Everything outside the spec that affects the output, such as the compiler's version.

        It runs on every look-up that memory cannot answer, so keep it quick. Every method gets the
        spec with its target and backend resolved, and with the text that a hook returned.
        """


@runtime_checkable
class LibraryAdapter(_Adapter, Protocol):
    """An adapter whose product is a file, and so is stored on disk."""

    def build(self, spec: KernelSpec, workdir: Path) -> Library:
        """Build in `workdir`, an empty private folder. An exception reaches the caller.

        If none of the library's `dependencies` is below the spec's `include_dirs`, every file in
        those folders counts as one.
        """

    def load(self, library: Library) -> object:
        """The kernels, as attributes or a mapping. Stored files keep only their suffixes.

        After an exception the cache tries another entry, or builds once more. If that fails too, it
        raises LoadError with the exception as its cause.
        """


@runtime_checkable
class InProcessAdapter(_Adapter, Protocol):
    """An adapter that compiles inside the process, and so is cached in memory only."""

    def compile(self, spec: KernelSpec) -> object:
        """The kernels, as attributes or a mapping. An edit below `include_dirs` compiles again."""


Adapter = LibraryAdapter | InProcessAdapter


@dataclass(eq=False, repr=False)
class Loaded:
    """A backend's own object, and the way to get a kernel from it."""

    native: object
    kernel: Callable[[str], Any]
    """Raises AttributeError for a name that it lacks."""
    make_native: Callable[[], object] | None = None
    """Gives the object in place of `native`, where making it is slow and seldom needed."""


@dataclass(eq=False, repr=False)
class Plan(Step):
    """A kernel that is stored."""

    _: KW_ONLY
    units: Sequence[Unit]
    load: Callable[[Library], Loaded]
    """Raises LoadError for a binary that this machine cannot use."""
    support: Sequence[KernelSpec] = ()
    """Helper kernels that `load` uses if they are cached. `KernelCache.build` stores them too."""


@dataclass(eq=False, repr=False)
class MemoryPlan(Action):
    """A kernel that is compiled in the process and never touches the disk."""

    _: KW_ONLY
    compile: Callable[[], tuple[Loaded, Inputs]]


@dataclass(eq=False, repr=False)
class Request:
    """A spec with its target and backend resolved, and its sources read and hooked."""

    spec: KernelSpec
    target: Target
    label: Label
    units: Sequence[Unit]
    watch: Watch
    """Takes whatever else the plan depends on, so that a memory hit notices a change."""
    cwd: str
    """Where relative paths in the flags start: the caller's folder when it asked."""

    def keyed(self, needs: Needs, roots: Mapping[str, str], **parts: str) -> dict[str, Any]:
        """The arguments for this request's `Action`, with more roots and changed parts."""
        if "arch" in needs.abi:  # Architectures are then variants of one request.
            parts["target"] = self.target.kind
        return vars(needs) | {
            "label": self.label,
            "parts": self.parts(**parts),
            "roots": {**self.roots(), **roots, **needs.roots},
            "units": self.units,
        }

    def parts(self, **overrides: str) -> dict[str, str]:
        """The parts of the key that all backends share. Empty ones are left out."""
        spec, units = self.spec, self.units
        parts = {
            "source": join([unit.key for unit in units]),
            "target": self.label.target,
            "backend": self.label.backend,
            "functions": join(sorted(set(spec.functions))),
            "flags": join(spec.flags),
            "link_flags": join(spec.link_flags),
            "defines": join([f"{name}={value}" for name, value in spec.defines.items()]),
            "include_dirs": str(len(spec.include_dirs) or ""),
            "source_dirs": " ".join([str(i) for i, unit in enumerate(units) if unit.folder]),
            "salt": spec.salt,
            **overrides,
        }
        return {name: value for name, value in parts.items() if value}

    def aimed_at(self, target: Target, needs: Needs) -> "Request":
        """A copy that builds for `target` in place of its own. `needs` is changed to say so."""
        if target == self.target:
            return self
        needs.assume(arch=",".join(target.archs))
        return replace(self, target=target, label=replace(self.label, target=str(target)))

    def read_flags(self) -> Flags:
        return read_flags(self.spec.flags, self.spec.link_flags, self.watch, self.cwd)

    def roots(self) -> dict[str, str]:
        """The folders of the sources and `include_dirs`, as named roots."""
        sources = {Root.SOURCE.at(i): u.folder for i, u in enumerate(self.units) if u.folder}
        return sources | self.include_roots()

    def include_roots(self) -> dict[str, str]:
        return {Root.INCLUDE.at(i): str(path) for i, path in enumerate(self.spec.include_dirs)}


@dataclass(eq=False, repr=False)
class Context(ToolContext):
    """What a cache lends to its backends."""

    precompile_headers: bool
    steps: Steps
    load_support: Callable[[KernelSpec], Any]
    """Loads a helper library through the cache, outside `stats`, `hook` and `on_miss`."""


class Backend:
    """Base of the built-in backends. A cache makes each one once, on first use."""

    memory = 0
    """Its compiler's peak, where that is above the platform's guess."""

    def __init__(self, context: Context, platform: Platform) -> None:
        self.context = context
        self.platform = platform

    def needs(self, target: Target) -> Needs | None:
        """None if they depend on the spec. A record alone cannot be judged then."""
        return None

    def _on(self, target: Target, needs: Needs) -> Needs:
        """A copy with the target's architectures. Only "this device" accepts other ones."""
        abi, compatible = self.platform.abi(target)
        accepted = compatible if target.device is not None else {}
        obstacle = partial(self.platform.obstacle, target)
        fits = ({**needs.abi, **abi}, {**needs.compatible, **accepted}, obstacle)
        return Needs(needs.roots, needs.toolchain, needs.missing_tool, *fits)

    def split(self, unit: Unit) -> list[Unit]:
        """The pieces of a source that are hooked and compiled separately."""
        return [unit]

    def plan(self, request: Request) -> Plan | MemoryPlan:
        raise NotImplementedError

    def describe(self) -> str:
        """For `doctor`: what it builds with here. Raises ToolchainError. Never imports torch."""
        raise NotImplementedError
