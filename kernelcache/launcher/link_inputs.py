"""The inputs of a link: the files that the linker read, and those that could take their place.

shared_library/linker.py notes less, since a kernel need only run the same. A hit here must give the
very bytes that the linker would.
"""

import os
import re
from collections.abc import Mapping, Sequence

from kernelcache.adapters.toolchain.arguments import Role, library_files, values
from kernelcache.adapters.toolchain.input_recorder import InputRecorder, below
from kernelcache.launcher.command import CWD, Command

_LIBRARY_NAME = re.compile(r"lib(.+)\.(a|so)")


def note_link(
    recorder: InputRecorder, command: Command, system_roots: Mapping[str, str], read: Sequence[str]
) -> None:
    """Shared libraries count by their content too: the output has their symbols' versions."""
    if not read:
        recorder.refuse("the linker does not report which files it read")
    system = [(root, "") for root in system_roots if "lib" in root]
    given = [(root, "") for root in command.library_roots]
    for place in command.link_inputs:
        recorder.note(place)
    named = {recorder.file_id(recorder.path(place)) for place in command.link_inputs}

    # The compiler adds libraries and start-up files of its own, which the user's may shadow.
    libraries, files = values(command.options, Role.LIBRARY), []
    for path in map(command.path, read):
        if recorder.file_id(path) not in named - {None}:
            folders = [*given, *system]
            recorder.reported(path, [each for each in folders if _holds(recorder, each, path)])
            files.append(name := os.path.basename(path))
            libraries += [match[1]] if (match := _LIBRARY_NAME.fullmatch(name)) else []
        if recorder.status(path):
            with open(path, "rb") as file:
                if file.read(7) == b"!<thin>":
                    recorder.refuse(f"{path} is a thin archive, whose members live in other files")
    searched = [file for library in libraries for file in library_files(library)]
    for name in dict.fromkeys([*searched, *files]):
        # A linker script, such as libgcc_s.so, names files that are sought in the working folder.
        for folder in [*given, *system, *[(CWD, "")] * (name in files)]:
            recorder.note(below(folder, name))


def _holds(recorder: InputRecorder, folder: tuple[str, str], path: str) -> bool:
    beside = recorder.path(below(folder, os.path.basename(path)))
    return recorder.file_id(beside) == recorder.file_id(path)
