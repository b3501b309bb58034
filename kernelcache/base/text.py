"""Reading text as people and tools write it."""

import shlex


def from_utf8(data: bytes) -> str:
    """The text of a manifest, a recording or a file of settings or keys. Raises ValueError."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        at = error.start + len(data) - len(error.object)
    else:
        if (at := data.find(b"\0")) < 0:  # No such file holds a NUL, but UTF-16 is full of them.
            return text
    line = data.count(b"\n", 0, at) + 1
    raise ValueError(f"line {line} is not UTF-8 text; save the file with the encoding UTF-8")


def split_words(line: str) -> list[str]:
    """As a shell would, or at blanks if a quote is left open."""
    try:
        return shlex.split(line)
    except ValueError:
        return line.split()
