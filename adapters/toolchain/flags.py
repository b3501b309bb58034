"""Taking the paths out of a spec's flags.

Each folder that a flag names becomes a root, `argN`, and the flag refers to it as `kc.argN`. That
is what is keyed, so a moved project still hits. It is also what runs: the build folder has a link
of that name.
"""

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from kernelcache.adapters.toolchain.arguments import (
    FILES,
    FOLDERS,
    ROLES,
    WITH_VALUE,
    Role,
    read_word,
)
from kernelcache.adapters.toolchain.input_recorder import Place
from kernelcache.adapters.toolchain.roots import Root, link_name
from kernelcache.adapters.toolchain.texts import read_text
from kernelcache.base.host import working_folder
from kernelcache.base.stamps import Watch
from kernelcache.errors import SpecError

_TEXT_ROLES = (Role.DEFINE, Role.UNDEFINE, Role.LIBRARY, Role.NAME)
_FORWARDED_LISTS = ("-Wl,", "-Wp,", "-Wa,", "-Xcompiler=", "-Xcompiler,", "-Xlinker=", "-Xlinker,")
# Inside `-Wp,`, even -MD and -MMD take the depfile's name.
_DEPFILE_IN_LIST = r",-M(?:M?D|[FTQ]),[^,]*|,-M[^,]*"
_SOURCES = (".c", ".cc", ".cpp", ".cxx", ".cu", ".s", ".S")
SHARED_LIBRARY = r".*\.(so(\.\d+)*|dylib)"
# Each of these starts a flag that makes a compiler read files which it does not report.
_UNTRACKABLE = (
    *("-B", "-specs", "--specs", "-wrapper", "--config", "--gcc-toolchain", "-iprefix"),
    *("-fplugin", "-fpass-plugin", "-fmodule", "-fcxx-modules", "-fprebuilt-module"),
    *("-include-pch", "-ivfsoverlay", "-fbranch-probabilities", "-ccbin", "--compiler-bindir"),
)
_LINKER_MODES = ("-Bstatic", "-Bdynamic", "-Bsymbolic", "-Bno-symbolic", "-Bshareable", "-Bgroup")
_UNNAMED_PROFILE = r"-fprofile-(instr-|sample-)?use($|=(?!.*\.prof(data)?$))|-fauto-profile$"
# Response files may name one another; this only has to stop a cycle.
_MAX_NESTING = 16


@dataclass(eq=False, repr=False)
class Flags:
    """Flags with names in the place of their paths."""

    compile: list[str] = field(default_factory=list)
    link: list[str] = field(default_factory=list)
    roots: dict[str, str] = field(default_factory=dict)
    compile_files: list[Place] = field(default_factory=list)
    """The files that flags name, each as a root and a name."""
    link_files: list[Place] = field(default_factory=list)
    untracked: str | None = None


def read_flags(flags: Sequence[str], link_flags: Sequence[str], watch: Watch, base: str) -> Flags:
    """Relative paths start from `base`. `watch` then holds while that is the current folder."""
    result = Flags()
    if flags or link_flags:
        result.compile = _Rewriter(result, result.compile_files, watch, base).rewrite(flags)
        result.link = _Rewriter(result, result.link_files, watch, base).rewrite(link_flags)
    return result


def _start_of_list(word: str) -> str:
    """Such as `-Wl,` or `--ptxas-options=`, if `word` forwards a list of flags to another tool."""
    tool, is_list, _ = word.partition("-options=")
    if is_list and tool.startswith("--") and tool[2:].isidentifier():
        return tool + is_list
    return next(filter(word.startswith, _FORWARDED_LISTS), "")


def _is_untrackable(word: str) -> bool:
    if word.startswith(_UNTRACKABLE):
        return not word.startswith(_LINKER_MODES)
    return "profile" in word and re.match(_UNNAMED_PROFILE, word) is not None


