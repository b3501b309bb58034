"""Noticing that a framework has been imported.

Every process under `kernelcache run` loads this file by its path, whatever its Python. So it
imports next to nothing, kernelcache least of all, and keeps to syntax that old releases read.
"""

import sys
from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def watch(environ: "Mapping[str, str]") -> None:
    """Attach each framework now if it is imported, or else when it is. A later call only skips."""
    known = [finder for finder in sys.meta_path if hasattr(finder, "kernelcache_pending")]
    watcher: Any = known[0] if known else _Watcher(environ.get("KERNELCACHE_INTEGRATIONS", ""))
    skipped = [name.strip() for name in environ.get("KERNELCACHE_SKIP", "").split(",")]
    pending = watcher.kernelcache_pending
    # Skipping "inductor" skips "inductor_tuning" too.
    pending[:] = [row for row in pending if not {row[0], row[0].partition("_")[0]} & {*skipped}]
    if not known:
        sys.meta_path.insert(0, watcher)
    for _, trigger, _ in list(pending):
        if sys.modules.get(trigger) is not None:
            watcher.imported(sys.modules[trigger])


class _Watcher:
    def __init__(self, table: str) -> None:
        """The registry's `table` has rows of `NAME TRIGGER FUNCTION`, with commas between them."""
        rows = [row.split() for row in table.split(",")]
        self.kernelcache_pending = [row for row in rows if len(row) == 3]

    def _set_off_by(self, module: str) -> "list[list[str]]":
        return [row for row in list(self.kernelcache_pending) if row[1] == module]

    def find_spec(self, name: str, path: "Any", target: "Any" = None) -> "ModuleSpec | None":
        if not self._set_off_by(name):
            return None
        finders: list[Any] = list(sys.meta_path)
        for finder in finders[finders.index(self) + 1 :]:
            spec: Any = (
                finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            )
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader, self.imported)
                return spec  # type: ignore[no-any-return]
        return None

    def imported(self, module: "ModuleType") -> None:
        rows = self._set_off_by(module.__name__)
        for row in rows:
            self.kernelcache_pending.remove(row)
        try:
            for name, _, function in rows:
                registry = import_module("kernelcache.integrations.registry")
                registry.attach(name, function, module)
        except Exception as error:  # noqa: BLE001 - logged; it must not break the import.
            self.kernelcache_pending.clear()
            import_module("logging").getLogger("kernelcache").warning(
                f"{sys.executable} cannot import kernelcache ({error}), so its frameworks keep "
                "their own caches; install kernelcache for that Python"
            )


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: "Any", done: "Callable[[ModuleType], None]") -> None:
        self._loader = loader
        self._done = done

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._done(module)
