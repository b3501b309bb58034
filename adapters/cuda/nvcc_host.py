"""nvcc's last pass, with a precompiled header.

cudafe++ prints the whole source again as C++, headers and all, and the host compiler compiles that.
What comes from installed headers is often the same text as in another kernel; see precompiled.py.
"""

import os
import re
from collections.abc import Sequence

from kernelcache.adapters.cuda.nvcc_passes import KEPT, Passes
from kernelcache.adapters.shared_library import command_lines, precompiled, preprocessed
from kernelcache.adapters.toolchain.arguments import Role, parse, words_of

_PREPROCESSED = "kc.host.ii"
# How the names start that gcc and cudafe++ give to text of their own.
_GENERATED = ("<", "nvcc_internal_")


def compile_host_code(passes: Passes, source_name: str) -> None:
    """Run the last pass. `source_name` is that of the file which nvcc was given."""
    header = _header(passes, source_name)
    stored = header and header.find(waits_from=precompiled.MOST_COUNTED)
    if header and stored and (finished := header.compile_rest(stored)):
        passes.add(finished)
    elif not passes.add(passes.run(passes.last)).failure and header and stored:
        header.give_up()  # The kernel is good, so the failure was the header's.


def _header(passes: Passes, source_name: str) -> precompiled.Header | None:
    space, compiler = passes.space, passes.last[0]
    arguments = [a for a in parse(passes.last[1:]) if a.role is not Role.OUTPUT]
    # The header adds the flags that name the workspace by itself.
    not_flags = {("-x", "c++"), ("-Xpreprocessor", "-v"), *zip(command_lines.debug_paths(space))}
    flags = [a for a in arguments if a.words not in not_flags and not a.words[0].startswith(KEPT)]
    if not precompiled.is_possible(space.recipe, (a.words[0] for a in flags)):
        return None
    words = [compiler, *words_of(arguments), "-fno-working-directory", "-E", "-o", _PREPROCESSED]
    if passes.run(words).failure or preprocessed.needs_the_layout(
        text := space.read(_PREPROCESSED)
    ):
        return None
    top = passes.variables.get("TOP", "")
    toolkit = (f"{top}/", f"{os.path.realpath(top)}/") if top else ()
    installed = (*precompiled.installed_folders(space.recipe), *toolkit, f"{KEPT}/")
    cut = _cut(text, (*installed, f'{source_name}"', *_GENERATED))
    if cut is None:
        return None
    # The last lines specialize each kernel template that is used, as CUB's always are. That must
    # come before any instantiation, which an empty list of folders rules out.
    trusted = () if "__wrapper__device_stub_" in cut.opening else installed
    return precompiled.Header(space, cut, precompiled.lasting_flags(words_of(flags)), trusted)


def _cut(text: str, starts: Sequence[str]) -> preprocessed.Cut | None:
    """Cut before the first line from a file whose name has none of these starts."""
    marker = re.search(rf'\n# \d++ "(?!{"|".join(map(re.escape, starts))})', text)
    return marker and preprocessed.Cut(text[: marker.start() + 1], text[marker.start() + 1 :])
