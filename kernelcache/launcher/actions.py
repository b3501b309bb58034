"""A command's action: its request, with this machine's compilers."""

import os
import re
from collections.abc import Mapping, Sequence

from kernelcache.adapters import machine
from kernelcache.adapters.cuda.toolkit import describe_nvcc
from kernelcache.adapters.toolchain import compilers
from kernelcache.adapters.toolchain.arguments import Role, values, words_of
from kernelcache.adapters.toolchain.compilers import Tool, ToolContext
from kernelcache.adapters.toolchain.host_compiler import find_host_compiler
from kernelcache.base.hashes import join
from kernelcache.base.host import working_folder
from kernelcache.cache.action import Action, Label
from kernelcache.cache.build_cache import BuildCache
from kernelcache.errors import StoreError, ToolchainError
from kernelcache.launcher import renaming
from kernelcache.launcher.command import NVCC_FLAGS, Command, NotUnderstood
from kernelcache.launcher.replay import REPLAY
from kernelcache.launcher.request import BACKEND, Request
from kernelcache.migrations.launcher import MARK

PINNED = "the paths that it holds"
"""In an entry's ABI: `NAME=PATH` for each of the `places` that its results are tied to."""
SOURCE, SOURCE_NAME, OUTPUT = "source", "name", "output"
_STYLE = "the language and colours of its messages"
_STYLE_VARIABLES = (
    *("LC_ALL", "LC_CTYPE", "LC_MESSAGES", "LANG", "LANGUAGE", "COLUMNS", "NO_COLOR"),
    *("GCC_COLORS", "GCC_URLS", "TERM_URLS", "GCC_EXTRA_DIAGNOSTIC_OUTPUT"),
)


def find_tools(
    builds: BuildCache, compiler: str, is_nvcc: bool, chosen_host: str = ""
) -> tuple[list[Tool], ToolchainError | None]:
    """The compiler, after its host compiler if it is nvcc; or none, and which one is absent.

    Raises NotUnderstood for one that is there and cannot be identified.
    """
    environ = {**os.environ, "PWD": working_folder()}
    context = ToolContext(environ, builds.settings.compile_timeout, builds.stamps, builds.notes)
    if not (found := compilers.search(compiler, environ)):
        return [], ToolchainError(f"the compiler {compiler} was not found")
    try:
        try:
            name = _host_of(found[0], chosen_host) if is_nvcc else found[0]
            tools = [find_host_compiler(context, name)]
        except ToolchainError as error:
            return [], error
        if not tools[0].family:
            raise NotUnderstood(f"{tools[0].command[0]} is neither gcc nor clang")
        if is_nvcc:
            tools.append(describe_nvcc(found[0], tools[0], context))
    except (ToolchainError, StoreError, OSError) as error:
        raise NotUnderstood(f"{compiler} cannot be identified: {error}") from None
    return tools, None


def compile_action(
    request: Request, tools: Sequence[Tool], missing_tool: ToolchainError | None
) -> Action:
    command, system = request.command, system_roots(request.command, tools)
    words = words_of(command.options)
    if tools and tools[0].family == "clang" and "-grecord-gcc-switches" in words:
        raise NotUnderstood("clang puts the whole command line in the output")
    label = Label(os.path.basename(command.source), _target(command), BACKEND)
    action = _action(label, request.parts, tools, missing_tool)
    action.toolchain = {**action.toolchain, "system folders named": request.also_among(system)}
    action.roots = request.roots | system
    here = places(request, tools)

    def is_in_place(pinned: str) -> bool:
        renames = renaming.needed(pinned, here)
        return renames is not None and (request.may_rename or not renames)

    output = os.path.basename(command.output)
    action.check.code = lambda files: {output: files[min(files.keys() - {REPLAY})]}
    action.assume(**MARK)
    action.compatible = {
        **action.compatible,
        **dict.fromkeys(MARK, lambda built: not built),
        PINNED: is_in_place,
        _STYLE: lambda built: built == _style() or not tools,
        "cpu": lambda built: built == machine.this_machine("cpu")["cpu"],
    }
    if any(tool.native for tool in tools) or "=native" in " ".join(words):
        action.assume(**machine.this_machine("cpu"))
    return action


def version_action(tools: Sequence[Tool], missing_tool: ToolchainError | None) -> Action:
    """For the output of `nvcc --version`."""
    label = Label("nvcc --version", "cuda", BACKEND, "support")
    action = _action(label, {BACKEND: label.name}, tools, missing_tool)
    action.counted = False
    return action


def system_roots(command: Command, tools: Sequence[Tool]) -> dict[str, str]:
    """The compiler's own folders that the command reads."""
    every = {root: path for tool in tools for root, path in tool.roots.items()}
    return every if command.links else compilers.header_roots(tools)


def folders(request: Request, tools: Sequence[Tool]) -> dict[str, str]:
    """Every root's folder. Where there is no compiler, its own are left out."""
    return request.folders | system_roots(request.command, tools)


def places(request: Request, tools: Sequence[Tool]) -> dict[str, str]:
    """The paths that are not in the request, and that a result may yet depend on."""
    command = request.command
    files = {SOURCE: os.path.realpath(command.source), OUTPUT: os.path.realpath(command.output)}
    return folders(request, tools) | files | {SOURCE_NAME: os.path.basename(command.source)}


def assumptions(
    request: Request, tools: Sequence[Tool], held: Sequence[str], loose: Sequence[str], said: str
) -> dict[str, str]:
    """More ABI, for results that are tied to the `held` places and came with these messages.

    The `loose` names in the paths of those places may be replaced.
    """
    here = places(request, tools)
    pins = [*(f"{name}={here[name]}" for name in held), *renaming.pins(loose)]
    abi = {PINNED: join(pins)} if pins else {}
    # nvcc's tools for device code read none of these variables.
    return abi | {_STYLE: _style()} if said and request.command.suffix in ("", ".o") else abi


def _action(
    label: Label, parts: Mapping[str, str], tools: Sequence[Tool], missing: ToolchainError | None
) -> Action:
    """For this operating system and processor family, and this C library or an older one."""
    action = Action(label=label, parts=parts, exact_tools=True, **vars(machine.needs()))
    identity = compilers.identity(tools).items()
    # `Command` reads these as options, so that their paths may move.
    action.toolchain = {name: value for name, value in identity if name not in NVCC_FLAGS}
    action.missing_tool = missing
    return action


def _host_of(nvcc: str, chosen: str) -> str:
    if not (chosen := chosen or os.environ.get("NVCC_CCBIN", "")):
        beside = os.path.join(os.path.dirname(os.path.realpath(nvcc)), "gcc")
        chosen = beside if os.path.isfile(beside) else "gcc"  # nvcc puts its folder first on PATH.
    return os.path.join(chosen, "gcc") if os.path.isdir(chosen) else chosen


def _style() -> str:
    chosen = [f"{name}={os.environ[name]}" for name in _STYLE_VARIABLES if name in os.environ]
    return join(chosen) or "default"


def _target(command: Command) -> str:
    if not command.is_nvcc:
        return "cpu"
    named = " ".join(values(command.options, Role.ARCHITECTURE, Role.GPU_CODE))
    archs = ",".join(sorted(set(re.findall(r"sm_[1-9]\d+[af]?", named))))
    return f"cuda:{archs}" if archs else "cuda"
