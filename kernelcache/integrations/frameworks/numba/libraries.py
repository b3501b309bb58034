"""Saving machine code for the CPU, and joining it to another process.

The code refers to things outside itself: symbols, addresses, classes and Numba's environments.
Numba's own cache refuses some of these and overlooks others.
"""

import ctypes
import re
import secrets
import sys
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba.cloudpickle import cloudpickle
from numba.core import types
from numba.core.ccallback import CFunc
from numba.core.environment import Environment, lookup_environment
from numba.experimental.jitclass import boxing
from numba.np.ufunc import parallel

from kernelcache.integrations import Unkeyable
from kernelcache.integrations.frameworks.numba.values import C_FUNCTION

_POINTER = "numba.dynamic.globals."
_RECURSIVE = ".numba.unresolved$"
_OF_THREADS = {
    *("numba_parallel_for", "do_scheduling_signed", "do_scheduling_unsigned", "get_sched_size"),
    *("get_num_threads", "set_num_threads", "get_thread_id", "allocate_sched", "deallocate_sched"),
    *("set_parallel_chunksize", "get_parallel_chunksize"),
}
# The pickled names of what would be unpickled as a copy, which is another type to Numba.
_COPIED = (b"\x8c\x09ClassType", b"\x8c\x0cDeferredType", b"\x8c\x0dCPUDispatcher")
_NAME = re.compile(
    r"""(?P<data>\bc"[^"]*")|[@%](?:"[^"]*"|[\w.$-]+)|^(?:"[^"]*"|[\w.$-]+)(?=:)""", re.MULTILINE
)
# Comments, metadata, and the pickles and messages that name a source file or a symbol.
_NOT_CODE = re.compile(
    r' +; preds = .*|^(;|source_filename|!|@"?\.const\.(?!array)).*|(?<=@numba_unpickle)\(.*',
    re.MULTILINE,
)
_NUMBERED = re.compile(r"B\d+v\d+")
_pointers: dict[str, ctypes.c_void_p] = {}


class Taken(Exception):
    """The process has joined this code to other objects, which have the same fingerprint."""


def load_pointer(builder: Any, address: int) -> Any:
    """Numba would write the address into the code. This reads it from a variable outside."""
    name = _POINTER + secrets.token_hex(12)
    _point(name, address)
    return builder.load(ir.GlobalVariable(builder.module, ir.IntType(8).as_pointer(), name))


def save(library: Any, objects: list[Any] | None, symbols: frozenset[str]) -> dict[str, Any]:
    """`objects` is None for a wrapper, whose function has been joined to the process already."""
    library._ensure_finalized()
    module = library._final_module
    variables = [variable.name for variable in module.global_variables]
    defined = {function.name for function in library.get_defined_functions()}
    recursive = {name.removeprefix(_RECURSIVE) for name in variables if name.startswith(_RECURSIVE)}
    if objects is not None and recursive - defined - symbols:
        raise Unkeyable("it calls back into a function that was still being compiled")
    machine_code = library._get_compiled_object()
    if any(name in machine_code for name in _COPIED):
        raise Unkeyable("it gives Python a container of jitclass objects or of functions")
    declared = {v.name for v in (*module.functions, *module.global_variables) if v.is_declaration}
    environments = filter(None, map(lookup_environment, variables))
    return {
        "code": (library.name, "object", (machine_code, module.as_bitcode())),
        "needs": declared | (recursive - defined),
        "recursive": bool(recursive),
        "environments": [(e.env_name, e.globals.get("__name__"), e.consts) for e in environments],
        "pointers": {n: _sources(n, objects) for n in variables if objects and _POINTER in n},
        # The code holds pickles. They copy a class of `__main__`, unless they find it by this id.
        "classes": {
            tracked: place
            for place, value in enumerate(objects or ())
            if isinstance(value, type)
            for tracked, kind in list(cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.items())
            if kind is value
        },
    }


