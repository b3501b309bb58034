"""One command, through the build cache."""

import os
import sys
from pathlib import Path

from kernelcache.adapters.toolchain.compilers import Tool, ToolContext
from kernelcache.base.host import working_folder
from kernelcache.cache import journal
from kernelcache.cache.action import Label, Library, Outputs
from kernelcache.cache.build_cache import BuildCache
from kernelcache.cache.hit import Hit
from kernelcache.errors import StoreError, ToolchainError
from kernelcache.launcher import actions
from kernelcache.launcher.command import NotUnderstood
from kernelcache.launcher.replay import REPLAY, replay, say
from kernelcache.launcher.request import BACKEND, Request
from kernelcache.launcher.tools import identify
from kernelcache.settings import read_settings
from kernelcache.store.records import EXTRA, LIBRARY


def compile_once(request: Request) -> None:
    """Raises KernelCacheError, SystemExit with the status of a compiler that failed, or
    NotUnderstood if the command is left to the compiler."""
    command, builds = request.command, _open()
    context = _context(builds)
    tools, missing = _tools(context, command.compiler, command.is_nvcc, command.host_compiler)
    action = actions.compile_action(request, tools, missing)
    system_roots = actions.system_roots(tools)
    compiled = False

    def build(folder: Path) -> Outputs:
        from kernelcache.launcher.compiling import Compilation

        nonlocal compiled
        outputs = Compilation(request, action, system_roots, builds.stamps).build(folder)
        compiled = True
        return outputs

    def use(hit: Hit) -> None:
        if not compiled:
            store, stored = hit.store, hit.record.files
            saved = store.read_blob(stored[EXTRA + REPLAY])
            replay(command, store.stream_blob(stored[LIBRARY]), saved, system_roots)
        elif hit.problem and not hit.inputs.untracked:
            _warn(f"{command.output} was built but not stored: {hit.problem}")

    try:
        builds.get_or_build(action, build, use, builds.settings.on_miss)
    except (StoreError, OSError) as error:
        if not compiled:
            raise NotUnderstood(str(error)) from None
        _warn(f"{command.output} was built but not stored: {error}")


def tell_version(nvcc: str) -> None:
    """DeepGEMM asks this before any kernel, also on a machine that has entries and no nvcc."""
    builds = _open()
    tools, missing = _tools(_context(builds), nvcc, True, "")
    label = Label("nvcc --version", "cuda", BACKEND, "support")
    action = actions.machine_action(label, {BACKEND: label.name}, actions.identity(tools))
    action.missing_tool, action.counted = missing, False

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
    what = f"{os.path.basename(compiler)} compiles outside the cache, because {why}"
    advice = "compile one source at a time with -c, and with no option that uses more files"
    journal.note("uncovered", framework=BACKEND, what=what, advice=advice)
    if read_settings({}, os.environ).on_miss != "build":
        _warn(what)


def _open() -> BuildCache:
    return BuildCache(read_settings({}, os.environ))


def _context(builds: BuildCache) -> ToolContext:
    environ = {**os.environ, "PWD": working_folder()}
    return ToolContext(environ, builds.settings.compile_timeout, builds.stamps, builds.notes)


def _tools(
    context: ToolContext, compiler: str, is_nvcc: bool, host: str
) -> tuple[list[Tool], ToolchainError | None]:
    try:
        return identify(compiler, is_nvcc, host, context), None
    except ToolchainError as error:
        return [], error
    except (StoreError, OSError) as error:
        raise NotUnderstood(f"{compiler} cannot be identified: {error}") from None


def _warn(message: str) -> None:
    print(f"kernelcache: {message}", file=sys.stderr)
