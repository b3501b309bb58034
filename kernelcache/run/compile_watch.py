"""Noticing a compiler that the program starts outside the cache.

Like `import_hook.py`, this file is loaded by its path in any Python, and imports no kernelcache.
It wraps `subprocess.Popen` and `os.system`. An audit hook would see the same calls, but would slow
every `id()`, and could not tell whether ninja had anything to do.
"""

import functools
import json
import os
import re
import shlex
import subprocess
import sys
import time
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_COMPILER = re.compile(
    r"(.+-)?(cc|c\+\+|gcc|g\+\+|clang|clang\+\+|nvcc|hipcc|icx|icpx|ptxas)(-[\d.]+)?"
)
_LAUNCHERS = ("kernelcache-cc", "kernelcache-nvcc")
_PREFIX = re.compile(r"ccache|sccache|distcc|env|exec|nice|time|\w+=.*")
_SOURCE = re.compile(r"-|[^-].*\.(c|cc|cpp|cxx|c\+\+|C|cu|hip|m|mm|ptx|ll)")
_NO_CODE = {"-E", "-M", "-MM", "-###", "-fsyntax-only", "--dryrun", "-dryrun", "--version"}
_BINARIES = (".o", ".cubin", ".ptx", ".fatbin")
# Frames of these say nothing about who compiles.
_PLUMBING = ("subprocess", "os", "asyncio", "contextlib", "kernelcache", "kernelcache_hook")


def watch(warn: bool) -> None:
    """Write an `outside` event for each to the journal, if any. With `warn`, log it too."""
    popen: Any = subprocess.Popen
    if hasattr(popen, "kernelcache_watch"):
        popen.kernelcache_watch.warn |= warn
        return
    watcher = popen.kernelcache_watch = Watcher(warn)
    start, wait, system = popen.__init__, popen.wait, os.system

    @functools.wraps(start)
    def __init__(self: "Any", args: "Any", *more: "Any", **options: "Any") -> None:
        if hasattr(args, "__next__"):
            args = list(args)
        seen = watcher.look(args, options.get("shell", False), options.get("cwd"))
        start(self, args, *more, **options)
        self.kernelcache_seen = watcher.tell(seen)

    @functools.wraps(wait)
    def wait_and_tell(self: "Any", timeout: "Any" = None) -> "Any":
        status = wait(self, timeout)
        watcher.tell(vars(self).pop("kernelcache_seen", ()))
        return status

    @functools.wraps(system)
    def system_and_tell(command: "Any") -> int:
        unfinished = watcher.tell(watcher.look(command, True, None))
        status = system(command)
        watcher.tell(unfinished)
        return status

    popen.__init__, popen.wait, os.system = __init__, wait_and_tell, system_and_tell


def journals() -> "list[str]":
    return list(filter(None, os.environ.get("KERNELCACHE_JOURNAL", "").split(os.pathsep)))


def append(paths: "list[str]", data: bytes) -> None:
    """As `cache/journal.py` does, which this file cannot import."""
    for path in paths:
        with suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb", 0) as file:
            with suppress(OSError):
                if file.write(data) == len(data):
                    continue
            os.unlink(path)


class Watcher:
    def __init__(self, warn: bool, caller: str = "") -> None:
        self.warn, self._caller = warn, caller

    def look(self, args: "Any", shell: bool, cwd: "Any") -> "list[_Compile | _Ninja]":
        """What a command that is about to start may compile."""
        if getattr(sys.modules.get("kernelcache.cache.building"), "is_building", bool)():
            return []
        try:
            given = [args] if isinstance(args, (str, bytes, os.PathLike)) else list(args)
            words = [os.fsdecode(word) for word in given]
            return _recognize(["sh", "-c", *words] if shell else words, os.fsdecode(cwd or "."))
        except (TypeError, ValueError):  # Popen or the shell will say what is wrong with it.
            return []

    def tell(self, seen: "Any") -> "list[_Compile | _Ninja]":
        """Report those that have compiled by now, and return the others."""
        unfinished = []
        for command in seen:
            what = command.compiled()
            if what:
                self._report(what, command.advice)
            else:
                unfinished.append(command)
        return unfinished

    def _report(self, what: str, advice: str) -> None:
        caller = self._caller or _caller()
        if caller in os.environ.get("KERNELCACHE_SKIP", "").split(","):
            advice = f"do not skip {caller}"
        event = {"what": "outside", "framework": caller, "name": what, "reason": advice}
        line = json.dumps({**event, "ended": time.time(), "process": os.getpid()})
        append(journals(), line.encode() + b"\n")
        if self.warn:
            import logging

            message = "%s compiled outside kernelcache: %s; %s"
            logging.getLogger("kernelcache").warning(message, caller, what, advice)


