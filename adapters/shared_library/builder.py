"""A whole build: each source to an object, then the link."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from kernelcache.adapters.shared_library import command_lines, cxx, linker, objects
from kernelcache.adapters.shared_library.recipe import Glue, Recipe
from kernelcache.adapters.shared_library.runtime import Runtime
from kernelcache.adapters.shared_library.translation import Translation
from kernelcache.adapters.shared_library.workspace import Workspace
from kernelcache.adapters.steps import Step
from kernelcache.base.hashes import digest
from kernelcache.base.threads import in_parallel
from kernelcache.cache.action import Outputs

# The parts of a request that make no difference to an object, or that `_object_step` restates.
_NOT_FOR_OBJECTS = ("source", "source_dirs", "functions", "link_flags")


class Builder:
    """Builds the C family. A platform with its own compiler overrides `compile` and `link`."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def build(self, glue: Sequence[Glue], folder: Path) -> Outputs:
        recipe, space = self.recipe, Workspace(self.recipe, folder)
        sources = [Translation(unit, i, glue[i]) for i, unit in enumerate(recipe.request.units)]
        jobs: list[Callable[[], Outputs]] = [partial(self.compile, space, sources[0])]
        if len(sources) > 1:  # Stored one by one, so that an edit to one source compiles one.
            steps = map(self._object_step, sources)
            jobs = [partial(recipe.context.steps.obtain, step, folder) for step in steps]
        kept = []
        for runtime in (Runtime(recipe, text) for text in {each.runtime for each in glue} - {""}):
            if found := runtime.kept(folder):
                kept.append(found)
            else:
                jobs.append(partial(runtime.compile, folder))
        compiled = [*in_parallel(jobs), *kept]
        names = [f"kc.{index}.o" for index in range(len(compiled))]
        for name, built in zip(names, compiled, strict=True):
            built.library.path.rename(folder / name)
        if len(sources) > 1:
            for built in compiled[: len(sources)]:
                space.commands += built.commands
                space.log += built.log
        library = self.link(space, names)
        for built in compiled:
            library.inputs.update(built.inputs)
        return library

    def compile(self, space: Workspace, source: Translation) -> Outputs:
        """Compile one source to `objects.OBJECT` in the workspace."""
        if command_lines.is_objective(self.recipe, source.unit):
            language = "objective-c" if source.unit.is_c else "objective-c++"
            return objects.Compilation(space, source, language).plainly()
        if source.unit.is_c:
            return objects.Compilation(space, source, "c").plainly()
        return cxx.compile_cxx(space, source)

    def link(self, space: Workspace, names: Sequence[str]) -> Outputs:
        return linker.link(space, names)

    def _object_step(self, source: Translation) -> Step:
        action, unit = self.recipe.action, source.unit
        parts = {name: text for name, text in action.parts.items() if name not in _NOT_FOR_OBJECTS}
        parts["object"] = f"{unit.key}:{source.root}:{unit.on_disk}"
        return Step(
            label=replace(action.label, name=unit.name, kind="step"),
            parts=parts | {"glue": digest(source.glue._asdict())},
            roots=action.roots,
            toolchain=action.toolchain,
            abi=action.abi,
            build=lambda folder: self.compile(Workspace(self.recipe, folder), source),
        )
