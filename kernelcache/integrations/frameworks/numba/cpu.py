"""Where Numba compiles for the CPU: functions, callbacks, stencils, ufuncs and their loops."""

import copy
import functools
import secrets
from collections.abc import Callable
from types import ModuleType
from typing import Any

from numba.cloudpickle import cloudpickle
from numba.core import base, codegen, compiler, config, generators, sigutils
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock
from numba.core.cpu import CPUContext
from numba.core.dispatcher import Dispatcher
from numba.core.registry import cpu_target
from numba.experimental.jitclass import boxing
from numba.np.ufunc import parallel, wrappers
from numba.np.ufunc.dufunc import DUFunc
from numba.np.ufunc.gufunc import GUFunc
from numba.np.ufunc.ufuncbuilder import UFuncDispatcher
from numba.stencils.stencil import StencilFunc

from kernelcache.integrations import Cache, Unkeyable, digest
from kernelcache.integrations.frameworks.numba import builds, keys, libraries
from kernelcache.integrations.frameworks.numba.builds import Build
from kernelcache.integrations.frameworks.numba.values import Made, loops, made
from kernelcache.integrations.patches import (
    arguments,
    around,
    replace_function,
    require,
    require_named,
)

_NEED_THE_COMPILER = (
    "inspect_types",
    "get_annotation_info",
    "parallel_diagnostics",
    "get_metadata",
)


class _OnCpu(Build):
    context = property(lambda self: cpu_target.target_context)
    listing = staticmethod(libraries.listing)

    def where(self) -> dict[str, Any]:
        triple, model, features = self.context.codegen().magic_tuple()
        machine = {"LLVM's processor": f"{triple} {model} {digest({'': features})[:12]}"}
        return {"toolchain": keys.toolchain(), "native": not config.CPU_NAME, "machine": machine}

    def fits(self, packed: Any) -> bool:
        return libraries.join(self.context.codegen(), packed, self.reach.objects)


class _Function(_OnCpu):
    def __init__(self, owner: Any, function: Any, cache: Cache, signature: Any, *more: Any) -> None:
        super().__init__(owner, function.__qualname__, cache)
        self._signature, self._more = signature, more
        self._options: dict[str, str] = {}
        self.flags: Any = None

    def key(self) -> dict[str, str]:
        if type(getattr(self.owner, "targetctx", self.context)) is not CPUContext:
            raise Unkeyable("it is compiled for a target that another package added")
        self.context.refresh()
        if (flags := self.flags) is None:  # Some are inherited from the caller.
            maker, flags = self.owner._compiler, compiler.Flags()
            maker.targetdescr.options.parse_as_flags(flags, maker.targetoptions)
            flags = maker._customize_flags(flags)
        if flags.force_pyobject:
            raise Unkeyable("it runs in object mode")
        options = flags.values() | {"fastmath": sorted(getattr(flags.fastmath, "flags", ()))}
        self._options = {f"the option {name}": str(value) for name, value in options.items()}
        code, settings = (self.owner, self._more), keys.settings(config)
        found = keys.parts(self.reach, self.context, code, self._signature, settings)
        return found | {"options": digest(self._options)}

    def where(self) -> dict[str, Any]:
        about = keys.about(self.reach, self._signature[0]) | self._options
        return super().where() | {"about": about}

    def pack(self, result: Any) -> Any:
        if result.objectmode or result.lifted:
            raise Unkeyable("it runs in object mode")
        generator = self.context._generators.get(result.signature.return_type, [None])[0]
        is_its_own = generator and generator.unique_name == f"{result.fndesc.unique_name}.next"
        env = result.environment
        return libraries.save(result.library, self.reach.objects, self.called_symbols()) | {
            "descriptor": _lightened(result.fndesc),
            "generator": _lightened(generator) if is_its_own else None,
            "signature": result.signature,
            "start": list(result.reload_init),
            "environment": (env.env_name, env.globals.get("__name__"), env.consts),
        }

    def unpack(self, packed: Any) -> Any:
        context, descriptor = self.context, packed["descriptor"]
        library = libraries.load(context.codegen(), packed)
        environment = libraries.environment(*packed["environment"])
        if generator := packed["generator"]:
            context.insert_generator(packed["signature"].return_type, generator, [library])
        return compiler.compile_result(
            typing_context=context.typing_context,
            target_context=context,
            entry_point=context.get_executable(library, descriptor, environment),
            signature=packed["signature"],
            objectmode=False,
            lifted=(),
            fndesc=descriptor,
            library=library,
            environment=environment,
            reload_init=packed["start"],
        )


