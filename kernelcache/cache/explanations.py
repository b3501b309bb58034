"""Putting into words how a request differs from the nearest stored one."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice

from kernelcache.base.stamps import stamp
from kernelcache.cache.action import Action
from kernelcache.cache.hit import ABOUT, NEW, Miss
from kernelcache.cache.matcher import describe_change
from kernelcache.cache.tiers import Tiers
from kernelcache.store.records import Record


@dataclass(frozen=True)
class Explanation:
    """Whether a load would hit and, if not, why."""

    hit: bool
    reason: str
    key: str | None = None
    """The entry that would be loaded."""

    def __str__(self) -> str:
        return f"{'hit' if self.hit else 'miss'}: {self.reason}"


class Explainer:
    """Words a miss. It keeps the records that it has read until one of the stores changes."""

    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers
        self._stores = tiers.local
        self._read: tuple[object, dict[tuple[str, ...], list[Record]]] = (None, {})

    def reason(self, action: Action, miss: Miss, limit: int | None) -> str:
        if untracked := action.untracked or self._tiers.notes.read("untracked", action.request):
            return f"it cannot be stored: {untracked}"
        reason, label = miss.reason, action.label
        if miss == NEW:
            by_trait, traits = self._by_trait(limit), _traits(label.kind, label.name, action.parts)
            related = [record for trait in traits for record in by_trait.get(trait, ())]
            reason = _difference(action, related) or self._remote_reason(action) or reason
        absent = filter(None, (layer.absence() for layer in self._tiers.layers))
        return "; ".join([reason, *(f"the layer {why}" for why in absent)])

    def _remote_reason(self, action: Action) -> str | None:
        if (remote := self._tiers.remote(action)) is None:
            return None
        sample = remote.sample(action.label.kind, action.label.name)
        if difference := _difference(action, [sample] if sample else []):
            return f"in {remote.name}: {difference}"
        return f"{NEW.reason}; the remote {remote.name} {remote.doubt() or 'does not have it'}"

    def _by_trait(self, limit: int | None) -> Mapping[tuple[str, ...], list[Record]]:
        if self._read[0] != (state := (limit, [stamp(store.ledger) for store in self._stores()])):
            records = (file.record for s in self._stores() for file in s.scan() if file.record)
            by_trait: dict[tuple[str, ...], list[Record]] = {}
            for record in islice(records, limit):
                for trait in _traits(record.kind, record.name, record.parts):
                    by_trait.setdefault(trait, []).append(record)
            self._read = (state, by_trait)
        return self._read[1]


def _difference(action: Action, related: Iterable[Record]) -> str | None:
    """What differs from the most similar of the records, if there is any."""
    asked = {**action.about, **action.parts}
    changes = [
        (record, _differing(_described(record), asked))
        for record in related
        if record.request != action.request or record.key in action.passed_over
    ]
    if not changes:
        return None
    nearest, names = min(
        changes, key=lambda each: ("key" in each[1], len(each[1]), -each[0].created)
    )
    stored = _described(nearest)
    if ABOUT not in nearest.metadata:  # It says nothing, so nothing is known to differ.
        names = [name for name in names if name not in action.about]
    # A framework's own key changes with whatever went into it.
    names = [name for name in names if name != "key"] or names
    if not names:
        return f"it is stored only in variants that {nearest.backend} turns down"
    if "key" in stored and stored["key"] == asked.get("key") and not stored.keys() & names:
        said = f"it was stored without {', '.join(names)} in its key"
    else:
        said = "; ".join(describe_change(n, stored.get(n, ""), asked.get(n, "")) for n in names)
    return f"{said} (against {nearest.name} {nearest.key[:12]})"


def _described(record: Record) -> dict[str, str]:
    about = record.metadata.get(ABOUT)
    told = {name: str(text) for name, text in about.items()} if isinstance(about, dict) else {}
    return {**told, **record.parts}


def _traits(kind: str, name: str, parts: Mapping[str, str]) -> list[tuple[str, ...]]:
    by_part = [(kind, part, parts[part]) for part in ("source", "key") if part in parts]
    return [(kind, "name", name.partition("(")[0]), *by_part]  # Arguments may follow a name.


def _differing(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return [name for name in sorted({*old, *new}) if old.get(name) != new.get(name)]
