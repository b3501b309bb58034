"""Precompiled headers, for the includes that a second kernel begins with as well.

Why the result is the same as without one:

1. The whole source goes through the real preprocessor, with the flags of a plain compile. No macro,
   include guard or counter has to survive in a precompiled header, because none is left.
2. That text is cut in two. The opening is precompiled and stored under its own digest, so the
   compiler sees the very tokens of a plain compile, in the same order and under the same flags.
3. Besides declarations, only a `#pragma` carries over from one part to the next. An opening is
   precompiled only if each of its pragmas is known to end within it.
4. The opening's templates are instantiated with it only where instantiation.py finds that harmless.

This holds for gcc alone. clang expands macros in pragmas (`#pragma pack(N)`) when it compiles but
not when it preprocesses. Whatever goes wrong, the kernel is compiled plainly.
"""

import logging
import os
import re
import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace

from kernelcache.adapters.platforms import expected_memory
from kernelcache.adapters.shared_library import (
    command_lines,
    instantiation,
    objects,
    precompiler,
    preprocessed,
)
from kernelcache.adapters.shared_library.recipe import Recipe
from kernelcache.adapters.shared_library.workspace import Workspace
from kernelcache.adapters.toolchain.arguments import parse, words_of
from kernelcache.adapters.toolchain.processes import Finished
from kernelcache.adapters.toolchain.roots import Root, link_name
from kernelcache.base.hashes import digest
from kernelcache.base.threads import Scope
from kernelcache.cache.action import Outputs
from kernelcache.errors import KernelCacheError

log = logging.getLogger("kernelcache")

MOST_COUNTED = 5
"""Kernels with one opening are counted up to this number."""

_REST = "kc.after-opening.ii"
_PREPROCESSOR_FLAG = re.compile(r"-[DUI]|-i(system|quote|dirafter|nclude|macros)")
# Flags that work the same when preprocessing is a run of its own. Those left out change the
# preprocessor's output, read or record columns, or make errors of warnings.
_SEPARABLE_FLAG = re.compile(
    r"-[OmLl]|-std=|--param|-W(?!error|[pa],)|-(w|g[0-2]?|pipe|pthread|pedantic)$"
    r"|-f(?!(no-)?(input-charset|directives-only|preprocessed|debug-cpp|pch|working-directory"
    r"|track-macro|sanitize|profile|auto-profile|test-coverage|contract))"
)


def is_possible(recipe: Recipe, flags: Iterable[str]) -> bool:
    """Whether the host compiler can precompile under `flags`, each without its separate value."""
    words = [*(word for word in recipe.host.command if word.startswith("-")), *flags]
    return (
        recipe.context.precompile_headers
        and recipe.host.family == "gcc"
        and not recipe.flags.untracked
        and all(_PREPROCESSOR_FLAG.match(word) or _SEPARABLE_FLAG.match(word) for word in words)
    )


def lasting_flags(flags: Sequence[str]) -> list[str]:
    """The flags that still matter once the text is preprocessed."""
    return words_of(a for a in parse(flags) if not _PREPROCESSOR_FLAG.match(a.words[0]))


def note_name(recipe: Recipe, flags: Sequence[str], **parts: str) -> str:
    return digest({**parts, "flags": shlex.join(flags), "tools": digest(recipe.action.toolchain)})


