"""Triton's cache manager, with a `FileGroup` for each kernel and each launcher."""

import functools
import json
import os
import re
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any

from kernelcache.integrations import Cache, FileGroup, Headers, digest
from kernelcache.integrations.frameworks.triton.values import Values, compiler_variables
from kernelcache.integrations.patches import Scope

scope = Scope()

_LOCATION = re.compile(r"^#loc.*\n| loc\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)", re.MULTILINE)


class Manager:
    """The files of one of Triton's keys. Triton makes a manager for each compile, and calls:

    for a kernel      `get_group`; after a miss, `put` for each stage and then `put_group`
    for a C library   `get_file`; after a miss, `put`
    """

    def __init__(self, key: str, cache: Cache) -> None:
        self.key = key
        self.cache = cache
        self._groups: dict[str, FileGroup] = {}
        self._staging: Path | None = None
        """Where a kernel's stages wait for `put_group`."""

    def has_file(self, filename: str) -> bool:
        return self.get_file(filename) is not None

    def get_file(self, filename: str) -> str | None:
        if self._staging is not None and (self._staging / filename).is_file():
            return str(self._staging / filename)
        files = scope.claim(self._group("file", filename))
        return str(files[filename]) if files and filename in files else None

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        content = data if isinstance(data, bytes) else str(data).encode()  # `binary` is unreliable.
        if self._staging is None:
            group = self._group("file", filename)
            inputs = _headers_read(group.headers) if group.headers else ()
            return str(group.put({filename: content}, inputs)[filename])
        (self._staging / filename).write_bytes(content)
        return str(self._staging / filename)

    def get_group(self, filename: str) -> dict[str, str] | None:
        if files := scope.claim(self._group("group", filename)):
            return {name: str(path) for name, path in files.items()}
        if call := scope.current:
            self._staging = Path(call.held.enter_context(tempfile.TemporaryDirectory()))
        return None

    def put_group(self, filename: str, group: dict[str, str]) -> None:
        entry = self._group("group", filename)
        with suppress(KeyError, TypeError, ValueError):  # Not a kernel's group, so not labelled.
            target = json.loads(Path(group[filename]).read_bytes())["target"]
            prefix = "sm_" if target["backend"] == "cuda" else ""
            entry.target = f"{target['backend']}:{prefix}{target['arch']}"
        stored = entry.put({name: Path(path) for name, path in group.items()})
        # Triton goes on to read this same dictionary, and the staged files end with the compile.
        group.update((name, str(path)) for name, path in stored.items())

    def _group(self, form: str, filename: str) -> FileGroup:
        """`form` is `group` for a kernel's files, or `file`. A put needs the group that missed."""
        if (key := f"{self.key} {form} {filename}") not in self._groups:
            given = scope.current.arguments if scope.current else {}
            if filename.endswith(".so"):
                group = _library_group(key, filename, given, self.cache)
            else:
                group = _gpu_group(key, filename, given if form == "group" else {}, self.cache)
            self._groups[key] = group
        return self._groups[key]


def _gpu_group(key: str, filename: str, given: Mapping[str, Any], cache: Cache) -> FileGroup:
    """`given` has the arguments of `triton.compile`. It is empty for a file that is no kernel."""
    values = values_of(given)
    group = FileGroup(
        "triton",
        {"key": key} | values.parts,
        name=filename.removesuffix(".json"),
        target="gpu",  # Triton's key has the architecture. `put_group` labels the entry with it.
        device=filename.endswith(".autotune.json"),
        about=lambda: _about(given),
        keyed=["triton"],
        code=_code if given else None,
        cache=cache,
    )
    if values.refusal:
        group.refuse(values.refusal)
    return group


def _library_group(key: str, filename: str, given: Mapping[str, Any], cache: Cache) -> FileGroup:
    """Triton's key has no header, and before 3.9 no flag. Its own launchers need neither."""
    own = os.path.join(_home(), "")
    folders = [os.path.abspath(folder) for folder in given.get("include_dirs") or ()]
    flags = [f"-I{folder}" for folder in folders if not f"{folder}/".startswith(own)]
    flags += given.get("ccflags") or ()
    headers = Headers(flags) if flags else None
    return FileGroup(
        "triton",
        {"key": key, "flags": headers.compile if headers else None},
        name=filename.partition(".")[0],
        headers=headers,
        about=lambda: _about_library(given),
        keyed=["triton", "python"],
        cache=cache,
    )


