"""Warp's modules, keyed by the code that Warp generates, since its own hash leaves some out.

Warp generates a module's code at each load, and its compilers' results come from the store. Its own
folder gets a copy, from which it loads the module, but what lay there before is never used.
"""

import ast
import fcntl
import filecmp
import functools
import hashlib
import inspect
import json
import os
import re
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

from kernelcache.integrations import (
    Cache,
    FileGroup,
    Files,
    Headers,
    fingerprint,
    is_installed,
    phase,
)
from kernelcache.integrations.patches import (
    arguments,
    replace_function,
    require,
    require_named,
    require_version,
)

TRIGGER = "warp"

# Comments that say where in the Python source a function or a statement is.
_PLACES = re.compile(rb"^// /.*:\d+$|(?<= )<L \d+>$", re.MULTILINE)
# These arguments of Warp's compilers change no result.
_UNKEYED = ("verbose", "pch_dir", "use_precompiled_headers")


class _Thread(threading.local):
    compiled = False
    """Whether a compiler has run for the module that is being built."""
    locks: list[int] | None = None
    """The folders that the load in progress has locked."""


def attach(warp: ModuleType, cache: Cache) -> None:
    require_version("Warp", require(warp, "__version__"), "1.20")
    build = import_module("warp._src.build")
    module_type = require(import_module("warp._src.context"), "Module")
    for_cpu = require_named(build, "build_cpu", "obj_path cpp_path extra_flags extra_include_dirs")
    for_cuda = require_named(build, "build_cuda", "cu_path arch output_path extra_include_dirs")
    for_tiles = require(build, "_build_lto_base", "lto_symbol compile_func builder extra_files")
    read_lto = require(build, "get_cached_lto", "path")
    own_compile = require_named(module_type, "_compile", "output_dir")
    own_load = require(module_type, "load")
    require(module_type, "get_module_identifier", "block_dim")
    thread = _Thread()

    def through_store(compiler: Any, source: str, output: str) -> Any:
        @functools.wraps(compiler)
        def call(*args: Any, **kwargs: Any) -> None:
            given = arguments(compiler, *args, **kwargs)
            code, binary = Path(given.pop(source)), Path(given.pop(output))
            group, inputs = _describe(warp, code, binary.suffix, given, cache)
            with group.claim() as files:
                if files:
                    files.copy_as(binary)
                    return
                compiler(*args, **kwargs)
                thread.compiled = True
                group.try_put({f"module{binary.suffix}": binary}, inputs())

        return call

    @functools.wraps(own_compile)
    def compile_module(*args: Any, **kwargs: Any) -> bool:
        given = arguments(own_compile, *args, **kwargs)
        folder = given["output_dir"]
        if folder and os.path.isdir(folder) and not os.access(folder, os.W_OK):
            return bool(own_compile(**given))  # Such as modules that an image came with.
        with TemporaryDirectory() as empty, phase("tracing", "warp", given["self"].name):
            thread.compiled = False
            own_compile(**given | {"output_dir": (built := Path(empty, "module"))})
            folder = folder or Path(
                warp.config.kernel_cache_dir, given["self"].get_module_identifier()
            )
            _publish(built, Path(folder), thread.locks)
        return thread.compiled

    @functools.wraps(own_load)
    def load(*args: Any, **kwargs: Any) -> Any:
        """Every launch calls it."""
        outer, thread.locks = thread.locks, []
        try:
            return own_load(*args, **kwargs)
        finally:
            for lock in thread.locks:
                os.close(lock)
            thread.locks = outer

    def build_for_tiles(
        lto_symbol: str, compile_func: Any, builder: Any, extra_files: Any = None
    ) -> Any:
        """The result is whether it compiled, the code, and more bytes or numbers."""
        used = inspect.getclosurevars(compile_func).nonlocals
        key = {name: repr(value) for name, value in used.items() if _is_plain(value)}
        key["symbol"] = lto_symbol
        group = FileGroup(
            "warp", key, name=lto_symbol, target="cuda", toolchain=_toolchain(warp), cache=cache
        )
        with group.claim() as files:
            if files:
                return True, *(_read_part(name, files[name]) for name in sorted(files))
            result = for_tiles(lto_symbol, compile_func, builder, extra_files)
            if not result[0]:
                group.refuse("MathDx could not compile it")
            group.try_put(dict(map(_as_file, enumerate(result[1:]))) if result[0] else {})
            return result

    module_type._compile, module_type.load = compile_module, load
    replace_function("warp", for_cpu, through_store(for_cpu, "cpp_path", "obj_path"))
    replace_function("warp", for_cuda, through_store(for_cuda, "cu_path", "output_path"))
    replace_function("warp", for_tiles, build_for_tiles)
    replace_function("warp", read_lto, lambda path: None)
    _generate_in_order(import_module("warp._src.codegen").Adjoint)