class Header:
    """The precompiled header for the opening of one kernel. Making this counts the kernel.

    `flags` are the compile's `lasting_flags`, and `installed` its `installed_folders`. `announce`
    is a note to write once it is stored.
    """

    def __init__(
        self,
        space: Workspace,
        cut: preprocessed.Cut,
        flags: Sequence[str],
        installed: tuple[str, ...],
        announce: tuple[str, str, object] | None = None,
    ) -> None:
        self._space, self._cut, self._announce = space, cut, announce
        self._steps, self._notes = space.recipe.context.steps, space.recipe.context.notes
        self._flags, job = list(flags), None
        if instantiation.is_harmless(cut, flags, installed):
            job = self._job_for(cut.opening + instantiation.PRAGMA)
        if job is None or self._notes.read("openings", job.note) == precompiler.UNUSABLE:
            job = self._job_for(cut.opening)
        self._job = job
        seen = self._notes.read("openings", self._job.note) or {"by": [], "usable": True}
        kernel = space.recipe.action.request
        if seen["usable"] and len(seen["by"]) < MOST_COUNTED and kernel not in seen["by"]:
            seen["by"].append(kernel)
            self._notes.write("openings", self._job.note, seen)
        self._kernels = len(seen["by"])

    def find(self, *, is_compiling: bool = False, waits_from: int = 2) -> Outputs | None:
        """The stored header. If a second kernel has this opening and it is absent, it is begun.

        That is done in the background, if a job is spare beside this kernel's, which may be
        compiling already. If none is, a kernel that has not begun waits for the header, once
        `waits_from` kernels have had this opening.
        """
        if self._kernels < 2:
            return None
        steps, job = self._steps, self._job
        step = job.step(steps.builds)
        with suppress(KernelCacheError):
            if header := steps.shared(step, build=False):
                return header
        if not os.access(steps.builds.store.staging, os.W_OK, effective_ids=True):
            return None  # Each build would make a header that cannot be stored.
        begun = steps.precompiling.get(job.note)
        if (begun and begun.is_alive()) or steps.builds.is_claimed(step):
            return None
        if directive := preprocessed.lasting_directive(self._cut.opening):
            log.debug("not precompiling headers that have %s", directive)
            self.give_up()
            return None
        room = Scope.current().capacity.has_room(1 if is_compiling else 2, job.memory)
        if room and precompiler.can_start():
            log.info("beginning a precompiled header for later builds")
            with suppress(OSError):
                job.start(steps)
                return None
        return None if is_compiling or self._kernels < waits_from else job.run(steps)

    def compile_rest(self, header: Outputs) -> Finished | None:
        """Compile what follows the opening to `objects.OBJECT`. None means: compile plainly."""
        space = self._space
        # Named by its content, in case a wrapper such as ccache goes by the text alone.
        space.link(link := f"kc.{self._job.note}.gch", header.library.path)
        # With this pragma, a header that gcc cannot use is an error, and is never passed over.
        space.write(
            _REST, f'# 1 "kc.unit.cpp"\n#pragma GCC pch_preprocess "{link}"\n{self._cut.rest}'
        )
        words = [*self._flags, "-fpreprocessed", "-x", "c++-cpp-output", "-c", _REST]
        finished = objects.run_compiler(space, words, objects.OBJECT)
        if finished.failure and not finished.timed_out:
            log.debug("not using a precompiled header: %s", space.tidy(finished.log))
            return None
        return finished

    def give_up(self) -> None:
        """For a header that failed with a kernel which then compiled plainly."""
        self._notes.write("openings", self._job.note, precompiler.UNUSABLE)

    def _job_for(self, text: str) -> precompiler.Job:
        space, flags = self._space, self._flags
        recipe, action = space.recipe, space.recipe.action
        parts = {"preprocessed": digest({"text": text}), "flags": shlex.join(flags)}
        return precompiler.Job(
            text=text,
            compiler=list(recipe.host.command),
            flags=[*flags, *command_lines.debug_paths(space)],
            folder=str(space.folder),
            environ=space.environ,
            memory=expected_memory(action.label),
            label=asdict(replace(action.label, name="precompiled header", kind="step")),
            parts=parts,
            toolchain=dict(action.toolchain),
            abi={name: value for name, value in action.abi.items() if name != "arch"},
            note=note_name(recipe, flags, text=parts["preprocessed"]),
            announce=self._announce,
        )


def installed_folders(recipe: Recipe) -> tuple[str, ...]:
    """Those of the compiler's, the framework's and our own headers, as line markers spell them."""
    linked = ["kernelcache", *recipe.sdk.include, *recipe.platform.header_roots]
    system = (root for root in recipe.roots_of(Root.SYSTEM_HEADERS) if root not in recipe.aliases)
    folders = [*map(link_name, linked), *(recipe.action.roots[root] for root in system)]
    return tuple(f"{folder.rstrip('/')}/" for folder in folders)
