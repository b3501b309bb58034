"""What a command asks of the cache, as far as that is known without a compiler."""

import os
from collections.abc import Mapping

from kernelcache.base.hashes import join
from kernelcache.base.stamps import hash_file
from kernelcache.launcher import renaming
from kernelcache.launcher.command import CWD, Command, NotUnderstood

BACKEND = "launcher"


class Request:
    def __init__(self, command: Command, may_rename: bool = False) -> None:
        """With `may_rename`, a result made under other temporary names will do. See renaming.py."""
        try:
            source = " ".join(hash_file(path) for _, path in command.sources)
        except OSError as error:
            raise NotUnderstood(f"{error.filename} cannot be read: {error.strerror}") from None
        self.command, self.may_rename = command, may_rename
        self.temporary_source = _temporary_source(command) if may_rename else ""
        """The source's name, if that is left out of the request."""
        self.keyed = list(command.keyed)
        if name := self.temporary_source:
            self.keyed[self.keyed.index(name)] = f"kc.temporary{os.path.splitext(name)[1]}"
        self.folders = {root: command.path(folder) for root, folder in command.folders.items()}
        real = {root: os.path.realpath(folder) for root, folder in self.folders.items()}
        self._searched = {root: folder for root, folder in real.items() if root != CWD}
        self.roots = {r: "." if real[r] == real[CWD] else f for r, f in self.folders.items()}
        """Like `folders`, with "." for the working folder. The cache remembers its checks for each
        set of roots, and DeepGEMM has a new working folder for each compile."""
        self.parts = {
            "backend": BACKEND,
            "compiler name": os.path.basename(command.compiler),
            "source": source,
            "flags": join(self.keyed),
            "folders named twice": self.also_among(self._searched),
        }

    def also_among(self, others: Mapping[str, str]) -> str:
        """Each root that is one of `others` too. A compiler searches a folder only once."""
        first = {path: root for root, path in reversed(list(others.items()))}
        pairs = ((root, first.get(path, root)) for root, path in self._searched.items())
        return " ".join(f"{root}={other}" for root, other in pairs if other != root)


def _temporary_source(command: Command) -> str:
    if command.is_nvcc or command.depfile or command.sources[1:]:
        return ""
    name = os.path.basename(command.source)
    is_temporary = name in renaming.temporary_names(command.path(command.source))
    return name if is_temporary and command.keyed.count(name) == 1 else ""
