"""One `kernelcache run`: restore, start the command, wait for it, save, and sum up."""

import logging
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from kernelcache.base.scratch import Scratch
from kernelcache.cache import journal
from kernelcache.cache.events import Event
from kernelcache.errors import KernelCacheError
from kernelcache.integrations import known_folders
from kernelcache.integrations.registry import child_variables
from kernelcache.manager import KernelCache
from kernelcache.run import compile_watch
from kernelcache.run.helpers import Helper
from kernelcache.run.report import Report
from kernelcache.run.supervisor import Supervisor

if TYPE_CHECKING:
    from kernelcache.run.folders import KeptFolder

# Large folders are looked at less often, so that looking takes about this share of a core.
_LOOKING_SHARE = 0.02


def run(
    cache: KernelCache,
    command: Sequence[str],
    *,
    skip: Sequence[str] = (),
    folders: Sequence[str] = (),
    watched: bool = False,
    strict: bool = False,
    prints: bool = False,
) -> tuple[int, Report]:
    """The status to end with, which is negative for a signal, and the report.

    The report is empty unless the command is `watched`. Raises SpecError for a wrong argument.
    """
    settings = cache.settings
    cache.builds.tiers.open_tag()
    with ExitStack() as stack:
        path = _open_journal(stack) if watched or strict or folders else None
        environ = {**os.environ, **settings.variables()}
        environ |= child_variables(environ, skip)
        kept = _restore(cache, command, folders, path, stack) if path and folders else []
        for folder in kept:
            environ |= folder.variables

        watcher = compile_watch.Watcher(settings.on_miss != "build", caller="the command")
        unfinished = watcher.tell(watcher.look(command, False, None))  # It may be a compiler.
        supervisor = Supervisor(command, environ, prints=prints)
        if settings.tag and settings.remote and not kept:  # Restoring has fetched the tag.
            stack.callback(Helper("fetch the tag", lambda: _prefetch(cache)).cancel)
        status = supervisor.wait((lambda: _look_at(kept)) if kept else None)
        watcher.tell(unfinished)

        told_to_end = supervisor.told_to_end is not None
        for folder in kept:
            folder.finish(succeeded=status == 0, told_to_end=told_to_end)
        if path:
            for event in known_folders.growth(_events(path), path, folders):
                cache.builds.emit(event)
        report = Report(_events(path) if path else ())
    # A server's status after a signal says only that it was stopped. Shells add 128 to a signal.
    failed_by_itself = 0 < status <= 128 and not told_to_end
    return 1 if strict and report.complaints() and not failed_by_itself else status, report


def _open_journal(stack: ExitStack) -> Path:
    (path := stack.enter_context(Scratch()).path / "journal").touch()
    os.environ[journal.VARIABLE] = os.pathsep.join([str(path), *journal.paths()])
    return path


def _events(path: Path) -> list[Event]:
    try:
        return list(journal.read(path))
    except FileNotFoundError:
        what = "the journal of what compiled was lost, since TMPDIR was full or was cleaned"
        return [Event("outside", "unknown", what, reason="set TMPDIR to another folder")]


def _prefetch(cache: KernelCache) -> None:
    """Says nothing: the program's first miss waits for the same pull, and reports a failure."""
    logging.disable()
    with suppress(KernelCacheError):
        cache.builds.tiers.pull(cache.settings.tag)


def _restore(
    cache: KernelCache, command: Sequence[str], names: Sequence[str], path: Path, stack: ExitStack
) -> "list[KeptFolder]":
    from kernelcache.run.folders import KeptFolder
    from kernelcache.run.program import Program

    program = Program(command, path.with_suffix(".code"), cache.settings.root)
    kept = [stack.enter_context(KeptFolder(name, program, cache)) for name in sorted({*names})]
    if cache.settings.tag and cache.settings.remote:
        Helper("fetch the tag", lambda: _prefetch(cache)).result()
    for folder in kept:
        folder.restore()
    return kept


def _look_at(folders: "list[KeptFolder]") -> float:
    started = time.process_time()
    for folder in folders:
        folder.look()
    return min((time.process_time() - started) / _LOOKING_SHARE, 10)
