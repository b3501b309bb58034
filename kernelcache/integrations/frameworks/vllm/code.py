"""The code and the variables that vLLM's results depend on, as parts of a key.

vLLM's own keys name its release. But it is often patched in place, what it does depends on which
other packages it finds, and *foreign* code can change any of it: the program's own, or a plugin's.
"""

import functools
import os
import re
import sys
import threading
from collections.abc import Collection
from hashlib import sha256
from importlib import import_module, metadata
from pathlib import Path
from typing import Any, NamedTuple

from kernelcache.integrations import digest, package_infos, recorded_files

# The variables that hold a secret, an address, or a folder that is below HOME unless it is set.
_LOCAL = re.compile(r".*_(KEY|IPS?|HOST(NAME)?|PORT|CONFIG_ROOT|CACHE_(PATH|DIR)|BUNDLE_INDICES)")


class Installed(NamedTuple):
    digest: str
    libraries: tuple[str, ...]
    """The top-level files and folders of the packages that are no plugins, each ending in `/`."""
    plugins: set[str]


def envs() -> Any:
    return import_module("vllm.envs")


@functools.cache
def start_hashing() -> threading.Thread:
    """Hashes the files that a model's key needs, while the program waits for the weights."""
    thread = threading.Thread(target=lambda: (_installed(), _vllm()), daemon=True)
    thread.start()
    return thread


def describe() -> tuple[dict[str, str], dict[str, str]]:
    """The parts of a key but for foreign code, and what a miss may say of them."""
    variables = {n: v for n, v in envs().compile_factors().items() if not _LOCAL.fullmatch(n)}
    platform = type(import_module("vllm.platforms").current_platform)
    parts = {
        "Python": sys.implementation.cache_tag,
        "vLLM's files": _vllm(),
        "the installed packages": _installed().digest,
        "vLLM's variables": digest({name: repr(value) for name, value in variables.items()}),
        "the platform": f"{platform.__module__}.{platform.__qualname__}",
    }
    given = {n: digest({n: os.environ[n]})[:8] for n in variables if n in os.environ}
    return parts, given


def foreign_files(also: Collection[str] = ()) -> dict[str, Path]:
    """The source of each foreign module that has been imported, and of those in `also`."""
    found, python = {}, os.path.join(os.path.dirname(os.__file__), "")
    # By folder, since vLLM imports its copies of other packages under their own names.
    keyed = tuple(f"{sys.modules[name].__path__[0]}/" for name in ("vllm", "torch", "kernelcache"))
    for name, module in sorted(sys.modules.copy().items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or file.startswith(keyed) or name.startswith("torch."):
            continue
        if f"{file}/".startswith(_installed().libraries) and name.partition(".")[0] not in also:
            continue
        if (
            re.search("/(site|dist)-packages/", file) or not file.startswith(python)
        ) and os.path.isfile(file):
            found[name.replace("__mp_main__", "__main__")] = Path(file)
    return found


def plugin_files() -> dict[str, Path]:
    files, plugins = foreign_files(), _installed().plugins
    return {name: path for name, path in files.items() if name.partition(".")[0] in plugins}


def content(path: Path) -> str:
    """Without a script's first line, which names its Python."""
    return sha256(re.sub(rb"\A#!.*", b"", path.read_bytes())).hexdigest()


@functools.cache
def _vllm() -> str:
    top, found = sys.modules["vllm"].__path__[0], {}
    for folder, _, names in os.walk(top):
        for path in (f"{folder}/{name}" for name in names if name.endswith(".py")):
            with open(path, "rb") as file:
                found[path.removeprefix(top)] = sha256(file.read()).hexdigest()
    return digest(found)


@functools.cache
def _installed() -> Installed:
    hashes, libraries, plugins = set(), set(), set()
    for info in package_infos(sys.path):
        rows = recorded_files(info)
        folders = {row.partition(b"/")[0] for row in rows}
        tops = {os.fsdecode(each.partition(b",")[0]) for each in folders}
        published = metadata.Distribution.at(info).entry_points
        points = [point for point in published if point.group.startswith("vllm.")]
        plugins |= {point.module.partition(".")[0] for point in points}
        libraries |= set() if points else {f"{os.path.abspath(info.parent)}/{top}/" for top in tops}
        if tops and not any(top == "pip" or "kernelcache" in top for top in tops):
            hashes.add(sha256(b"".join(rows)).hexdigest())
    return Installed(digest({"packages": " ".join(sorted(hashes))}), tuple(libraries), plugins)
