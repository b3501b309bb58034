"""What a function's bytecode does, reads and imports."""

import dis
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_LOCALS = ("LOAD_FAST", "DEREF")
_CALLS = ("PRECALL",) if "PRECALL" in dis.opmap else ("CALL", "CALL_KW")
_WRITING = ("w", "a", "x", "wb", "ab", "xb", "wt", "at")


class Read(NamedTuple):
    """A variable, and the attributes that are taken from it at once, as in `tuning.LIMIT`."""

    name: str
    is_global: bool
    attributes: tuple[str, ...] = ()
    argument: str | None = None
    """The text that it is called or indexed with, as in `os.getenv("MODE")`."""


class Import(NamedTuple):
    module: str
    level: int
    members: tuple[str, ...]
    attributes: tuple[str, ...] = ()
    """The way from what `__import__` returns to what the variable gets."""


@dataclass
class Listing:
    """A function with the functions inside it. It holds no file name, line number or docstring."""

    steps: list[object] = field(default_factory=list)
    constants: list[object] = field(default_factory=list)
    reads: dict[Read, None] = field(default_factory=dict)
    imports: dict[str, list[Import]] = field(default_factory=dict)
    attributes: set[str] = field(default_factory=set)
    methods: set[str] = field(default_factory=set)
    """The attributes that are called at once, except those of imported modules."""
    opens_to_write: set[bool] = field(default_factory=set)
    """For each use of the name `open`, whether it is a call that is given a mode for writing."""


@functools.lru_cache(maxsize=4096)
def listing(code: CodeType) -> Listing:
    found = Listing()
    _add(code, found)
    return found


def _add(code: CodeType, found: Listing) -> None:
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    found.steps += [code.co_name, counts, code.co_varnames, code.co_flags, code.co_exceptiontable]
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for at, step in enumerate(steps):
        if step.opcode in dis.hasconst:
            found.steps.append(step.opname)
            if isinstance(constant := code.co_consts[step.arg or 0], CodeType):
                _add(constant, found)
            else:
                found.constants.append(constant)
            continue
        found.steps.append((step.opname, step.arg, step.argval))
        if step.argval == "open" and step.opname in _ATTRIBUTES + _GLOBALS:
            found.opens_to_write.add(_is_given_a_writing_mode(steps[at + 1 :]))
        if step.opname in _ATTRIBUTES:
            found.attributes.add(step.argval)
            if step.opname == "LOAD_METHOD" or "NULL|self" in step.argrepr:
                found.methods.add(step.argval)
        elif step.opname == "IMPORT_NAME":
            for name, imported in _imports(steps, at):
                found.imports.setdefault(name, []).append(imported)
        elif step.opname in _GLOBALS or (
            "LOAD" in step.opname and any(word in step.opname for word in _LOCALS)
        ):
            found.reads.update(dict.fromkeys(_reads(steps, at)))


def _reads(steps: list[dis.Instruction], at: int) -> Iterator[Read]:
    step = steps[at]
    # From Python 3.13, one instruction may name two variables.
    *others, name = step.argval if isinstance(step.argval, tuple) else [step.argval]
    if step.opname.startswith("LOAD"):
        yield from (Read(other, False) for other in others)
    end = at + 1
    while steps[end].opname in _ATTRIBUTES:
        end += 1
    attributes = tuple(attribute.argval for attribute in steps[at + 1 : end])
    if steps[end].opname == "STORE_ATTR":
        return
    argument = _argument(steps[end : end + 4])
    if argument and steps[at - 1].opname in _GLOBALS and steps[at - 1].argval == "getattr":
        attributes, argument = (*attributes, argument), None
    yield Read(name, step.opname in _GLOBALS, attributes, argument)


def _argument(steps: list[dis.Instruction]) -> str | None:
    """The first of one or two constants that are all of a call's arguments, or an index."""
    given: list[Any] = []
    for step in steps:
        if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            given.append(step.argval)
        elif step.opname != "PUSH_NULL":
            used = step.opname in ("PRECALL", "CALL", "BINARY_SUBSCR") or step.argrepr == "[]"
            return given[0] if used and given and isinstance(given[0], str) else None
    return None


def _is_given_a_writing_mode(steps: list[dis.Instruction]) -> bool:
    """`steps` follow the load of a function. Only constants that are its own arguments count."""
    stack: list[object] = []
    for step in steps[steps[0].opname == "PUSH_NULL" :]:
        if step.opname in _CALLS and len(stack) <= (step.arg or 0) + 1:
            return any(argument in _WRITING for argument in stack)
        depth = len(stack) + dis.stack_effect(step.opcode, step.arg, jump=False)
        if step.opname == "LOAD_CONST":
            stack.append(step.argval)
        elif step.opname != "KW_NAMES":  # Any other step leaves a value that is no constant on top.
            kept = stack[: max(depth - 1, 0)]
            stack = kept + [None] * (depth - len(kept))
    return False


def _imports(steps: list[dis.Instruction], at: int) -> Iterator[tuple[str, Import]]:
    members = steps[at - 1].argval or ()
    imported = Import(steps[at].argval, steps[at - 2].argval, members)
    way: tuple[str, ...] = ()
    left = len(members) or 1
    for step in steps[at + 1 :]:
        if step.opname == "IMPORT_FROM":
            way += (step.argval,)
        elif step.opname.startswith("STORE"):
            name = step.argval[0] if isinstance(step.argval, tuple) else step.argval
            yield name, imported._replace(attributes=way)
            way, left = (), left - 1
            if not left:
                return
