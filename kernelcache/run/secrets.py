"""Finding a command's secrets in the files that it wrote."""

import base64
import bz2
import gzip
import json
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote, quote_plus, unquote

_SECRET_NAME = re.compile(
    r"(?i)(key|token|secret|passw(or)?d|passphrase|credential|cookie|(^|[_-])(pass|pat|auth|dsn))"
    r"s?([_-]|\d*$)|_pwd$|authorization|connection_string"
)
_IN_VALUE = re.compile(
    r"(?i)://[^/:@]*:([^/]+)@|(?:sig|signature|token|key|password)=([^&;\s]+)|^bearer (.+)"
)
# A shorter value, or a word such as "default", turns up in files by chance.
_SHORTEST, _COMMON = 6, ("default", "enabled", "disabled")
_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_CHUNK_BYTES = 1 << 22


class Secrets:
    """The values of variables and options with names such as HF_TOKEN and --api-key.

    A password or a token in any URL counts too.
    """

    def __init__(self, environ: Mapping[str, str], command: Sequence[str]) -> None:
        # A word may be a line for a shell.
        words = [part.strip("'\";") for word in command for part in word.split()]
        options = [
            (name, value) for name, value in pairwise(words) if re.fullmatch("--[^=]+", name)
        ]
        options += [
            word.partition("=")[::2] for word in [*command, *words] if re.match(r"\S+=", word)
        ]
        self._forms: dict[bytes, str] = {}
        for name, text in [*environ.items(), *options]:
            values = ["".join(groups) for groups in _IN_VALUE.findall(text)]
            values += map(unquote, list(values))
            if _SECRET_NAME.search(name) and not (os.path.isabs(text) and os.path.exists(text)):
                is_limit = text.isdigit() and "TOKENS" in name.upper()
                values += [] if is_limit else [text.strip("'\" \n"), *re.split(r"[,\n]", text)]
            for value in values:
                if len(value) >= _SHORTEST and value.lower() not in _COMMON:
                    self._forms |= dict.fromkeys(_forms(value), name)

    def held_by(self, path: Path, name: str) -> str | None:
        """What a secret is called that is in the file, packed or not, or in its `name`."""
        if (found := self._search(os.fsencode(name))) or path.is_symlink() or not self._forms:
            return found
        with open(path, "rb") as file:
            if found := self._search_stream(file):
                return found
        # A file that only begins like an archive has been searched as it is.
        with suppress(
            OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile
        ):
            return next(filter(None, map(self._search_stream, _unpacked(path))), None)
        return None

    def _search_stream(self, stream: IO[bytes]) -> str | None:
        overlap, data = max(map(len, self._forms)), b""
        while chunk := stream.read(_CHUNK_BYTES):
            if found := self._search(data := data[-overlap:] + chunk):
                return found
        return None

    def _search(self, data: bytes) -> str | None:
        return next((name for form, name in self._forms.items() if form in data), None)


def _forms(value: str) -> set[bytes]:
    """As it is, and as JSON, Python, URLs, wide text, hexadecimal and Base64 spell it."""
    raw = os.fsencode(value)
    quoted = [json.dumps(value), json.dumps(value, ensure_ascii=False), repr(value), repr(raw)[1:]]
    texts = [text[1:-1] for text in quoted] + [quote(raw), quote(raw, safe=""), quote_plus(raw)]
    forms = {raw, *map(os.fsencode, [*texts, raw.hex(), raw.hex().upper()])}
    # Without its zeros at the end, wide text is found in either order of bytes.
    forms |= {value.encode(f"utf-{n}-le", "replace").rstrip(b"\0") for n in (16, 32)}
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        for shift in range(3):  # Only the letters that no neighbouring byte has a part in.
            letters = encode(bytes(shift) + raw)
            forms.add(letters[(shift * 8 + 5) // 6 : (shift + len(raw)) * 8 // 6])
    return forms


def _unpacked(path: Path) -> Iterator[IO[bytes]]:
    with open(path, "rb") as file:
        start = file.read(5)
    for magic, opener in _OPENERS.items():
        if start.startswith(magic):
            with opener(path) as stream:
                yield stream
    if start.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            yield from map(archive.open, archive.infolist())
