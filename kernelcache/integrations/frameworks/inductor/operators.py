"""What has been registered for an operator, as far as compiling a graph runs or reads it.

A kernel for a device is left out. The compiled graph calls it by name, so it is never stale.
"""

import functools
import hashlib
import mmap
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from importlib.machinery import EXTENSION_SUFFIXES
from typing import Any

import torch

from kernelcache.integrations import Unkeyable
from kernelcache.integrations.frameworks.inductor.wrappers import holds_foreign
from kernelcache.integrations.patches import Original

Table = Mapping[Any, Any]

_TRACED = re.compile(
    "Autograd|Autocast|ADInplaceOrView|BackendSelect|CompositeImplicit|FuncTorch|Functionalize|"
    "Meta|PreDispatch|Python"
)
_TABLES = {
    "torch._decomp": ("decomposition_table", "pre_autograd_decomposition_table", "meta_table"),
    "torch._inductor.decomposition": ("decompositions", "extra_random_decomps"),
    "torch._inductor.lowering": ("lowerings", "user_lowerings", "_maybe_layout_constraints"),
    "torch._inductor.fx_passes.reinplace": ("inplaceable_ops",),
}
_DEFINITION = re.compile(r"_(abstract|setup_context|backward|vmap|torch_dispatch)_fn|_autocast")
_UNSEEN = (
    "its {} kernel was registered before kernelcache was installed; "
    "call kernelcache.integrations.install() earlier, or use `kernelcache run`"
)

_kernels: dict[str, dict[str, Any]] = {}
"""By operator and dispatch key. torch hands these to C++, which never shows them again."""
usual_decompositions: dict[Any, Any] = {}
"""Inductor's table, before the program could change it."""


