"""Python runs this at start-up when its folder is on PYTHONPATH, as under `kernelcache run`.

`install()` runs it too, and so does `kernelcache.pth`, for a Python that PYTHONPATH does not reach.
No other module is in this folder, since it would hide a program's.
"""

import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _load(file: str) -> "Any":
    # By path, since importing it by name would import the whole package.
    path = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), file)
    hook = type(sys)("kernelcache_hook")
    hook.__file__ = path
    SourceFileLoader(hook.__name__, path).exec_module(hook)
    return hook


def _watch_compiles(hook: "Any") -> None:
    journal = _load("../cache/journal_files.py")
    hook.compiles = _load("compile_watch.py").Watcher(hook.when_imported, journal)
    journals = journal.paths()
    if journals:
        vars(sys)["kernelcache_journals"] = journals  # The program may clear its environment.
        _load("import_clock.py").watch(lambda line: journal.append(journals, line))
    if os.environ.get("KERNELCACHE_RESTORING"):
        _load("driver_hook.py").watch_variables(os.environ["KERNELCACHE_RESTORING"], hook)
    notes = [f"{path}.code" for path in journals]  # Only `run --folder` makes such a file.
    if hasattr(sys, "addaudithook") and any(map(os.path.exists, notes)):
        _load("code_watch.py").watch(lambda note: journal.append(notes, note))
        for marks in filter(os.path.isdir, (f"{path}.writes" for path in journals)):
            _load("write_watch.py").watch(marks)


def _start(hook: "Any") -> None:
    """Each `install()` runs this again, perhaps with other variables."""
    warn = os.environ.get("KERNELCACHE_ON_MISS", "").strip().lower() not in ("", "build")
    if not hook.compiles and (warn or os.environ.get("KERNELCACHE_JOURNAL")):
        _watch_compiles(hook)
    if warn:
        hook.compiles.warn = True
    hook.start(os.environ.get("KERNELCACHE_SKIP", ""))


def _run_hidden_sitecustomize() -> None:
    # Any installation's copy of this folder is passed over, or two would call each other.
    ours = os.path.join("kernelcache", "run", "startup")
    others = [entry for entry in sys.path if not entry.rstrip(os.sep).endswith(ours)]
    spec = PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


# The `Watcher` of `import_hook.py`. Each load of that file makes a new class, so no type finds it.
_hook: "Any" = next((each for each in sys.meta_path if hasattr(each, "kernelcache_pending")), None)
if _hook is None:
    _hook = _load("import_hook.py").Watcher(os.environ.get("KERNELCACHE_INTEGRATIONS", ""))
    sys.meta_path.insert(0, _hook)
    if os.environ.get("KERNELCACHE_RESTORING"):
        _load("driver_hook.py").wait_for_restore(os.environ["KERNELCACHE_RESTORING"], _hook)
    if os.environ.get("KERNELCACHE_COMPILERS"):
        _load("../launcher/routing.py").start(_hook.when_imported)
_start(_hook)
# The hidden one may chain to the next that it finds, which is this one again.
if __name__ == "sitecustomize" and not hasattr(_hook, "has_chained"):
    _hook.has_chained = True
    _run_hidden_sitecustomize()
