"""What only a Python process can tell: who starts each subprocess, and what compiles inside it.

Like `import_hook.py`, this file is loaded by its path in any Python, and imports no kernelcache.
It wraps a module's functions once the program has imported it. `proof.py` reads its notes.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

_STORE = "store its result in a FileGroup"
_CALLS = {
    "nvrtcCompileProgram": "NVRTC compiled a program",
    "hiprtcCompileProgram": "hipRTC compiled a program",
    "nvvmCompileProgram": "NVVM compiled a program",
    "nvJitLinkComplete": "nvJitLink linked a program",
}
_NVRTC, _, _NVVM, _NVJITLINK = _CALLS.values()
# By module: the function that is called only to compile or tune, what it does, and the cure.
_SEAMS = {
    "cuda.bindings.nvrtc": ("nvrtcCompileProgram", _NVRTC, _STORE),
    "cuda.nvrtc": ("nvrtcCompileProgram", _NVRTC, _STORE),
    "cuda.bindings.nvvm": ("compile_program", _NVVM, _STORE),
    "cuda.bindings.nvjitlink": ("complete", _NVJITLINK, _STORE),
    "cuda.core._program": ("Program.compile", "cuda.core compiled a program", _STORE),
    "cuda.core._linker": ("Linker.link", "cuda.core linked a program", _STORE),
    "cupy_backends.cuda.libs.nvrtc": ("compileProgram", _NVRTC, _STORE),
    "tilelang.autotuner.tuner": (
        "AutoTuner._benchmark_target",
        "its autotuner timed a kernel",
        "keep its results with `kernelcache run --folder TILELANG_CACHE_DIR`",
    ),
    "flashinfer.autotuner": (
        "AutoTuner._profile_single_kernel",
        "its autotuner timed a kernel",
        "leave its results to the flashinfer integration",
    ),
    "quack.autotuner": (
        "Autotuner._bench",
        "its autotuner timed a kernel",
        "nothing stores its results, so add `--allow quack`",
    ),
    "torch._inductor.runtime.triton_heuristics": (
        "CachingAutotuner.bench",
        "its autotuner timed a kernel, and keeps no result",
        "leave `autotune_local_cache` on",
    ),
}
_DRIVERS = r"cc|c\+\+|gcc|g\+\+|gfortran|clang(\+\+)?|amdclang|nvcc|nvc(\+\+)?|hipcc|icp?x|tcc"
_BACK_ENDS = r"cc1(plus|obj|objplus)?|f951|cicc|ptxas(-\w+)?|tileiras|llc"
_SOURCE = r"-|[^-].*\.(c|cc|cpp|cxx|c\+\+|C|cu|hip|m|mm|ptx|ll|bc|ii?|s|S|[fF](90)?)"
_NO_CODE = r"-(E|M|MM|###|V|h|fsyntax-only|-?dryrun|-version|-?(target-)?help.*|-?print-.*|dump"
_NO_CODE += r"(machine|(full)?version|specs))"
# Frames of these say nothing about who compiles.
_PLUMBING = ("subprocess", "os", "asyncio", "contextlib", "multiprocessing", "kernelcache_hook")


def compile_by(program: str, words: "Iterable[str]") -> "tuple[str, str] | None":
    """If a program of this name makes code from these words: its sources, and the cure."""
    import re

    known = re.fullmatch(rf"(.+-)?((?P<driver>{_DRIVERS})|{_BACK_ENDS})(-[\d.]+)?", program)
    arguments = list(words) if known else []
    if not (known and arguments) or any(re.fullmatch(_NO_CODE, word) for word in arguments):
        return None
    after = zip(["", *arguments], arguments)  # noqa: B905 - old releases lack `strict`.
    inputs = [word for last, word in after if not last.startswith(("-o", "-dumpbase", "-main-"))]
    sources = [os.path.basename(word) for word in inputs if re.fullmatch(_SOURCE, word)]
    if known["driver"] and not (sources or {"-c", "-S", "-cc1"} & {*arguments}):
        return None
    advice = "put kernelcache-cc before the compiler" if known["driver"] else _STORE
    return " ".join(sources), "run kernelcache-nvcc in its place" if program == "nvcc" else advice


class Watcher:
    """Writes to the journals, if there are any. With `warn`, it logs each compile too."""

    def __init__(
        self, when_imported: "Callable[[str, Callable[[Any], None]], None]", journal: "Any"
    ) -> None:
        """`journal` is the module `cache/journal_files.py`."""
        self.warn, self._journals, self._note = False, journal.paths(), journal.note
        # By hand, since importing json would delay every start.
        here = b'{"what": "hooked", "framework": "", "name": "", "kind": "note", "process": %d}\n'
        journal.append(self._journals, here % os.getpid())
        when_imported("subprocess", self._wrap_popen)
        when_imported("ctypes", self._wrap_ctypes)
        for module in _SEAMS:
            when_imported(module, self._wrap_seam)
        if self._journals and hasattr(os, "setresuid"):
            for name in ("setuid", "seteuid", "setreuid", "setresuid"):
                setattr(os, name, self._before_new_user(getattr(os, name)))

    def unwatched(self, name: str, why: str, advice: str) -> None:
        self._note(self._journals, "unwatched", name, why, reason=advice)

    def _before_new_user(self, change: "Any") -> "Any":
        """Only run's user can write to the journal."""

        def call(*users: int) -> None:
            if users[:2] and users[:2][-1] not in (-1, os.geteuid()):
                advice = "start `kernelcache run` as that user"
                self.unwatched("python", "it changed to another user", advice)
            change(*users)

        return call

    def _wrap_popen(self, subprocess: "Any") -> None:
        from functools import wraps

        start = subprocess.Popen.__init__

        @wraps(start)
        def __init__(popen: "Any", *arguments: "Any", **options: "Any") -> None:
            start(popen, *arguments, **options)
            caller = _caller()
            is_ours = caller == "kernelcache" or getattr(popen, "kernelcache_launched", False)
            compiles = None if is_ours else _compile_in(popen.args, options)
            what, advice = compiles or ("", "")
            self._note(self._journals, "started", caller, what, reason=advice, process=popen.pid)
            if what:
                self._log(caller, what, advice)

        subprocess.Popen.__init__ = __init__

    def _wrap_ctypes(self, ctypes: "Any") -> None:
        find = ctypes.CDLL.__getitem__

        def __getitem__(library: "Any", name: "Any") -> "Any":
            function = find(library, name)
            if name not in _CALLS:
                return function
            base: Any = type(function)
            members = {"_flags_": base._flags_, "_restype_": base._restype_}
            members["__call__"] = self._telling(base.__call__, _CALLS[name], _STORE)
            watched = type(base)(base.__name__, (base,), members)((name, library))
            watched.__name__ = name
            return watched

        ctypes.CDLL.__getitem__ = __getitem__

    def _wrap_seam(self, module: "Any") -> None:
        path, what, advice = _SEAMS[module.__name__]
        holder, _, name = path.rpartition(".")
        owner: Any = getattr(module, holder, None) if holder else module
        if not hasattr(owner, name):
            self.unwatched(module.__name__, f"{path} is gone", "look for a newer kernelcache")
            return
        function = self._telling(getattr(owner, name), what, advice)
        try:
            setattr(owner, name, function)
        except TypeError:  # A class of an extension module.
            members = {name: function, "__slots__": (), "__module__": module.__name__}
            setattr(module, holder, type(holder, (owner,), members))

    def _telling(self, function: "Any", what: str, advice: str) -> "Any":
        from functools import wraps

        @wraps(function)
        def call(*arguments: "Any", **options: "Any") -> "Any":
            # With that hook, Inductor saves what it times, and its integration tells of it.
            is_saved = arguments and getattr(arguments[0], "save_cache_hook", None)
            caller, above = _caller(), sys._getframe(1)  # noqa: SLF001
            # CuPy learns NVRTC's release from an empty program.
            asks = caller == "cupy" and getattr(above.f_locals.get("self"), "src", None) == ""
            if caller != "kernelcache" and not (is_saved or asks):
                self._note(self._journals, "outside", caller, what, reason=advice, kind="kernel")
                self._log(caller, what, advice)
            return function(*arguments, **options)

        return call

    def _log(self, caller: str, what: str, advice: str) -> None:
        if self.warn:
            import logging

            message = "%s compiled outside kernelcache: %s; %s"
            logging.getLogger("kernelcache").warning(message, caller, what, advice)


