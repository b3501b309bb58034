"""Reading source text and response files, however an editor saved them."""

import os
import stat
from pathlib import Path

from kernelcache.errors import SpecError

# Generated kernels reach a few megabytes; past this, a wrong file has been named.
MAX_SOURCE_BYTES = 64 * 1024**2
_UTF16_MARKS = ("\udcff\udcfe", "\udcfe\udcff")


def read_text(path: str | Path) -> str:
    """A source file, with its lines ended wherever a compiler ends them. Raises SpecError.

    Bytes that are not UTF-8 survive as surrogates.
    """
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise SpecError(f"source {path} is not a regular file")
        _check_size(status.st_size)
        text = Path(path).read_text(encoding="utf-8", errors="surrogateescape")
    except (OSError, ValueError) as error:
        raise SpecError(f"cannot read source {path}: {getattr(error, 'strerror', error)}") from None
    if text.startswith(_UTF16_MARKS) or "\0" in text[:4]:  # Compilers refuse it too.
        raise SpecError(f"source {path} is not UTF-8 text; save it with the encoding UTF-8")
    return clean_text(text)


def clean_text(text: str) -> str:
    """Without a byte order mark, and with Unix line ends. Raises SpecError."""
    _check_size(len(text))
    if not text.isascii():
        try:
            text.encode("utf-8", "surrogateescape")
        except UnicodeEncodeError as error:
            line = text.count("\n", 0, error.start) + 1
            raise SpecError(
                f"line {line} of a source has {text[error.start]!a}, which is half of a character"
            ) from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def _check_size(size: int) -> None:
    if size > MAX_SOURCE_BYTES:
        raise SpecError(
            f"a source of {size:,} bytes is over the limit of {MAX_SOURCE_BYTES >> 20} MiB; "
            "split it, or pass its data as a tensor"
        )
