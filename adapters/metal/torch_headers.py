"""torch's own Metal headers, such as `c10/metal/utils.h`, which `compile_shader` always finds."""

import re
from collections.abc import Mapping
from dataclasses import replace

from kernelcache.adapters.metal.inliner import inline
from kernelcache.adapters.metal.options import Options
from kernelcache.adapters.packages import find_package
from kernelcache.adapters.sources import Unit
from kernelcache.adapters.toolchain.input_recorder import InputRecorder

_ROOT = "torch"
_INCLUDE = re.compile(r'include[ \t(]*+[<"](c10|ATen|torch)/')


def find_root() -> dict[str, str]:
    """torch's include folder as a named root, if torch is installed. Does not import it."""
    return {_ROOT: f"{folder}/include"} if (folder := find_package("torch")) else {}


def inline_all(
    unit: Unit, root: str, options: Options, recorder: InputRecorder, roots: Mapping[str, str]
) -> tuple[str, Options]:
    """As `inline`, and also gives the options to compile with.

    torch's folder is searched last, and only for a source that asks for one of its headers, so that
    no other entry depends on torch.
    """
    text = inline(unit, root, options, recorder)
    if _ROOT not in roots or not _INCLUDE.search(text):
        return text, options
    search = replace(options.search, angle=[*options.search.angle, (_ROOT, "")])
    options = replace(options, search=search)
    return inline(unit, root, options, recorder), options