def _compile_in(args: "Any", options: "Any") -> "tuple[str, str] | None":
    """What Popen's command compiles by itself, and the cure. `process_watch.py` sees the rest."""
    given = [args] if isinstance(args, (str, bytes, os.PathLike)) else args
    words = [os.fsdecode(word) for word in given]
    first, *rest = (" ".join(words).split() if options.get("shell") else words) or [""]
    name = os.path.basename(first)
    found = compile_by(name, rest)
    if not found:
        return None
    import shutil

    try:
        path = os.pathsep.join(os.get_exec_path(options.get("env")))
        with open(shutil.which(first, path=path) or first, "rb") as file:
            if file.read(2) == b"#!":  # Such as our launcher.
                return None
    except OSError:
        return None
    return f"{name} {found[0]}".strip(), found[1]


def _caller() -> str:
    """The package whose code is running, or else the program's file. `kernelcache` in a build."""
    if getattr(sys.modules.get("kernelcache.cache.building"), "is_building", bool)():
        return "kernelcache"
    frame: Any = sys._getframe()  # noqa: SLF001
    while frame and _package(frame.f_globals.get("__name__", "")) in _PLUMBING:
        frame = frame.f_back
    name = frame.f_globals.get("__name__", "") if frame else ""
    if name.startswith("kernelcache.integrations."):  # It wraps a function of the framework's.
        return str(name.rpartition("frameworks.")[2].partition(".")[0])
    if name in ("", "__main__", "__mp_main__"):
        return os.path.basename(frame.f_code.co_filename) if frame else "the program"
    return _package(name)


def _package(module: str) -> str:
    return "inductor" if module.startswith("torch._inductor") else module.partition(".")[0]
