"""SGLang: the modules that its `load_jit` builds with nvcc or the C++ compiler.

Its own folder is not used, since its keys miss a header that hides another, and nvcc's variables.
"""

import functools
import os
import re
import shlex
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from kernelcache.integrations import Cache, FileGroup, Headers, digest, find_tools, flags_in
from kernelcache.integrations.patches import Unsupported, replace_function, require

TRIGGER = "sglang.kernels.jit.utils.compile.loader"

_SETTING = re.compile(r"^(cxx|nvcc|cxxflags|cudaflags|ldflags) = (.*)", re.MULTILINE)


def attach(loader: ModuleType, cache: Cache) -> None:
    ninja, own, envs = (require(loader, name) for name in ("ninja", "cache", "envs"))
    find = require(loader, "_find_prebuilt", "spec scope")
    build = require(ninja, "build", "spec build_dir build_file")
    require(ninja, "generate", "spec")
    require(ninja, "scan_dependencies", "build_dir")
    commit = require(own, "commit_build", "spec scope staging dependencies")
    forced, forbidden = (
        require(envs, f"SGLANG_{name}") for name in ("JIT_FORCE_RECOMPILE", "CRASH_ON_JIT_COMPILE")
    )
    if os.path.basename(require(loader, "toolchain").device_compiler_path()) != "nvcc":
        raise Unsupported("its compiler is not nvcc")

    @functools.wraps(find)
    def find_stored(*, spec: Any, scope: Path) -> Any:
        if not forced.get() and (files := _Module(spec, ninja.generate(spec), cache).group.peek()):
            return next(iter(files.values()))
        # Whoever forbids compiling may have filled SGLang's folder for that.
        return find(spec=spec, scope=scope) if forbidden.get() else None

    @functools.wraps(build)
    def build_once(*, spec: Any, build_dir: Path, build_file: str) -> Any:
        module = _Module(spec, build_file, cache)
        with module.group.claim(lambda _: not forced.get()) as files:
            if files:
                return next(iter(files.values()))
            library = build(spec=spec, build_dir=build_dir, build_file=build_file)
            module.store(library, ninja.scan_dependencies(build_dir))
            return library

    replace_function(TRIGGER, find, find_stored)
    ninja.build = build_once
    own.commit_build = functools.wraps(commit)(lambda *_, **__: None)


class _Module:
    """One `BuildSpec`, whose ninja file is `recipe`, and its entry."""

    def __init__(self, spec: Any, recipe: str, cache: Cache) -> None:
        given = {n: shlex.split(text.replace("$$", "$")) for n, text in _SETTING.findall(recipe)}
        flags = ["--for=host", *given["cxxflags"]]
        if spec.has_device_code:
            flags += ["--for=cuda", *given["cudaflags"]]
            flags += flags_in("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
        self._sources = [Path(source) for source in spec.sources]
        folders = list(dict.fromkeys(source.parent for source in self._sources))
        names = {str(path): f"{folders.index(path.parent)}/{path.name}" for path in self._sources}
        units = repr(spec.translation_units())
        for path in sorted(names, key=len, reverse=True):
            units = units.replace(path, names[path])
        self._text = "".join(unit.source or "" for unit in spec.translation_units())
        for path in names:
            self._text = self._text.replace(f'#include "{path}"\n', "")

        roots = {f"source{index}": str(folder) for index, folder in enumerate(folders)}
        self._headers = headers = Headers(flags, given["ldflags"], roots=roots)
        toolchain: dict[str, str] | None = {}
        for role in ("cxx", "nvcc") if spec.has_device_code else ("cxx",):
            tools = find_tools(given[role][0], cache, os.environ.get("NVCC_CCBIN") or "g++")
            if tools is None or toolchain is None:
                toolchain = None
            else:
                toolchain |= {f"{role}: {name}": each for name, each in tools.identity.items()}
                headers.system |= {f"{role}_{name}": each for name, each in tools.headers.items()}
        architecture = re.search(r"sm_\w+", " ".join(flags))
        self.group = FileGroup(
            "sglang",
            {
                "name": spec.module_name,
                "sources and exports": digest({"units": units}),
                "tvm-ffi": import_module("tvm_ffi").__version__,
                "flags": headers.compile,
                "link_flags": headers.link,
            },
            name=spec.module_name,
            target=f"cuda:{architecture[0]}" if architecture else "cpu",
            toolchain=toolchain,
            headers=headers,
            keyed=["tvm_ffi"],
            cache=cache,
        )

    def store(self, library: Path, read: list[Path]) -> None:
        reported = [str(path) for path in read if path.is_absolute()]  # The others are generated.
        inputs = self._headers.read_by(self._text, sources=self._sources, reported=reported)
        self.group.try_put({library.name: library}, inputs)
