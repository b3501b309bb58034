"""Reading text as people and tools write it."""

import codecs
import shlex

UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def decode(data: bytes) -> str:
    """UTF-16 with its mark, or else UTF-8. Other bytes, as of Latin-1, survive as surrogates."""
    if data.startswith(UTF16_MARKS):
        return data.decode("utf-16", "replace")
    return data.decode("utf-8-sig", "surrogateescape")


def split_words(line: str) -> list[str]:
    """As a shell would, or at blanks if a quote is left open."""
    try:
        return shlex.split(line)
    except ValueError:
        return line.split()
