"""FlashInfer's nvcc modules. A hit is copied to where FlashInfer's own build would be."""

import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from kernelcache.adapters.toolchain.flags import read_flags
from kernelcache.adapters.toolchain.input_recorder import Place
from kernelcache.base.hashes import join, to_bytes
from kernelcache.base.scratch import Scratch
from kernelcache.base.stamps import Watch, hash_file
from kernelcache.cache.action import Label
from kernelcache.compat.shared import note_uncached
from kernelcache.errors import SpecError
from kernelcache.integrations.compilers import Tools, find_tools
from kernelcache.integrations.patches import (
    arguments,
    replace_function,
    require,
    require_named,
    require_version,
)
from kernelcache.integrations.traced import TracedBinary, appended_flags
from kernelcache.manager import KernelCache
from kernelcache.store.files import write_atomically

TRIGGER = "flashinfer.jit.core"

_MEMBERS = ("build_dir", "ninja_path", "jit_library_path", "lock_path", "aot_path", "write_ninja")
_FIELDS = "name sources extra_cflags extra_cuda_cflags extra_ldflags extra_include_dirs"
_FOLDERS = (
    *("FLASHINFER_GEN_SRC_DIR", "FLASHINFER_INCLUDE_DIR", "FLASHINFER_CSRC_DIR"),
    *("CUTLASS_INCLUDE_DIRS", "CCCL_INCLUDE_DIRS", "SPDLOG_INCLUDE_DIR"),
)
# Each module of a batch holds two locks open, and a process may have only so many files open.
_BATCH = 128
_THREADS = re.compile(r"--threads=\d+")
_FLAG_LINE = re.compile(r"^ *\w*(?:cflags|cuda_flags) =(.*)", re.MULTILINE)
# What a ninja file says of this machine, and of nothing that goes into the binary.
_LOCAL = re.compile(
    r"^ *(build |default |(cuda_home|cxx|nvcc|\w+_launcher|cubin) =).*|-ccbin +\S+|--threads=\d+",
    re.MULTILINE,
)


def attach(core: ModuleType, cache: KernelCache | None) -> None:
    version = require(import_module("flashinfer.version"), "__version__")
    require_version("FlashInfer", version, "0.6.18")
    nvcc_spec = require(core, "JitSpecNvcc")
    for name in _MEMBERS:
        require(nvcc_spec, name)
    require_named(nvcc_spec, "__init__", _FIELDS)
    for name in _FOLDERS:
        require(require(core, "jit_env"), name)
    require(core, "CompilationContext")
    require(core, "FileLock")
    require(import_module("flashinfer.jit.cpp_ext"), "get_cuda_path", "")
    require_named(core, "run_ninja", "workdir ninja_file verbose")
    build = require_named(nvcc_spec, "build", "need_lock")
    build_all = require(core, "build_jit_specs", "specs verbose skip_prebuilt")
    generate = require(core, "generate_ninja_build_for_op")

    @functools.wraps(generate)
    def generate_ninja(*args: Any, **kwargs: Any) -> Any:
        """FlashInfer's own headers count as the system's, which -MMD would leave unreported."""
        return generate(*args, **kwargs).replace(" -MMD ", " -MD ")

    @functools.wraps(build)
    def build_once(*args: Any, **kwargs: Any) -> None:
        given = arguments(build, *args, **kwargs)
        spec = given["self"]
        if os.environ.get("FLASHINFER_DISABLE_JIT"):
            build(**given)
            return
        lock = core.FileLock(spec.lock_path) if given["need_lock"] else nullcontext()
        with lock, ExitStack() as held:
            module = _Module(core, spec, version, cache)
            if not module.restore(held):
                build(**given | {"need_lock": False})
                module.store(_reports(spec.build_dir, spec.ninja_path))

    @functools.wraps(build_all)
    def build_many(specs: Any, verbose: bool = False, skip_prebuilt: bool = True) -> None:
        if not all(isinstance(spec, nvcc_spec) for spec in specs):
            build_all(specs, verbose, skip_prebuilt)  # It has the error for that.
            return
        wanted = {s.name: s for s in specs if not (skip_prebuilt and s.aot_path.exists())}
        names = sorted(wanted)  # Every rank takes the locks in one order.
        for start in range(0, len(names), _BATCH):
            batch = [wanted[name] for name in names[start : start + _BATCH]]
            _build_together(core, batch, verbose, version, cache)

    nvcc_spec.build = build_once
    replace_function("flashinfer.jit.core", generate, generate_ninja)
    replace_function("flashinfer", build_all, build_many)