def join(codegen: Any, saved: dict[str, Any], objects: list[Any]) -> bool:
    """Give the code what it refers to. False if something is absent: LLVM would abort."""
    sources = [source for found in saved["pointers"].values() for source in found]
    if _OF_THREADS & saved["needs"] or any(place is None for place, _ in sources):
        parallel._launch_threads()
    for place, what in sources:
        if what == "box":
            boxing._specialize_box(objects[place].instance_type)
    for start in saved.get("start", ()):
        start()
    for name in saved["needs"]:
        known = name.startswith(("llvm.", _RECURSIVE, _POINTER))
        if not (
            known or codegen._engine.is_symbol_defined(name) or binding.address_of_symbol(name)
        ):
            return False
    addresses = {
        name: {_addresses(None if at is None else objects[at]).get(what) for at, what in found}
        for name, found in saved["pointers"].items()
    }
    tracked = cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID
    classes = {name: objects[place] for name, place in saved["classes"].items()}
    for name, found in addresses.items():
        earlier = {_pointers[name].value} if name in _pointers else set()
        if None in found or len(found | earlier) > 1:
            raise Taken
    if any(tracked.get(name, kind) is not kind for name, kind in classes.items()):
        raise Taken
    tracked.update(classes)
    for name, (address,) in addresses.items():
        _point(name, address)
    return True


def load(codegen: Any, saved: dict[str, Any]) -> Any:
    machine_code, bitcode = saved["code"][2]
    if saved["recursive"]:
        codegen._rtlinker.scan_unresolved_symbols(binding.parse_bitcode(bitcode), codegen._engine)
    library = codegen.unserialize_library(saved["code"])
    # As after a compile, so that it can be inspected and linked into its callers.
    library._final_module, library._shared_module = library._shared_module, None
    library._compiled_object, library._disable_inspection = machine_code, False
    library._reload_init = set(saved.get("start", ()))
    library._finalize_dynamic_globals()
    codegen._rtlinker.scan_defined_symbols(library._final_module)
    codegen._rtlinker.resolve(codegen._engine)
    library.kernelcache_environments = [environment(*given) for given in saved["environments"]]
    for kept in library.kernelcache_environments:
        codegen.set_env(kept.env_name, kept)
    return library


def listing(saved: dict[str, Any]) -> str:
    """The IR, with numbers for the names that it defines, which no two compiles share."""
    module = binding.parse_bitcode(saved["code"][2][1])
    declared = (function.name for function in module.functions if function.is_declaration)
    outside = {f"@{name}" for name in declared if not _NUMBERED.search(name)}
    numbers: dict[str, int] = {}

    def renamed(name: re.Match[str]) -> str:
        if name["data"] or name[0] in outside:
            return name[0]
        return f"%{numbers.setdefault(name[0], len(numbers))}"

    return _NAME.sub(renamed, _NOT_CODE.sub("", str(module)))


def environment(name: str, module: str | None, constants: list[object]) -> Any:
    """Numba's own way would import the module, which may have no file."""
    if (found := lookup_environment(name)) is None:
        found = Environment(getattr(sys.modules.get(module or ""), "__dict__", {}))
        found.consts[:], found.env_name = constants, name
        Environment._memo[name] = found
    return found


def _point(name: str, address: int | None) -> None:
    if name not in _pointers:
        _pointers[name] = ctypes.c_void_p(address)
        binding.add_symbol(name, ctypes.addressof(_pointers[name]))


def _sources(name: str, objects: list[Any]) -> list[tuple[int | None, str]]:
    """Where another process finds this pointer's address: an object's place, and which of its."""
    address = _pointers[name].value if name in _pointers else -1
    candidates: list[tuple[int | None, Any]] = [(None, None), *enumerate(objects)]
    found = [
        (place, what)
        for place, value in candidates
        for what, its in _addresses(value).items()
        if its == address
    ]
    if not found:
        raise Unkeyable("its code holds an address that is valid only in this process")
    return found


def _addresses(value: Any) -> dict[str, int | None]:
    """`None` stands for Numba's threading layer."""
    if value is None:
        functions = [row for row in vars(parallel).items() if isinstance(row[1], C_FUNCTION)]
        return {name: _addresses(function)["function"] for name, function in functions}
    found: dict[str, int | None] = {"object": id(value)}
    if isinstance(value, np.ndarray):
        found["data"] = value.ctypes.data
    elif isinstance(value, C_FUNCTION):
        found["function"] = ctypes.cast(value, ctypes.c_void_p).value
    elif isinstance(value, CFunc):
        found["function"] = value.address
    elif isinstance(value, types.ClassType):
        found["box"] = id(boxing._cache_specialized_box.get(value.instance_type))
    return found
