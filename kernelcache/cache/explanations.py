"""Putting into words how a request differs from the nearest stored one."""

import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from kernelcache.cache.action import Action
from kernelcache.cache.hit import ABOUT, NEW, Miss
from kernelcache.cache.matcher import HASH, describe_change
from kernelcache.cache.relatives import Relatives, about_of
from kernelcache.cache.tiers import Tiers
from kernelcache.store.records import Record

_VAGUE = "else "
"""Begins the name of a fact that changes along with others. It is named only if they do not."""
_GUARDED = "guarded "
"""Begins the name of a fact that only tells one key's variants apart."""
_SHORT = 100
_SHOWN = 6


@dataclass(frozen=True)
class Explanation:
    """Whether a load would hit and, if not, why."""

    hit: bool
    reason: str
    key: str | None = None
    """The entry that would be loaded."""

    def __str__(self) -> str:
        return f"{'hit' if self.hit else 'miss'}: {self.reason}"


class _Candidate(NamedTuple):
    record: Record
    names: list[str]
    """The parts and facts in which it differs from the request."""


class Explainer:
    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers
        self._relatives = Relatives(tiers)
        self._started = time.time()

    def reason(self, action: Action, miss: Miss, limit: int | None) -> str:
        if miss.category == "untracked":
            return miss.reason
        reasons = [miss.reason]
        if miss == NEW:
            reasons = self._why_new(action, limit)
        elif miss.category in ("machine", "toolchain") and " changed" in miss.reason:
            reasons += self._behind_digest(action, limit)
        absent = filter(None, (layer.absence() for layer in self._tiers.layers))
        return "; ".join([*reasons, *(f"the layer {why}" for why in absent)])

    def _why_new(self, action: Action, limit: int | None) -> list[str]:
        here, there = self._relatives.local(action, limit), self._relatives.remote(action)
        remote = self._tiers.remote(action)
        doubt = self._relatives.doubt(action)
        if not (candidates := self._by_nearness(action, [*here, *there])):
            lacks = [f"the remote {remote.name} {doubt or 'does not have it'}"] if remote else []
            return [NEW.reason, *lacks]
        said = _difference(action, candidates)
        if remote and candidates[0].record not in here:
            return [f"in {remote.name}: {said}"]
        return [said, *([f"the remote {remote.name} {doubt}"] if remote and doubt else [])]

    def _behind_digest(self, action: Action, limit: int | None) -> list[str]:
        """A machine or a toolchain may be keyed by a digest, and told in the facts."""
        if not (facts := action.about()):
            return []
        related = [*self._relatives.local(action, limit), *self._relatives.remote(action)]
        stored = next((about_of(r) for r in related if r.request == action.request), {})
        names = [name for name in _differing(stored, facts) if name in stored and name in facts]
        return [_change(name, stored[name], facts[name]) for name in names if not _is_vague(name)]

    def _by_nearness(self, action: Action, related: Iterable[Record]) -> list[_Candidate]:
        facts, found = action.about(), []
        for record in related:
            if record.request != action.request or record.key in action.passed_over:
                names = _differing(record.parts, action.parts)
                if ABOUT in record.metadata:  # Otherwise no fact is known to differ.
                    names += [n for n in _differing(about_of(record), facts) if n not in names]
                if record.request != action.request:
                    names = [name for name in names if not name.startswith(_GUARDED)]
                found.append(_Candidate(record, names))

        def distance(each: _Candidate) -> tuple[float, ...]:
            record, names = each
            is_mute = bool(facts) and ABOUT not in record.metadata
            # What this program has just built says nothing of why the warmed entries missed.
            is_fresh = bool(facts) and record.created >= self._started
            vague = sum(map(_is_vague, names))
            return "key" in names, is_mute, len(names), vague, is_fresh, -record.created

        return sorted(found, key=distance)


def _difference(action: Action, candidates: list[_Candidate]) -> str:
    nearest, names = candidates[0][0], _telling(candidates[0].names)
    facts, against = action.about(), f"against {nearest.name} {nearest.key[:12]}"
    stored, asked = {**about_of(nearest), **nearest.parts}, {**facts, **action.parts}
    if not names:
        return f"it is stored only in variants whose guards {nearest.backend} turns down"
    if names == ["key"] and _is_opaque(stored.get("key", "") + asked.get("key", "")):
        said = f"{nearest.backend} made another key for it, "
        if ABOUT in nearest.metadata:
            said += "from something that kernelcache does not know of"
        else:
            said += "and the stored entry has no note of what went into its own"
    elif "key" in stored and stored["key"] == asked.get("key") and not stored.keys() & names:
        said = f"it was stored without {', '.join(names)} in its key"
    else:
        told = {*about_of(nearest), *facts} - {*nearest.parts, *action.parts}
        changes = [
            (_change if name in told else describe_change)(
                name, stored.get(name, ""), asked.get(name, "")
            )
            for name in names
        ]
        said = "; ".join(_first(changes))
        if len(names) == 1 and (name := names[0]) in told:
            others = {
                about_of(r).get(name, "") for r, each in candidates if _telling(each) == names
            }
            values = sorted(text for text in others - {stored.get(name)} if _is_short(text))
            against += f"; also stored for {' and for '.join(_first(values))}" if values else ""
    return f"{said} ({against})"


def _change(name: str, old: str, new: str) -> str:
    """A fact is shown whole, since a word of a shape means nothing by itself."""
    name = name.removeprefix(_VAGUE)
    if _is_short(old or "none") and _is_short(new or "none"):
        return f"{name}: {old or 'none'} became {new or 'none'}"
    return describe_change(name, old, new)


def _telling(names: list[str]) -> list[str]:
    """A framework's own key changes with whatever went into it."""
    named = [name for name in names if name != "key"]
    return [name for name in named if not _is_vague(name)] or named or names


def _first(texts: list[str]) -> list[str]:
    rest = len(texts) - _SHOWN
    return [*texts[:_SHOWN], *([f"{rest} more"] if rest > 0 else [])]


def _is_vague(name: str) -> bool:
    return name.startswith(_VAGUE)


def _is_short(text: str) -> bool:
    return 0 < len(text) <= _SHORT and not re.search(HASH, text)


def _is_opaque(key: str) -> bool:
    return bool(re.search(r"[0-9A-Za-z]{32}", key))


def _differing(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return [name for name in sorted({*old, *new}) if old.get(name) != new.get(name)]
