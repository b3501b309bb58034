"""A miss: running the compiler, giving the user its results, and making an entry of them."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from kernelcache.adapters.toolchain import reports
from kernelcache.adapters.toolchain.compilers import Tool
from kernelcache.adapters.toolchain.input_recorder import Place
from kernelcache.adapters.toolchain.processes import readable
from kernelcache.base.stamps import ABSENT, Stamps
from kernelcache.cache.action import Action, Inputs, Library, Outputs
from kernelcache.launcher import actions, pins
from kernelcache.launcher.command import Command
from kernelcache.launcher.replay import REPLAY, Replay, say, say_not_stored, write_output
from kernelcache.launcher.request import Request
from kernelcache.launcher.running import Compiled, read_text, run_compiler
from kernelcache.launcher.tracing import Trace


def compile_here(
    request: Request, tools: Sequence[Tool], action: Action, stamps: Stamps, folder: Path
) -> Outputs:
    """Adds to the action's ABI what the results turn out to depend on.

    Raises SystemExit with the compiler's status if there is nothing to store, and NotUnderstood or
    OSError if the command is still to be done.
    """
    command = request.command
    trace = Trace(request, actions.system_roots(command, tools), stamps)
    compiled = run_compiler(command, folder)
    _deliver(command, compiled)
    if status := compiled.status:
        raise SystemExit(status if status > 0 else 128 - status)
    try:
        inputs = trace.inputs(compiled)
        replay = _replay(command, compiled, inputs, actions.folders(request, tools))
        said = replay.without_locations(inputs.user)
        held = pins.held_places(command, tools, compiled, inputs, said)
        held += [actions.SOURCE_NAME] * bool(request.temporary_source)
        renames = held and request.may_rename
        loose = pins.loose_names(request, tools, compiled, inputs, said) if renames else []
        action.assume(**actions.assumptions(request, tools, held, loose, said))
        (folder / "replay.json").write_text(replay.encode())
    except OSError as error:  # The build has its files. Only the cache goes without.
        say_not_stored(command, error)
        raise SystemExit(0) from None
    library = Library(compiled.output, extras={REPLAY: folder / "replay.json"})
    words = list(map(readable, [command.compiler, *command.words]))
    return Outputs(library, inputs, [words], readable(compiled.stdout + compiled.stderr))


def _deliver(command: Command, compiled: Compiled) -> None:
    """Do to the user's files what the compiler did to the private ones, even if it failed."""
    if not compiled.output.exists():
        Path(command.output).unlink(missing_ok=True)
    elif made := compiled.output.read_bytes():
        write_output(command, [made])
    if command.depfile and compiled.depfile.exists():
        Path(command.depfile).write_bytes(compiled.depfile.read_bytes())
    say(compiled.stdout, compiled.stderr)


def _replay(
    command: Command, compiled: Compiled, inputs: Inputs, folders: Mapping[str, str]
) -> Replay:
    depfile = read_text(compiled.depfile) if command.depfile else ""
    places = _places(reports.parse_depfile(depfile), inputs, folders) if depfile else []
    return Replay(dict(folders), compiled.stdout, compiled.stderr, depfile, command.targets, places)


def _places(paths: Sequence[str], inputs: Inputs, folders: Mapping[str, str]) -> list[Place]:
    """A depfile's files, each under every root through which the compile reached it."""
    spelled: dict[str, list[Place]] = {}
    real: dict[str, list[Place]] = {}  # gcc resolves links and `..` in a system header's path.
    for root, path, digest in (*inputs.user, *inputs.system):
        if digest != ABSENT and root in folders:
            spelled.setdefault(whole := os.path.join(folders[root], path), []).append((root, path))
            real.setdefault(os.path.realpath(whole), []).append((root, path))

    def places(path: str) -> list[Place]:
        found = os.path.isabs(path) and (spelled.get(path) or real.get(os.path.realpath(path)))
        return found or [("", path)]

    return [place for path in paths for place in places(path)]
