"""One command, through the build cache."""

import os
from collections.abc import Iterable
from pathlib import Path

from kernelcache.cache.action import Library, Outputs
from kernelcache.cache.build_cache import BuildCache
from kernelcache.cache.events import Event, write_to_log
from kernelcache.cache.hit import Hit
from kernelcache.errors import StoreError, ToolchainError
from kernelcache.launcher import actions, renaming
from kernelcache.launcher.command import NotUnderstood
from kernelcache.launcher.replay import REPLAY, Replay, say, say_not_stored
from kernelcache.launcher.request import BACKEND, Request
from kernelcache.migrations import launcher as old_entries
from kernelcache.settings import read_settings
from kernelcache.store.records import EXTRA, LIBRARY


class _Outdated(Exception):
    """A hit turned out to be an older release's entry that may be wrong."""


class Missed(NotUnderstood):
    """The command goes to the compiler after a miss, which has been counted as its compile."""


def compile_once(request: Request) -> None:
    """Give the command's results, from the cache or from a compile.

    Raises KernelCacheError, SystemExit with the status of a compiler that failed, or NotUnderstood
    if the command is left to the compiler.
    """
    command, builds = request.command, _open()
    compiler, host = command.compiler, command.host_compiler
    tools, missing = actions.find_tools(builds, compiler, command.is_nvcc, host)
    action = actions.compile_action(request, tools, missing)
    folders = actions.folders(request, tools)
    missed = compiled = False

    def build(folder: Path) -> Outputs:
        from kernelcache.launcher.compiling import compile_here

        nonlocal missed, compiled
        missed = True
        outputs = compile_here(request, tools, action, builds.stamps, folder)
        compiled = True
        return outputs

    def use(hit: Hit) -> None:
        store, record, read = hit.store, hit.record, hit.inputs.user
        if compiled:
            if hit.problem and not hit.inputs.untracked:
                say_not_stored(command, hit.problem)
            return
        replay = Replay.decode(store.read_blob(record.files[EXTRA + REPLAY]))
        if old_entries.is_old(record):
            paths = (os.path.join(folders.get(r, r), path) for r, path, digest in read if digest)
            if why := old_entries.doubt(paths, replay.names_a_moved_folder(folders, read)):
                action.obstacle = lambda other: why if old_entries.is_old(other) else None
                raise _Outdated
        output: Iterable[bytes] = store.stream_blob(record.files[LIBRARY])
        pinned = record.abi.get(actions.PINNED, "")
        if renames := renaming.needed(pinned, actions.places(request, tools)):
            output = [renaming.apply(renames, b"".join(output))]
        replay.play(command, output, folders, read)

    try:
        try:
            builds.get_or_build(action, build, use, builds.settings.on_miss)
        except _Outdated:
            builds.get_or_build(action, build, use, builds.settings.on_miss)
    except (NotUnderstood, StoreError, OSError) as error:
        if not compiled:
            if missed:  # So that the next miss says why.
                builds.notes.write("untracked", action.request, str(error))
            raise (Missed if missed else NotUnderstood)(str(error)) from None
        say_not_stored(command, error)


def tell_version(nvcc: str) -> None:
    """DeepGEMM asks this before any kernel, also on a machine that has entries and no nvcc."""
    builds = _open()
    action = actions.version_action(*actions.find_tools(builds, nvcc, True))

    def build(folder: Path) -> Outputs:
        import subprocess

        asked = subprocess.run([nvcc, "--version"], capture_output=True)
        if asked.returncode or asked.stderr:
            raise NotUnderstood("nvcc does not tell its version")
        (folder / "version.txt").write_bytes(asked.stdout)
        return Outputs(Library(folder / "version.txt"))

    try:
        text = builds.get_or_build(
            action, build, lambda hit: hit.store.read_blob(hit.record.files[LIBRARY])
        )
    except (ToolchainError, StoreError, OSError) as error:  # nvcc itself may still answer.
        raise NotUnderstood(str(error)) from None
    say(os.fsdecode(text), "")


def note_uncached(compiler: str, why: NotUnderstood) -> None:
    what = f"{os.path.basename(compiler)}, because {why}"
    advice = "give the compiler only C or C++ sources, and no option that uses more files"
    event, builds = Event("outside", BACKEND, what, reason=advice), _open()
    if isinstance(why, Missed):
        write_to_log(builds.settings.on_miss, event)
    else:
        builds.emit(event)


def _open() -> BuildCache:
    return BuildCache(read_settings({}, os.environ))
