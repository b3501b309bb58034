"""Running nvcc's passes side by side.

nvcc has one front end read a source for the host, and then another for each architecture. It lists
these *passes* under `--dryrun`, and they are run here as it lists them.

Only the module's ID ties them together: one front end writes it for the others to read. So each of
the others is told to work it out for itself. If one fails or arrives at another ID, its work is
dropped, and done again in nvcc's order and with nvcc's words.
"""

import os
import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

from kernelcache.adapters.shared_library.workspace import Workspace
from kernelcache.adapters.toolchain.processes import Finished
from kernelcache.base.threads import in_parallel

KEPT = "kc.kept"
"""The folder of the files that one pass hands to the next."""

_MAKES_ID, _ID_FILE = "--gen_module_id_file", "--module_id_file_name"
_SOURCE_PATH = "--orig_src_path_name"
_TOOLS = ("cudafe++", "cicc", "ptxas")
# With --threads, nvcc collects each pass's messages in two files.
_REDIRECTION = re.compile(r" > \S+_stdout 2>\S+_stderr *$")
_NEEDS_NO_SHELL = re.compile(r'#\$ (?:[\w ./=+,:@-]|"[\w ./=+,:@-]*+")++', re.ASCII)
_FORWARDING_SCRIPT = re.compile(rb'#! ?/bin/(?:ba)?sh\s+exec "?([\w./+-]+)"? "\$@"\s*')


class _Failed(Exception):
    """A pass failed with nvcc's own words, so the others are stopped."""


@dataclass(eq=False, repr=False)
class Passes:
    space: Workspace
    so_far: Finished
    """nvcc's command, with the messages that it would have printed by now, and any failure."""
    variables: dict[str, str]
    early: list[list[str]]
    last: list[str]
    """The host compiler's command, which makes the object."""

    def run_early(self, meanwhile: Callable[[str], None]) -> Finished:
        """Run every pass but the last. `meanwhile` is given the preprocessor's log."""
        first = {i: words for i, words in enumerate(self.early) if "-E" in words}
        ended = in_parallel([partial(self.run, words) for words in first.values()])
        done, chains = dict(zip(first, ended, strict=True)), self._chains()
        if not any(finished.failure for finished in ended):
            jobs = [partial(self._run_chain, chain, done) for chain in chains]
            with suppress(_Failed):
                in_parallel([*jobs, partial(meanwhile, ended[0].log)])
        for chain in chains:
            if not all(self._agrees(index, done.get(index)) for index in chain):
                done = {index: done[index] for index in done.keys() - chain}
        for index, words in enumerate(self.early):
            if self.add(done.get(index) or self.run(words)).failure:
                break
        return self.so_far

    def run(self, words: Sequence[str]) -> Finished:
        return self.space.run(words, **self.variables)

    def add(self, finished: Finished) -> Finished:
        log = self.so_far.log + finished.log
        self.so_far = replace(self.so_far, log=log, failure=finished.failure)
        return self.so_far

    def _chains(self) -> list[list[int]]:
        """Each front end, with the passes that go on from its files alone."""
        chains: list[list[int]] = []
        chain_of: dict[str, list[int]] = {}
        for index, words in enumerate(self.early):
            if os.path.basename(words[0]) in _TOOLS:
                files = {word for word in words if word.startswith(KEPT)} - {_id_file(words)}
                if not (chain := next((chain_of[f] for f in files if f in chain_of), [])):
                    chains.append(chain)
                chain.append(index)
                chain_of |= dict.fromkeys(files, chain)
        return chains

    def _run_chain(self, chain: Sequence[int], done: dict[int, Finished]) -> None:
        for index in chain:
            if _reads_id(words := self.early[index]):
                program, *rest = _with_value(words, _ID_FILE, f"{_id_file(words)}.{index}")
                words = [program, _MAKES_ID, *rest]
            done[index] = self.run(words)
            if done[index].failure:
                if any(_reads_id(self.early[each]) for each in chain):
                    return
                raise _Failed

    def _agrees(self, index: int, finished: Finished | None) -> bool:
        """Whether a pass did what it would have done in nvcc's order."""
        if not _reads_id(words := self.early[index]):
            return True
        if finished and not finished.failure:
            with suppress(FileNotFoundError):
                name = _id_file(words)
                return self.space.read(name) == self.space.read(f"{name}.{index}")
        return False


def list_passes(space: Workspace, command: Sequence[str], path: str) -> Passes | None:
    """The passes of an nvcc command that keeps its files in `KEPT`. None if nvcc must run them.

    The module's ID, which names what is private to the source, is a hash of the source's path and
    of its first strong symbol, which no other object of the link has. `path` stands in for the
    workspace's, which is new each time.
    """
    listed = space.run([*command, "--dryrun"])
    said, variables, passes = "", dict[str, str](), []
    for line in listed.log.splitlines():
        if line.startswith("nvcc "):
            said += f"{line}\n"
        elif variable := re.fullmatch(r"#\$ (\w+)=(.*)", line):
            variables[variable[1]] = variable[2]
        else:
            plain = _REDIRECTION.sub("", line)
            plain = plain.replace("$CICC_PATH", variables.get("CICC_PATH", "$CICC_PATH"))
            if not _NEEDS_NO_SHELL.fullmatch(plain):
                return None
            passes.append(_with_value(shlex.split(plain)[1:], _SOURCE_PATH, path))
    if listed.failure or not passes or not _is_unwrapped(command[0], variables.get("_HERE_", "")):
        return None
    *early, last = passes
    others = {"-E" if "-E" in words else os.path.basename(words[0]) for words in early} - {*_TOOLS}
    makers = sum(_MAKES_ID in words for words in early)
    if others != {"-E", "fatbinary"} or makers != 1 or "-c" not in last:
        return None
    # With huge pages for its heap, cudafe++ takes a tenth less time.
    name = "GLIBC_TUNABLES"
    variables[name] = space.recipe.context.environ.get(name, "glibc.malloc.hugetlb=1")
    return Passes(space, Finished(list(command), said, None), variables, early, last)


def _is_unwrapped(nvcc: str, folder: str) -> bool:
    """Whether `nvcc` is the one in `folder`, or only starts it. A wrapper may do anything."""
    with open(nvcc, "rb") as file:
        script = _FORWARDING_SCRIPT.fullmatch(file.read(4096))
    real = os.path.realpath(os.fsdecode(script[1]) if script else nvcc)
    if real != os.path.realpath(f"{folder}/nvcc"):
        return False
    with open(real, "rb") as file:
        return file.read(4) == b"\x7fELF"


def _with_value(words: Sequence[str], option: str, value: str) -> list[str]:
    return [value if before == option else word for before, word in pairwise(["", *words])]


def _id_file(words: Sequence[str]) -> str:
    return words[words.index(_ID_FILE) + 1] if _ID_FILE in words else ""


def _reads_id(words: Sequence[str]) -> bool:
    return _ID_FILE in words and _MAKES_ID not in words
