"""Precompiled headers, for the includes that a second kernel begins with as well.

Why the result is the same as without one:

1. The whole source goes through the real preprocessor, with the flags of a plain compile. No macro,
   include guard or counter has to survive in a precompiled header, because none is left.
2. That text is cut in two. The opening is precompiled and stored under its own digest, so the
   compiler sees the very tokens of a plain compile, in the same order and under the same flags.
3. Besides declarations, only a `#pragma` carries over from one part to the next. An opening is
   precompiled only if each of its pragmas is known to end within it.

This holds for gcc alone. clang expands macros in pragmas (`#pragma pack(N)`) when it compiles but
not when it preprocesses. Whatever goes wrong, the kernel is compiled plainly.

Precompiling takes over twice as long as a plain compile. So it runs in the background, on a spare
job, while kernels go on being compiled plainly. Nothing waits for it until `_HABIT` kernels have
had the same opening. From then on the program's end waits for it, and so does a build that has no
job to spare.
"""

import logging
import re
import shlex
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from kernelcache.adapters.platforms import expected_memory
from kernelcache.adapters.shared_library import command_lines, objects, preprocessed
from kernelcache.adapters.shared_library.recipe import Recipe
from kernelcache.adapters.shared_library.translation import Translation, quoted
from kernelcache.adapters.shared_library.workspace import Workspace
from kernelcache.adapters.steps import Step
from kernelcache.adapters.toolchain.arguments import parse, words_of
from kernelcache.base.background import Background
from kernelcache.base.hashes import digest
from kernelcache.base.threads import Scope, in_parallel
from kernelcache.cache.action import Outputs
from kernelcache.errors import CompileError, KernelCacheError

log = logging.getLogger("kernelcache")

# About 0.3 s of parsing. Below it, a header of tens of megabytes saves too little.
_HEAVY_BYTES = 1_500_000
# This many plain compiles of one opening cost about as much as precompiling it.
_HABIT = 3
_SOURCE = "kc.unit.cpp"
_PREPROCESSED = "kc.unit.ii"
_REST = "kc.after-opening.ii"
_PREPROCESSOR_FLAG = re.compile(r"-[DUI]|-i(system|quote|dirafter|nclude|macros)")
# Flags that work the same when preprocessing is a run of its own. Those left out change the
# preprocessor's output, read or record columns, or make errors of warnings.
_SEPARABLE_FLAG = re.compile(
    r"-[OmLl]|-std=|--param|-W(?!error|[pa],)|-(w|g[0-2]?|pipe|pthread|pedantic)$"
    r"|-f(?!(no-)?(input-charset|directives-only|preprocessed|debug-cpp|pch|working-directory"
    r"|track-macro|sanitize|profile|auto-profile|test-coverage|contract))"
)


def compile_cxx(space: Workspace, source: Translation) -> Outputs:
    """Compile C++, with a precompiled header if other kernels began with the same heavy includes.

    The first such kernel leaves a note, and the second begins the precompiling.
    """
    recipe = space.recipe
    if not (_may_precompile(recipe) and source.opening.includes):
        return objects.compile_plainly(space, source, "c++")[0]
    notes = recipe.context.notes
    includes = _note_name(recipe, includes="\n".join(source.opening.includes))
    if not notes.read("heavy", includes):
        built, recorder = objects.compile_plainly(space, source, "c++")
        if recorder.size() > _HEAVY_BYTES:
            notes.write("heavy", includes, True)
            _Attempt(space, source).count_kernels()
        return built

    attempt = _Attempt(space, source)
    header = attempt.header()
    if header and (precompiled := attempt.compile(header)):
        return precompiled
    built = objects.compile_plainly(space, source, "c++")[0]
    if header:  # By now the kernel is known to be good, so the failure was the header's.
        attempt.give_up()
    return built


def _may_precompile(recipe: Recipe) -> bool:
    in_command = [word for word in recipe.host.command if word.startswith("-")]
    words = [*in_command, *(argument.words[0] for argument in command_lines.given(recipe))]
    return (
        recipe.context.precompile_headers
        and recipe.host.family == "gcc"
        and not recipe.flags.untracked
        and all(_PREPROCESSOR_FLAG.match(word) or _SEPARABLE_FLAG.match(word) for word in words)
    )


def _compiler_flags(recipe: Recipe) -> list[str]:
    """The flags that still matter once the text is preprocessed."""
    arguments = parse(command_lines.host_flags(recipe, "c++"))
    return words_of(a for a in arguments if not _PREPROCESSOR_FLAG.match(a.words[0]))


def _note_name(recipe: Recipe, **parts: str) -> str:
    flags = shlex.join(_compiler_flags(recipe))
    return digest({**parts, "flags": flags, "tools": digest(recipe.action.toolchain)})


