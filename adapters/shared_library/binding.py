"""The text that exports `functions`. The work is done by the headers in include/kernelcache."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from kernelcache.adapters.calls.symbols import symbol_of
from kernelcache.adapters.interface import Request
from kernelcache.adapters.shared_library.prototypes import Prototype, find_prototypes, plain_name
from kernelcache.adapters.shared_library.recipe import Glue
from kernelcache.adapters.sources import Unit
from kernelcache.adapters.toolchain.directives import defined_macros
from kernelcache.adapters.toolchain.lexer import code_only, mentioned
from kernelcache.errors import SpecError

# Names that configure a header rather than collide with one.
_RESERVED = re.compile(r"_|TVM_|DLPACK_|CUDA_|KERNELCACHE_|NDEBUG")
_OWN_EXPORT = re.compile(r"\b(?:TVM_FFI_DLL_EXPORT_TYPED_FUNC\s*+\(\s*+|__tvm_ffi_)(\w++)")


@dataclass(frozen=True)
class _Export:
    name: str
    prototype: Prototype | None

    @property
    def symbol(self) -> str:
        return symbol_of(self.name)

    @property
    def labels(self) -> str:
        """The function's name and its parameters', as arguments.h reads them."""
        names = self.prototype.names if self.prototype else []
        count = len(names) % 256 if self.prototype else 255
        return f'"{self.name}", "\\{count:03o}' + "".join(f"{name}\\000" for name in names) + '"'


def for_tvm_ffi(request: Request, prelude: str = "", device_pass: str = "") -> list[Glue]:
    """`prelude` comes before the runtime's text.

    `device_pass` is the macro that a compiler defines while it reads the source again for a device.
    """

    def after(unit: Unit, exports: Sequence[_Export], include: Callable[[str], str]) -> str:
        own = _own_exports(unit)
        exports = [export for export in exports if export.name not in own]
        if not exports:
            return ""
        if unit.is_c:
            return include("entry.h") + "".join(map(_c_entry, exports))
        bound = include("binding.h") + "".join(map(_cxx_entry, exports))
        if not device_pass:
            return bound
        # The device passes skip the binding, but must instantiate the same templates.
        uses = (f"auto kc_use_{export.symbol} = {export.name};\n" for export in exports)
        return f"#ifdef {device_pass}\n{''.join(uses)}#else\n{bound}#endif\n"

    runtime = f"{prelude}#include <kernelcache/types.h>\n#include <kernelcache/direct.h>\n"
    return [
        glue._replace(runtime=runtime) if glue.after else glue for glue in _glue(request, after)
    ]


def for_ctypes(request: Request) -> list[Glue]:
    def after(unit: Unit, exports: Sequence[_Export], include: Callable[[str], str]) -> str:
        if not unit.is_c:
            lines = [f"KC_DESCRIBE({export.symbol}, {export.name})\n" for export in exports]
        else:
            lines = list(map(_c_description, exports))
        return include("signature.h") + "".join(lines) if lines else ""

    return _glue(request, after)


def _glue(
    request: Request, after: Callable[[Unit, Sequence[_Export], Callable[[str], str]], str]
) -> list[Glue]:
    spec = request.spec
    # By pattern, to find a -D inside a forwarded list such as `-Wp,-DN=1` as well.
    given = [*spec.defines, *re.findall(r"-D\s*(\w+)", " ".join(spec.flags))]
    before = shielded("types.h", given)
    glue = []
    for unit, exports in zip(request.units, _place(request), strict=True):
        macros = [*given, *defined_macros(unit.text)]
        glue.append(Glue(before, after(unit, exports, partial(shielded, macros=macros))))
    return glue


def shielded(header: str, macros: Iterable[str]) -> str:
    """An include that the user's macros (`size`, `T`) cannot break."""
    names = [name for name in dict.fromkeys(macros) if not _RESERVED.match(name)]
    hide = "".join(f'#pragma push_macro("{name}")\n#undef {name}\n' for name in names)
    restore = "".join(f'#pragma pop_macro("{name}")\n' for name in names)
    return f"{hide}#include <kernelcache/{header}>\n{restore}"


