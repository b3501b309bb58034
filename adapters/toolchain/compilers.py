"""Identifying a compiler by its content, without starting it again.

The first use on a machine asks the compiler about itself (probe.py). The answer is kept as a note,
with its evidence: the files, searches of PATH and variables that it depended on. The answer is used
for as long as the evidence is unchanged.
"""

import os
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field

from kernelcache.base import host
from kernelcache.base.hashes import digest
from kernelcache.base.stamps import Notes, Stamps

# Read by gcc, clang or their linkers, and able to change what they produce.
HOST_VARIABLES = (
    *("GCC_EXEC_PREFIX", "COMPILER_PATH", "GCC_ROOT", "BINUTILS_ROOT", "GCC_SPECS"),
    *("GCC_COMPARE_DEBUG", "CCC_OVERRIDE_OPTIONS", "CLANG_NO_DEFAULT_CONFIG"),
    *("LD_RUN_PATH", "LDEMULATION", "GNUTARGET", "RC_DEBUG_OPTIONS", "RC_DEBUG_PREFIX_MAP"),
    *("SDKROOT", "DEVELOPER_DIR", "TOOLCHAINS", "MACOSX_DEPLOYMENT_TARGET"),
    "IPHONEOS_DEPLOYMENT_TARGET",
)
# Lists of folders. They count by what is found in them, like `include_dirs`.
FOLDER_VARIABLES = (
    *("CPATH", "CPLUS_INCLUDE_PATH", "C_INCLUDE_PATH", "LIBRARY_PATH"),
    *("OBJC_INCLUDE_PATH", "OBJCPLUS_INCLUDE_PATH"),
)

# In the path of each script that `run` puts before a compiler. See launcher/routing.py.
_STAND_INS = ".stand-ins/"

# Environments that take turns on one machine, with one compiler path, each keep their answer.
_ANSWERS_KEPT = 4


@dataclass(eq=False, repr=False)
class ToolContext:
    """What finding a compiler needs from a cache."""

    environ: Mapping[str, str]
    timeout: float
    stamps: Stamps
    notes: Notes


@dataclass(eq=False, repr=False)
class Evidence:
    """What a probe's answer depends on."""

    files: dict[str, str] = field(default_factory=dict)
    """Path -> SHA-256."""
    links: dict[str, str] = field(default_factory=dict)
    """Path -> where it leads."""
    searches: dict[str, list[str]] = field(default_factory=dict)
    """Program name -> every match on PATH."""
    configs: dict[str, list[str]] = field(default_factory=dict)
    """Folder -> the configuration files of clang's that it holds."""
    variables: dict[str, str] = field(default_factory=dict)
    """Name -> a hash of its value, which may be a secret."""
    cpu: str = ""
    """Set where the command itself says -march=native."""
    complete: bool = True
    """False behind a binary wrapper such as mpicxx, since nothing shows what that reads."""

    def holds(self, context: ToolContext) -> bool:
        environ = context.environ
        return (
            all(hashed(environ, name) == value for name, value in self.variables.items())
            and all(search(name, environ) == found for name, found in self.searches.items())
            and all(os.path.realpath(path) == end for path, end in self.links.items())
            and all(config_files(folder) == found for folder, found in self.configs.items())
            and all(context.stamps.digest(path) == known for path, known in self.files.items())
            and (not self.cpu or self.cpu == host.cpu_identity())
        )


@dataclass(eq=False, repr=False)
class Tool:
    """A compiler, as it described itself."""

    command: list[str]
    family: str
    """`gcc`, `clang`, `nvcc`, or empty for one that did not say."""
    identity: dict[str, str]
    """Holds no path, so a copy elsewhere is the same compiler."""
    roots: dict[str, str]
    """Its own header and library folders."""
    native: bool = False
    fast_linker: str = ""
    archs: Sequence[str] = ()
    """The GPU architectures that it lists."""
    evidence: Evidence = field(default_factory=Evidence)

    def __str__(self) -> str:
        name = self.identity.get("compiler") or self.identity.get(self.family)
        return f"{name or 'an unknown compiler'} ({shlex.join(self.command)})"


def identity(tools: Iterable[Tool]) -> dict[str, str]:
    """What every key holds of these compilers: programs, options, configuration and variables.

    FOLDER_VARIABLES are left to the caller, since they count by what a build finds in them.
    """
    return {name: value for tool in tools for name, value in tool.identity.items()}


def header_roots(tools: Iterable[Tool]) -> dict[str, str]:
    """The compilers' own header folders by name, in the order of their search."""
    return {root: path for tool in tools for root, path in tool.roots.items() if "lib" not in root}


def remembered(
    command: Sequence[str], context: ToolContext, probe: Callable[[], tuple[Tool, Evidence]]
) -> Tool:
    name = f"4 {shlex.join(command)}"  # The number rises when older answers must not be believed.
    answers = context.notes.read("toolchain", name) or []
    for answer in answers:
        if (evidence := Evidence(**answer["basis"])).holds(context):
            return Tool(**answer["tool"], evidence=evidence)
    tool, evidence = probe()
    tool.evidence = evidence
    if tool.family and evidence.complete:
        described = asdict(tool)
        answer = {"basis": described.pop("evidence"), "tool": described}
        context.notes.write("toolchain", name, [answer, *answers][:_ANSWERS_KEPT])
    return tool


def search(name: str, environ: Mapping[str, str]) -> list[str]:
    """Every program of that name, first match first: a wrapper may call the second."""
    folders = [""] if "/" in name else environ.get("PATH", os.defpath).split(os.pathsep)
    found: dict[str, str] = {}
    for folder in folders:
        path = os.path.join(environ.get("PWD", ""), folder, name)
        if os.access(path, os.X_OK) and os.path.isfile(path) and _STAND_INS not in path:
            found.setdefault(str(os.lstat(path).st_ino), os.path.abspath(path))
    return list(found.values())


def config_files(folder: str) -> list[str]:
    """Which of them clang reads depends on a command's target and language, so all count."""
    try:
        return sorted(name for name in os.listdir(folder) if name.endswith(".cfg"))
    except OSError:
        return []


def hashed(environ: Mapping[str, str], name: str) -> str:
    return digest({name: environ[name]})[:16] if name in environ else ""


def set_variables(environ: Mapping[str, str], names: Iterable[str]) -> dict[str, str]:
    return {name: environ[name] for name in names if environ.get(name)}


def variable_folders(environ: Mapping[str, str]) -> dict[str, dict[str, str]]:
    """For each of FOLDER_VARIABLES that is set, its folders as named roots."""
    return {
        name: {
            f"{name.lower()}{index}": os.path.abspath(os.path.join(environ.get("PWD", ""), folder))
            for index, folder in enumerate(value.split(os.pathsep))
        }
        for name, value in set_variables(environ, FOLDER_VARIABLES).items()
    }
