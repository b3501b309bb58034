"""Objects to a shared library, and which files went into it."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace

from kernelcache.adapters.shared_library import command_lines
from kernelcache.adapters.shared_library.workspace import Workspace
from kernelcache.adapters.toolchain import processes, reports
from kernelcache.adapters.toolchain.arguments import (
    Role,
    library_files,
    parse_for_linker,
    values,
    words_of,
)
from kernelcache.adapters.toolchain.compilers import search
from kernelcache.adapters.toolchain.flags import SHARED_LIBRARY
from kernelcache.adapters.toolchain.input_recorder import InputRecorder, Place, below
from kernelcache.adapters.toolchain.roots import Root, link_name
from kernelcache.cache.action import Outputs

LIBRARY = "kernel.so"

_LIBRARY_NAME = re.compile(r"lib(.+)\.(a|so|dylib|tbd)")
_SHARED = re.compile(rf"{SHARED_LIBRARY}|.*\.tbd")
# Flags that every linker reads alike. With any other flag, a faster linker is not tried.
_ORDINARY = re.compile(
    r"-[lLOgfm](?!use-ld|lto)|-W(?!l,)|-Wl,(-rpath|--warn-unresolved)|-pthread|[^-].*\.(a|o|so)$|kc\."
)


def link(space: Workspace, objects: Sequence[str]) -> Outputs:
    recipe = space.recipe
    recorder = space.recorder()
    given = [*command_lines.inherited_link_flags(recipe), *recipe.flags.link]
    folders = [*recipe.sdk.library_dirs, *recipe.platform.library_roots]
    folders += recipe.roots_of(Root.ANNOUNCED_LIBRARIES)
    arguments = [
        *objects,
        *given,
        *(f"-L{link_name(root)}" for root in folders),
        *recipe.sdk.libraries,
        *recipe.platform.libraries,
        *["-lobjc"] * any(command_lines.is_objective(recipe, u) for u in recipe.request.units),
    ]
    start = [*recipe.host.command, *_defaults(space, given)]
    end = [*arguments, "-Wl,-t", "-o", LIBRARY]

    finished = None
    if (linker := recipe.host.fast_linker) and all(map(_ORDINARY.match, given)):
        quick = [f"-fuse-ld={linker.rpartition('.')[2]}"]
        # Loading gcc's plugin is a quarter of a small link, and only -flto's code needs it. If such
        # code is here all the same, the linker refuses it, and the second try has the plugin.
        if recipe.host.family == "gcc" and "-Wl,-z,now" in start and not _has_inputs(given):
            quick.append("-fno-use-linker-plugin")
        finished = space.run([*start, *quick, *end])
        recorder.note(("/", linker.lstrip("/")), system=True)
    if finished is None or (finished.failure and not finished.timed_out):
        finished = space.run([*start, *end])

    read, finished = _split_trace(recorder, finished)
    space.accept(finished, "linking")
    if not read:
        recorder.refuse("the linker does not report which files it read")
    _trace(space, recorder, read, arguments)
    return space.built(LIBRARY, recorder)


def _defaults(space: Workspace, given: Sequence[str]) -> list[str]:
    recipe = space.recipe
    quiet = ["-Qunused-arguments"] if recipe.host.family == "clang" else []
    # A sanitizer's run time comes from the program.
    strict = not (recipe.sdk.allow_undefined or any("-fsanitize" in word for word in given))
    if sys.platform == "darwin":
        return ["-dynamiclib", *quiet, *([] if strict else ["-undefined", "dynamic_lookup"])]
    # -z defs: a missing function fails the build, not the process at its first call.
    # -Bsymbolic: a kernel named like a function that is already loaded (`step`) is still itself.
    # -z now: a function that a system library has lost fails the load, which then rebuilds.
    lazy = not strict or any("unresolved" in word or "undefs" in word for word in given)
    checks = ["-Wl,-z,defs"] * strict + ["-Wl,-z,now"] * (not lazy)
    return ["-shared", *quiet, "-Wl,-Bsymbolic", *checks]


def _has_inputs(given: Sequence[str]) -> bool:
    return any(word.startswith("-l") or not word.startswith("-") for word in given)


def _split_trace(
    recorder: InputRecorder, finished: processes.Finished
) -> tuple[list[str], processes.Finished]:
    read, messages = [], []
    for line in finished.log.splitlines():
        paths = map(recorder.absolute, reports.traced_names(line))
        if path := next(filter(recorder.status, paths), None):
            read.append(path)
        elif not line.endswith((".ltrans.o", ".lto.o")) and " mode elf" not in line:
            messages.append(line + "\n")
    return list(dict.fromkeys(read)), replace(finished, log="".join(messages))


def _trace(
    space: Workspace, recorder: InputRecorder, read: Sequence[str], arguments: Sequence[str]
) -> None:
    recipe = space.recipe
    parsed = parse_for_linker(arguments)
    folders = [
        *map(space.place, values(parsed, Role.LIBRARY_FOLDER)),
        *((root, "") for root in recipe.variables.get("LIBRARY_PATH", ())),
        *((root, "") for root in recipe.host.roots if Root.SYSTEM_LIBRARIES.names(root)),
    ]
    asked = values(parsed, Role.LIBRARY)
    # The compiler adds libraries of its own, which one in a user's folder can shadow.
    implied = [match[1] for path in read if (match := _LIBRARY_NAME.match(os.path.basename(path)))]
    for name in dict.fromkeys([*asked, *implied, "m", "c"]):
        _trace_search(
            recorder, name, folders if name in asked else filter(recorder.is_user, folders)
        )

    for place in (*recipe.flags.compile_files, *recipe.flags.link_files):
        recorder.note(place)
        _check_readable(recorder, recorder.path(place))
    shared = [word for word in words_of(parsed) if word[:1] == "/" and _SHARED.fullmatch(word)]
    names = (name if "/" in name else f"ld.{name}" for name in values(parsed, Role.LINKER))
    linkers = [path for name in names for path in search(name, recipe.context.environ)[:1]]
    for path in (*shared, *linkers):
        recorder.note(("/", path.lstrip("/")), system=True)
    for path in read:
        # A shared library's code is not in ours: the loader finds whichever is current.
        if not _SHARED.fullmatch(path):
            for place in recorder.reported(path, folders):
                if recorder.is_user(place):
                    _check_readable(recorder, path)


def _trace_search(recorder: InputRecorder, name: str, folders: Iterable[Place]) -> None:
    for folder in folders:
        found = False
        for candidate in library_files(name):
            place = below(folder, candidate)
            shared = bool(recorder.status(recorder.path(place)) and _SHARED.fullmatch(candidate))
            found = found or recorder.status(recorder.path(place)) is not None
            if recorder.is_user(place) or not shared:
                recorder.note(place, system=shared)
        if found:
            return


def _check_readable(recorder: InputRecorder, path: str) -> None:
    """Refuse a link input that names others which the linker may not report."""
    if recorder.status(path):
        with open(path, "rb") as file:
            start = file.read(1 << 16)
        if start.startswith(b"!<thin>"):
            recorder.refuse(f"{path} is a thin archive, whose members live in other files")
        elif b"\0" not in start and re.search(rb"^[^\S\n]*+INCLUDE\s", start, re.MULTILINE):
            recorder.refuse(f"the linker script {path} includes another")
