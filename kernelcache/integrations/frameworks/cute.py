"""The CuTe DSL's kernels, from `cute.compile` and from calls of `@cute.jit` functions.

The DSL traces a function into an MLIR module, and its passes lower that to one that holds the GPU's
binary. The lowered module is what is stored, as in the DSL's own cache. So the DSL makes the same
kind of function from a hit as from a compile, and checks the arguments of this call.

The folders in which the DSL, quack and FlashInfer keep kernels count as empty, since a kernel that
came from one of them would be missing from a tag.
"""

import functools
import hashlib
import io
import os
import re
from importlib import import_module
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

from kernelcache.integrations import Cache, FileGroup, compiled_outside, phase
from kernelcache.integrations.patches import (
    arguments,
    replace_function,
    require,
    require_named,
)

_QUACK, _FLASHINFER = "quack.cache", "flashinfer.jit.cute_dsl_core"
TRIGGER = ("cutlass.cutlass_dsl", _QUACK, _FLASHINFER)

_FILE, _OBJECT = "lowered.mlirbc", "host.o"
_WRITES = re.compile(r"[\w-]*(?:dump|output)[\w-]*(?:path|dir|file)(?==[^\s}])")
_KEEPS_PLACES = re.compile(r"(?:line-info|debug[\w-]*|assertions)=true")
_LINKED = re.compile(r"link-libraries=(?:'([^']*)'|([^\s}]+))")
_REPORTS = ("warnings_filter", "remark_output", "collect_compiler_diagnostics")


def attach(module: ModuleType, cache: Cache) -> None:
    if module.__name__ == _QUACK:
        _empty_quacks_cache(module)
    elif module.__name__ == _FLASHINFER:
        _empty_flashinfers_cache(module)
    else:
        _attach_to_dsl(module, cache)


def _attach_to_dsl(package: ModuleType, cache: Cache) -> None:
    compiler_type = require(import_module("cutlass.base_dsl.compiler"), "Compiler")
    lower = require_named(compiler_type, "compile", "module pipeline")
    require(compiler_type(None, None), "_post_compile_hook")
    dsl = require(package, "CuTeDSL")
    require(dsl, "_get_dsl")
    require(dsl, "get_version")
    base = require(import_module("cutlass.base_dsl.dsl"), "BaseDSL")
    trace = require(base, "generate_original_ir")
    helpers = import_module("cutlass.base_dsl.cache_helpers")
    load, dump = require(helpers, "load_cache_from_path"), require(helpers, "dump_cache_to_path")
    native = import_module("cutlass._mlir._mlir_libs._cutlass_ir")

    @functools.wraps(lower)
    def lower_once(*args: Any, **kwargs: Any) -> Any:
        given = arguments(lower, *args, **kwargs)
        compiler, module = given["self"], given["module"]
        group = _describe(given, dsl._get_dsl(), cache)
        # The hook adds the entry point for tvm-ffi, which depends on more than the module.
        hook = compiler._post_compile_hook
        with group.claim() as files:
            if files:
                _replace(module, _read(files, module))
            else:
                compiler._post_compile_hook = None
                try:
                    lower(*args, **kwargs)
                finally:
                    compiler._post_compile_hook = hook
                module.operation.write_bytecode(lowered := io.BytesIO())
                group.try_put({_FILE: lowered.getvalue()}, _libraries(given["pipeline"]))
        if hook:
            hook(module)
        return module

    compiler_type.compile = lower_once
    base.generate_original_ir = phase("tracing", "cute", "a function")(trace)
    replace_function("cutlass", load, lambda *args, **kwargs: None)
    replace_function("cutlass", dump, lambda *args, **kwargs: None)
    # Older releases have neither of these.
    if exporter := getattr(native, "_aot_support", None):
        _keep_host_code(exporter, dsl, cache)
    if stages := getattr(native, "CuteCompiler", None):
        _report_stages(stages, cache)


def _keep_host_code(exporter: Any, dsl: Any, cache: Cache) -> None:
    """The code that launches a kernel through tvm-ffi, or in an export. It suits one CPU model."""
    export = exporter.export_module_to_bytes

    def export_once(module: Any, *args: Any, **kwargs: Any) -> Any:
        key = {"lowered code": _digest(module, places=False), "options": repr((args, kwargs))}
        where: dict[str, Any] = {"toolchain": _toolchain(dsl._get_dsl()), "cache": cache}
        group = FileGroup("cute", key, name="host code", native=True, kind="note", **where)
        with group.claim() as files:
            if files:
                return files[_OBJECT].read_bytes()
            made = export(module, *args, **kwargs)
            group.try_put({_OBJECT: made})
            return made

    exporter.export_module_to_bytes = export_once


