"""The inputs of one compile: the files that it read, and the places where it found none."""

import os
import re
from collections.abc import Mapping

from kernelcache.adapters.toolchain.arguments import macros, words_of
from kernelcache.adapters.toolchain.headers import SearchPath, Text, trace_headers
from kernelcache.adapters.toolchain.input_recorder import InputRecorder, Place
from kernelcache.base.stamps import ABSENT, Stamps
from kernelcache.cache.action import Inputs
from kernelcache.launcher.command import CWD, NotUnderstood
from kernelcache.launcher.link_inputs import note_link
from kernelcache.launcher.request import Request
from kernelcache.launcher.running import Compiled, Unit, read_text
from kernelcache.store.inputs import InputSet

# What `__DATE__`, `__TIME__` and `__TIMESTAMP__` expand to.
_CLOCK = r'"(?:\w{3} \w{3} [ \d]\d )?(?:\w{3} [ \d]\d|\d\d:\d\d:\d\d)(?: \d{4})?"'


class Trace:
    """Make one before the compiler starts, and call `inputs` when it has ended."""

    def __init__(self, request: Request, system_roots: Mapping[str, str], stamps: Stamps) -> None:
        self._command, self._user_roots = request.command, request.folders
        self._system_roots, self._temporary_source = system_roots, request.temporary_source
        self._recorder = InputRecorder(stamps, request.folders, system_roots)

    def inputs(self, compiled: Compiled) -> Inputs:
        """Raises OSError."""
        command, recorder = self._command, self._recorder
        try:
            unchanged = command.keyed == command.read_again().keyed
        except NotUnderstood:
            unchanged = False
        if not unchanged:
            recorder.refuse("a response file or a folder changed during the build")
        for (root, source), unit in zip(command.sources, compiled.units, strict=True):
            self._note_headers(root, source, unit)
        if times := {found for text in compiled.texts for found in re.findall(_CLOCK, text)}:
            written = "".join([*map(read_text, recorder.paths()), *words_of(command.options)])
            if any(found not in written for found in times):
                recorder.refuse("a macro uses the date or time, which differs on every build")
        if command.links:
            note_link(recorder, command, self._system_roots, compiled.linked)
        inputs = recorder.finish()
        if self._temporary_source:  # The request has its content.
            inputs.user = self._without_source(inputs.user)
        return inputs

    def _without_source(self, read: InputSet) -> InputSet:
        others, source = InputSet(), os.path.realpath(self._command.source)
        for root, path, digest in read:
            is_named = os.path.basename(path).removesuffix(".gch") == self._temporary_source
            whole = self._recorder.path((root, path))
            if not (is_named and (digest == ABSENT or os.path.realpath(whole) == source)):
                others.add(root, path, digest)
        return others

    def _note_headers(self, source_root: str, source: str, unit: Unit) -> None:
        command, recorder, listed = self._command, self._recorder, unit.search
        if listed is None or not unit.read or not unit.texts:
            recorder.refuse(f"{command.compiler} gave no sure report of the headers that it read")
            return
        name, options = os.path.basename(source), command.options
        recorder.note((source_root, name))
        for root, header in command.forced:  # clang takes this file in the header's place.
            recorder.note(place := (root, f"{header}.pch"))
            if os.path.exists(path := recorder.path(place)):
                recorder.refuse(f"{path} is a precompiled header whose inputs are unknown")
        forced = [*command.forced, *[(CWD, "cuda_runtime.h")] * command.is_nvcc]
        texts = [
            Text(name, read_text(source), (source_root, "")),
            Text("a flag or define", " ".join(words_of(options))),
            *(Text("a flag", f'#include "{header}"', (root, "")) for root, header in forced),
        ]
        search = SearchPath(
            angle=list(map(self._folder_place, listed.angle)),
            quote=list(map(self._folder_place, listed.quote)),
            missing=list(map(self._folder_place, listed.missing)),
        )
        read = list(map(command.path, unit.read))
        trace_headers(recorder, texts, search, read, macros(options), unit.texts.copy)

    def _folder_place(self, folder: str) -> Place:
        """The root behind a folder that the compiler printed."""
        command = self._command
        real = os.path.realpath(command.path(folder))
        others = {CWD, *(root for root, _ in [*command.sources, *command.link_inputs])}
        others.update(command.library_roots if command.links else ())
        named = {root: path for root, path in self._user_roots.items() if root not in others}
        for root, path in {**self._system_roots, **named}.items():
            if os.path.realpath(path) == real:
                return (root, "")
        return (folder, "") if os.path.isabs(folder) else (CWD, folder)
