"""The folder in which a tool runs.

Every root is a link there, so no real path reaches a command line, a depfile or `__FILE__`: odd
characters cannot confuse a tool, and the output does not depend on where the project is.
"""

import os
import re
import time
from collections.abc import Sequence
from pathlib import Path

from kernelcache.adapters.calls.symbols import binding_advice
from kernelcache.adapters.platforms import expected_memory
from kernelcache.adapters.shared_library.recipe import Recipe
from kernelcache.adapters.toolchain import processes
from kernelcache.adapters.toolchain.input_recorder import InputRecorder, Place, listings
from kernelcache.adapters.toolchain.reports import parse_depfile, without_search_list
from kernelcache.adapters.toolchain.roots import LINK, Root, link_name, linked_place
from kernelcache.cache.action import Library, Outputs

DEPFILE = "kc.unit.d"
TEXT_FOLDER = "kc.text"
"""Holds a source that is no file, so that diagnostics can quote its lines."""

# Variables that would send the compiler's list of headers elsewhere, or have ccache rewrite it.
_DROPPED = ("DEPENDENCIES_OUTPUT", "SUNPRO_DEPENDENCIES", "CCACHE_DEPEND", "CCACHE_BASEDIR")


class Workspace:
    def __init__(self, recipe: Recipe, folder: Path) -> None:
        self.recipe = recipe
        self.folder = folder
        self.commands: list[list[str]] = []
        self.log = ""
        self._made = time.time_ns()
        self._listed = listings(recipe.user_roots.values())
        self._roots = recipe.action.roots
        self._by_real_path: dict[str, str] = {}
        for root, target in self._roots.items():
            if not (Root.SYSTEM_HEADERS.names(root) or Root.SYSTEM_LIBRARIES.names(root)):
                self.link(link_name(root), target)
        self.environ = {
            **{n: v for n, v in recipe.context.environ.items() if n not in _DROPPED},
            **{n: os.pathsep.join(map(link_name, r)) for n, r in recipe.variables.items()},
            # ccache's direct mode does not notice a header that newly shadows another.
            "CCACHE_NODIRECT": "1",
        }

    def link(self, name: str, target: str | Path) -> None:
        try:
            os.symlink(target, self.folder / name)
        except OSError as error:
            raise processes.unwritable(error) from error

    def read(self, name: str | Path) -> str:
        return (self.folder / name).read_bytes().decode("utf-8", "surrogateescape")

    def read_depfile(self, name: str = DEPFILE) -> list[str] | None:
        """The files that it lists, if the compiler wrote one."""
        return parse_depfile(self.read(name)) if (self.folder / name).exists() else None

    def write(self, name: str, content: str | bytes) -> None:
        data = content.encode("utf-8", "surrogateescape") if isinstance(content, str) else content
        try:
            (self.folder / name).parent.mkdir(exist_ok=True)
            (self.folder / name).write_bytes(data)
        except OSError as error:
            raise processes.unwritable(error) from error

    def recorder(self) -> InputRecorder:
        recipe = self.recipe
        stamps, system = recipe.context.stamps, recipe.system_roots
        recorder = InputRecorder(
            stamps, recipe.user_roots, system, self.folder, self._made, self._listed
        )
        recorder.aliases = recipe.aliases
        if recipe.flags.untracked:
            recorder.refuse(recipe.flags.untracked)
        return recorder

    def run(self, command: Sequence[str], **variables: str) -> processes.Finished:
        timeout = self.recipe.context.timeout
        memory = expected_memory(self.recipe.action.label)
        return processes.run(
            command,
            environ=self.environ | variables,
            timeout=timeout,
            cwd=self.folder,
            memory=memory,
        )

    def accept(self, finished: processes.Finished, what: str) -> None:
        """Keep a tool's command and messages, or raise CompileError with them."""
        advice = binding_advice(finished.log) if finished.failure else ""
        self.log += processes.readable(self.tidy(finished.check(what, self.tidy, advice)))
        self.commands.append(list(map(self.tidy, finished.command)))

    def built(self, name: str, recorder: InputRecorder) -> Outputs:
        return Outputs(Library(self.folder / name), recorder.finish(), self.commands, self.log)

    def tidy(self, text: str) -> str:
        """A tool's message or command as the user should see it, with real paths for the links."""

        def real(match: re.Match[str]) -> str:
            if match[1] in self._roots:
                return self._roots[match[1]] + match[2]
            is_source = match[0].startswith(TEXT_FOLDER) and not text.startswith("-f")
            return "" if is_source else match[0]

        return LINK.sub(real, without_search_list(text))

    def place(self, folder: str) -> Place:
        """The root behind a folder that a tool printed."""
        if place := linked_place(folder, self._roots):
            return place
        if not self._by_real_path:
            system = self.recipe.system_roots
            self._by_real_path = {os.path.realpath(system[root]): root for root in reversed(system)}
        real = os.path.realpath(self.folder / folder)
        return (self._by_real_path.get(real, real), "")