def record_kernel(original: Original, /, library: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps `Library.impl`."""
    result = original(library, *args, **kwargs)
    given = dict(zip(("op_name", "fn", "dispatch_key"), args, strict=False)) | kwargs
    name = given["op_name"] if isinstance(given["op_name"], str) else given["op_name"].name()
    key = given.get("dispatch_key") or library.dispatch_key or "CompositeImplicitAutograd"
    name = f"{library.ns}::{name.rpartition('::')[2].removesuffix('.default')}"
    _kernels.setdefault(name, {})[key] = given["fn"]
    return result


def overloads(value: Any) -> list[Any] | None:
    """The operators that a value stands for, or None if it is no such value."""
    if isinstance(value, torch._ops.OperatorBase):
        return [value]
    if isinstance(value, torch._ops.OpOverloadPacket):
        return [getattr(value, name) for name in value.overloads()]
    if isinstance(value, torch.library.CustomOpDef):
        return [value._opoverload]
    if value is torch.ops or isinstance(value, torch._ops._OpNamespace):  # Any may be picked.
        start = "" if value is torch.ops else f"{value.name}::"
        names = [n for n in torch._C._dispatch_get_all_op_names() if n.startswith(start)]
        return [_lookup(n) for n in sorted(names) if not n.startswith(("aten::", "prims::"))]
    return None


@functools.cache
def is_own(operator: Any) -> bool:
    if isinstance(operator, torch._ops.HigherOrderOperator):
        return not holds_foreign(operator)
    if operator.namespace in ("aten", "prim", "prims"):
        return True
    if definition := torch._library.custom_ops.OPDEFS.get(operator.name()):
        return not holds_foreign(definition._init_fn)
    return _is_torchs_file(_sites(operator.name()).get("debug"))


def registrations(operator: Any, tables: list[Table]) -> list[Any]:
    """All that describes a foreign operator. Raises `Unkeyable`."""
    found: list[Any] = [operator in torch.fx.node._side_effectful_functions]
    # torch adds entries of its own as it compiles.
    found += [table[operator] if holds_foreign(table.get(operator)) else None for table in tables]
    for table in _python_tables(operator):
        found += [(str(key), function) for key, function in table.items()]
    if isinstance(operator, torch._ops.HigherOrderOperator):
        return [*found, type(operator)]
    name = operator.name()
    entry = torch._library.simple_registry.singleton.find(name)
    effect = getattr(getattr(entry, "effect", None), "effect", None)
    found += [str(operator._schema), sorted(map(str, operator.tags)), str(effect)]
    found += _rules(entry)
    folded = torch.Tag.pointwise in operator.tags  # Inductor runs such a one on constants.
    if definition := torch._library.custom_ops.OPDEFS.get(name):
        found += [item for item in vars(definition).items() if _DEFINITION.match(item[0])]
        found += [definition._backend_fns] if folded else []
    sites = _sites(name)
    for key, site in sorted(sites.items()):
        serves_as_fake = key.startswith("CompositeExplicit") and "Meta" not in sites
        if key == "debug" or not (folded or serves_as_fake or _TRACED.match(key)):
            continue
        if key == "Meta" and entry.fake_impl.kernel:
            continue
        kernel = _kernels.get(name, {}).get(key)
        if not _is_python(name, key):
            in_python = site.endswith((".py", ">")) or _is_torchs_file(site)
            found.append((key, None if in_python else _library_digest(site, operator._opname)))
        elif kernel is None and not definition:
            raise Unkeyable(_UNSEEN.format(key))
        elif not definition or holds_foreign(kernel):
            found.append((key, kernel))
    return found


def registries() -> list[Table]:
    """torch's tables of functions by operator."""
    found = [
        getattr(sys.modules.get(module), name, {})
        for module, names in _TABLES.items()
        for name in names
    ]
    sharded = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    rules = getattr(getattr(sharded, "_op_dispatcher", None), "sharding_propagator", None)
    return found + [getattr(rules, name, {}) for name in ("op_strategy_funcs", "op_to_rules")]


def overrides(tables: list[Table], foreign: Callable[[Any], bool]) -> Iterator[tuple[str, Any]]:
    """The foreign functions that are registered for torch's own operators. Raises `Unkeyable`."""
    pairs = [pair for table in tables for pair in list(table.items())]
    for namespace in [getattr(torch.ops, name) for name in list(torch.ops)]:
        for known in [getattr(namespace, name) for name in list(namespace)]:
            for operator in [getattr(known, name) for name in getattr(known, "_dir", ())]:
                pairs += [(operator, f) for t in _python_tables(operator) for f in t.values()]
    for operator in torch._ops._higher_order_ops.values():
        pairs += [(operator, f) for table in _python_tables(operator) for f in table.values()]
    for name, entry in list(torch._library.simple_registry.singleton._data.items()):
        pairs += [(name, rule) for _, rule in _rules(entry)]
    for name, kernels in list(_kernels.items()):
        pairs += [(name, f) for k, f in kernels.items() if _TRACED.match(k) and _is_python(name, k)]
    for operator, function in pairs:
        if foreign(function):
            with suppress(AttributeError):  # Its library has been destroyed.
                known = _lookup(operator) if "::" in str(operator) else operator
                if all(map(is_own, overloads(known) or ())):
                    yield name_of(known), function
    for registered in [each for each in torch.library._impls if each.startswith("aten/")]:
        _, name, key = registered.split("/")
        name, key = f"aten::{name}", key or "CompositeImplicitAutograd"
        unseen = key != "Meta" and _TRACED.match(key) and key not in _kernels.get(name, {})
        if unseen and not _is_torchs_file(_sites(name).get(key)):
            raise Unkeyable(f"{name} is overridden, and {_UNSEEN.format(key)}")


def name_of(value: Any) -> str:
    if isinstance(value, torch._ops.OperatorBase):
        return str(value.name())
    return str(getattr(value, "__qualname__", None) or getattr(value, "__name__", type(value)))


def _lookup(name: str) -> Any:
    return torch._library.utils.lookup_op(name)


def _python_tables(operator: Any) -> tuple[Table, ...]:
    return operator.py_kernels, operator.python_key_table, operator.functorch_table


def _rules(entry: Any) -> list[tuple[str, Any]]:
    fake = getattr(entry.fake_impl.kernel, "func", None)
    rules = entry.torch_dispatch_rules._data.items()
    return [("fake", fake), *((kind.__qualname__, rule) for kind, rule in rules)]


def _is_python(name: str, key: str) -> bool:
    start = name.replace("::", "/")
    keys = [key, ""] if key == "CompositeImplicitAutograd" else [key]
    return any(f"{start}/{each}" in torch.library._impls for each in keys)


def _sites(name: str) -> dict[str, str]:
    """The source file that registered each dispatch key's kernel; under "debug", the schema's."""
    line = r"^(\w+)(?:\[alias\])?: registered at (.*?):\d+(?: ::|$)"
    return dict(re.findall(line, torch._C._dispatch_dump(name), re.MULTILINE))


def _is_torchs_file(file: str | None) -> bool:
    built_in = _sites("aten::sin")["debug"].partition("build/aten/")[0]
    folders = (os.path.dirname(torch.__file__), *(built_in + n for n in ("aten", "build", "torch")))
    # torch.library's functions register in their own name, whoever calls them.
    own = file != torch.library.__file__ and str(file).startswith(tuple(f"{f}/" for f in folders))
    return file is None or own


@functools.cache
def _library_digest(source: str, name: str) -> str:
    """torch knows only the source file of a C++ kernel, and the library holds that file's name."""
    modules = [getattr(m, "__dict__", {}).get("__file__") for m in list(sys.modules.values())]
    paths = {path for path in modules if str(path).endswith(tuple(EXTENSION_SUFFIXES))}
    for path in sorted(filter(os.path.isfile, paths | torch.ops.loaded_libraries), key=_by_size):
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            if all(data.find(os.fsencode(text)) >= 0 for text in (source, name)):
                return hashlib.sha256(data).hexdigest()
    raise Unkeyable(f"the library that was built from {source} is not known")


def _by_size(path: str) -> tuple[int, str]:
    return os.path.getsize(path), path