class _Loop(_OnCpu):
    """What runs a ufunc's function over arrays, or shares that among threads."""

    def __init__(self, inner: Any, symbol: str, environment: Any, how: str, cache: Cache) -> None:
        super().__init__(None, f"loop of {inner.name.removeprefix('loop of ')}", cache)
        self._inner, self._symbol, self._environment, self._how = inner, symbol, environment, how

    def key(self) -> dict[str, str]:
        if not self._inner.kernelcache_made.stored:
            raise Unkeyable("its function is not stored")
        # No two compiles give a function the same symbol.
        parts = {"function": digest({"": self._symbol}), "loop": self._how}
        return parts | {"settings": digest(keys.settings(config))}

    def pack(self, result: Any) -> Any:
        saved = libraries.save(result.library, None, frozenset())
        return saved | {"symbol": result.name, "has environment": result.env is not None}

    def unpack(self, packed: Any) -> Any:
        library = libraries.load(self.context.codegen(), packed)
        environment = self._environment if packed["has environment"] else None
        return wrappers._wrapper_info(library=library, env=environment, name=packed["symbol"])


def attach(numba: ModuleType, cache: Cache) -> None:
    for owner, name, parameters in (
        (Dispatcher, "compile", "sig"),
        (CFunc, "compile", ""),
        (UFuncDispatcher, "_compile_core", "sig flags locals"),
        (DUFunc, "_compile_for_argtys", "argtys return_type"),
        (GUFunc, "_compile_for_argtys", "argtys return_type"),
        (StencilFunc, "_stencil_wrapper", "result sigret return_type typemap calltypes args"),
        (compiler.CompilerBase, "_compile_core", ""),
        (base.BaseContext, "add_dynamic_addr", "builder intaddr info"),
        (codegen.RuntimeLinker, "scan_unresolved_symbols", "module engine"),
        (codegen.JITCodeLibrary, "_finalize_dynamic_globals", ""),
        (boxing, "_specialize_box", "typ"),
        (boxing, "_cache_specialized_box", None),
        (cloudpickle, "_DYNAMIC_CLASS_TRACKER_BY_ID", None),
        *((Dispatcher, name, None) for name in _NEED_THE_COMPILER),
    ):
        require(owner, name, parameters)
    require_named(wrappers, "build_ufunc_wrapper", "fname signature objmode cres")
    require_named(wrappers, "build_gufunc_wrapper", "cres sin sout cache")
    require_named(parallel, "build_gufunc_kernel", "info sig inner_ndim")

    for dispatchers, attribute in (
        (Dispatcher, "_cache"),
        (CFunc, "_cache"),
        (UFuncDispatcher, "cache"),
    ):
        builds.replace_cache(dispatchers, attribute)
    builds.report_other_compiles(compiler.CompilerBase, cache)
    _attach_functions(cache)
    _attach_ufuncs(cache)
    for name in _NEED_THE_COMPILER:
        _compile_before(name, cache)


