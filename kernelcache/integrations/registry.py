"""Finding the integrations, and turning them on in this process and in those that it starts.

An integration is a function `attach(module, cache)`, which runs once its framework's module has
been imported. `cache` is None for the default cache, which is best made on first use, since a
program may set its variables after its imports.

Each file in `frameworks/` has such a function, and names the module in `TRIGGER`; if that is a
tuple, the function runs for each. Another package publishes one as an entry point, whose name is
the module. A file in `frameworks/` may also have `prepare(cache)`, which `run/prefetch.py` calls
in a process beside the command, if the tag has entries of that framework.
"""

import logging
import os
import sys
from collections.abc import Iterable, Mapping
from importlib import import_module
from types import ModuleType

from kernelcache.base.messages import suggest
from kernelcache.cache import journal
from kernelcache.errors import SpecError
from kernelcache.integrations import frameworks
from kernelcache.integrations.patches import Unsupported
from kernelcache.launcher import deepgemm, routing
from kernelcache.manager import KernelCache
from kernelcache.settings import variable

log = logging.getLogger("kernelcache")

ENTRY_POINT_GROUP = "kernelcache.integrations"
CUDA_DRIVER = "cuda_driver"
"""The integration that `run` has for the driver's cache and torch's jiterator."""
PROCESS_WATCH = "process_watch"
"""`--skip` takes this name too, for the watch that `run` keeps on the programs that start."""

_SKIP, _TABLE = "KERNELCACHE_SKIP", "KERNELCACHE_INTEGRATIONS"
STARTUP = os.path.join(
    os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "run", "startup"
)

_installed: KernelCache | None = None


def install(*, skip: Iterable[str] = (), cache: KernelCache | None = None) -> None:
    """Put every framework's kernels into `cache`, or else the default cache. Imports no framework.

    `skip` names the integrations to leave off. Subprocesses inherit all of the cache's settings.
    """
    import runpy

    global _installed
    settings = cache.settings.variables() if cache else {}
    if not cache and (root := os.environ.get(variable("root"))):
        settings[variable("root")] = os.path.abspath(os.path.expanduser(root))  # They may move.
    skipped = [skip] if isinstance(skip, str) else skip
    os.environ.update(settings | child_variables({**os.environ, **settings}, skipped))
    _installed = cache or _installed
    if STARTUP not in sys.path:  # Inductor makes its workers' PYTHONPATH from sys.path.
        sys.path.insert(1, STARTUP)
    runpy.run_path(os.path.join(STARTUP, "sitecustomize.py"))  # As each subprocess will.


def child_variables(environ: Mapping[str, str], skip: Iterable[str]) -> dict[str, str]:
    """The variables that make any Python process start with the integrations on.

    PYTHONPATH leads it to `run/startup/sitecustomize.py`. That gives the table of `integrations`
    to `run/import_hook.py`, which calls `attach` below as each module is imported.
    """
    rows = integrations()
    listed = ",".join([environ.get(_SKIP, ""), *skip])
    skipped = {name.strip() for name in listed.split(",")} - {""}
    valid = {*(row[0] for row in rows), deepgemm.NAME, routing.NAME, PROCESS_WATCH, CUDA_DRIVER}
    if unknown := sorted(skipped - valid):
        raise SpecError(f"cannot skip {unknown[0]!r}{suggest(unknown[0], valid)}")
    warns = environ.get(variable("on_miss"), "").strip().lower() not in ("", "build")
    if warns or environ.get(journal.VARIABLE):
        from kernelcache.integrations.known_folders import KNOWN, notice

        function = f"{notice.__module__}:{notice.__name__}"
        rows += [(folder.variable, folder.module, function) for folder in KNOWN.values()]
    given = environ["PYTHONPATH"].split(os.pathsep) if environ.get("PYTHONPATH") else []
    return {
        "PYTHONPATH": os.pathsep.join([STARTUP, *(path for path in given if path != STARTUP)]),
        _SKIP: ",".join(sorted(skipped)),
        **({} if deepgemm.NAME in skipped else deepgemm.variables(environ)),
        _TABLE: ",".join(map(" ".join, rows)),
    }


def integrations() -> list[tuple[str, str, str]]:
    """Each one's name, a module whose import sets it off, and its function as `MODULE:NAME`."""
    import pkgutil
    from importlib.metadata import entry_points

    found = []
    for file in pkgutil.iter_modules(frameworks.__path__):
        module = import_module(f"{frameworks.__name__}.{file.name}")
        triggers = [module.TRIGGER] if isinstance(module.TRIGGER, str) else module.TRIGGER
        found += [(file.name, trigger, f"{module.__name__}:attach") for trigger in triggers]
    for point in entry_points(group=ENTRY_POINT_GROUP):
        found = [row for row in found if row[0] != point.name]
        found.append((point.name, point.name, f"{point.module}:{point.attr or 'attach'}"))
    return found


def framework_names() -> set[str]:
    """Each name under which a hit or a miss may be counted, but for our own backends."""
    from kernelcache.integrations.known_folders import KNOWN
    from kernelcache.launcher.request import BACKEND

    names = {row[0] for row in integrations()}
    own = {name for name in names if "_" not in name or name.partition("_")[0] not in names}
    return own | {BACKEND, *(folder.framework for folder in KNOWN.values())}


def attach(name: str, function: str, module: ModuleType) -> tuple[str, str] | None:
    """`run/import_hook.py` calls this once the framework's module has been imported.

    If the integration stays off, this returns why, and the cure.
    """
    import pkgutil

    try:
        pkgutil.resolve_name(function)(module, _installed)
    except Exception as error:  # noqa: BLE001 - logged; it must not break the user's import.
        why = str(error) if isinstance(error, Unsupported | ImportError) else repr(error)
        advice = getattr(error, "advice", Unsupported.advice)
        message = "kernelcache leaves %s to its own cache, because %s; %s, or %s to silence this"
        log.warning(message, name, why, advice, f"set {_SKIP}={name}")
        return why, advice
    return None
