"""`run`: a command, with every framework's kernels kept in our store."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from kernelcache.base.scratch import Scratch
from kernelcache.cache import journal
from kernelcache.cli import prefetch
from kernelcache.cli.options import checked, open_cache
from kernelcache.cli.output import printable
from kernelcache.errors import SpecError, StoreError
from kernelcache.settings import Settings, parse_tag, variable

if TYPE_CHECKING:
    from kernelcache.integrations.folders import KeptFolder

log = logging.getLogger("kernelcache")

SETTINGS = {"allow_interspersed_args": False}
"""From the command's first word on, options are the command's own."""

_SAVE_EVERY_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 10
# A large folder is looked at less often, so that looking takes about this share of a core.
_SAVE_SHARE = 0.02


def run(
    context: typer.Context,
    command: Annotated[
        list[str], typer.Argument(metavar="COMMAND", help="Such as: -- python serve.py")
    ],
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Leave one framework alone, such as triton or inductor."),
    ] = None,
    folder: Annotated[
        list[str] | None,
        typer.Option(metavar="VARIABLE", help="Keep the cache folder that this variable names."),
    ] = None,
    report: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Write what hit and compiled as JSON; - prints a table."),
    ] = None,
    tag: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Note the entries that it uses under this name, and fetch them from the remote.",
            callback=checked(parse_tag),
        ),
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 if anything compiled.")] = False,
) -> None:
    """Run a program with its frameworks' kernels in this cache."""
    if report == "--":
        raise typer.BadParameter("give it a file, or - for a table", param_hint="--report")
    cache = open_cache(context, tag=tag)  # A bad setting shows now, not at the first kernel.
    environ = _with_settings(cache.settings, root_was_given=bool(context.obj))
    if cache.settings.tag and cache.settings.remote:
        prefetch.start(cache, cache.settings.tag)
    if not (folder or strict or report is not None):
        _become(command, _with_integrations(environ, skip or ()))
        return

    from kernelcache.cli.run_report import Report
    from kernelcache.cli.supervisor import Child, end_like
    from kernelcache.integrations import compile_watch
    from kernelcache.integrations.folders import KeptFolder

    with ExitStack() as stack:
        (events := stack.enter_context(Scratch()).path / "journal").touch()
        journals = os.pathsep.join(filter(None, [str(events), environ.get(journal.VARIABLE)]))
        os.environ[journal.VARIABLE] = environ[journal.VARIABLE] = journals
        environ = _with_integrations(environ, skip or ())
        try:
            folders = [
                KeptFolder(cache.builds, name, environ) for name in sorted({*(folder or ())})
            ]
        except SpecError as error:
            raise typer.BadParameter(str(error)) from None
        if report not in (None, "-"):
            _write(report, "")  # Fails before the command has run, and leaves no older report.
        for kept in folders:
            kept.restore()
            environ |= kept.variables
        compile_watch.watch(cache.settings.on_miss != "build")  # The command may be a compiler.
        with _starting(command):
            child = Child(command, environ)
        with _saving(folders):
            status = child.wait()
        for kept in folders:
            kept.save(ended=True, killed=status < 0)
        result = Report(journal.read(events), folder or ())
    if cache.settings.on_miss != "build":
        for line in result.in_folders:
            log.warning("%(framework)s compiled outside kernelcache: %(what)s; %(advice)s", line)
    if report == "-":
        result.print_table()
    else:
        _write(report, result.as_json())
    compiled = strict and result.complain()
    end_like(status or int(compiled))


def _with_settings(settings: Settings, *, root_was_given: bool) -> dict[str, str]:
    """The command's variables. Paths become absolute, since it may change its folder."""
    environ = dict(os.environ)
    if root_was_given or environ.get(variable("root")):
        environ[variable("root")] = str(settings.root)
    for name in ("layers", "trusted_dirs", "trusted_keys", "signing_key", "remote", "record"):
        if environ.get(variable(name)) and (value := getattr(settings, name)):
            values = value if isinstance(value, tuple) else (value,)
            environ[variable(name)] = os.pathsep.join(map(str, values))
    if settings.on_miss != "build":  # Our sitecustomize does not read config.toml.
        environ[variable("on_miss")] = settings.on_miss
    if settings.tag:
        environ[variable("tag")] = settings.tag
    return environ


def _with_integrations(environ: dict[str, str], skip: Sequence[str]) -> dict[str, str]:
    from kernelcache.integrations.registry import child_variables

    try:
        return environ | child_variables(environ, skip)
    except SpecError as error:
        raise typer.BadParameter(str(error)) from None


def _become(command: list[str], environ: dict[str, str]) -> None:
    """This process becomes the command, so that its status and signals need no passing on."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    with _starting(command):
        os.execvpe(command[0], command, environ)


@contextmanager
def _starting(command: list[str]) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        advice = "; put `python` before a script" if command[0].endswith(".py") else ""
        print(
            printable(f"kernelcache: error: cannot run {command[0]}: {reason}{advice}"),
            file=sys.stderr,
        )
        raise typer.Exit(127 if isinstance(error, FileNotFoundError) else 126) from None


@contextmanager
def _saving(folders: "list[KeptFolder]") -> Iterator[None]:
    """In a thread, so that a slow upload does not hold up a signal."""
    ended = threading.Event()

    def keep_saving() -> None:
        pause = _SAVE_EVERY_SECONDS
        while folders and not ended.wait(pause):
            started = time.thread_time()
            for kept in folders:
                kept.save()
            spent = time.thread_time() - started
            pause = min(max(_SAVE_EVERY_SECONDS, spent / _SAVE_SHARE), _LONGEST_PAUSE_SECONDS)

    (thread := threading.Thread(target=keep_saving)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _write(path: str | None, text: str) -> None:
    if path is not None:
        try:
            with open(path, "w", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise StoreError(f"cannot write the report {path}: {error.strerror}") from None
