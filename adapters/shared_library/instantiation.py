"""Instantiating a precompiled header's templates once, and not in every kernel.

gcc leaves the templates that a header uses until the end of the file, so a precompiled header holds
them undone. For torch's headers they are half of a later compile. clang has a flag to do them
early, `-fpch-instantiate-templates`. For gcc, `PLUGIN` does the same.

C++ allows both moments, and forbids a program whose meaning depends on which is chosen. No compiler
checks that, so `is_harmless` looks for the ways in which a kernel could. gcc itself refuses a
late specialization, and the kernel is then compiled plainly.
"""

import re
from collections.abc import Iterator, Sequence

from kernelcache.adapters.shared_library.preprocessed import Cut

PRAGMA = "#pragma kernelcache instantiate\n"
# It needs none of gcc's plugin headers. A gcc that lacks these two functions does not load it.
PLUGIN = """
void c_register_pragma(const char*, const char*, void (*)(struct cpp_reader*));
void instantiate_pending_templates(int);
static void instantiate(cpp_reader*) { instantiate_pending_templates(0); }
extern "C" {
int plugin_is_GPL_compatible;
int plugin_init(void*, void*) {
  c_register_pragma("kernelcache", "instantiate", instantiate);
  return 0;
}
}
"""

_ENTERED = re.compile(r'\n# 1 "([^\n]*)" 1\b')
_MARKER = re.compile(r'(?:\A|\n)# \d++ "([^\n]*)"[ \d]*+(?=\n)')
# An operator or a `swap` is found by its arguments' types, even if a template came before it.
_REACHES_BACK = re.compile(r"\boperator\b(?!\s*+(?:\(\s*+\)|\[|=(?!=)|->))|(?<![:.>])\bswap\b")
_ATTRIBUTE = r"(?:\s*+(?:__attribute__|alignas)\s*+\([^;{}\n]{1,99}\)|\s*+\[\[[^\]]{0,99}+\]\])"
_NAME = rf"{_ATTRIBUTE}{{0,4}}+\s*+(?:::\s*+)?((?:\w++\s*+::\s*+){{0,9}}+\w++)"
_SCOPES = ("namespace", "struct", "class", "union")
_DEFINITION = re.compile(rf"\b({'|'.join(_SCOPES)})\b{_NAME}\s*+(?:[{{:<\[]|final\b|__attribute__)")


def is_harmless(cut: Cut, flags: Sequence[str], installed: tuple[str, ...]) -> bool:
    """Whether the text after the opening cannot change what the opening's templates mean.

    `installed` are the folders of the compiler's and the framework's headers. The opening must
    hold nothing else, and the user's own code must add nothing to what those declare.
    """
    if "-fpermissive" in flags:  # With it, gcc only warns of a late specialization.
        return False
    if not all(name.startswith(installed) for name in _ENTERED.findall(cut.opening)):
        return False
    own = "".join(_outside(installed, cut.rest))
    if _REACHES_BACK.search(own):
        return False
    # It may add to a namespace, or complete a class that was only declared.
    defined = {name for _, path in _DEFINITION.findall(own) for name in re.findall(r"\w+", path)}
    known = (re.findall(rf"{word}\b{_NAME}", cut.opening) for word in _SCOPES if defined)
    return defined.isdisjoint(
        name.strip() for paths in known for p in paths for name in p.split("::")
    )


def _outside(folders: tuple[str, ...], text: str) -> Iterator[str]:
    """The parts of preprocessed text that come from no file in `folders`."""
    first, *pieces = _MARKER.split(text)
    yield first
    for name, piece in zip(pieces[::2], pieces[1::2], strict=True):
        if not name.startswith(folders):
            yield piece
