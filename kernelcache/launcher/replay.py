"""Doing what a compile did, from its entry: the output, the depfile and the messages."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelcache.launcher.command import Command, NotUnderstood
from kernelcache.store.inputs import InputSet

REPLAY = "replay"
"""The name of the entry's file that holds a `Replay`, as JSON."""

# A message's location starts a line, or follows a blank or a colour code.
_LOCATION = r"(?m)(?:^|(?<=\s)|(?<=\x1b\[K)|(?<=\x1b\[\dm))(?:{})(?=[:(])"


@dataclass
class Replay:
    """All that a compile gave, besides its output."""

    folders: dict[str, str]
    """The absolute folder of each root, at the time of the compile."""
    stdout: str
    stderr: str
    depfile: str
    targets: Sequence[tuple[str, bool]]
    prerequisites: Sequence[tuple[str, str]]
    """The depfile's files, each as a root and a path. With an empty root, the path is all."""

    @staticmethod
    def decode(data: bytes) -> "Replay":
        return Replay(**json.loads(data))

    def encode(self) -> str:
        return json.dumps(vars(self))

    def play(
        self, command: Command, output: Iterable[bytes], folders: Mapping[str, str], read: InputSet
    ) -> None:
        """`folders` are the roots as they are now, and `read` the user's files below them.

        Prints nothing unless all files are in place. Raises NotUnderstood, OSError, and what
        `output` raises.
        """

        def moved(places: Sequence[tuple[str, str]]) -> str:
            if len(paths := {os.path.join(folders[root], path) for root, path in places}) > 1:
                raise NotUnderstood("a file in its messages may now have either of two paths")
            return paths.pop()

        said = [self._relocated(text, read, moved) for text in (self.stdout, self.stderr)]
        write_output(command, output)
        if command.depfile:
            Path(command.depfile).write_bytes(os.fsencode(self._depfile(command, folders)))
        say(*said)

    def without_locations(self, read: InputSet) -> str:
        """The messages, without the paths that `play` adjusts."""
        return self._relocated(self.stdout + self.stderr, read, lambda places: "")

    def names_a_moved_folder(self, folders: Mapping[str, str], read: InputSet) -> bool:
        """Whether the messages would still hold the old path of one of `folders`."""
        said = self.without_locations(read)
        return any(
            old in said for root, old in self.folders.items() if folders.get(root, old) != old
        )

    def _relocated(
        self, text: str, read: InputSet, new: Callable[[Sequence[tuple[str, str]]], str]
    ) -> str:
        places: dict[str, list[tuple[str, str]]] = {}
        for root, path, digest in read if text else ():
            folder = self.folders.get(root)
            if digest and folder and (old := os.path.join(folder, path)) in text:
                places.setdefault(old, []).append((root, path))
        if not places:
            return text
        locations = _LOCATION.format("|".join(map(re.escape, places)))
        return re.sub(locations, lambda match: new(places[match[0]]), text)

    def _depfile(self, command: Command, folders: Mapping[str, str]) -> str:
        if self.folders == folders and list(map(tuple, self.targets)) == command.targets:
            return self.depfile
        # A machine with no compiler has none of its headers, and make fails on an absent file.
        paths = dict.fromkeys(
            _quoted(os.path.join(folders[root], path) if root else path)
            for root, path in self.prerequisites
            if not root or root in folders
        )
        targets = " ".join(_quoted(name) if quote else name for name, quote in command.targets)
        phony = [f"{path}:\n" for path in paths][1:] if "-MP" in command.depfile_options else []
        return "".join([" \\\n ".join([f"{targets}:", *paths]), "\n", *phony])


def write_output(command: Command, chunks: Iterable[bytes]) -> None:
    """Whole or not at all, with the permissions that a compiler gives a new file.

    An empty file is filled in place, as by binutils: a program may have it open, from `mkstemp`.
    """
    if (output := Path(command.output)).is_file() and not output.stat().st_size:
        output.write_bytes(b"".join(chunks))
        if command.links:
            os.umask(mask := os.umask(0))
            output.chmod(output.stat().st_mode | (0o111 & ~mask))
        return
    staged = output.with_name(f".kc{os.urandom(8).hex()}.tmp")
    mode = 0o777 if command.links else 0o666
    try:
        with open(staged, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as file:
            file.writelines(chunks)
        staged.replace(output)
    finally:
        staged.unlink(missing_ok=True)


def say(stdout: str, stderr: str) -> None:
    for descriptor, text in enumerate((stdout, stderr), 1):
        if text:
            with open(descriptor, "wb", closefd=False) as stream:
                stream.write(os.fsencode(text))


def say_not_stored(command: Command, why: object) -> None:
    say("", f"kernelcache: {command.output} was built but not stored: {why}\n")


def _quoted(path: str) -> str:
    """As gcc writes a name for make."""
    blanks = re.sub(r"(\\*)([ \t])", r"\1\1\\\2", path)
    return blanks.replace("#", "\\#").replace("$", "$$")
