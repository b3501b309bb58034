"""The key of one compile, and the words that explain a miss."""

import functools
import hashlib
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec
from types import FunctionType
from typing import Any

import numba

from kernelcache.integrations import Unkeyable, digest, fingerprint, is_installed
from kernelcache.integrations.frameworks.numba.extensions import Extensions
from kernelcache.integrations.frameworks.numba.values import ADDRESS, Reach, is_dispatcher

# Every other setting is keyed, so a new one is safe.
_NOT_IN_CODE = re.compile(
    r".*(CACHE|NUM_THREADS|THREADING_LAYER|WARN|_LOG|DEALLOCS|MEMORY_MANAGER).*|MACHINE_BITS"
    r"|COLOR_SCHEME|SHOW_HELP|FULL_TRACEBACKS|GDB_BINARY|CUDA_(DRIVER|INCLUDE_PATH)|CPU_.*"
)
_WATCHES_THE_COMPILER = re.compile(
    r"DUMP_.*|DEBUG(_(?!CACHE|NRT).*)?|ANNOTATE|HTML|PARALLEL_DIAGNOSTICS|JIT_COVERAGE"
    r"|LLVM_PASS_TIMINGS"
)
_extensions: defaultdict[type, Extensions] = defaultdict(Extensions)


@functools.cache
def toolchain(*more: str) -> dict[str, str]:
    found = {"Python": f"{sys.version_info[:3]} {sys.abiflags}"}
    for name in ("numba", "llvmlite", "numpy", *more):
        module = import_module(name)
        files = fingerprint(module)[:12] if is_installed(module) else ""
        found[name] = f"{module.__version__} {files}"
    # Without SciPy, Numba refuses linear algebra when it compiles; loaded code would abort.
    return found | {"SciPy": "installed" if find_spec("scipy") else "absent"}


def settings(config: Any, *, cuda: bool = False) -> dict[str, str]:
    config.reload_config()
    found = {name: value for name, value in vars(config).items() if name.isupper()}
    for name, value in found.items():
        if value and value != "none" and _WATCHES_THE_COMPILER.fullmatch(name):
            raise Unkeyable(f"NUMBA_{name} asks to watch the compiler")
    return {
        name: repr(value)
        for name, value in found.items()
        if not _NOT_IN_CODE.fullmatch(name) and (cuda or "CUDA" not in name)
        if isinstance(value, int | float | str | tuple | None)
    }


def parts(
    reach: Reach, context: Any, code: object, signature: object, config: dict[str, str]
) -> dict[str, str]:
    found = {"code": reach.key(code), "signature": reach.key(signature)}
    found["extensions"] = _hashed(_extensions[type(context)].keys(context, reach))
    found["names"] = _hashed(reach.names())
    if id(numba.set_num_threads) in reach.seen:  # It is compiled with its upper limit.
        config = config | {"NUM_THREADS": str(numba.config.NUMBA_NUM_THREADS)}
    options = [getattr(d, "targetoptions", {}) for d in reach.objects if is_dispatcher(d)]
    by_default = any(value != "0" for name, value in config.items() if "DEBUGINFO" in name)
    if by_default or any(given.get("debug") or given.get("lineinfo") for given in options):
        codes = [f.__code__ for f in reach.objects if isinstance(f, FunctionType)]
        found["line numbers"] = _hashed((c.co_filename, *c.co_lines()) for c in codes)
    return found | {"settings": digest(config)}


def about(reach: Reach, types: Iterable[object]) -> dict[str, str]:
    """Only numbers and short values of variables are shown: other text may be a secret."""
    found = {"argument types": ADDRESS.sub("", "; ".join(map(str, types)))}
    for name, value in os.environ.items():
        if name.startswith("NUMBA_") and not _NOT_IN_CODE.fullmatch(name.removeprefix("NUMBA_")):
            found[name] = value if len(value) < 6 else _hashed([value])
    for function in [d.py_func for d in reach.objects if is_dispatcher(d)][:20]:
        code, scope = function.__code__, function.__globals__
        numbers = [c for c in code.co_consts if isinstance(c, int | float)]
        found[f"the code of {code.co_name}"] = _hashed([code.co_code, code.co_names, numbers])[:8]
        for name in code.co_names:
            if isinstance(scope.get(name), int | float):
                found[f"the global {name}"] = repr(scope[name])
    return found


def _hashed(values: Iterable[object]) -> str:
    return hashlib.sha256(ascii(list(values)).encode()).hexdigest()