class _Rewriter:
    """Goes word by word, since an option and its value can be in two lists: `-Wl,-L -Wl,dir`."""

    def __init__(self, flags: Flags, files: list[Place], watch: Watch, base: str) -> None:
        self._flags = flags
        self._files = files
        self._watch = watch
        self._base = base
        self._previous = ""

    def rewrite(self, words: Iterable[str], depth: int = 0) -> list[str]:
        rewritten: list[str] = []
        remaining = iter(words)
        for word in remaining:
            role = ROLES.get(word)
            if word.startswith("@") and not word.startswith(("@loader_path", "@rpath", "@exec")):
                rewritten += self.rewrite(self._response_file(word[1:], depth), depth + 1)
            elif role is Role.RESPONSE_FILE:
                name = next(remaining, "")
                rewritten += self.rewrite(self._response_file(name, depth), depth + 1)
            elif role in (Role.FOR_HOST, Role.FOR_TOOL):
                rewritten += [word, self._list(next(remaining, ""), word == "-Xcompiler")]
            elif role is Role.OUTPUT:
                raise SpecError(f"remove {word} from the flags: kernelcache chooses the output")
            elif role is Role.DEPFILE and word in WITH_VALUE:
                next(remaining, None)
            elif start := _start_of_list(word):
                kept = re.sub(_DEPFILE_IN_LIST, "", word) if start == "-Wp," else word
                if kept != "-Wp":
                    rewritten.append(start + self._list(kept[len(start) :], True))
            elif word and role is not Role.DEPFILE:
                rewritten.append(self._word(word))
        return rewritten

    def _list(self, text: str, commas: bool) -> str:
        return ",".join(map(self._word, text.split(",") if commas else [text]))

    def _response_file(self, name: str, depth: int) -> list[str]:
        if depth == _MAX_NESTING:
            raise SpecError(f"the response file {name} names itself")
        path = self._absolute(name)
        self._watch.add(path)
        try:
            return shlex.split(read_text(path))
        except ValueError as error:
            raise SpecError(f"cannot split the response file {path}: {error}") from None

    def _word(self, word: str) -> str:
        awaited, self._previous = ROLES.get(self._previous), word
        if awaited in _TEXT_ROLES or word.startswith(("-D", "-U")):
            return word
        if awaited in FOLDERS:
            return self._folder(word)
        if ROLES.get(word) in (*FOLDERS, *FILES):
            return word
        if _is_untrackable(word) or (
            word.startswith("@") and os.path.isfile(self._absolute(word[1:]))
        ):
            why = f"the flag {word} makes the compiler read what it does not report"
            self._flags.untracked = why
            return word
        if not word.startswith("-"):
            if word.endswith(_SOURCES) and awaited not in FILES:
                raise SpecError(f"{word} is a source file; put it in source=, as a Path")
            return self._file(word)
        role, value, _ = read_word(word)
        prefix = word[: len(word) - len(value)]
        if role in FOLDERS:
            return prefix + self._folder(value)
        name, equals, value = word.partition("=")
        if equals and ("." in value or "/" in value):
            return name + equals + self._file(value)
        prefix = prefix.removesuffix("=")
        return prefix + self._file(word[len(prefix) :]) if role in FILES else word

    def _folder(self, name: str) -> str:
        if name.startswith(("=", "$SYSROOT")) or name == "-":
            return name
        return link_name(self._root(self._absolute(name)))

    def _file(self, name: str) -> str:
        """A word that turns out to name no file stays as it is."""
        path = self._absolute(name)
        if not os.path.isfile(path):
            self._watch.add(path)
            return name
        folder, base = os.path.split(path)
        # The loader may be told to look for it at this very path.
        if re.fullmatch(SHARED_LIBRARY, base):
            return path
        root = self._root(folder)
        self._files.append((root, base))
        return f"{link_name(root)}/{base}"

    def _absolute(self, name: str) -> str:
        base = self._base
        if not os.path.isabs(name):
            self._watch.require(lambda: working_folder() == base)
        return os.path.join(base, name)

    def _root(self, folder: str) -> str:
        # Each use gets its own root, so that the key does not say which folders were the same.
        name = Root.FLAG.at(len(self._flags.roots))
        self._flags.roots[name] = folder
        return name
