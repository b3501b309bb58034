"""Which places a compile's results are tied to, so that they must not be used after a move.

A search of the output cannot show that a path is absent, since a compiler may cut it up, hash it
or compress it. So a folder is free to move only if its path is not in the preprocessed text either,
and the compile has none of the other ways for a path to get in.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from kernelcache.adapters.toolchain.arguments import words_of
from kernelcache.adapters.toolchain.compilers import Tool
from kernelcache.base.stamps import ABSENT
from kernelcache.cache.action import Inputs
from kernelcache.launcher import deepgemm, renaming
from kernelcache.launcher.actions import OUTPUT, SOURCE, system_roots
from kernelcache.launcher.command import CWD, Command
from kernelcache.launcher.request import Request
from kernelcache.launcher.running import Compiled

# With these, the output or the messages hold paths in a form that no search finds.
_HIDES_PATHS = re.compile(
    r"-f(lto|sanitize|unique-internal|canon-prefix-map|diagnostics-absolute|message-length=[1-9]).*"
    r"|.*code=.*lto_.*|-G|--device-debug|--?(generate-line-|line)info"
)
_BITCODE = (b"BC\xc0\xde", b"\xde\xc0\x17\x0b")
_HIDING_NAMES = (b".gnu.lto_", b".gnu.offload_lto_", b"__omp_offloading_")
_DEBUG_SECTIONS = (b"debug_info", b"debug_line")
# Unlike `__FILE__`, these leave no path in preprocessed text.
_ASKS_FOR_PATHS = re.compile(r"__builtin_(FILE|source_location)\b")
# clang names a lambda after its file, whatever the prefix maps say.
_ASKS_FOR_NAMES = re.compile(r"__PRETTY_FUNCTION__|FUNCSIG|__builtin_(source_loc|dump_struct)")
# nvcc names what is private to a source after a hash of the source's real path.
_MODULE_NAME = re.compile(rb"_[0-9a-f]{8}_\d+_")
# The C library prints this path and no more, so it is in the output as plain text.
_ASSERTION = re.compile(r'''__assert_fail\s*\(\s*"(?:\\.|[^"\\])*+"\s*,\s*"[^"]*"''')
# Compilers write other characters as escapes, so a search ends at the first of them.
_PLAIN_START = re.compile(r"[ !#-\[\]-~]*")


def held_places(
    command: Command, tools: Sequence[Tool], compiled: Compiled, inputs: Inputs, said: str
) -> list[str]:
    """The names, as in `actions.places`. `said` is what a move cannot adjust of the messages."""
    folders = {**command.absolute_folders(), **system_roots(command, tools)}
    code = [path.read_bytes() for path in (compiled.output, *compiled.device_code)]
    if _may_hold_any(command, tools, code, compiled.texts, inputs):
        held = {*folders}
    else:
        texts = (text.encode("utf-8", "surrogateescape") for text in (*compiled.texts, said))
        held = _found(folders, [*code, *texts])
        if _has_debug_information(code[0]):
            held |= _unmapped(folders, command, "debug")
        if any(map(_ASKS_FOR_PATHS.search, compiled.texts)):
            held |= {*folders} if command.is_nvcc else _unmapped(folders, command, "macro")
    # DeepGEMM's source has a new path each time, so its names keep the hash of the first one.
    if command.is_nvcc and not deepgemm.is_kernel(command) and any(map(_MODULE_NAME.search, code)):
        held.add(SOURCE)
        # The name may also hold nvcc's process number, so that two such objects can be linked.
        if b"__cudaRegisterLinkedBinary" in code[0]:
            held.add(OUTPUT)
    return sorted(held)


def loose_names(
    request: Request, tools: Sequence[Tool], compiled: Compiled, inputs: Inputs, said: str
) -> list[str]:
    """The temporary names that the output has only as plain text, for debuggers and assertions."""
    command, output = request.command, compiled.output.read_bytes()
    folders = command.absolute_folders()
    names = {name for folder in folders.values() for name in renaming.temporary_names(folder)}
    names |= {request.temporary_source} - {""}
    if not names or command.is_nvcc or command.prefix_maps:
        return []
    if _has_debug_information(output):
        is_compressed = os.fsencode(folders[CWD]) not in output
        # A linker stores a string that ends another only once. Only gcc's DWARF 5 keeps the names
        # of folders apart from those of variables.
        is_apart = tools[0].family == "gcc" and b".debug_line_str" in output
        if is_compressed or (command.links and not is_apart):
            return []
    texts = compiled.texts
    if any(map(_ASKS_FOR_PATHS.search, texts)) or _may_hold_any(
        command, tools, [output], texts, inputs
    ):
        return []
    elsewhere = [
        *(_ASSERTION.sub("", text) for text in texts),
        *(said, *request.keyed, *system_roots(command, tools).values()),
        *(path for _, path, _ in inputs.user),
        *({*map(os.path.realpath, folders.values())} - {*map(os.path.normpath, folders.values())}),
    ]
    contents = [*map(os.fsencode, elsewhere), *(Path(p).read_bytes() for p in compiled.linked)]
    return sorted(name for name in names if not any(name.encode() in each for each in contents))


def _may_hold_any(
    command: Command,
    tools: Sequence[Tool],
    code: Sequence[bytes],
    texts: Sequence[str],
    inputs: Inputs,
) -> bool:
    """The output is asked as well as the options, since a wrapper may have added some."""
    words, (output, *device_code) = words_of(command.options), code
    is_c = all(path.endswith(".c") for _, path in command.sources)
    is_cxx = not is_c or "++" in command.compiler or "c++" in str(words)
    # The key has what a prefix map does to the command's own folders, and to no others.
    others = (f"/{path}" for root, path, digest in inputs.user if root == "/" and digest != ABSENT)
    olds = tuple(old for _, old, _ in command.prefix_maps)
    system = (f"{folder}/" for folder in system_roots(command, tools).values())
    return (
        any(map(_HIDES_PATHS.fullmatch, words))
        or output.startswith(_BITCODE)
        or any(name in output for name in _HIDING_NAMES)
        or ("-gz" in words and _has_debug_information(output))
        or any(map(_has_debug_information, device_code))
        or (tools[0].family == "clang" and is_cxx and any(map(_ASKS_FOR_NAMES.search, texts)))
        or any(path.startswith(olds) for path in (*others, *system))
    )


def _has_debug_information(code: bytes) -> bool:
    return any(section in code for section in _DEBUG_SECTIONS)


def _unmapped(folders: Mapping[str, str], command: Command, kind: str) -> set[str]:
    """The roots whose paths no prefix map of that kind, `debug` or `macro`, replaces."""
    options = ("-ffile-prefix-map", f"-f{kind}-prefix-map")
    mapped = tuple(old for option, old, _ in command.prefix_maps if option in options)
    return {root for root, path in folders.items() if not f"{path}/".startswith(mapped)}


def _found(folders: Mapping[str, str], contents: Sequence[bytes]) -> set[str]:
    return {
        root
        for root, folder in folders.items()
        if any(spelling in content for spelling in _spellings(folder) for content in contents)
    }


def _spellings(folder: str) -> set[bytes]:
    paths = {folder, os.path.normpath(folder), os.path.realpath(folder)}
    starts = {match[0].encode() for match in map(_PLAIN_START.match, paths) if match}
    # PTX has its strings as lists of numbers.
    return starts | {", ".join(map(str, start)).encode() for start in starts}
