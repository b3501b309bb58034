"""A kernel's signature for `help()` and notebooks, read from its source when one of them asks."""

import keyword
import re
from collections.abc import Callable
from inspect import Parameter, Signature, signature

from kernelcache.adapters.interface import Request
from kernelcache.adapters.shared_library.prototypes import Prototype, all_prototypes, plain_name
from kernelcache.adapters.toolchain.lexer import code_only

_STREAM = re.compile(r"(const )?(cudaStream_t|CUstream)( const)?")
# A directive, an attribute, a pack or a macro can make the parameters other than they look.
_UNSURE = re.compile(r"#|\[\[|\.\.\.|^[A-Z_\d]+(\(.*\))?$")


class _CType(str):
    __repr__ = str.__str__


def signature_of(request: Request, name: str, launch: Callable[..., object] | None) -> Signature:
    """It has `*args` where the source leaves a doubt. `launch` takes the options of a launch."""
    taken = signature(launch).parameters.values() if launch else ()
    options = [each for each in taken if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD)]
    options = [each.replace(annotation=each.empty) for each in options]
    if (prototype := _prototype(request, name)) is None:
        return Signature([Parameter("args", Parameter.VAR_POSITIONAL), *options])
    used, parameters = {each.name for each in options}, []
    for place, (text, label) in enumerate(zip(prototype.params, prototype.names, strict=True), 1):
        kind = re.sub(rf"\s*\b{label}\b" if label else "^", "", text.partition("=")[0]).strip()
        if not launch and _STREAM.fullmatch(kind):  # The binding fills it in.
            continue
        label = label or f"arg{place}"
        while keyword.iskeyword(label) or label in used:
            label += "_"
        used.add(label)
        parameters.append(Parameter(label, Parameter.POSITIONAL_ONLY, annotation=_CType(kind)))
    return Signature([*parameters, *options])


def _prototype(request: Request, name: str) -> Prototype | None:
    """A source may export a function by itself, under any name. Metal's take names as well."""
    is_bound = name in request.spec.functions or request.label.backend == "nvrtc"
    if not is_bound or request.target.kind == "metal":
        return None
    codes = (code_only(unit.text) for unit in request.units)
    found = [each for code in codes for _, each in all_prototypes(code, [plain_name(name)])]
    found = [each for each in found if each.defined] or found
    if len({tuple(each.params) for each in found}) != 1:
        return None
    return None if any(map(_UNSURE.search, found[0].params)) else found[0]
