"""Noticing that a framework has been imported.

Every process under `kernelcache run` loads this file by its path, whatever its Python. So it
imports next to nothing, kernelcache least of all, and keeps to syntax that old releases read.
"""

import sys
from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class Watcher:
    """Goes first on `sys.meta_path`, and has `integrations/registry.py` attach each framework."""

    def __init__(self, table: str) -> None:
        """The registry's `table` has rows of `NAME TRIGGER FUNCTION`, with commas between them."""
        rows = [row.split() for row in table.split(",")]
        self.kernelcache_pending: list[list[Any]] = [row for row in rows if len(row) == 3]
        """The rows whose trigger is not imported yet. One with no name holds a function itself."""
        self.compiles: Any = None
        """The `Watcher` of `compile_watch.py`, if compiles are watched."""
        self._skipped: set[str] = set()
        self._has_warned = False

    def start(self, skipped: str) -> None:
        """Attach each framework now if it is imported, or else when it is."""
        self._skipped |= {name.strip() for name in skipped.split(",")}
        for _, trigger, _ in list(self.kernelcache_pending):
            if sys.modules.get(trigger) is not None:
                self.imported(sys.modules[trigger])

    def when_imported(self, trigger: str, function: "Callable[[ModuleType], None]") -> None:
        """`function` runs before any integration, which then wraps what it has wrapped."""
        self.kernelcache_pending.insert(0, ["", trigger, function])

    def _set_off_by(self, module: str) -> "list[list[Any]]":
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
        for name, _, function in rows:
            if not name:
                function(module)
                continue
            # Skipping "inductor" skips "inductor_tuning" too.
            skipped = {name, name.partition("_")[0]} & self._skipped
            why = ("it is skipped", "do not skip it") if skipped else None
            why = why or self._attach(name, function, module)
            if why and self.compiles:
                self.compiles.unwatched(min(skipped, default=name), *why)

    def _attach(self, name: str, function: str, module: "ModuleType") -> "tuple[str, str] | None":
        """If the integration stays off: why, and the cure."""
        try:
            registry = import_module("kernelcache.integrations.registry")
        except Exception as error:  # noqa: BLE001 - logged; it must not break the import.
            why = f"{sys.executable} cannot import kernelcache ({error})"
            advice = "install kernelcache for that Python"
            if not self._has_warned:
                self._has_warned = True
                import_module("logging").getLogger("kernelcache").warning(
                    f"{why}, so its frameworks keep their own caches; {advice}"
                )
            return why, advice
        return registry.attach(name, function, module)  # type: ignore[no-any-return]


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