class _Compile:
    def __init__(self, compiler: str, sources: "list[str]") -> None:
        self._what = " ".join([compiler, *map(os.path.basename, sources)])
        self.advice = {
            "nvcc": "run kernelcache-nvcc in place of nvcc",
            "ptxas": "store its output in a FileGroup, or keep its cache folder with --folder",
        }.get(compiler, f"put kernelcache-cc before {compiler}")

    def compiled(self) -> str:
        return self._what


class _Ninja:
    """ninja logs each file that it builds. With nothing to do, it logs nothing."""

    advice = "make kernelcache-cc the compiler launcher of that build"

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._before = self._logged()

    def compiled(self) -> str:
        built = sorted({name for _, name in self._logged() - self._before})
        if not built:
            return ""
        rules = self._read("build.ninja") + self._read("CMakeFiles/rules.ninja")
        if any(launcher in rules for launcher in _LAUNCHERS):
            return ""
        more = f" and {len(built) - 1} more" if len(built) > 1 else ""
        return f"ninja built {os.path.basename(built[0])}{more} in {os.path.abspath(self._folder)}"

    def _logged(self) -> "set[tuple[str, str]]":
        """Each binary's time of modification and path."""
        rows = [line.split("\t") for line in self._read(".ninja_log").splitlines()]
        return {(row[2], row[3]) for row in rows if len(row) > 3 and row[3].endswith(_BINARIES)}

    def _read(self, name: str) -> str:
        with suppress(OSError), open(os.path.join(self._folder, name), "rb") as file:
            return os.fsdecode(file.read())
        return ""


def _recognize(words: "list[str]", folder: str) -> "list[_Compile | _Ninja]":
    while words and (_PREFIX.fullmatch(words[0]) or _PREFIX.fullmatch(os.path.basename(words[0]))):
        words = words[1:]
    name, rest = (os.path.basename(words[0]), words[1:]) if words else ("", [])
    if name in ("sh", "bash", "dash", "zsh") and len(rest) > 1 and rest[0] == "-c":
        return _recognize_script(rest[1], folder)
    if name == "ninja" or (name == "cmake" and "--build" in rest):
        named = [rest[i + 1] for i, word in enumerate(rest[:-1]) if word in ("-C", "--build")]
        return [_Ninja(os.path.join(folder, *named))]
    if _COMPILER.fullmatch(name) and name not in _LAUNCHERS and not _NO_CODE & set(rest):
        sources = [word for word in rest if _SOURCE.fullmatch(word)]
        return [_Compile(name, sources)] if sources else []
    return []


def _recognize_script(script: str, folder: str) -> "list[_Compile | _Ninja]":
    lexer = shlex.shlex(script.replace("\\\n", ""), posix=True, punctuation_chars=";&|()\n")
    lexer.whitespace, lexer.whitespace_split = " \t\r", True
    found: list[_Compile | _Ninja] = []
    words: list[str] = []
    for word in [*lexer, ";"]:
        if not word or word.strip(";&|()\n"):
            words.append(word)
            continue
        if words[:1] == ["cd"]:
            folder = os.path.join(folder, *words[1:2])
        found += _recognize(words, folder)
        words = []
    return found


def _caller() -> str:
    """The package whose code started the compiler, or else the program's file."""
    frame: Any = sys._getframe()  # noqa: SLF001
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _PLUMBING:
        frame = frame.f_back
    name = frame.f_globals.get("__name__", "") if frame else ""
    if name.startswith("torch._inductor"):
        return "inductor"
    if name in ("", "__main__", "__mp_main__"):
        return os.path.basename(frame.f_code.co_filename) if frame else "the program"
    return str(name.partition(".")[0])