def _report_stages(stages: Any, cache: Cache) -> None:
    compile_to = stages.compile_to

    def compile_and_report(*args: Any, **kwargs: Any) -> Any:
        compiled_outside("cute", "compile_to ran the compiler", "use cute.compile", cache)
        return compile_to(*args, **kwargs)

    stages.compile_to = compile_and_report


def _empty_quacks_cache(settings: ModuleType) -> None:
    """Turning it off would also stop quack's workers, which compile through that folder."""
    if require(settings, "CACHE_DIR") is None:
        folder = TemporaryDirectory()  # It lasts as long as the module holds it.
        vars(settings).update(CACHE_DIR=folder.name, _kernelcache_folder=folder)


def _empty_flashinfers_cache(core: ModuleType) -> None:
    spec_type = require(core, "JitSpecCuteDsl")
    try_load, build = require(spec_type, "try_load", ""), require(spec_type, "build")
    built = set()

    @functools.wraps(try_load)
    def load_if_built_here(spec: Any) -> Any:
        usable = spec.name in built or os.environ.get("FLASHINFER_DISABLE_JIT")
        return try_load(spec) if usable else None

    @functools.wraps(build)
    def build_here(spec: Any, *args: Any, **kwargs: Any) -> None:
        build(spec, *args, **kwargs)
        built.add(spec.name)

    spec_type.try_load, spec_type.build = load_if_built_here, build_here


def _read(files: Any, traced: Any) -> Any:
    return import_module("cutlass._mlir.ir").Module.parse(files[_FILE].read_bytes(), traced.context)


def _digest(module: Any, *, places: bool) -> str:
    """Without the places in the Python source, the project and the installation may move."""
    options = {"enable_debug_info": places, "print_generic_op_form": True}
    return hashlib.sha256(module.operation.get_asm(binary=True, **options)).hexdigest()


def _toolchain(dsl: Any) -> dict[str, str]:
    return {"the CuTe DSL": dsl.get_version().hexdigest()}


def _describe(given: dict[str, Any], dsl: Any, cache: Cache) -> FileGroup:
    module, pipeline = given["module"], given["pipeline"]
    places = bool(given.get("enable_debug_info") or _KEEPS_PLACES.search(pipeline))
    chip = re.search(r"cubin-chip='?(\w+)", pipeline)
    key = {
        "traced code": _digest(module, places=places),
        "passes": " ".join(pipeline.split()),
        "warnings as errors": str(given.get("warnings_as_errors")),
        "CUTE_DSL_COMPILER_OPT": os.environ.get("CUTE_DSL_COMPILER_OPT"),
    }
    group = FileGroup(
        "cute",
        key,
        name=_name(module),
        target=f"cuda:{chip[1]}" if chip else "cuda",
        toolchain=_toolchain(dsl),
        keyed=["cutlass"],
        code=lambda files: {_FILE: _digest(_read(files, module), places=False)},
        cache=cache,
    )
    if written := _WRITES.search(pipeline):
        group.refuse(f"the option {written[0]} asks the compiler for a file")
    if dsl.envar.no_cache:
        group.refuse("CUTE_DSL_NO_CACHE is set")
    if any(map(given.get, _REPORTS)):
        group.refuse("the options ask for the compiler's remarks or warnings")
    return group


def _name(module: Any) -> str:
    """The DSL puts the arguments after the name of the host function."""
    names = [str(op.name).strip('"') for op in module.body.operations]
    return next((name for name in names if name.startswith("cutlass_")), "cutlass_kernel")[8:68]


def _libraries(pipeline: str) -> list[str]:
    listed = ",".join(map("".join, _LINKED.findall(pipeline)))
    return list(filter(None, listed.split(",")))


def _replace(module: Any, lowered: Any) -> None:
    """In place, as the passes would."""
    for operation in reversed(list(module.body.operations)):
        operation.erase()
    for operation in list(lowered.body.operations):
        module.body.append(operation)
    ours, theirs = module.operation.attributes, lowered.operation.attributes
    for name in [ours[index].name for index in range(len(ours))]:
        del ours[name]
    for index in range(len(theirs)):
        ours[theirs[index].name] = theirs[index].attr