def _around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a method with a function that is given the original first."""
    return lambda wrapper: setattr(owner, name, around(getattr(owner, name), wrapper))


def _attach_functions(cache: Cache) -> None:
    @_around(Dispatcher, "__init__")
    def _(init: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        # Such as the implementation that an `@overload` chose.
        self.kernelcache_inner = builds.is_compiling()

    @_around(Dispatcher, "compile")
    def _(run: Any, self: Any, sig: Any) -> Any:
        signature, caller = sigutils.normalize_signature(sig), builds.current()
        build = _Function(self, self.py_func, cache, signature)
        if caller and caller.is_compiling and getattr(self, "kernelcache_inner", False):
            build.is_inner = id(self) not in caller.reach.places
        with build.running():
            entry_point = run(self, sig)
        if caller and (result := self.overloads.get(tuple(signature[0]))):
            if (calls := getattr(result.library, "kernelcache_calls", None)) is not None:
                caller.calls.update(dict.fromkeys(calls))
            else:
                given = tuple(sig) if isinstance(sig, list) else sig
                builds.note_call(self, "compile", (given,), made(result))
        return entry_point

    @_around(CFunc, "compile")
    def _(run: Any, self: Any) -> None:
        maker, signature = self._compiler, sigutils.normalize_signature(self._sig)
        build = _Function(self, self._pyfunc, cache, signature, maker.locals, maker.pipeline_class)
        with build.running():
            run(self)

    @_around(StencilFunc, "_stencil_wrapper")
    def _(run: Any, self: Any, result: Any, *given: Any) -> Any:
        if builds.is_compiling():
            return run(self, result, *given)
        function, signature = self.kernel_ir.func_id.func, (given[4:], given[1])
        build = _Function(self, function, cache, signature, result is None)
        build.flags = compiler.DEFAULT_FLAGS
        return build.through(lambda: run(self, result, *given))

    @_around(generators.GeneratorDescriptor, "__init__")
    def _(init: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        # Numba tells these symbols apart by an address, which another process may have too.
        self.mangled_name += f".{secrets.token_hex(8)}"

    @_around(boxing, "_specialize_box")
    def _(run: Any, kind: Any) -> Any:
        with builds.apart():  # It compiles the getters of a `jitclass`, which Python calls.
            return run(kind)

    @_around(base.BaseContext, "add_dynamic_addr")
    def _(run: Any, self: Any, builder: Any, intaddr: int, info: str) -> Any:
        if isinstance(self, CPUContext) and self.allow_dynamic_globals and not self.aot_mode:
            return libraries.load_pointer(builder, intaddr)
        return run(self, builder, intaddr, info)


def _attach_ufuncs(cache: Cache) -> None:
    @_around(UFuncDispatcher, "_compile_core")
    def _(run: Any, self: Any, sig: Any, flags: Any, locals: Any) -> Any:
        build = _Function(self, self.py_func, cache, sigutils.normalize_signature(sig), locals)
        build.flags = flags
        with build.running():
            return run(self, sig, flags, locals)

    def add_loop(run: Any, self: Any, argtys: Any, return_type: Any = None) -> Any:
        result = run(self, argtys, return_type)
        try:
            identity: str | None = digest({"loops": " ".join(loops(self))})
        except Unkeyable:
            identity = None
        builds.note_call(self, "_compile_for_argtys", (tuple(argtys), return_type), Made(identity))
        return result

    _around(DUFunc, "_compile_for_argtys")(add_loop)
    _around(GUFunc, "_compile_for_argtys")(add_loop)

    @_around(codegen.JITCPUCodegen, "create_library")
    def _(run: Any, *args: Any, **kwargs: Any) -> Any:
        library = run(*args, **kwargs)
        if isinstance(builds.current(), _Loop):
            library.enable_object_caching()
        return library

    def store_loops(run: Any, *keyed: str) -> None:
        @functools.wraps(run)
        def build_loop(*args: Any, **kwargs: Any) -> Any:
            given = arguments(run, *args, **kwargs)
            if "cache" in given:
                given["cache"] = False
            if info := given.get("info"):
                inner, symbol, environment = info.library, info.name, info.env
            else:
                result = given["cres"]
                inner, symbol = result.library, result.fndesc.mangled_name
                environment = result.environment
            if not hasattr(inner, "kernelcache_made"):  # A `prange` loop is a part of its function.
                return run(**given)
            shapes = [sorted(g) if isinstance(g, set) else g for g in map(given.get, keyed)]
            build = _Loop(inner, symbol, environment, f"{run.__name__} {shapes}", cache)
            loop = build.through(lambda: run(**given))
            loop.library._name = build.name
            return loop

        replace_function("numba", run, build_loop)

    store_loops(wrappers.build_ufunc_wrapper, "signature", "objmode")
    store_loops(wrappers.build_gufunc_wrapper, "sin", "sout")
    store_loops(parallel.build_gufunc_kernel, "sig", "inner_ndim")


def _compile_before(method: str, cache: Cache) -> None:
    """The method shows the compiler's notes, which no entry holds. Calls keep the loaded code."""

    @_around(Dispatcher, method)
    def _(run: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        with global_compiler_lock:
            loaded = {types: r for types, r in self.overloads.items() if _was_loaded(r)}
            for types, result in loaded.items():
                if not hasattr(result.library, "kernelcache_twin"):
                    advice = f"{method} needs a compile, so leave it out when you serve"
                    with builds.outside(self.__qualname__, advice, cache), self._compiling_counter:
                        twin = self._compiler.compile(types, result.signature.return_type)
                    result.library.kernelcache_twin = twin
            self.overloads.update({t: r.library.kernelcache_twin for t, r in loaded.items()})
            try:
                return run(self, *args, **kwargs)
            finally:
                self.overloads.update(loaded)


def _was_loaded(result: Any) -> bool:
    return hasattr(result.library, "kernelcache_environments")


def _lightened(descriptor: Any) -> Any:
    descriptor = copy.copy(descriptor)
    descriptor.typemap = descriptor.calltypes = descriptor.global_dict = None
    descriptor.doc = ""
    return descriptor
