"""Putting into words how a request differs from the nearest stored one."""

import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from kernelcache.plan import Keyed
from kernelcache.store.records import Record

_HASH = r"[0-9a-f]{16,}"


@dataclass(frozen=True)
class Explanation:
    """Whether a load would hit and, if not, why."""

    hit: bool
    reason: str
    key: str | None = None
    """The entry that would be loaded."""

    def __str__(self) -> str:
        return f"{'hit' if self.hit else 'miss'}: {self.reason}"


def describe_change(name: str, old: str, new: str) -> str:
    """Such as "flags: -O2 became -O3"."""
    if old and new and re.search(_HASH, old) and re.search(_HASH, new):
        return f"{name} changed"
    old_words, new_words = _words(old), _words(new)
    gone = " ".join(word for word in old_words if word not in new_words)
    came = " ".join(word for word in new_words if word not in old_words)
    if gone and came:
        shared = old_words[0] + " " if name == "compiler" and old_words[0] == new_words[0] else ""
        return f"{name}: {shared}{gone} became {came}"
    if gone or came:
        return f"{name}: {gone} was removed" if gone else f"{name}: {came} was added"
    return f"{name}: {old} became {new}"


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        return text.split()


def from_nearest(wanted: Keyed, records: Iterable[Record]) -> str | None:
    """What differs from the most similar record with the same source or name, if there is one."""
    related = (
        record
        for record in records
        if record.kind == wanted.label.kind
        and record.request != wanted.request
        and (record.name == wanted.label.name or _same_source(record, wanted))
    )
    nearest = min(
        related,
        key=lambda record: (len(_differing(record.parts, wanted.parts)), -record.created),
        default=None,
    )
    if nearest is None:
        return None
    changes = [
        describe_change(name, nearest.parts.get(name, ""), wanted.parts.get(name, ""))
        for name in _differing(nearest.parts, wanted.parts)
    ]
    return f"{'; '.join(changes)} (against {nearest.name} {nearest.key[:12]})"


def _same_source(record: Record, wanted: Keyed) -> bool:
    return "source" in wanted.parts and record.parts.get("source") == wanted.parts["source"]


def _differing(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return [name for name in sorted({*old, *new}) if old.get(name) != new.get(name)]
