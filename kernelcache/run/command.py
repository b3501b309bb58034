"""One `kernelcache run`: restore, start the command, wait for it, save, and sum up."""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from kernelcache.adapters.cuda import releases
from kernelcache.base.scratch import Scratch
from kernelcache.cache import journal
from kernelcache.cache.build_cache import BuildCache
from kernelcache.cache.events import Event
from kernelcache.integrations import known_folders
from kernelcache.integrations.registry import CUDA_DRIVER, PROCESS_WATCH, child_variables
from kernelcache.launcher import routing
from kernelcache.manager import KernelCache
from kernelcache.run import proof
from kernelcache.run.helpers import Helper
from kernelcache.run.process_watch import ProcessWatch
from kernelcache.run.report import Report
from kernelcache.run.supervisor import Supervisor
from kernelcache.run.until import Until

if TYPE_CHECKING:
    from kernelcache.run.driver_folders import DriverFolders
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
    allowed: Sequence[str] = (),
    verify: bool = False,
    until: str | None = None,
    prints: bool = False,
) -> tuple[int, Report, list[str]]:
    """The status to end with (negative for a signal), the report, and what fails `strict`.

    A `watched` command is one whose report will be shown. The report is empty if nothing asked for
    a journal. With `prints`, the caller keeps stdout. Raises SpecError for a wrong argument.
    """
    settings = cache.settings
    gate = None if until is None else Until(until, os.environ)
    with ExitStack() as stack:
        path = _open_journal(stack) if watched or strict or verify or folders else None
        if verify:
            os.mkdir(f"{path}{journal.VERIFYING}")
            cache.builds = BuildCache(settings)  # Like the command's, it now starts empty.
        cache.builds.tiers.open_tag()

        # Through these variables, each Python below runs `startup/sitecustomize.py`.
        environ = {**os.environ, **settings.variables()}
        environ |= child_variables(environ, skip)
        skipped = environ["KERNELCACHE_SKIP"].split(",")
        driver = _driver_folders(cache, folders, CUDA_DRIVER in skipped, stack)
        kept = _restore(cache, command, folders, path, stack) if path and folders else []
        for folder in kept:
            environ |= folder.variables
        if driver:
            environ |= driver.variables
            driver.before(command)
        if routing.NAME not in skipped:
            command = _route_compilers(cache, command, environ)

        watches = (watched or strict) and PROCESS_WATCH not in skipped
        watch = ProcessWatch(partial(proof.note_program, path)) if path and watches else None
        if gate:
            gate.before_server()
        supervisor = Supervisor(
            command, environ, prints=prints or bool(gate), prepare=watch.enter if watch else None
        )
        if settings.tag:
            stack.callback(Helper("prepare the tag", partial(_prefetch, cache, skipped)).cancel)
        look = partial(_look_at, [*kept, *filter(None, [driver])]) if kept or driver else None
        status = gate.run(supervisor, look) if gate else supervisor.wait(look)

        told_to_end = supervisor.told_to_end is not None
        for folder in kept:
            folder.finish(succeeded=supervisor.status == 0, told_to_end=told_to_end)
        if driver:
            driver.finish(_events(path))
        if path:
            for event in known_folders.growth(_events(path), path, folders):
                cache.builds.emit(event)
        events = _events(path)  # Again, for those that were just emitted.

    proof.warn_of_setuid(events)
    events += list(proof.conclusions(events, watch.failure() if watch else "the watch is skipped"))
    unwanted = [event for event in events if not proof.is_allowed(event, allowed)]
    complaints = Report(unwanted).complaints() if strict else []
    # A server's status after a signal says only that it was stopped. Shells add 128 to a signal.
    failed_by_itself = 0 < status <= 128 and (bool(gate) or not told_to_end)
    report = Report(events)
    fails = complaints or (verify and report.verdicts.failure())
    return 1 if fails and not failed_by_itself else status, report, complaints


def _route_compilers(
    cache: KernelCache, command: Sequence[str], environ: dict[str, str]
) -> list[str]:
    """Adds to `environ`, and returns what to start. The command may be make, or a compiler."""
    store, folder = cache.builds.store, ""
    with suppress(OSError):
        if not cache.builds.tiers.distrust(store):
            store.prepare()
            folder = os.path.realpath(store.local)
    environ |= routing.variables(folder)
    words, path = routing.route(command, environ, environ)
    environ |= {"PATH": path} if path else {}
    return words


def _open_journal(stack: ExitStack) -> Path:
    (path := stack.enter_context(Scratch()).path / "journal").touch()
    os.environ[journal.VARIABLE] = os.pathsep.join([str(path), *journal.paths()])
    return path


def _events(path: Path | None) -> list[Event]:
    try:
        return list(journal.read(path)) if path else []
    except FileNotFoundError:
        what = "the journal of what compiled was lost, since TMPDIR was full or was cleaned"
        return [Event("outside", "unknown", what, reason="set TMPDIR to another folder")]


def _prefetch(cache: KernelCache, skipped: Sequence[str]) -> None:
    from kernelcache.run import prefetch

    prefetch.prepare(cache, skipped)


def _restore(
    cache: KernelCache, command: Sequence[str], names: Sequence[str], path: Path, stack: ExitStack
) -> "list[KeptFolder]":
    from kernelcache.run.folders import KeptFolder
    from kernelcache.run.prefetch import fetch
    from kernelcache.run.program import Program

    program = Program(command, path.with_suffix(".code"), cache.settings.root)
    marks = path.with_suffix(".writes")
    kept = [
        stack.enter_context(KeptFolder(name, program, cache, marks)) for name in sorted({*names})
    ]
    if cache.settings.tag:
        Helper("fetch the tag", lambda: len(fetch(cache))).result()
    for folder in kept:
        folder.restore()
    return kept


def _driver_folders(
    cache: KernelCache, kept: Sequence[str], skipped: bool, stack: ExitStack
) -> "DriverFolders | None":
    if not releases.of_driver():
        return None
    from kernelcache.run.driver_folders import DriverFolders

    return stack.enter_context(DriverFolders(cache, kept, skipped=skipped))


def _look_at(folders: "list[KeptFolder | DriverFolders]") -> float:
    started = time.process_time()
    for folder in folders:
        folder.look()
    return min((time.process_time() - started) / _LOOKING_SHARE, 10)
