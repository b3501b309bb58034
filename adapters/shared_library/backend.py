"""The base of every backend that builds a shared library."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kernelcache.adapters import DEFAULT_KIND, machine, targets
from kernelcache.adapters.calls.copies import own_path
from kernelcache.adapters.calls.symbols import check_function_names
from kernelcache.adapters.interface import Backend, Loaded, Plan, Request
from kernelcache.adapters.platforms import Target, import_object
from kernelcache.adapters.shared_library.recipe import Glue, NativePlatform, Recipe, Sdk
from kernelcache.adapters.sources import check_format
from kernelcache.adapters.toolchain import compilers
from kernelcache.adapters.toolchain.announced import announced_roots, own_roots
from kernelcache.base.forks import cached_property
from kernelcache.base.hashes import join
from kernelcache.cache.action import Action, Library, Needs, Outputs
from kernelcache.errors import LoadError, SpecError, ToolchainError

INCLUDE = os.path.join(os.path.dirname(os.path.dirname(os.path.realpath(__file__))), "include")

# Raise it with any change to a build's commands, generated text or headers in `INCLUDE` after which
# older entries must not be used. Those headers are not compared when an entry is looked up, so that
# an upgrade alone rebuilds nothing. A test holds the hash of all three.
RECIPE_VERSION = "3"
# The binding version names what a stored binary and the Python that calls it agree on: exported
# symbols, type codes and notes. It is in an entry's ABI, so it must fit even with no compiler.
# Raise it with any change to those. migrations/ says which older versions can still be called.
BINDING_ABI = {"binding": "2"}
_SOURCE_FORMATS = {"c", "c++", "cpp", "cu", "cuda", "source"}


class NativeBackend(Backend):
    """A subclass says what to build against, what to put around the sources, and how to load."""

    platform: NativePlatform

    def find_sdk(self) -> Sdk:
        raise NotImplementedError

    def glue(self, request: Request) -> Sequence[Glue]:
        """One for each unit. Called only for a build."""
        raise NotImplementedError

    def load(self, request: Request, library: Library) -> Loaded:
        raise NotImplementedError

    def describe(self) -> str:
        for target in self.platform.own_targets():
            self.platform.target_for(target, self._compilers)
        return ", ".join(map(str, self._compilers))

    def needs(self, target: Target) -> Needs:
        return self._needs_and_target(target)[0]

    def _needs_and_target(self, target: Target) -> tuple[Needs, Target]:
        needs = self._on(target, self._needs)
        if "native" in target.archs:
            needs.assume(cpu=self._cpu)
        if needs.missing_tool is None:
            try:
                target = self.platform.target_for(target, self._compilers)
            except ToolchainError as error:  # Another compiler's entry is then welcome.
                needs.missing_tool = error
        return needs, target

    def plan(self, request: Request) -> Plan:
        return self._plan(request, may_replan=True)

    def _plan(self, request: Request, *, may_replan: bool) -> Plan:
        kind = request.target.kind
        for unit in request.units:
            check_format(unit, _SOURCE_FORMATS, set())
            if targets.kind_of_file(unit.name.lower()) not in (None, DEFAULT_KIND, kind):
                raise SpecError(
                    f"{unit.name} is not C or C++, so it cannot be built for target {kind!r}"
                )
        check_function_names(request.spec.functions)
        flags, (needs, target) = request.read_flags(), self._needs_and_target(request.target)
        asked, request = request, request.aimed_at(target, needs)
        if "=native" in " ".join([*flags.compile, *flags.link]):
            needs.assume(cpu=self._cpu)
        keyed = request.keyed(
            needs, flags.roots, flags=join(flags.compile), link_flags=join(flags.link)
        )
        tools, platform = () if needs.missing_tool else self._compilers, self.platform

        def build(folder: Path) -> Outputs:
            if may_replan and self._have_changed(tools):
                return self._build_with_new_tools(plan, asked, folder)
            action = Action(**keyed)
            action.roots = {**action.roots, "kernelcache": INCLUDE}
            recipe = Recipe(self.context, request, action, tools, flags, self.sdk, platform)
            built: Outputs = import_object(platform.builder)(recipe).build(
                self.glue(request), folder
            )
            if self._have_changed(tools):
                built.inputs.untracked = "the compiler changed during the build"
            return built

        def load(library: Library) -> Loaded:
            if why := self.platform.mismatch(request.target):
                raise LoadError(why)
            return self.load(request, library)

        plan = Plan(**keyed, build=build, load=load)
        return plan

    def _have_changed(self, tools: Sequence[compilers.Tool]) -> bool:
        """Whether the compilers were replaced since this process identified them."""
        if all(tool.evidence.holds(self.context) for tool in tools):
            return False
        try:
            now = self.platform.find_compilers(self.context)
        except ToolchainError:
            return True
        return [(t.identity, t.roots) for t in now] != [(t.identity, t.roots) for t in tools]

    def _build_with_new_tools(self, plan: Plan, request: Request, folder: Path) -> Outputs:
        """`plan` is changed, so that the entry is stored under the compilers that built it."""
        for name in ("_compilers", "tools", "_needs", "sdk"):
            vars(self).pop(name, None)
        fresh = self._plan(request, may_replan=False)
        if fresh.missing_tool:
            raise fresh.missing_tool
        plan.toolchain, plan.abi, plan.roots = fresh.toolchain, fresh.abi, fresh.roots
        plan.label = fresh.label
        return fresh.build(folder)

    def path_to_load(self, request: Request, library: Library) -> str:
        owner = request.parts() | request.roots()
        return own_path(library.path, owner, self.context.steps.builds)

    @cached_property
    def sdk(self) -> Sdk:
        return self.find_sdk()

    @cached_property
    def tools(self) -> Needs:
        """What the compilers and their variables add to every plan."""
        environ = self.context.environ
        variables = compilers.variable_folders(environ)
        roots = {name: folder for folders in variables.values() for name, folder in folders.items()}
        try:
            tools = self._compilers
        except ToolchainError as error:
            # A wrapper that is not here may have asked for native code.
            roots |= own_roots(environ)
            return Needs(missing_tool=error, roots=roots, compatible={"cpu": self._cpu.__eq__})
        identity = {
            "recipe": RECIPE_VERSION,
            **compilers.identity(tools),
            **{name: f"{len(folders)}-folder" for name, folders in variables.items()},
        }
        for tool in reversed(tools):
            roots |= tool.roots
        if announced := announced_roots(environ, roots.values()):
            identity["environment folders"] = " ".join(announced)
            roots |= announced
        self.context.stamps.save()
        abi = {"cpu": self._cpu} if any(tool.native for tool in tools) else {}
        return Needs(toolchain=identity, roots=roots | own_roots(environ), abi=abi)

    @cached_property
    def _needs(self) -> Needs:
        sdk, tools, here = self.sdk, self.tools, machine.needs()
        return replace(
            tools,
            roots={**tools.roots, **sdk.include, **sdk.library_dirs},
            abi={**here.abi, **sdk.abi, **tools.abi},
            compatible={**here.compatible, **sdk.compatible, **tools.compatible},
        )

    @cached_property
    def _compilers(self) -> list[compilers.Tool]:
        return self.platform.find_compilers(self.context)

    @cached_property
    def _cpu(self) -> str:
        return machine.this_machine("cpu")["cpu"]
