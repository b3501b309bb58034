"""FlashInfer's nvcc modules. A hit is copied to where FlashInfer's own build would be."""

import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

from kernelcache.errors import CacheMiss
from kernelcache.integrations import Cache, FileGroup, Headers, Tools, find_tools, flags_in
from kernelcache.integrations.patches import (
    arguments,
    replace_function,
    require,
    require_named,
    require_version,
)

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


def attach(core: ModuleType, cache: Cache) -> None:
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
    core: Any, specs: Sequence[Any], verbose: bool, version: str, cache: Cache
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
        folder = Path(held.enter_context(TemporaryDirectory()))
        lines = "".join(f"subninja {module.spec.ninja_path}\n" for module in missing)
        (ninja_file := folder / "build.ninja").write_text(lines)
        jobs = os.environ.get("FLASHINFER_JIT_PREBUILD_MAX_JOBS", "")
        core.run_ninja(folder, ninja_file, verbose, *([int(jobs)] if jobs.isdecimal() else []))
        reports = _reports(folder, ninja_file)
        for module in missing:
            module.store(reports)


class _Module:
    """One `JitSpecNvcc` and its entry. The caller holds FlashInfer's lock on it."""

    def __init__(self, core: Any, spec: Any, version: str, cache: Cache) -> None:
        self.spec = spec
        self._sources = [source.resolve() for source in spec.sources]
        # FlashInfer lists the sources that it generates in the filesystem's order.
        self._sources.sort(key=lambda p: str(p) if p.name.endswith(".generated.cu") else "")
        self._words: list[str] = []
        """The flags in FlashInfer's commands, where there is a compiler."""
        self._new_group = functools.partial(self._describe, core, version, cache)
        self._group = self._new_group()

    def restore(self, held: ExitStack) -> bool:
        """Whether the library is now in place. If not, `held` keeps the right to build it."""
        try:
            files = held.enter_context(self._group.claim())
        except CacheMiss:  # Release 0.2 keyed the sources in FlashInfer's order.
            self._sources = [source.resolve() for source in self.spec.sources]
            if not (files := self._new_group().peek()):
                raise
        # ninja goes by times and command lines, so it must trust nothing that lies in the folder.
        (self.spec.build_dir / ".ninja_log").unlink(missing_ok=True)
        if files:
            files.copy_as(self.spec.jit_library_path)
        return files is not None

    def store(self, reports: dict[Path, list[str]]) -> None:
        library, read = self.spec.jit_library_path, reports.get(self.spec.build_dir.resolve())
        inputs = self._headers.read_by(sources=self._sources, flags=self._words, reported=read)
        self._group.try_put({library.name: library}, inputs)

    def _describe(self, core: Any, version: str, cache: Cache) -> FileGroup:
        """The key needs no compiler, though FlashInfer's ninja file does."""
        spec, torch, tvm_ffi = self.spec, import_module("torch"), import_module("tvm_ffi")
        folders = list(dict.fromkeys(source.parent for source in self._sources))
        roots = {f"source{index}": str(folder) for index, folder in enumerate(folders)}
        for name in _FOLDERS:
            listed = getattr(core.jit_env, name)
            for index, folder in enumerate(listed if isinstance(listed, list) else [listed]):
                roots[f"{name.lower()}{index}"] = str(folder)
        roots["tvm_ffi"] = tvm_ffi.libinfo.find_include_path()
        roots["dlpack"] = tvm_ffi.libinfo.find_dlpack_include_path()
        link_flags = [*flags_in("FLASHINFER_EXTRA_LDFLAGS"), *_split(spec.extra_ldflags)]
        flags = [word for word in _flags(spec, self._sources) if not _THREADS.fullmatch(word)]
        self._headers = headers = Headers(
            flags, link_flags, roots=roots, folder=str(spec.build_dir)
        )

        toolchain, (home, nvcc) = None, find_toolkit()
        several = " " in nvcc and not os.path.exists(nvcc)
        unknown = several or os.path.basename(nvcc or "nvcc") != "nvcc"
        if nvcc and not unknown and (tools := _identified(nvcc, cache, tuple(os.environ.items()))):
            python = sysconfig.get_path("include")
            headers.system = {"python": python, "cuda_home": f"{home}/include"} | tools.headers
            spec.write_ninja()
            recipe = spec.ninja_path.read_text().replace("$\n", "")
            for line in _FLAG_LINE.findall(recipe):
                self._words += shlex.split(line.replace("$cuda_home", home))
            self._words += flags_in("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
            paths = [*headers.roots.values(), python, sys.executable]
            toolchain = tools.identity | {"FlashInfer's commands": _without(recipe, paths)}

        factory = getattr(spec, "embedded_cubin_factory", None)
        spec.build_dir.mkdir(parents=True, exist_ok=True)
        cubins = sorted(factory(spec.build_dir).items()) if factory else []
        archs = sorted(core.CompilationContext().TARGET_CUDA_ARCHS)
        target = "cuda:" + ",".join(f"sm_{major}{minor}" for major, minor in archs)
        key = {
            "name": spec.name,
            "flashinfer": version,
            "tvm-ffi": tvm_ffi.__version__,
            "torch's CUDA": str(torch.version.cuda).partition(".")[0],
            "C++11 ABI": str(torch._C._GLIBCXX_USE_CXX11_ABI),
            "target": target,
            "sources": shlex.join(f"{folders.index(p.parent)}/{p.name}" for p in self._sources),
            "flags": headers.compile,
            "link_flags": headers.link,
            "device link": str(getattr(spec, "needs_device_linking", False)),
            "cubins": shlex.join(
                f"{name} {sha256(Path(path).read_bytes()).hexdigest()}" for name, path in cubins
            ),
        }
        group = FileGroup(
            "flashinfer",
            key,
            name=spec.name,
            target=target,
            toolchain=toolchain,
            headers=headers,
            keyed=["flashinfer", "tvm_ffi"],
            cache=cache,
        )
        if unknown:
            group.refuse(f"FLASHINFER_NVCC is {nvcc}, which is not one program named nvcc")
        return group


def _split(flags: Sequence[str] | None) -> list[str]:
    """As the shell will, when ninja runs the command."""
    return shlex.split(" ".join(flags or ()))


def _flags(spec: Any, sources: list[Path]) -> list[str]:
    words = [f"-I{Path(folder).resolve()}" for folder in spec.extra_include_dirs or ()]
    words += ["--for=host", *_split(spec.extra_cflags), *flags_in("FLASHINFER_EXTRA_CFLAGS")]
    words += ["--for=cuda", *_split(spec.extra_cuda_cflags)]
    words += flags_in("FLASHINFER_EXTRA_CUDAFLAGS")
    for source, own in (getattr(spec, "extra_cuda_cflags_by_source", None) or {}).items():
        index = [i for i, path in enumerate(sources) if path == Path(source).resolve()]
        words += [f"--for={index}", *_split(own)]
    return words


def find_toolkit() -> tuple[str, str]:
    """The toolkit's folder and the nvcc that FlashInfer will run, or two empty strings."""
    try:
        home = import_module("flashinfer.jit.cpp_ext").get_cuda_path()
    except (RuntimeError, FileNotFoundError):  # The second is for want of the program `which`.
        return "", ""
    return home, os.environ.get("FLASHINFER_NVCC", f"{home}/bin/nvcc")


@functools.lru_cache(maxsize=4)
def _identified(nvcc: str, cache: Cache, environ: object) -> Tools | None:
    """Once for each `environ`: a compiler behind a wrapper would be asked again for each module."""
    driven = os.environ.get("CC") or os.environ.get("NVCC_CCBIN") or "g++"
    linker = os.environ.get("CXX", "c++")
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
    return sha256(os.fsencode(" ".join(recipe.split()))).hexdigest()[:16]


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