def _headers_read(headers: Headers) -> Any:
    given = scope.current.arguments if scope.current else {}
    return headers.read_by(os.fsdecode(given.get("src", "")))


def _home() -> str:
    return os.path.dirname(os.path.realpath(sys.modules["triton"].__file__ or ""))


def values_of(given: Mapping[str, Any]) -> Values:
    """What Triton's key lacks, for the call of `triton.compile` that has these arguments."""
    values = Values()
    if kernel := getattr(given.get("src"), "fn", None):
        values.add_kernel(kernel)
        for name, value in _constants(given["src"]).items():
            values.add_argument(f"the argument {name}", value)
    if override := (given.get("options") or {}).get("ir_override"):
        with suppress(OSError):  # Triton reports it.
            values.add("the file in ir_override", Path(override).read_bytes())
    return values


def _code(files: Mapping[str, Path]) -> dict[str, str | Path]:
    """The IR without its places in the Python source, and the binary."""
    texts = [name for name in sorted(files, reverse=True) if name.endswith((".ttir", ".ttgir"))]
    binaries = {name: path for name, path in files.items() if name.endswith((".cubin", ".hsaco"))}
    return {**{name: _LOCATION.sub("", files[name].read_text()) for name in texts}, **binaries}


def _constants(source: Any) -> dict[str, Any]:
    return {
        source.fn.arg_names[index] + "".join(f"[{item}]" for item in inner): value
        for (index, *inner), value in sorted(source.constants.items())
    }


def _about(given: Mapping[str, Any]) -> dict[str, object]:
    about: dict[str, object] = {"Triton": sys.modules["triton"].__version__}
    if kernel := getattr(given.get("src"), "fn", None):
        source = given["src"]
        about |= {f"the type of {name}": kind for name, kind in source.signature.items()}
        about |= {f"constexpr {n}": f"{value!s:.200}" for n, value in _constants(source).items()}
        aligned = [kernel.arg_names[path[0]] for path, hints in source.attrs.items() if hints]
        about["the aligned arguments"] = " ".join(aligned)
        about |= about_source(kernel)
    for option, value in (given.get("options") or {}).items():
        if isinstance(value, int | str) and option != "arch":
            about[f"the option {option}"] = value
    if target := given.get("target"):
        about["the GPU's architecture"] = f"sm_{target.arch}".replace("sm_gfx", "gfx")
        tools = sys.modules["triton.compiler"].make_backend(target).hash()
        release = re.search(r"V(\d[\d.]+)", tools)
        about["else the release of ptxas"] = release[1] if release else tools
    return about | compiler_variables()


def about_source(kernel: Any) -> dict[str, object]:
    """Triton's key for a kernel also holds the line on which the kernel starts."""
    return {
        "the kernel's code": digest({"source": kernel.src})[:16],
        "the line on which the kernel starts": getattr(kernel, "starting_line_number", ""),
        "else a callee or a constexpr global": kernel.cache_key,
        "else Triton's own files": digest({"": sys.modules["triton.runtime.cache"].triton_key()}),
    }


def _about_library(given: Mapping[str, Any]) -> dict[str, object]:
    """For a launcher, whose source follows from its kernel's signature."""
    about: dict[str, object] = {"Triton": sys.modules["triton"].__version__}
    about |= {"Python": sys.implementation.cache_tag}
    about |= {n: " ".join(map(str, v)) for n, v in given.items() if isinstance(v, list | tuple)}
    return about | {"the launcher's code or argument types": digest({"": str(given.get("src"))})}


def without_folders(launcher_manager: Any) -> Any:
    """Triton 3.9 keys a launcher by its own folder and the driver's, though neither is in it."""

    @functools.wraps(launcher_manager)
    def manager(src: bytes, config: dict[str, Any]) -> Any:
        exact, call = launcher_manager(src, config), scope.current
        if not (isinstance(exact, Manager) and call):
            return exact
        # Release 0.2 stored it under that key. As a note, this counts as no hit and no miss.
        key = f"{exact.key} file {call.arguments['name']}{EXTENSION_SUFFIXES[0]}"
        if FileGroup("triton", key, kind="note", cache=exact.cache).peek():
            return exact
        home, release = _home(), sys.modules["triton"].__version__
        folders = config.get("include_dirs") or []
        moved = {"include_dirs": [path.replace(home, release) for path in folders]}
        if config.get("libraries") == ["libcuda.so.1"]:
            moved["library_dirs"] = []
        return launcher_manager(src, config | moved)

    return manager
