"""The names that a kernel's source reads. Triton compiles that text, and not the bytecode."""

import ast
import functools
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Names:
    paths: dict[tuple[str, ...], None] = field(default_factory=dict)
    """Each name but the parameters, with its attributes. A `?` marks one that `getattr` reads."""
    assigned: set[str] = field(default_factory=set)
    imports: bool = False
    defaults: dict[str, set[str]] = field(default_factory=dict)
    """For each parameter, the names in its default."""


@functools.lru_cache(maxsize=1024)
def names_in(source: str) -> Names:
    function: Any = ast.parse(source).body[0]
    given, names = function.args, _names(function.body)
    positional = given.posonlyargs + given.args
    parameters = {arg.arg for arg in positional + given.kwonlyargs}
    names.paths = {path: None for path in names.paths if path[0] not in parameters}
    pairs = [*zip(reversed(positional), reversed(given.defaults), strict=False)]
    pairs += zip(given.kwonlyargs, given.kw_defaults, strict=True)
    names.defaults = {arg.arg: {path[0] for path in _names([d]).paths} for arg, d in pairs if d}
    return names


def _names(roots: list[Any]) -> Names:
    names, left = Names(), list(roots)
    for node in left:
        kind = type(node)
        if kind is ast.Name and type(node.ctx) is ast.Store:
            names.assigned.add(node.id)
        elif kind in (ast.Name, ast.Attribute, ast.Call) and (path := _path(node)):
            names.paths[path] = None
        elif kind in (ast.Import, ast.ImportFrom):
            names.imports = True
        elif kind is not ast.Constant:
            left += ast.iter_child_nodes(node)
    return names


def _path(node: ast.AST) -> tuple[str, ...]:
    match node:
        case ast.Name():
            return (node.id,)
        case ast.Attribute() if start := _path(node.value):
            return (*start, node.attr)
        case ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(name)), *default]):
            is_plain = all(isinstance(value, ast.Constant) for value in default)
            return (*start, f"?{name}") if is_plain and (start := _path(owner)) else ()
    return ()
