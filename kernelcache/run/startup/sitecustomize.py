"""Python runs this at start-up when its folder is on PYTHONPATH, as under `kernelcache run`.

`install()` runs it too. Nothing else is in this folder, since it would hide a program's modules.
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
    SourceFileLoader(hook.__name__, path).exec_module(hook)
    return hook


def _start() -> None:
    _load("import_hook.py").watch(os.environ)
    warn = os.environ.get("KERNELCACHE_ON_MISS", "").strip().lower() in ("warn", "error")
    if warn or os.environ.get("KERNELCACHE_JOURNAL"):
        compiles = _load("compile_watch.py")
        compiles.watch(warn)
        notes = [f"{path}.code" for path in compiles.journals()]
        if _first and hasattr(sys, "addaudithook") and any(map(os.path.exists, notes)):
            _load("code_watch.py").watch(lambda note: compiles.append(notes, note))


def _run_hidden_sitecustomize() -> None:
    # Any installation's copy of this folder is passed over, or two would call each other.
    ours = os.path.join("kernelcache", "run", "startup")
    others = [entry for entry in sys.path if not entry.rstrip(os.sep).endswith(ours)]
    spec = PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


# The hidden one may chain to the next that it finds, which is this one again.
_first = not any(hasattr(finder, "kernelcache_pending") for finder in sys.meta_path)
_start()
if _first and __name__ == "sitecustomize":
    _run_hidden_sitecustomize()
