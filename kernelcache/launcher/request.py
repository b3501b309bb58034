"""What a command asks of the cache, as far as that is known without a compiler."""

import os
from collections.abc import Mapping

from kernelcache.base.hashes import join
from kernelcache.base.stamps import hash_file
from kernelcache.launcher.command import CWD, Command, NotUnderstood

BACKEND = "launcher"


class Request:
    def __init__(self, command: Command) -> None:
        try:
            source = hash_file(command.source)
        except OSError as error:
            raise NotUnderstood(f"{command.source} cannot be read: {error.strerror}") from None
        self.command = command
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
            "flags": join(command.keyed),
            "folders named twice": self.also_among(self._searched),
        }

    def also_among(self, others: Mapping[str, str]) -> str:
        """Each root that is one of `others` too. A compiler searches a folder only once."""
        first = {path: root for root, path in reversed(list(others.items()))}
        pairs = ((root, first.get(path, root)) for root, path in self._searched.items())
        return " ".join(f"{root}={other}" for root, other in pairs if other != root)
