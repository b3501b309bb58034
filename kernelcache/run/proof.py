"""The proof that nothing compiled outside the cache, from the notes in a run's journal.

| Note | Written by | Says that the process |
|---|---|---|
| `compiler` | `note_program` | is a compiler at work; `target` lists it and its ancestors |
| `python` | `note_program` | is a Python that may not load our start-up module |
| `launcher` | `note_program` | is our launcher, which reports for itself |
| `setuid` | `note_program` | did not get the user that its file asks for |
| `hooked` | `compile_watch.py` | has loaded it |
| `started` | `compile_watch.py` | was started by this package; `name` is set for a compiler |
| `unwatched` | `compile_watch.py` | has imported a framework whose integration is off |
"""

import logging
import os
import re
import shlex
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from kernelcache.cache.events import Event, unwatched
from kernelcache.cache.journal_files import VARIABLE, note
from kernelcache.integrations.known_folders import KNOWN
from kernelcache.integrations.registry import PROCESS_WATCH, STARTUP
from kernelcache.run.compile_watch import compile_by

log = logging.getLogger("kernelcache")

# With these integrations off, a compile still shows: as a process, or as a call of NVRTC.
_SEEN_ANYWAY = {"compilers", "cupy", "torch_extension", "tvm_ffi", "flashinfer"}
_SUPPORT_MISS = ("support", "miss")
_PYTHON = re.compile(r"(python|pypy)[\d.]*[a-z]{0,2}")
_LAUNCHER = re.compile(r"\bkernelcache(-cc|-nvcc|[./]launcher)\b")


def note_program(path: Path, process: int) -> None:
    """Look at a process that is held at the start of a new program."""
    folder, journals = Path(f"/proc/{process}"), [str(path)]
    with suppress(OSError, ValueError):  # It was killed meanwhile.
        words = os.fsdecode((folder / "cmdline").read_bytes()).split("\0")[:-1]
        file, *arguments = words
        called = file
        with suppress(PermissionError):  # It has changed to another user.
            file = os.readlink(folder / "exe").removesuffix(" (deleted)")
        if os.path.basename(file).startswith(("ld-linux", "ld-musl")):
            called, *arguments = arguments
            file = called
        name, called = os.path.basename(file), os.path.basename(called)
        if _PYTHON.fullmatch(name):
            _note_python(path, folder, [called, *arguments])
        elif found := compile_by(name, _expanded(arguments, folder / "cwd")):
            what, line = f"{called} {found[0]}".strip(), " ".join(_line(process))
            note(journals, "compiler", "", what, reason=found[1], target=line, process=process)
        elif _is_denied_privileges(folder):
            note(journals, "setuid", "", file, process=process)


def conclusions(events: Sequence[Event], failure: str | None) -> Iterator[Event]:
    """An `outside` event for each compile that the notes show, and for all that went unwatched.

    `failure` says why the watch for processes was off.
    """
    started = {str(event.process): event for event in events if event.what == "started"}
    compilers = [event for event in events if event.what == "compiler"]
    if failure:
        advice = f"to judge by what Python sees, add `--allow {PROCESS_WATCH}`"
        yield unwatched(PROCESS_WATCH, "the command's subprocesses", failure, advice)
        compilers += [event for event in started.values() if event.name]

    launchers = {event.process for event in events if event.what == "launcher"}
    compiled = {event.process for event in events if event.what in ("miss", "build", "outside")}
    told = set(map(str, launchers & compiled))  # What these start is part of the same compile.
    # A miss of what kernels need counts only once it is built, which a compile that fails never is.
    unbuilt = {str(e.process): e.framework for e in events if (e.kind, e.what) == _SUPPORT_MISS}
    for event in events:
        if event.what == "build" or (event.kind, event.what) == ("kernel", "miss"):
            unbuilt.pop(str(event.process), None)
    for event in compilers:
        line = event.target.split() or [str(event.process)]
        caller = next((started[each].framework for each in line if each in started), "the command")
        if caller == "kernelcache":
            caller = next((unbuilt[each] for each in line if each in unbuilt), caller)
        if caller != "kernelcache" and told.isdisjoint(line):
            yield replace(event, what="outside", framework=caller, kind="kernel", target="")
        told.add(line[0])

    unhooked: dict[int, list[Event]] = {}
    unseen: dict[str, Event] = {}
    has_folder = {folder.framework for folder in KNOWN.values()}
    for event in events:
        if event.what == "python":
            unhooked.setdefault(event.process, []).append(event)
        elif event.what == "hooked":
            del unhooked.get(event.process, [])[-1:]
        elif event.what == "unwatched" and event.framework not in _SEEN_ANYWAY | has_folder:
            unseen.setdefault(event.framework, event)
    for name, event in unseen.items():
        yield unwatched(name, "it", event.name, event.reason)
    for event in (event for pythons in unhooked.values() for event in pythons):
        yield unwatched("python", f"`{event.name}`", event.cause, event.reason)