def _place(request: Request) -> list[list[_Export]]:
    """Each function goes to the source that defines it, declares it or at least mentions it."""
    names = sorted(set(request.spec.functions))
    placed: list[list[_Export]] = [[] for _ in request.units]
    if not names:
        return placed
    codes = [code_only(unit.text) for unit in request.units]
    plain = set(map(plain_name, names))
    prototypes = [find_prototypes(code, plain) for code in codes]
    mentions = [mentioned(names, code) if codes[1:] else set() for code in codes]
    for name in names:
        found = [each.get(plain_name(name)) for each in prototypes]
        ranks = [
            (bool(prototype and prototype.defined), bool(prototype), name in words)
            for prototype, words in zip(found, mentions, strict=True)
        ]
        index = ranks.index(max(ranks))
        placed[index].append(_Export(name, found[index]))
    return placed


def _own_exports(unit: Unit) -> set[str]:
    """The functions that the source exports to tvm-ffi by itself."""
    return set(_OWN_EXPORT.findall(code_only(unit.text))) if "_ffi_" in unit.text.lower() else set()


def _cxx_entry(export: _Export) -> str:
    symbol, name = export.symbol, export.name
    return (
        "#ifdef TVM_FFI_INLINE\n"
        f"#define __tvm_ffi_{symbol} kernelcache_full_{symbol}\n"
        f"TVM_FFI_DLL_EXPORT_TYPED_FUNC({symbol}, KC_FOR_FULL({name}))\n"
        f"#undef __tvm_ffi_{symbol}\n"
        f"KC_BIND_EITHER({symbol}, {export.labels}, {name})\n"
        "#else\n"
        f"KC_BIND_LIGHT({symbol}, {export.labels}, {name})\n"
        "#endif\n"
    )


def _c_table(export: _Export) -> tuple[str, list[str]] | None:
    """Statements that declare `kc_table`, and a variable of each parameter's type."""
    if export.prototype is None or "" in export.prototype.names:
        return None
    params, names = export.prototype.params, export.prototype.names
    likes = [f"kc_like{index}" for index in range(len(names))]
    declarations = [
        re.sub(rf"\b{name}\b\s*(\[[^\]]*\]?)?", rf"(*{like})" if "[" in param else like, param)
        for param, name, like in zip(params, names, likes, strict=True)
    ]
    call = f"{export.name}({', '.join(likes)})"
    codes = [str(len(likes)), f"KC_RESULT_CODE({call})", *(f"KC_CODE({like})" for like in likes)]
    types = ", ".join(f"__typeof__({like})" for like in likes) or "void"
    statements = [
        *(f"__attribute__((unused)) {declaration}" for declaration in declarations),
        f"__extension__ _Static_assert(__builtin_types_compatible_p(__typeof__({export.name}), "
        f'__typeof__({call})({types})), "kernelcache misread the parameters of {export.name}")',
        f"static const unsigned kc_table[] = {{{', '.join(codes)}}}",
    ]
    return "".join(f"  {statement};\n" for statement in statements), likes


def _c_description(export: _Export) -> str:
    table = _c_table(export)
    body = f"{table[0]}  *kc_out = kc_table;\n" if table else "  *kc_out = 0;\n"
    head = f"KC_EXPORT void* kernelcache_describe_{export.symbol}(const unsigned** kc_out)"
    return f"{head} {{\n{body}  return __extension__(void*){export.name};\n}}\n"


def _c_entry(export: _Export) -> str:
    if (table := _c_table(export)) is None:
        raise SpecError(
            f"cannot find the parameters of {export.name} in the C source; "
            "check the name, or declare it there with named parameters"
        )
    statements, likes = table
    call = f"{export.name}({', '.join(f'KC_VALUE({like}, {i})' for i, like in enumerate(likes))})"
    result = f"KC_RESULT_CODE({export.name}({', '.join(likes)}))"
    known = [f"{code} != KC_OTHER" for code in (result, *map("KC_CODE({})".format, likes))]
    plain = " && ".join([f"({result} & KC_KIND) <= KC_SCALAR", *known])
    return (
        f"KC_ENTRY_POINT({export.symbol}) {{\n"
        f"{statements}"
        f'  __extension__ _Static_assert({plain}, "kernelcache cannot bind {export.name}: '
        'parameters must be numbers or pointers to them, and the result a number or void");\n'
        f"  KcCall kc_call = {{{export.labels}, kc_table, -1, -1}};\n"
        f"  KcValue kc_values[{len(likes) + 1}];\n"
        "  if (kc_unpack(&kc_call, kc_args, kc_count, kc_values)) return -1;\n"
        f"  KC_RETURN({call});\n"
        f"}}\nKC_ENTRY_POINT(kernelcache_signature_{export.symbol}) {{\n"
        f"{statements}  return kc_give_table(kc_table, kc_result);\n"
        f'}}\nKC_DIRECT({export.symbol}, "{export.name}", 1)\n'
    )