def _generate_in_order(adjoint: Any) -> None:
    """Warp copies these variables in the order of a set, so its code would differ by process."""
    if not (promote := getattr(adjoint, "_promote_mutated_iter_constants", None)):
        return

    def promote_in_order(self: Any, body: list[ast.stmt]) -> None:
        nodes = (node for statement in body for node in ast.walk(statement))
        for node in nodes if self.loop_const_iter_symbols else ():
            if isinstance(node, ast.Name):
                promote(self, [node])

    adjoint._promote_mutated_iter_constants = promote_in_order


def _describe(
    warp: ModuleType, source: Path, kind: str, given: dict[str, Any], cache: Cache
) -> tuple[FileGroup, Callable[[], Any]]:
    """One compile's group, and a function that gives its inputs."""
    code, native = source.read_bytes(), str(Path(warp.__file__ or "").with_name("native"))
    flags = given.pop("extra_flags", "").split()
    flags += [f"-I{os.fspath(folder)}" for folder in given.pop("extra_include_dirs")]
    headers = Headers(flags, system={"warp": native})
    linked = [*(given.pop("ltoirs", None) or ()), *(given.pop("fatbins", None) or ())]
    key = {name: repr(value) for name, value in given.items() if name not in _UNKEYED} | {
        "generated code": hashlib.sha256(_without_places(code)).hexdigest(),
        "linked code": " ".join(hashlib.sha256(each).hexdigest() for each in linked),
        "flags": headers.compile,
        "output": kind,
    }
    group = FileGroup(
        "warp",
        key,
        name=re.sub(r"^wp_|_[0-9a-f]{7}$", "", source.stem),
        target=f"cuda:sm_{given['arch']}{given.get('arch_suffix', '')}" if "arch" in key else "cpu",
        toolchain=_toolchain(warp),
        headers=headers,
        keyed=["warp"],
        cache=cache,
    )
    if not warp.config.cache_kernels:
        group.refuse("warp.config.cache_kernels is off")
    if given.get("compile_time_trace"):
        group.refuse("compile_time_trace asks for a trace of the compile")
    return group, lambda: headers.read_by(os.fsdecode(code), flags=[f"-I{native}", *flags])


def _without_places(code: bytes) -> bytes:
    """So that the project may move, and lines may be added above a kernel."""
    return _PLACES.sub(b"//", code)


@functools.cache
def _toolchain(warp: ModuleType) -> dict[str, str]:
    """Warp's compilers are inside its libraries, which a checkout rebuilds under one version."""
    if is_installed(warp):
        return {"Warp": warp.__version__, "Warp's files": fingerprint(warp)}
    found = {"Warp": warp.__version__}
    for library in Path(warp.__file__ or "").with_name("bin").glob("*warp*"):
        with library.open("rb") as stream:
            found[library.name] = hashlib.file_digest(stream, "sha256").hexdigest()
    return found


def _publish(built: Path, folder: Path, locks: list[int] | None) -> None:
    """Put a module where Warp will load it from.

    Different code can have the same folder, so that stays locked until the load has read it.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        lock = os.open(folder, os.O_RDONLY)
        if locks is None:
            held.callback(os.close, lock)
        else:
            locks.append(lock)
        with suppress(OSError):  # Some filesystems have no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        files = Files({path.name: path for path in built.iterdir()})
        # The source names the project's folder, and a move must not look like a new module.
        made = [name for name in files if not name.endswith((".cpp", ".cu"))]
        if filecmp.cmpfiles(built, folder, made, shallow=False)[0] != made:
            files.copy_to(folder)


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | None)


def _as_file(numbered: tuple[int, object]) -> tuple[str, bytes]:
    index, part = numbered
    if isinstance(part, bytes):
        return f"{index}.lto", part
    return f"{index}.json", json.dumps(part).encode()


def _read_part(name: str, path: Path) -> object:
    return json.loads(path.read_bytes()) if name.endswith(".json") else path.read_bytes()
