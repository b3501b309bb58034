"""The files that a build read, and the places where it found none.

Each is named by a root and a path below it, so that a moved project or environment still matches.
A root is either a name that the plan maps to a folder, or an absolute folder.
"""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from kernelcache.base.stamps import ABSENT, Watch

# Up to this many absent files of a folder are watched one by one; more, by the folder's stamp.
_WATCHED_SINGLY = 2
_HEADERS = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl", ".tcc")
_LOOKED_UP_SINGLY = 16


@dataclass(eq=False, repr=False)
class InputSet:
    """The inputs of one build."""

    tree: dict[str, dict[str, dict[str, str]]] = field(default_factory=dict)
    """root -> folder below it -> file name -> SHA-256, or `ABSENT`."""

    def __bool__(self) -> bool:
        return bool(self.tree)

    def __iter__(self) -> Iterator[tuple[str, str, str]]:
        """Yields (root, path below it, digest)."""
        for root, folders in self.tree.items():
            for folder, files in folders.items():
                for name, digest in files.items():
                    yield root, os.path.join(folder, name), digest

    def add(self, root: str, path: str, digest: str) -> None:
        folder, name = os.path.split(path)
        self.tree.setdefault(root, {}).setdefault(folder, {})[name] = digest

    def update(self, other: "InputSet") -> None:
        for root, folders in other.tree.items():
            for folder, files in folders.items():
                self.tree.setdefault(root, {}).setdefault(folder, {}).update(files)

    def encode(self) -> bytes:
        return json.dumps(self.tree, sort_keys=True, separators=(",", ":")).encode()

    @classmethod
    def decode(cls, data: bytes) -> "InputSet":
        """Raises ValueError on anything that `encode` cannot have written."""
        tree = json.loads(data)
        try:
            for root, folders in tree.items():
                for folder, files in folders.items():
                    if "\0" in "".join([root, folder, *files, *files.values()]):
                        raise ValueError("a NUL in a path")
        except (AttributeError, TypeError):
            raise ValueError("not a list of inputs") from None
        return cls(tree)

    def first_change(
        self,
        roots: Mapping[str, str],
        digest_of: Callable[[str], str],
        watch: Watch | None = None,
    ) -> str | None:
        """Say what no longer matches, or None. `watch` collects the stamps that were relied on.

        A named root that `roots` lacks belongs to a toolchain or variable that this machine does
        not have, and is passed over.
        """
        for root, folders in self.tree.items():
            base = root if root.startswith("/") else roots.get(root)
            if base is None:
                continue
            for folder, files in folders.items():
                prefix = os.path.join(base, folder, "")
                absent = sum(digest == ABSENT for digest in files.values())
                covered = (
                    watch is not None and absent > _WATCHED_SINGLY and watch.add_if_settled(prefix)
                )
                may_exist = _lister(prefix, absent)
                for name, known in files.items():
                    if watch is not None and (known != ABSENT or not covered):
                        watch.add(prefix + name)
                    if known == ABSENT and not may_exist(name):
                        continue
                    if watch is not None:  # A dangling link can come alive in an unchanged folder.
                        watch.add(prefix + name)
                    if (now := digest_of(prefix + name)) != known:
                        return _describe(os.path.join(folder, name), base, known, now)
        return None


def _lister(prefix: str, count: int) -> Callable[[str], bool]:
    """A test of whether a folder may hold a name, for `count` names."""
    try:
        # A folder's size grows with its entries, and one listed name costs a tenth of a look-up.
        if count > _LOOKED_UP_SINGLY and os.stat(prefix).st_size <= max(4096, 256 * count):
            listed = set(map(str.casefold, os.listdir(prefix)))  # macOS ignores letter case.
            return lambda name: name.casefold() in listed or not name.isascii()
    except OSError:
        pass
    exists = os.access(prefix, os.F_OK)
    return lambda name: exists and os.access(prefix + name, os.F_OK, follow_symlinks=False)


def _describe(path: str, base: str, known: str, now: str) -> str:
    linked = path.endswith((".a", ".o", ".so", ".dylib", ".ld", ".map")) or ".so." in path
    noun = (
        "link input"
        if linked
        else "header"
        if path.endswith(_HEADERS) or "." not in path
        else "input"
    )
    if base == "/":
        path, where = "/" + path, ""
    else:
        where = f" (in {base})"
    if not os.path.basename(path):
        return f"a file was added to or removed from {os.path.join(base, path)}"
    if known == ABSENT:
        return f"new {noun} {path} appeared on the search path{where}"
    return f"{noun} {path} {'is gone' if now == ABSENT else 'changed'}{where}"
