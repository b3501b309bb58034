"""`run --verify` in each of its processes: compile what would hit, and compare.

The process works in an empty cache that `run` throws away. The real root, its layers and its remote
are only read, to find the entry that each build would have been spared by.
"""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from kernelcache.base.hashes import Key, digest
from kernelcache.base.messages import Warnings
from kernelcache.cache import journal
from kernelcache.cache.action import VARIANT, Action, Outputs
from kernelcache.cache.comparison import DIFFERS, UNCOMPARED, Verdict, compare
from kernelcache.cache.events import Event
from kernelcache.cache.hit import NEW, Hit, Miss
from kernelcache.cache.matcher import describe_change
from kernelcache.cache.tiers import Tiers
from kernelcache.settings import Settings
from kernelcache.store.records import EXTRA, LIBRARY

DUE = "due"
"""The result of an entry that would hit, until its build has been compared with it."""

_AGAIN = Miss("untracked", "--verify compiles it again")


class Verifier:
    """Wraps the `search` and the `store` of the cache that the process works in."""

    def __init__(
        self,
        real: Settings,
        folder: Path,
        warnings: Warnings,
        search: Callable[..., Hit | Miss],
        store: Callable[[Action, Outputs, float], Hit],
    ) -> None:
        self._search, self._store = search, store
        folder /= digest({"root": os.path.realpath(real.root)})[:16]
        private = replace(real, tag=None, remote_upload=False, on_miss="build")
        self.settings = replace(private, root=folder / "built", layers=(), remote=None)
        """Those of the cache that the process works in."""
        reading = replace(private, root=folder / "fetched", layers=(real.root, *real.layers))
        self._stored = Tiers(reading, warnings, journal.write)
        self._turned_down: set[Key] = set()

    def search(
        self, action: Action, want: Callable[[Hit], bool], wait: Callable[[], None] | None
    ) -> Hit | Miss:
        if action.kind == "step" or action.untracked or action.check.is_done:
            return self._search(action, want, wait)
        miss = NEW
        for found in self._fitting(action):
            if isinstance(found, Miss):
                if (miss := found).category == "remote":
                    self._tell(action, None, Verdict(DUE, "", found.reason))
            elif action.missing_tool:
                if want(found):
                    self._tell(action, found, Verdict(DUE, "", "there is no compiler"))
                    return found
            # `want` may load a variant into the framework, so those go by their names.
            elif VARIANT in found.record.abi or want(found):
                self._turned_down.discard(found.record.key)
                self._tell(action, found, Verdict(DUE))
                miss = _AGAIN
                break
            else:
                self._turned_down.add(found.record.key)
        # A kernel compiles each time, since two uses of one key in a run may differ as well.
        return miss if action.kind == "kernel" else self._search(action, want, wait)

    def store(self, action: Action, outputs: Outputs, seconds: float) -> Hit:
        built = self._store(action, outputs, seconds)
        if action.kind == "step":
            return built
        action.check.is_done = True
        fitting = (found for found in self._fitting(action) if isinstance(found, Hit))
        hits = [hit for hit in fitting if hit.record.key not in self._turned_down]
        if stored := min(hits, key=lambda hit: hit.record.abi != built.record.abi, default=None):
            self._tell(action, stored, self._verdict(action, stored, built))
        return built

    def _fitting(self, action: Action) -> Iterator[Hit | Miss]:
        """Each stored variant that fits, and then the miss."""
        action = replace(action, refused=dict(action.refused), passed_over=set())
        while isinstance(found := self._stored.find(action, download=True), Hit):
            yield found
            action.passed_over.add(found.record.key)
        yield found

    def _verdict(self, action: Action, stored: Hit, built: Hit) -> Verdict:
        check, old, new = action.check, stored.record, built.record
        if check.code is None and (why := check.no_code):
            return Verdict(UNCOMPARED, "", why)
        try:
            verdict = compare(_code(action, stored), _code(action, built))
        except Exception as error:  # noqa: BLE001 - reported; a framework's reader may raise anything.
            return Verdict(UNCOMPARED, "", f"its code cannot be read: {error!r}")
        if verdict.result != DIFFERS:
            return verdict
        was, now = {**old.toolchain, **old.abi}, {**new.toolchain, **new.abi}
        doubts = [
            "only other variants of it are stored"
            if name == VARIANT
            else f"it was built otherwise: {describe_change(name, was.get(name, ''), value)}"
            for name, value in (dict.fromkeys(was, "") | now).items()
            if was.get(name, "") != value
        ]
        if why := check.varies or "; ".join(doubts):
            return Verdict(UNCOMPARED, verdict.file, why)
        return verdict._replace(reason=f"{verdict.reason}; {self._removal(stored)}")

    def _removal(self, hit: Hit) -> str:
        import shlex

        if hit.store is self._stored.root:
            return (
                "it is in the remote; to replace it, run in an empty cache with no remote, and push"
            )
        words = ["kernelcache", "--dir", hit.store.root, "clear", "--key", hit.record.key[:16]]
        return f"remove it with `{shlex.join(words)}`"

    def _tell(self, action: Action, hit: Hit | None, verdict: Verdict) -> None:
        label, (result, file, why) = action.label, verdict
        entry = (action.request, hit.record.key if hit else "")
        event = Event("verify", label.backend, label.name, kind="note", entry=entry)
        journal.write(replace(event, cause=result, target=file, reason=why))


def _code(action: Action, hit: Hit) -> dict[str, bytes]:
    main = hit.record.metadata.get("library", LIBRARY + hit.record.files[LIBRARY].suffix)
    names = {name: name.removeprefix(EXTRA) for name in hit.record.files} | {LIBRARY: main}
    files = {shown: hit.path(name) for name, shown in names.items()}
    parts = action.check.code(files) if action.check.code else files
    return {name: _as_bytes(part) for name, part in parts.items()}


def _as_bytes(part: str | bytes | Path) -> bytes:
    if isinstance(part, Path):
        return part.read_bytes()
    return part.encode(errors="backslashreplace") if isinstance(part, str) else part
