"""FlashInfer chooses some modules and flags by the compilers that it finds.

A machine that can build notes the answers. One that cannot gives the same answers, so that it asks
for the modules that were stored.
"""

import functools
import os
import shlex
import shutil
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from kernelcache.integrations import Cache, FileGroup
from kernelcache.integrations.frameworks.flashinfer.modules import find_toolkit
from kernelcache.integrations.patches import replace_function

_FILE = "answer.txt"
# Each question, and whether its answer depends on the GPU too. Older releases ask fewer.
_QUESTIONS = {
    "get_cuda_version": False,
    "host_compiler_is_gcc": False,
    "_should_enable_sm90_moe_h100_prebuilt_d_descriptor": True,
}


def attach(module: ModuleType, cache: Cache) -> None:
    for name, of_gpu in _QUESTIONS.items():
        ask = getattr(module, name, None)
        if getattr(ask, "__module__", None) == module.__name__:
            noted = _noted(ask, of_gpu, cache)
            replace_function("flashinfer", ask, noted if of_gpu else functools.cache(noted))


def _noted(ask: Any, of_gpu: bool, cache: Cache) -> Callable[[], Any]:
    def group(toolchain: dict[str, str] | None) -> FileGroup:
        key = {
            "question": ask.__name__,
            "flashinfer": import_module("flashinfer.version").__version__,
            "torch's CUDA": str(import_module("torch").version.cuda),
            "prebuilt modules": str(bool(find_spec("flashinfer_jit_cache"))),
        }
        where: dict[str, Any] = {"toolchain": toolchain, "device": of_gpu, "cache": cache}
        return FileGroup("flashinfer", key, name=ask.__name__, kind="note", **where)

    @functools.wraps(ask)
    def answer() -> Any:
        if os.environ.get("FLASHINFER_DISABLE_JIT"):
            return ask()
        if not _can_build():
            files = group(None).peek()
            return _parse(files[_FILE].read_text()) if files else ask()
        text = str(found := ask())
        if not (note := group({"answer": text})).peek():
            note.try_put({_FILE: text.encode()})
        return found

    return answer


def _parse(text: str) -> object:
    from packaging.version import Version

    return text == "True" if text in ("True", "False") else Version(text)


def _can_build() -> bool:
    commands = [find_toolkit()[1], os.environ.get("CXX", "c++"), "ninja"]
    return all(shutil.which(c) or (c and shutil.which(shlex.split(c)[0])) for c in commands)