class _Attempt:
    """One source, preprocessed and cut."""

    def __init__(self, space: Workspace, source: Translation) -> None:
        self._space, self._source, self._recipe = space, source, space.recipe
        self._steps, self._recorder = space.recipe.context.steps, space.recorder()
        self._texts = source.write(space, _SOURCE, {})
        flags = [*objects.source_flags(space, source), "-fno-working-directory"]
        self._finished = objects.run_compiler(space, "c++", flags, _SOURCE, _PREPROCESSED, "-E")
        if self._finished.timed_out:
            space.accept(self._finished, f"compiling {source.unit.name}")
        self._cut = None
        if not self._finished.failure:
            text = space.read(_PREPROCESSED)
            if not preprocessed.needs_the_source(text):
                self._cut = preprocessed.cut(text, quoted(source.shown), source.opening.lines)
        self._parts = {
            "preprocessed": digest({"text": self._cut.opening if self._cut else ""}),
            "flags": shlex.join(_compiler_flags(self._recipe)),
        }
        self._name = _note_name(self._recipe, **self._parts)

    def count_kernels(self) -> int:
        """How many kernels have had this very opening, this one included, up to `_HABIT`."""
        if self._cut is None:
            return 0
        notes = self._recipe.context.notes
        seen = notes.read("openings", self._name) or {"by": [], "usable": True}
        kernel = self._recipe.action.request
        if seen["usable"] and len(seen["by"]) < _HABIT and kernel not in seen["by"]:
            seen["by"].append(kernel)
            notes.write("openings", self._name, seen)
        return len(seen["by"])

    def give_up(self) -> None:
        self._recipe.context.notes.write("openings", self._name, {"by": [], "usable": False})

    def header(self) -> Outputs | None:
        """The precompiled opening, if it is stored or worth waiting for. May start a job for it."""
        if (kernels := self.count_kernels()) < 2:
            return None
        steps, plan = self._steps, self._recipe.action
        step = Step(
            label=replace(plan.label, name="precompiled header", kind="step"),
            parts=self._parts,
            roots={},
            toolchain=plan.toolchain,
            abi={name: value for name, value in plan.abi.items() if name != "arch"},
            build=self._precompile,
        )
        if header := self._obtain(step, build=False):
            return header
        job = steps.in_background.get(step.request)
        if not (job and job.running):
            if steps.builds.is_claimed(step):
                return None
            if not Scope.current().capacity.has_room(2, expected_memory(plan.label)):
                return self._obtain(step, build=True) if kernels >= _HABIT else None
            what = "a precompiled header for later builds"
            log.info("beginning %s", what)
            job = Background(what, partial(self._obtain, step, build=True))
            steps.in_background[step.request] = job
        job.finish_at_exit = kernels >= _HABIT
        return None

    def _obtain(self, step: Step, *, build: bool) -> Outputs | None:
        header = None
        try:
            header = self._steps.shared(step, build=build)
        except KernelCacheError as error:
            log.debug("not using a precompiled header: %s", error)
        stopped = Scope.current().cancelled or self._steps.builds.store.absence()
        if build and not (header or stopped):
            self.give_up()
        return header

    def compile(self, header: Outputs) -> Outputs | None:
        assert self._cut is not None
        space = self._space
        # Named by its content, in case a wrapper such as ccache goes by the text alone.
        space.link(link := f"kc.{self._name}.gch", header.library.path)
        # With this pragma, a header that gcc cannot use is an error, and is never passed over.
        start = f'# 1 "{_SOURCE}"\n#pragma GCC pch_preprocess "{link}"\n'
        space.write(_REST, start + self._cut.rest)
        flags, read = _compiler_flags(self._recipe), space.read_depfile()
        run = partial(objects.run_on_preprocessed, space, "c++-cpp-output", flags)

        def trace() -> None:
            text = partial(map, space.read, [_PREPROCESSED])
            objects.trace(space, self._recorder, self._texts, self._finished.log, read, text)

        jobs: list[Callable[[], Any]] = [partial(run, _REST, objects.OBJECT), trace]
        finished, _ = in_parallel(jobs)
        if finished.failure and not finished.timed_out:
            log.debug("not using a precompiled header: %s", space.tidy(finished.log))
            return None
        for each in (self._finished, finished):
            space.accept(each, f"compiling {self._source.unit.name}")
        return space.built(objects.OBJECT, self._recorder)

    def _precompile(self, folder: Path) -> Outputs:
        """The header has no inputs but its text, which is in its key."""
        assert self._cut is not None
        if directive := preprocessed.lasting_directive(self._cut.opening):
            raise CompileError(f"the headers have {directive}", [], "")
        space = Workspace(self._recipe, folder)
        space.write("kc.opening.ii", self._cut.opening)
        finished = objects.run_on_preprocessed(
            space, "c++-header", _compiler_flags(self._recipe), "kc.opening.ii", "kc.opening.gch"
        )
        space.accept(finished, "precompiling headers")
        if self._steps.builds.store.absence():  # Storing would bring a deleted folder back.
            raise CompileError("the cache was deleted meanwhile")
        return space.built("kc.opening.gch", space.recorder())
