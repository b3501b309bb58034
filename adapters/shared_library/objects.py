"""One source to one object, with the host compiler."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from kernelcache.adapters.platforms import expected_memory
from kernelcache.adapters.shared_library import command_lines
from kernelcache.adapters.shared_library.translation import Translation
from kernelcache.adapters.shared_library.workspace import DEPFILE, Workspace
from kernelcache.adapters.toolchain import processes, reports
from kernelcache.adapters.toolchain.arguments import Role, macros, parse, values
from kernelcache.adapters.toolchain.headers import SearchPath, Text, trace_headers
from kernelcache.adapters.toolchain.input_recorder import InputRecorder
from kernelcache.adapters.toolchain.roots import LINK
from kernelcache.base.forks import cached_property
from kernelcache.base.threads import Scope, in_parallel
from kernelcache.cache.action import Outputs

OBJECT = "kc.unit.o"
_PREPROCESSED = "kc.unit.ii"


class Compilation:
    """One source in a workspace. `language` is as `-x` takes it."""

    def __init__(self, space: Workspace, source: Translation, language: str) -> None:
        self.recorder = space.recorder()
        self._space, self._source, self._language = space, source, language
        self._name = f"kc.unit.{'c' if language == 'c' else 'cpp'}"
        self._texts = source.write(space, self._name, {})
        self._traced: list[str] | None = None

    def plainly(self, meanwhile: Callable[[], object] | None = None) -> Outputs:
        """Compile it. `meanwhile` runs beside the compiler, if a job is spare."""
        ended: list[processes.Finished] = []

        def compile_() -> None:
            ended.append(self._run(["-c"], OBJECT, DEPFILE))

        def beside() -> None:
            memory = expected_memory(self._space.recipe.action.label)
            if meanwhile and not ended and Scope.current().capacity.has_room(1, memory):
                meanwhile()

        in_parallel([compile_, beside] if meanwhile else [compile_])
        if not ended[0].failure:
            self._trace(ended[0], DEPFILE)
        return self.accept(ended[0])

    def accept(self, *runs: processes.Finished) -> Outputs:
        """The object that these runs made. Raises CompileError if one of them failed."""
        for finished in runs:
            self._space.accept(finished, f"compiling {self._source.unit.name}")
        return self._space.built(OBJECT, self.recorder)

    @cached_property
    def preprocessing(self) -> processes.Finished:
        # With -g, gcc would name the build folder in the text.
        quiet = ["-fno-working-directory"] * (self._space.recipe.host.family == "gcc")
        finished = self._run([*quiet, "-E"], _PREPROCESSED, f"{_PREPROCESSED}.d")
        if finished.timed_out:
            self.accept(finished)
        return finished

    def preprocessed(self) -> str | None:
        return None if self.preprocessing.failure else self._space.read(_PREPROCESSED)

    def trace_early(self) -> None:
        """Record the headers that the preprocessor read."""
        if not self.preprocessing.failure:
            self._trace(self.preprocessing, f"{_PREPROCESSED}.d")

    def _trace(self, finished: processes.Finished, depfile: str) -> None:
        def preprocessed() -> Iterator[str]:
            if (text := self.preprocessed()) is not None:
                yield text
            else:
                name = self._source.unit.name
                self.recorder.refuse(f"{name} has `asm`, and cannot be preprocessed alone")

        read = self._space.read_depfile(depfile)
        if read is None or read != self._traced:
            trace(self._space, self.recorder, self._texts, finished.log, read, preprocessed)
            self._traced = read

    def _run(self, mode: Sequence[str], output: str, depfile: str) -> processes.Finished:
        recipe = self._space.recipe
        words = [*command_lines.host_flags(recipe, self._language), *self._source.search_flags]
        words += [*define_flags(recipe.request.spec.defines), "-Wp,-v", "-MD", "-MF", depfile]
        return run_compiler(self._space, [*words, "-x", self._language, *mode, self._name], output)


def define_flags(defines: Mapping[str, str]) -> list[str]:
    return [f"-D{name}={value}" for name, value in defines.items()]


def run_compiler(space: Workspace, words: Sequence[str], output: str) -> processes.Finished:
    mapping = command_lines.debug_paths(space)
    finished = space.run([*space.recipe.host.command, *words, *mapping, "-o", output])
    if finished.failure is None and not (space.folder / output).is_file():
        return replace(finished, failure="exited with status 0, but wrote no output")
    return finished


def trace(
    space: Workspace,
    recorder: InputRecorder,
    texts: Iterable[Text],
    log: str,
    read: Sequence[str] | None,
    preprocessed: Callable[[], Iterable[str]],
    compiler: str = "host",
) -> None:
    """Tell `recorder` all that a compile depended on, from its log and the files that it read."""
    recipe, listed = space.recipe, reports.search_list(log)
    if listed is None or not read:
        recorder.refuse(f"{recipe.host.command[0]} does not report which headers it read")
        return
    for place in recipe.flags.compile_files:
        recorder.note(place)
        recorder.forbid_precompiled(place)
    search = SearchPath(
        angle=list(map(space.place, listed.angle)),
        quote=list(map(space.place, listed.quote)),
        missing=list(map(space.place, listed.missing)),
    )
    flags = recipe.flags.compile
    defines = {**macros(command_lines.given(recipe, compiler)), **recipe.request.spec.defines}
    forced = (n for n in values(parse(flags), Role.FORCED_HEADER) if not LINK.match(n))
    texts = [*texts, Text("a flag or define", " ".join([*flags, *defines.values()]))]
    texts += [Text(name, f'#include "{name}"') for name in forced]
    trace_headers(recorder, texts, search, read, defines, preprocessed)
