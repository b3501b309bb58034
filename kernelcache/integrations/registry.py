"""Finding the integrations, and turning them on in this process and in those that it starts.

An integration is a function `attach(module, cache)`, which runs once its framework's module has
been imported. `cache` is None for the default cache, which is best made on first use, since a
program may set its variables after its imports.

Each file in `frameworks/` has such a function, and names the module in `TRIGGER`. Another package
publishes one as an entry point, whose name is the module.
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
from kernelcache.integrations.import_hook import SKIP_VARIABLE, TABLE_VARIABLE, watch
from kernelcache.integrations.patches import Unsupported
from kernelcache.launcher import deepgemm
from kernelcache.manager import KernelCache
from kernelcache.settings import variable

log = logging.getLogger("kernelcache")

ENTRY_POINT_GROUP = "kernelcache.integrations"

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def install(*, skip: Iterable[str] = (), cache: KernelCache | None = None) -> None:
    """Put every framework's kernels into `cache`, or else the default cache. Imports no framework.

    `skip` names the integrations to leave off. Subprocesses use the same root.
    """
    on_miss = cache.settings.on_miss if cache else os.environ.get(variable("on_miss"), "")
    environ = {**os.environ, variable("on_miss"): on_miss}
    os.environ.update(child_variables(environ, [skip] if isinstance(skip, str) else skip))
    if _warns(environ):
        from kernelcache.integrations import compile_watch

        compile_watch.watch(warn=True)
    if root := (str(cache.settings.root) if cache else os.environ.get(variable("root"))):
        # A subprocess may start in another folder.
        os.environ[variable("root")] = os.path.abspath(os.path.expanduser(root))
    if _STARTUP not in sys.path:  # Inductor makes its workers' PYTHONPATH from sys.path.
        sys.path.insert(1, _STARTUP)
    watch(os.environ, cache)


def child_variables(environ: Mapping[str, str], skip: Iterable[str]) -> dict[str, str]:
    """The variables that make any Python process start with the integrations on."""
    known = integrations()
    listed = ",".join([environ.get(SKIP_VARIABLE, ""), *skip])
    skipped = {name.strip() for name in listed.split(",")} - {""}
    valid = {*known, deepgemm.NAME}
    if unknown := sorted(skipped - valid):
        raise SpecError(f"cannot skip {unknown[0]!r}{suggest(unknown[0], valid)}")
    if _warns(environ) or environ.get(journal.VARIABLE):
        from kernelcache.integrations.known_folders import KNOWN, notice

        function = f"{notice.__module__}:{notice.__name__}"
        known |= {folder.variable: (folder.module, function) for folder in KNOWN.values()}
    given = environ["PYTHONPATH"].split(os.pathsep) if environ.get("PYTHONPATH") else []
    return {
        "PYTHONPATH": os.pathsep.join([_STARTUP, *(path for path in given if path != _STARTUP)]),
        SKIP_VARIABLE: ",".join(sorted(skipped)),
        **({} if deepgemm.NAME in skipped else deepgemm.variables(environ)),
        TABLE_VARIABLE: ",".join(" ".join([name, *row]) for name, row in known.items()),
    }


def _warns(environ: Mapping[str, str]) -> bool:
    return environ.get(variable("on_miss"), "").strip().lower() in ("warn", "error")


def integrations() -> dict[str, tuple[str, str]]:
    """By name: the module whose import sets each one off, and its function as `MODULE:NAME`."""
    import pkgutil
    from importlib.metadata import entry_points

    found = {}
    for file in pkgutil.iter_modules(frameworks.__path__):
        module = import_module(f"{frameworks.__name__}.{file.name}")
        found[file.name] = (module.TRIGGER, f"{module.__name__}:attach")
    for point in entry_points(group=ENTRY_POINT_GROUP):
        found[point.name] = (point.name, f"{point.module}:{point.attr or 'attach'}")
    return found


def attach(name: str, function: str, module: ModuleType, cache: KernelCache | None) -> None:
    import pkgutil

    try:
        pkgutil.resolve_name(function)(module, cache)
    except Exception as error:  # noqa: BLE001 - logged; it must not break the user's import.
        log.warning(
            "kernelcache leaves %s to its own cache, because %s; %s, or "
            "set KERNELCACHE_SKIP=%s to silence this",
            name,
            error if isinstance(error, Unsupported | ImportError) else repr(error),
            getattr(error, "advice", Unsupported.advice),
            name,
        )
