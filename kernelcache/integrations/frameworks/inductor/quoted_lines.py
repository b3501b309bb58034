"""A pickled graph quotes the program's lines, for torch's logs. They must not be shipped."""

import pickletools
import re

# By how a string begins: a printed graph, whose comments quote; a stack trace; traces as JSON.
_QUOTED = {
    "class ": re.compile(rb"(?m)^( *# .*?File: .*?, code: )(.*)"),
    '  File "': re.compile(rb"(?m)^(    )(.*)"),
    "{": re.compile(rb'(File \\"(?:[^"\\]|\\\\)*\\", line \d+[^"\\]*\\n    )((?:[^"\\]|\\[^n])*)'),
}


def blanked(pickle: bytes) -> bytes:
    """With blanks for those lines. No length changes, so nothing has to be unpickled."""
    result = bytearray(pickle)
    for _, text, at in pickletools.genops(pickle):
        for start, quoted in _QUOTED.items():
            if isinstance(text, str) and text.startswith(start):
                data = text.encode(errors="surrogatepass")
                at = pickle.index(data, at)
                result[at : at + len(data)] = quoted.sub(lambda m: m[1] + b" " * len(m[2]), data)
    return bytes(result)
