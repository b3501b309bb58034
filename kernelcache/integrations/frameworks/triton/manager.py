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

from kernelcache.integrations import Cache, FileGroup, digest
from kernelcache.integrations.frameworks.triton.values import Values
from kernelcache.integrations.patches import Call, Scope

scope = Scope()

_LOCATION = re.compile(r"^#loc.*\n| loc\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)", re.MULTILINE)


class Manager:
    """The files of one key. A kernel's are put one by one, then committed by `put_group`."""

    def __init__(self, key: str, cache: Cache) -> None:
        self.key = key
        self._cache = cache
        self._groups: dict[str, FileGroup] = {}
        self._staging: Path | None = None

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
            return str(self._group("file", filename).put({filename: content})[filename])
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

    def holds_library(self, filename: str) -> bool:
        """Counts as neither a hit nor a miss."""
        key = f"{self.key} file {filename}"
        return FileGroup("triton", key, kind="note", cache=self._cache).get() is not None

    def _group(self, kind: str, filename: str) -> FileGroup:
        if (key := f"{self.key} {kind} {filename}") not in self._groups:
            call = scope.current
            given = call.arguments if call and kind == "group" else {}
            values, on_host = values_of(given), filename.endswith(".so")
            self._groups[key] = FileGroup(
                "triton",
                {"key": key} | values.parts,
                name=filename.partition(".")[0] if on_host else filename.removesuffix(".json"),
                target="cpu" if on_host else "gpu",
                device=filename.endswith(".autotune.json"),
                about=lambda: _about(given) if given else _about_library(call),
                keyed=["triton", "python"] if on_host else ["triton"],
                code=_code if given else None,
                cache=self._cache,
            )
            if values.refusal:
                self._groups[key].refuse(values.refusal)
        return self._groups[key]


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
    return about | sys.modules["triton.compiler.compiler"].get_cache_invalidating_env_vars()  # type: ignore[no-any-return]


def about_source(kernel: Any) -> dict[str, object]:
    """Triton's key for a kernel also holds the line on which the kernel starts."""
    return {
        "the kernel's code": digest({"source": kernel.src})[:16],
        "the line on which the kernel starts": getattr(kernel, "starting_line_number", ""),
        "else a callee or a constexpr global": kernel.cache_key,
        "else Triton's own files": digest({"": sys.modules["triton.runtime.cache"].triton_key()}),
    }


def _about_library(call: Call | None) -> dict[str, object]:
    """For a launcher, whose source follows from its kernel's signature."""
    given = call.arguments if call else {}
    about: dict[str, object] = {"Triton": sys.modules["triton"].__version__}
    about |= {"Python": sys.implementation.cache_tag}
    about |= {name: " ".join(v) for name, v in given.items() if isinstance(v, list | tuple)}
    return about | {"the launcher's code or argument types": digest({"": str(given.get("src"))})}


def without_folders(launcher_manager: Any) -> Any:
    """Triton 3.9 keys a launcher by its own folder and the driver's, though neither is in it."""

    @functools.wraps(launcher_manager)
    def manager(src: bytes, config: dict[str, Any]) -> Any:
        exact, call = launcher_manager(src, config), scope.current
        if not (isinstance(exact, Manager) and call):
            return exact
        # The exact key is what earlier releases of kernelcache stored it under.
        if exact.holds_library(call.arguments["name"] + EXTENSION_SUFFIXES[0]):
            return exact
        triton = sys.modules["triton"]
        home = os.path.dirname(os.path.realpath(triton.__file__ or ""))
        folders = config.get("include_dirs") or []
        moved = {"include_dirs": [path.replace(home, triton.__version__) for path in folders]}
        if config.get("libraries") == ["libcuda.so.1"]:
            moved["library_dirs"] = []
        return launcher_manager(src, config | moved)

    return manager
