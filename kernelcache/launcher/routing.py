"""The integration `compilers`: bringing the compiles that a program starts to the launcher.

Python's own PATH is never changed. Where it starts a compiler, the launcher is started instead.
A shell, a script or make gets a PATH with a folder of stand-ins before each folder of compilers.
A stand-in is a script that starts the launcher for a compile, and the compiler for all else.

Every process under `kernelcache run` loads this file by its path, whatever its Python. So it
imports no kernelcache, imports the rest late, and keeps to syntax that old releases read.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from typing import Any

NAME = "compilers"
"""What `--skip` calls it."""
VARIABLE = "KERNELCACHE_COMPILERS"
"""Run's Python, and then its module path. Without this variable, nothing is routed."""
SOURCES = (".c", ".cc", ".cp", ".cpp", ".cxx", ".c++", ".C", ".cu")
NO_CODE = ("-E", "-M", "-MM", "-fsyntax-only", "-dryrun", "--dryrun", "-###")

_ENTRY = os.path.join(os.path.dirname(os.path.abspath(__file__)), "automatic.py")
_PLACE = "KERNELCACHE_STAND_INS"
_FOLDER = ".stand-ins"
_COMPILER = r"(?!kernelcache-)([\w.+-]+-)?(cc|c\+\+|gcc|g\+\+|clang|clang\+\+|nvcc)(-[\d.]+)?"
_RUNS_COMMANDS = ("sh", "bash", "dash", "zsh", "make", "gmake", "ninja", "env", "timeout", "xargs")
# These print, record or hash a compiler's path, so their stand-ins only restore PATH.
_FINDS_COMPILERS = ("which", "cmake", "ccache", "sccache", "distcc", "bazel")
# Their compiles are cached by their own integrations, or by `kernelcache.load`.
_COVERED = (
    *("kernelcache.adapters.", "kernelcache.compat.", "torch._inductor.", "triton.", "tilelang."),
    *("torch.utils.cpp_extension.", "flashinfer.", "tvm_ffi.", "cupy."),
)

_RESTORE_PATH = """#!/bin/sh
# Written by `kernelcache run`. Outside it, this is the program that it stands for.
kc_path=:$PATH:
while case $kc_path in *{folder}/*) true ;; *) false ;; esac; do
    kc_before=${{kc_path%%{folder}/*}} kc_after=${{kc_path#*{folder}/}}
    kc_path=${{kc_before%:*}}:${{kc_after#*:}}
done
kc_path=${{kc_path#:}}
PATH=${{kc_path%:}}
kc_real={real}
[ "$(command -v {name})" = "$kc_real" ] && kc_real={name}
"""
# nvcc sets _HERE_ for the host compiler, whose work is then a part of nvcc's.
_LAUNCH = """if [ -n "${variable}" ] && [ -z "$_HERE_" ]; then
    kc_compiles=
    for kc_word do
        case $kc_word in
            {no_code}) exec "$kc_real" "$@" ;;
            @*|{sources}) kc_compiles=1 ;;
        esac
    done
    [ -n "$kc_compiles" ] && exec "${{{variable}%%:*}}" -IS {entry} "$kc_real" "$@"
fi
"""


def variables(folder: str) -> "dict[str, str]":
    """What turns the integration on. The stand-ins go in `folder`, unless that is empty."""
    package = os.path.dirname(os.path.dirname(os.path.dirname(_ENTRY)))
    path = [entry for entry in sys.path if os.path.isabs(entry) and entry != os.getcwd()]
    place = folder and os.path.join(folder, f"kc.{os.geteuid()}{_FOLDER}")
    return {VARIABLE: os.pathsep.join([sys.executable, *path, package]), _PLACE: place}


def hide_stand_ins() -> None:
    if _FOLDER in os.environ.get("PATH", ""):
        os.environ["PATH"] = os.pathsep.join(_real_folders(os.environ["PATH"]))


def start(when_imported: "Callable[[str, Callable[[Any], None]], None]") -> None:
    """At the start of each Python process."""
    hide_stand_ins()
    when_imported("subprocess", _wrap_popen)
    run = os.system

    def system(command: "Any") -> int:
        if _is_on() and isinstance(command, (str, bytes)):
            import shlex

            text = _launching(os.fsdecode(command))
            path = _with_stand_ins(os.environ.get("PATH", ""))
            command = f"PATH={shlex.quote(path)}; {text}" if path else text
        return run(command)

    system.__module__, system.__qualname__ = "os", "system"  # As in `pool.map(os.system, ...)`.
    os.system = system