def _build_together(
    core: Any, specs: Sequence[Any], verbose: bool, version: str, cache: KernelCache | None
) -> None:
    """One run of ninja for all that are missing, so that their sources share the cores."""
    with ExitStack() as held:
        missing = []
        for spec in specs:
            held.enter_context(core.FileLock(spec.lock_path))
            if not (module := _Module(core, spec, version, cache)).restore(held):
                spec.write_ninja()
                missing.append(module)
        if not missing:
            return
        folder = held.enter_context(Scratch()).path
        lines = "".join(f"subninja {module.spec.ninja_path}\n" for module in missing)
        (ninja_file := folder / "build.ninja").write_text(lines)
        jobs = os.environ.get("FLASHINFER_JIT_PREBUILD_MAX_JOBS", "")
        core.run_ninja(folder, ninja_file, verbose, *([int(jobs)] if jobs.isdecimal() else []))
        reports = _reports(folder, ninja_file)
        for module in missing:
            module.store(reports)


class _Module:
    """One `JitSpecNvcc` and its entry. The caller holds FlashInfer's lock on it."""

    def __init__(self, core: Any, spec: Any, version: str, cache: KernelCache | None) -> None:
        self.spec = spec
        self._words: list[str] = []
        self._linked: list[Place] = []
        self._entry: TracedBinary | None = None
        try:
            self._entry = self._describe(core, version, cache)
        except SpecError as error:
            note_uncached(cache, f"FlashInfer's {spec.name}", str(error))

    def restore(self, held: ExitStack) -> bool:
        """Whether the library is now in place. If not, `held` keeps the right to build it."""
        if self._entry is None:
            return False
        content, library = held.enter_context(self._entry.claim()), self.spec.jit_library_path
        if content is not None and library.is_file() and library.read_bytes() == content:
            return True
        # ninja goes by times and command lines, so it must trust nothing that lies in the folder.
        (self.spec.build_dir / ".ninja_log").unlink(missing_ok=True)
        if content is not None:
            write_atomically(library, [content])
        return content is not None

    def store(self, reports: dict[Path, list[str]]) -> None:
        spec = self.spec
        if self._entry is not None:
            self._entry.put(
                spec.jit_library_path,
                self._words,
                sources=[source.resolve() for source in spec.sources],
                read=reports.get(spec.build_dir.resolve()),
                linked=self._linked,
            )

    def _describe(self, core: Any, version: str, cache: KernelCache | None) -> TracedBinary:
        """The key needs no compiler, though FlashInfer's ninja file does."""
        spec, torch, tvm_ffi = self.spec, import_module("torch"), import_module("tvm_ffi")
        sources = [source.resolve() for source in spec.sources]
        link_flags = [*appended_flags("FLASHINFER_EXTRA_LDFLAGS"), *_split(spec.extra_ldflags)]
        flags = read_flags(_flags(spec, sources), link_flags, Watch(), str(spec.build_dir))
        self._linked = list(_static_libraries(flags.link, flags.roots))
        folders = list(dict.fromkeys(source.parent for source in sources))
        user = {f"source{index}": str(folder) for index, folder in enumerate(folders)}
        for name in _FOLDERS:
            listed = getattr(core.jit_env, name)
            for index, folder in enumerate(listed if isinstance(listed, list) else [listed]):
                user[f"{name.lower()}{index}"] = str(folder)
        user["tvm_ffi"] = tvm_ffi.libinfo.find_include_path()
        user["dlpack"] = tvm_ffi.libinfo.find_dlpack_include_path()

        toolchain, system = None, {}
        if found := _find_toolkit(cache):
            home, tools = found
            system = {"python": sysconfig.get_path("include"), "cuda_home": f"{home}/include"}
            system |= tools.headers
            spec.write_ninja()
            recipe = spec.ninja_path.read_text().replace("$\n", "")
            for line in _FLAG_LINE.findall(recipe):
                self._words += shlex.split(line.replace("$cuda_home", home))
            self._words += appended_flags("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
            paths = [*user.values(), *flags.roots.values(), system["python"], sys.executable]
            toolchain = tools.identity | {"FlashInfer's commands": _without(recipe, paths)}

        factory = getattr(spec, "embedded_cubin_factory", None)
        spec.build_dir.mkdir(parents=True, exist_ok=True)
        cubins = sorted(factory(spec.build_dir).items()) if factory else []
        archs = sorted(core.CompilationContext().TARGET_CUDA_ARCHS)
        target = "cuda:" + ",".join(f"sm_{major}{minor}" for major, minor in archs)
        parts = {
            "name": spec.name,
            "flashinfer": version,
            "tvm-ffi": tvm_ffi.__version__,
            "torch's CUDA": str(torch.version.cuda).partition(".")[0],
            "C++11 ABI": str(torch._C._GLIBCXX_USE_CXX11_ABI),
            "target": target,
            "sources": join([f"{folders.index(path.parent)}/{path.name}" for path in sources]),
            "flags": join([word for word in flags.compile if not _THREADS.fullmatch(word)]),
            "link_flags": join(flags.link),
            "device link": str(getattr(spec, "needs_device_linking", False)),
            "cubins": join([f"{name} {hash_file(str(path))}" for name, path in cubins]),
        }
        label = Label(spec.name, target, "flashinfer")
        return TracedBinary(
            label, parts, flags, user=user, system=system, toolchain=toolchain, cache=cache
        )


def _split(flags: Sequence[str] | None) -> list[str]:
    """As the shell will, when ninja runs the command."""
    try:
        return shlex.split(" ".join(flags or ()))
    except ValueError as error:
        raise SpecError(f"its flags cannot be split: {error}") from None


def _flags(spec: Any, sources: list[Path]) -> list[str]:
    words = [f"-I{Path(folder).resolve()}" for folder in spec.extra_include_dirs or ()]
    words += ["--for=host", *_split(spec.extra_cflags), *appended_flags("FLASHINFER_EXTRA_CFLAGS")]
    words += ["--for=cuda", *_split(spec.extra_cuda_cflags)]
    words += appended_flags("FLASHINFER_EXTRA_CUDAFLAGS")
    for source, own in (getattr(spec, "extra_cuda_cflags_by_source", None) or {}).items():
        index = [i for i, path in enumerate(sources) if path == Path(source).resolve()]
        words += [f"--for={index}", *_split(own)]
    return words


def _static_libraries(words: Sequence[str], roots: dict[str, str]) -> Iterator[Place]:
    """The archives that -l may take from the folders that -L names."""
    text = " ".join(words)
    for root in re.findall(r"-L ?kc\.(\w+)", text):
        for name in re.findall(r"(?<!\S)-l ?(\S+)", text):
            if not os.path.exists(f"{roots[root]}/lib{name}.so"):
                yield root, name[1:] if name[0] == ":" else f"lib{name}.a"


def _find_toolkit(cache: KernelCache | None) -> tuple[str, Tools] | None:
    """The toolkit's folder and the compilers that FlashInfer will run, if they are here."""
    try:
        home = import_module("flashinfer.jit.cpp_ext").get_cuda_path()
    except (RuntimeError, FileNotFoundError):  # The second is for want of the program `which`.
        return None
    nvcc = os.environ.get("FLASHINFER_NVCC", f"{home}/bin/nvcc")
    if os.path.basename(nvcc) != "nvcc" or (" " in nvcc and not os.path.exists(nvcc)):
        raise SpecError(f"FLASHINFER_NVCC is {nvcc}, which is not one program named nvcc")
    driven = os.environ.get("CC") or os.environ.get("NVCC_CCBIN") or "g++"
    linker = os.environ.get("CXX", "c++")
    tools = _identified(nvcc, driven, linker, cache, tuple(os.environ.items()))
    return None if tools is None else (home, tools)


@functools.lru_cache(maxsize=4)
def _identified(
    nvcc: str, driven: str, linker: str, cache: KernelCache | None, environ: object
) -> Tools | None:
    """Once for each `environ`: a compiler behind a wrapper would be asked again for each module."""
    if (tools := find_tools(nvcc, cache, driven)) is None:
        return None
    if len({os.path.realpath(shutil.which(name) or name) for name in (driven, linker)}) > 1:
        if (other := find_tools(linker, cache)) is None:
            return None
        tools.identity |= {f"CXX: {name}": value for name, value in other.identity.items()}
        tools.headers |= {f"cxx_{name}": path for name, path in other.headers.items()}
    return tools


def _without(recipe: str, paths: Sequence[str]) -> str:
    """A hash of a ninja file that another installation of the same release shares."""
    recipe = _LOCAL.sub("", recipe)
    for path in sorted({*paths, *map(os.path.realpath, paths)}, key=len, reverse=True):
        recipe = recipe.replace(path, "")
    return sha256(to_bytes(" ".join(recipe.split()))).hexdigest()[:16]


def _reports(folder: Path, ninja_file: Path) -> dict[Path, list[str]]:
    """The files that the compilers read, by the folder of the objects that they made."""
    command = ["ninja", "-f", str(ninja_file.resolve()), "-t", "deps"]
    listing = subprocess.run(command, cwd=folder, capture_output=True, check=False).stdout
    reports: dict[Path, list[str]] = {}
    for block in os.fsdecode(listing).split("\n\n"):
        head, *lines = block.strip("\n").split("\n")
        if lines:
            made = Path(folder, head.rpartition(": #deps")[0]).parent
            reports.setdefault(made, []).extend(str(folder / line[4:]) for line in lines)
    return reports