def warn_of_setuid(events: Sequence[Event]) -> None:
    for name in sorted({event.name for event in events if event.what == "setuid"}):
        message = "%s could not change its user while it was watched; add `--skip %s` to let it"
        log.warning(message, name, PROCESS_WATCH)


def is_allowed(event: Event, patterns: Sequence[str]) -> bool:
    """Whether a pattern names its framework, itself, or both as `--strict` prints them."""
    texts = (event.framework, event.name, f"{event.framework}: {event.name}")
    return any(text == each or fnmatchcase(text, each) for text in texts for each in patterns)


def _note_python(path: Path, folder: Path, words: list[str]) -> None:
    flags, environ = _python_flags(words[1:]), {}
    with suppress(PermissionError):
        entries = os.fsdecode((folder / "environ").read_bytes()).split("\0")
        environ = dict(entry.partition("=")[::2] for entry in entries)
    status = _status(folder)
    if {"V", "h", "-"} & flags:
        return
    if str(path) not in environ.get(VARIABLE, ""):
        why, advice = "it has lost run's environment", "pass the KERNELCACHE_ variables on to it"
    elif not os.path.exists(f"{folder}/root{path}") or int(status["Uid"][1]) != os.geteuid():
        why, advice = "it has another user or TMPDIR", "start `kernelcache run` after that change"
    elif any(_LAUNCHER.search(word) for word in words[1:4]):
        note([str(path)], "launcher", "", "", process=int(folder.name))
        return
    elif "S" in flags:
        why, advice = "it was started with -S", "leave -S out"
    elif {"I", "E"} & flags or environ.get("PYTHONPATH", "").split(os.pathsep)[0] != STARTUP:
        why, advice = "run's PYTHONPATH does not reach it", "install kernelcache for that Python"
    else:  # It is sure to load the module, unless it is killed before it has run anything.
        return
    process = int(status.get("NSpid", [folder.name])[-1])
    line = " ".join(shlex.join(words).split())
    shown = line if len(line) <= 80 else f"{line[:77]}..."
    note([str(path)], "python", "", shown, cause=why, reason=advice, process=process)


def _python_flags(arguments: list[str]) -> set[str]:
    """The letters of the interpreter's own options. `-` stands for --version or --help."""
    flags: set[str] = set()
    words = iter(arguments)
    for word in words:
        if word.startswith(("--version", "--help")):
            return {"-"}
        if not (found := re.fullmatch(r"-([^-cmWX]*)(?:([cmWX])(.*))?", word, re.S)):
            break
        flags |= set(found[1])
        if word == "-" or found[2] in ("c", "m"):
            break
        if found[2] and not found[3]:
            next(words, None)
    return flags


def _expanded(arguments: list[str], folder: Path) -> Iterator[str]:
    """With the words of each response file."""
    for word in arguments:
        words = [word]
        with suppress(OSError, ValueError):
            if word.startswith("@") and (folder / word[1:]).is_file():
                words = shlex.split(os.fsdecode((folder / word[1:]).read_bytes()))
        yield from words


def _is_denied_privileges(folder: Path) -> bool:
    file = os.stat(folder / "exe")
    return bool(file.st_mode & stat.S_ISUID) and int(_status(folder)["Uid"][1]) != file.st_uid


def _line(process: int) -> Iterator[str]:
    """The process and its ancestors."""
    with suppress(OSError):
        while process:
            yield str(process)
            process = int(_status(Path(f"/proc/{process}"))["PPid"][0])


def _status(folder: Path) -> dict[str, list[str]]:
    lines = os.fsdecode((folder / "status").read_bytes()).splitlines()
    return {name: rest.split() for name, _, rest in (line.partition(":") for line in lines)}