def route(
    words: "Sequence[str]", environ: "Mapping[str, str]", ours: "Mapping[str, str]", cwd: str = ""
) -> "tuple[list[str], str]":
    """The command to start in place of `words`, and its PATH if that changes.

    `environ` is the command's environment, and `ours` has run's variables.
    """
    import re
    import shutil

    name, given = os.path.basename(words[0]), list(words)
    is_compiler, path = re.fullmatch(_COMPILER, name), environ.get("PATH", "")
    file = shutil.which(
        os.path.join(cwd, words[0]) if "/" in words[0] else name, path=path or os.defpath
    )
    if not file:
        return given, ""
    if is_compiler:
        compiles = any(word.endswith(SOURCES) or word[:1] == "@" for word in words[1:])
        return [*_launcher(ours), *given] if compiles and not {*NO_CODE} & {*words} else given, ""
    if name == "env" and not words[1:]:
        return given, ""
    if name in _RUNS_COMMANDS or (name not in _FINDS_COMPILERS and _is_shell_script(file)):
        if words[1:2] == ["-c"] and words[2:] and name.endswith("sh"):
            given[2] = _launching(given[2], ours)
        return given, _with_stand_ins(path, ours)
    return given, ""


def _wrap_popen(subprocess: "Any") -> None:
    """Below `__init__`, so that `args`, and with it each exception, has the program's own words."""
    execute = subprocess.Popen._execute_child  # noqa: SLF001

    def _execute_child(popen: "Any", *arguments: "Any", **options: "Any") -> None:
        given = list(arguments)
        if len(given) > 9 and _is_on():
            args, executable, _, _, _, cwd, env, _, _, shell = given[:10]
            if not isinstance(args, (str, bytes, os.PathLike)):
                args = given[0] = list(args)
            try:
                routed = _route_popen(args, executable, cwd, env, shell)
            except (TypeError, ValueError):  # Popen will say what is wrong with them.
                routed = None
            if routed:
                given[0], given[6], popen.kernelcache_launched = routed
                given[1], given[9] = None, False
        execute(popen, *given, **options)

    subprocess.Popen._execute_child = _execute_child  # noqa: SLF001


def _route_popen(
    args: "Any", executable: "Any", cwd: "Any", env: "Any", shell: bool
) -> "tuple[list[str], dict[str, str] | None, bool] | None":
    """New words and a new `env`, and whether they start the launcher. None if nothing changes."""
    words = list(map(os.fsdecode, args if isinstance(args, list) else [args]))
    if shell:
        words = [os.fsdecode(executable or "/bin/sh"), "-c", *words]
    if not words or (executable and os.fsdecode(executable) != words[0]):
        return None
    own = None if env is None else {os.fsdecode(k): os.fsdecode(v) for k, v in env.items()}
    routed, path = route(
        words, os.environ if own is None else own, os.environ, os.fsdecode(cwd or "")
    )
    launched = routed != words
    if not (launched or path):
        return None
    if own is not None:
        ours = {n: v for n, v in os.environ.items() if n.startswith("KERNELCACHE_")}
        own = {**({} if VARIABLE in own else ours), **own, **({"PATH": path} if path else {})}
    elif path and "=" not in routed[0]:  # A copy of os.environ would lack what C code has set.
        routed = ["/usr/bin/env", f"PATH={path}", *routed]
    return routed, own, launched


def _is_on() -> bool:
    """For the code that is running now."""
    skipped = os.environ.get("KERNELCACHE_SKIP", "").split(",")
    building = sys.modules.get("kernelcache.cache.building")
    if not os.environ.get(VARIABLE) or NAME in skipped or getattr(building, "is_building", bool)():
        return False
    frame: Any = sys._getframe()  # noqa: SLF001
    while frame:
        # A framework may import any package, whose compiles are not the framework's.
        if f"{frame.f_globals.get('__name__')}.".startswith(_COVERED):
            return False
        frame = None if frame.f_code.co_name == "<module>" else frame.f_back
    return True


def _launcher(ours: "Mapping[str, str]") -> "list[str]":
    return [ours[VARIABLE].partition(os.pathsep)[0], "-IS", _ENTRY]


