"""Sizes and durations, as people write and read them.

Plain bytes and seconds, in which every child process is given its settings, need no humanfriendly.
"""

import re

_BARE_NUMBER = re.compile(r"[0-9]+(\.[0-9]+)?")
# Below these, whoever gave a bare number meant a larger unit: `max_size = 10`, `older_than=30`.
_LEAST_BYTES_IN_TEXT, _LEAST_BYTES, _LEAST_SECONDS_OF_AGE = 1_000_000, 10_000, 3600


def parse_size(value: object) -> int:
    """As in ccache and `du --si`, KB counts thousands and KiB 1024s. A bare K is KiB."""
    text = str(value).strip()
    least = _LEAST_BYTES_IN_TEXT if isinstance(value, str) else _LEAST_BYTES
    if _BARE_NUMBER.fullmatch(text) and 0 < float(text) < least:
        raise ValueError(f"{text} has no unit; write it like {text}GiB, {text}MB or {text}B")
    if _BARE_NUMBER.fullmatch(number := text.removesuffix("B")):
        return int(float(number))
    import humanfriendly

    try:
        return int(humanfriendly.parse_size(text, binary="b" not in text.lower()))
    except humanfriendly.InvalidSize:
        raise ValueError(f"{value!r} is not a size; write it like 500MB, 10G or 10 GiB") from None


def parse_duration(value: object) -> float:
    """Seconds, from a number, a `timedelta` or text."""
    if hasattr(value, "total_seconds"):
        return float(value.total_seconds())
    if _BARE_NUMBER.fullmatch(number := str(value).strip().removesuffix("s")):
        return float(number)
    import humanfriendly

    try:
        return float(humanfriendly.parse_timespan(str(value)))
    except humanfriendly.InvalidTimespan:
        raise ValueError(f"{value!r} is not a duration; write it like 90s, 12h or 30d") from None


def parse_age(value: object) -> float:
    """A duration by which entries are removed. Only a program's large number may lack a unit."""
    seconds, text = parse_duration(value), str(value).strip()
    plainly_seconds = not isinstance(value, str) and seconds >= _LEAST_SECONDS_OF_AGE
    if seconds and _BARE_NUMBER.fullmatch(text) and not plainly_seconds:
        raise ValueError(f"{text} has no unit; write it like {text}d, {text}h or {text}s")
    return seconds


def format_size(size: float) -> str:
    import humanfriendly

    return str(humanfriendly.format_size(int(size), binary=True))


def format_duration(seconds: float, units: int = 2) -> str:
    import humanfriendly

    return str(humanfriendly.format_timespan(seconds, max_units=units))
