"""One source to one object, with the host compiler."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from kernelcache.adapters.shared_library import command_lines
from kernelcache.adapters.shared_library.translation import Translation
from kernelcache.adapters.shared_library.workspace import DEPFILE, Workspace
from kernelcache.adapters.toolchain import processes, reports
from kernelcache.adapters.toolchain.arguments import Role, macros, parse, values
from kernelcache.adapters.toolchain.headers import SearchPath, Text, trace_headers
from kernelcache.adapters.toolchain.input_recorder import InputRecorder
from kernelcache.adapters.toolchain.roots import LINK
from kernelcache.cache.action import Outputs

OBJECT = "kc.unit.o"
_EXPANDED = "kc.unit.expanded"


def compile_plainly(
    space: Workspace, source: Translation, language: str
) -> tuple[Outputs, InputRecorder]:
    name = f"kc.unit.{'c' if language == 'c' else 'cpp'}"
    recorder = space.recorder()
    texts = source.write(space, name, {})
    run = partial(run_compiler, space, language, source_flags(space, source), name)
    finished = run(OBJECT, "-c")
    space.accept(finished, f"compiling {source.unit.name}")

    def preprocessed() -> Iterator[str]:
        if run(_EXPANDED, "-E").failure:
            recorder.refuse(f"{source.unit.name} has `asm`, and cannot be preprocessed alone")
        else:
            yield space.read(_EXPANDED)

    trace(space, recorder, texts, finished.log, space.read_depfile(), preprocessed)
    return space.built(OBJECT, recorder), recorder


def source_flags(space: Workspace, source: Translation) -> list[str]:
    return [*source.search_flags, *define_flags(space.recipe.request.spec.defines)]


def define_flags(defines: Mapping[str, str]) -> list[str]:
    return [f"-D{name}={value}" for name, value in defines.items()]


def run_compiler(
    space: Workspace, language: str, flags: Sequence[str], source: str, output: str, mode: str
) -> processes.Finished:
    """`flags` come after the spec's. `language` is as `-x` takes it."""
    (space.folder / DEPFILE).unlink(missing_ok=True)
    common = command_lines.host_flags(space.recipe, language)
    reporting = ["-Wp,-v", "-MD", "-MF", DEPFILE]
    return _run(space, [*common, *flags, *reporting, "-x", language, mode, source], output)


def run_on_preprocessed(
    space: Workspace, language: str, flags: Sequence[str], source: str, output: str
) -> processes.Finished:
    """`flags` are all that the compiler gets; the spec's are not added."""
    return _run(space, [*flags, "-fpreprocessed", "-x", language, "-c", source], output)


def _run(space: Workspace, words: Sequence[str], output: str) -> processes.Finished:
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
