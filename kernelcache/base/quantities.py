"""Sizes and durations, as people write and read them."""

import re

_NUMBER_AND_UNIT = r"(?a)\s*(\d+(?:\.\d+)?)\s*([a-z]*)\s*"
# As in ccache and `du --si`, KB counts thousands and KiB counts 1024s. A bare K is KiB, as in `du`.
_BYTES = {"": 1, "b": 1} | {
    prefix + ending: base**power
    for power, prefix in enumerate("kmgt", 1)
    for ending, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_SECONDS = {"": 1, "ms": 0.001} | {
    name: seconds
    for seconds, names in {
        1: "s sec second seconds",
        60: "m min minute minutes",
        3600: "h hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for name in names.split()
}


def parse_size(value: object) -> int:
    match = re.fullmatch(_NUMBER_AND_UNIT, str(value).lower())
    if match is None or match[2] not in _BYTES:
        raise ValueError(f"{value!r} is not a size; write it like 500MB, 10G or 10 GiB")
    return int(float(match[1]) * _BYTES[match[2]])


def parse_duration(value: object) -> float:
    """Seconds, from a number, a `timedelta` or text."""
    if hasattr(value, "total_seconds"):
        return float(value.total_seconds())
    match = re.fullmatch(_NUMBER_AND_UNIT, str(value).lower())
    if match is None or match[2] not in _SECONDS:
        raise ValueError(f"{value!r} is not a duration; write it like 90s, 10m, 12h or 30d")
    return float(match[1]) * _SECONDS[match[2]]


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def format_duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds * 1000:.0f} ms"