def _launching(script: str, ours: "Mapping[str, str]" = os.environ) -> str:
    """A shell's command, with the launcher in front if it starts with a compiler's full path."""
    import re
    import shlex

    first = re.match(rf"\s*([\"']?)(/(?:[\w.+-]+/)*{_COMPILER})\1\s", script)
    if first and os.access(first[2], os.X_OK) and any(suffix in script for suffix in SOURCES):
        return f"{' '.join(map(shlex.quote, _launcher(ours)))} {script.lstrip()}"
    return script


def _is_shell_script(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            line = file.readline(200)
    except OSError:
        return False
    named = (os.path.basename(os.fsdecode(word)) for word in line[2:].split())
    return line[:2] == b"#!" and any(name != "env" and name in _RUNS_COMMANDS for name in named)


def _real_folders(path: str) -> "list[str]":
    return [folder for folder in path.split(os.pathsep) if f"{_FOLDER}/" not in folder]


def _with_stand_ins(path: str, ours: "Mapping[str, str]" = os.environ) -> str:
    """A PATH, or nothing if there is no compiler on it or no safe place for the stand-ins."""
    import re

    base = ours.get(_PLACE, "")
    if not base or os.pathsep in base:
        return ""
    is_compiler, listed = re.compile(_COMPILER).fullmatch, []
    for folder in _real_folders(path):
        try:
            names = sorted(os.listdir(folder)) if os.path.isabs(folder) else []
        except OSError:
            names = []
        wanted = (name for name in names if name in _FINDS_COMPILERS or is_compiler(name))
        files = ((name, os.path.join(folder, name)) for name in wanted)
        listed.append(
            (folder, [n for n, f in files if os.access(f, os.X_OK) and os.path.isfile(f)])
        )
    if not any(is_compiler(name) for _, names in listed for name in names):
        return ""
    folders = []
    try:
        for folder, names in listed:
            folders += [_stand_ins(base, folder, names), folder] if names else [folder]
    except OSError:
        return ""
    return os.pathsep.join(folders)


def _stand_ins(base: str, real: str, names: "Sequence[str]") -> str:
    """Their folder. It stays for as long as the cache, in case a script has recorded its path."""
    import hashlib
    from contextlib import suppress

    digest = hashlib.sha256(os.fsencode(repr([real, names, _ENTRY, _RESTORE_PATH, _LAUNCH])))
    top = os.path.join(base, digest.hexdigest()[:16])
    with suppress(FileExistsError):
        os.mkdir(base, 0o755)
    if os.stat(base).st_uid != os.geteuid():
        raise PermissionError(f"another user could put a program in {base}")
    if not os.path.isdir(top):
        _write_stand_ins(top, real, names)
    return os.path.join(top, "bin")


def _write_stand_ins(top: str, real: str, names: "Sequence[str]") -> None:
    import shlex
    import shutil

    staged = f"{top}.{os.urandom(8).hex()}.tmp"
    launch = _LAUNCH.format(
        variable=VARIABLE,
        entry=shlex.quote(_ENTRY),
        no_code="|".join(map(shlex.quote, NO_CODE)),
        sources="|".join(f"*{suffix}" for suffix in SOURCES),
    )
    try:
        os.mkdir(staged, 0o755)
        os.mkdir(f"{staged}/bin", 0o755)
        for name in names:
            file = shlex.quote(os.path.join(real, name))
            text = _RESTORE_PATH.format(folder=_FOLDER, real=file, name=name)
            text += launch * (name not in _FINDS_COMPILERS) + 'exec "$kc_real" "$@"\n'
            with open(
                os.open(f"{staged}/bin/{name}", os.O_CREAT | os.O_WRONLY, 0o755), "wb"
            ) as out:
                out.write(os.fsencode(text))
        if "nvcc" in names:  # Scripts take the folder above `command -v nvcc` for the toolkit.
            home = os.path.dirname(os.path.dirname(os.path.realpath(f"{real}/nvcc")))
            for name in {*os.listdir(home)} - {"bin"}:
                os.symlink(f"{home}/{name}", f"{staged}/{name}")
        os.rename(staged, top)
    except OSError:
        shutil.rmtree(staged, ignore_errors=True)
        if not os.path.isdir(top):  # Else another process was first.
            raise
