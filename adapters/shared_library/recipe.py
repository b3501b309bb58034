"""What a build of a shared library is given: by the backend, the platform and the request."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kernelcache.adapters.interface import Context, Request
from kernelcache.adapters.platforms import Platform, Target
from kernelcache.adapters.toolchain.announced import own_roots
from kernelcache.adapters.toolchain.arguments import Argument
from kernelcache.adapters.toolchain.compilers import Tool, ToolContext, variable_folders
from kernelcache.adapters.toolchain.flags import Flags
from kernelcache.adapters.toolchain.host_compiler import find_host_compiler
from kernelcache.adapters.toolchain.roots import Root
from kernelcache.base.forks import cached_property
from kernelcache.cache.action import Action


class Glue(NamedTuple):
    """Text that a backend puts around one source."""

    before: str = ""
    after: str = ""
    runtime: str = ""
    """The source of one more object that the library then needs; see runtime.py."""


@dataclass(eq=False, repr=False)
class Sdk:
    """The headers and libraries that a backend builds against. Its folders are named roots."""

    include: Mapping[str, str] = field(default_factory=dict)
    library_dirs: Mapping[str, str] = field(default_factory=dict)
    flags: Sequence[str] = ()
    """They come before the user's, which can override them."""
    libraries: Sequence[str] = ()
    """They come after the user's link flags."""
    allow_undefined: bool = False
    abi: Mapping[str, str] = field(default_factory=dict)
    compatible: Mapping[str, Callable[[str], bool]] = field(default_factory=dict)


class NativePlatform(Platform):
    """A platform whose kernels can be shared libraries, which the host compiler links."""

    builder = "kernelcache.adapters.shared_library.builder:Builder"
    """The class that compiles each source. It is imported for the first build."""
    header_roots: tuple[str, ...] = ()
    library_roots: tuple[str, ...] = ()
    """With `header_roots`, the roots of its own compiler that the host compiler searches too."""
    libraries: tuple[str, ...] = ()

    def find_compilers(self, context: ToolContext) -> list[Tool]:
        """Any compiler of its own, then the host compiler. Raises ToolchainError."""
        return [find_host_compiler(context)]

    def target_for(self, target: Target, compilers: Sequence[Tool]) -> Target:
        """What these compilers build when `target` is asked for. Raises ToolchainError."""
        return target

    def own_targets(self) -> list[Target]:
        """The devices of this machine for which `target_for` may fail."""
        return []

    def target_flags(self, target: Target) -> list[str]:
        """The host compiler's flags for the target's architectures."""
        return []

    def for_host(self, argument: Argument) -> list[Argument]:
        """What the host compiler gets of a flag that is meant for every compiler."""
        return [argument]


@dataclass(eq=False, repr=False)
class Recipe:
    """All that one build of a shared library is made from."""

    context: Context
    request: Request
    action: Action
    compilers: Sequence[Tool]
    flags: Flags
    sdk: Sdk = field(default_factory=Sdk)
    platform: NativePlatform = field(default_factory=lambda: NativePlatform(""))

    @property
    def host(self) -> Tool:
        return self.compilers[-1]

    def roots_of(self, kind: Root) -> list[str]:
        return list(filter(kind.names, self.action.roots))

    @cached_property
    def variables(self) -> dict[str, dict[str, str]]:
        """The roots of each variable, such as CPATH, whose folders are among the action's."""
        found = variable_folders(self.context.environ).items()
        return {name: roots for name, roots in found if roots.keys() <= self.action.roots.keys()}

    @cached_property
    def user_roots(self) -> dict[str, str]:
        from_variables = {n: f for roots in self.variables.values() for n, f in roots.items()}
        return self.request.roots() | self.flags.roots | from_variables

    @cached_property
    def system_roots(self) -> dict[str, str]:
        return {n: f for n, f in self.action.roots.items() if n not in self.user_roots}

    @cached_property
    def aliases(self) -> dict[str, str]:
        """For each system root that is a folder of the user's own, its name in `own_roots`."""
        own = own_roots(self.context.environ).items()
        names = {folder: name for name, folder in own if name in self.action.roots}
        roots = (item for item in self.system_roots.items() if item[0] not in self.sdk.include)
        return {root: names[folder] for root, folder in roots if folder in names}
