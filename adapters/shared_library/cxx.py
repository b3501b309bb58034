"""Compiling C++ that may begin with heavy includes, so that no build waits for more than it must.

The first kernels with a set of includes are compiled plainly. If a job is spare, the source is also
preprocessed meanwhile. That gives its headers early, to be hashed while the compiler runs, and
shows whether an earlier kernel had the same opening, which is then precompiled in the background.

Once that header is stored, or `_HABIT` heavy kernels have had those includes, a source is
preprocessed first, and compiled with the header if there is one.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from kernelcache.adapters.shared_library import command_lines, objects, precompiled, preprocessed
from kernelcache.adapters.shared_library.translation import Translation, quoted
from kernelcache.adapters.shared_library.workspace import Workspace
from kernelcache.base.threads import in_parallel
from kernelcache.cache.action import Outputs

# About 0.3 s of parsing. Below it, a header of tens of megabytes saves too little.
_HEAVY_BYTES = 1_500_000
_HABIT = 3


def compile_cxx(space: Workspace, source: Translation) -> Outputs:
    recipe, notes = space.recipe, space.recipe.context.notes
    compilation = objects.Compilation(space, source, "c++")
    given = (argument.words[0] for argument in command_lines.given(recipe))
    if not (source.opening.includes and precompiled.is_possible(recipe, given)):
        return compilation.plainly()
    flags = precompiled.lasting_flags(command_lines.host_flags(recipe, "c++"))
    name = precompiled.note_name(recipe, flags, includes="\n".join(source.opening.includes))

    def header() -> precompiled.Header | None:
        text = compilation.preprocessed()
        if text is None or preprocessed.needs_the_source(text):
            return None
        cut = preprocessed.cut(text, quoted(source.shown), source.opening.lines)
        installed = precompiled.installed_folders(recipe)
        return cut and precompiled.Header(space, cut, flags, installed, ("habits", name, _HABIT))

    def look_ahead() -> None:
        compilation.trace_early()
        if compilation.recorder.size() > _HEAVY_BYTES and (wanted := header()):
            wanted.find(is_compiling=True)

    if (notes.read("habits", name) or 0) < _HABIT:
        built = compilation.plainly(meanwhile=look_ahead)
        if compilation.recorder.size() > _HEAVY_BYTES:
            notes.write("habits", name, min((notes.read("habits", name) or 0) + 1, _HABIT))
        return built

    wanted = header()
    stored = wanted and wanted.find()
    if wanted and stored:
        jobs: list[Callable[[], Any]] = [
            partial(wanted.compile_rest, stored),
            compilation.trace_early,
        ]
        if finished := in_parallel(jobs)[0]:
            return compilation.accept(compilation.preprocessing, finished)
    built = compilation.plainly(meanwhile=compilation.trace_early)
    if wanted and stored:  # By now the kernel is known to be good, so the failure was the header's.
        wanted.give_up()
    return built
