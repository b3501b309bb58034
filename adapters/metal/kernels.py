"""The kernels of a module, whichever runtime launches them."""

import logging
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from kernelcache.adapters.calls.kernel import Kernel, Traits
from kernelcache.adapters.interface import Loaded
from kernelcache.adapters.metal.arguments import Bindings, bind, is_numbered
from kernelcache.adapters.metal.signatures import Signature
from kernelcache.errors import SpecError

log = logging.getLogger("kernelcache")

Size: TypeAlias = tuple[int, ...]

# A kernel sees its position in the grid as a `uint`.
_MAX_THREADS_PER_AXIS = 2**32 - 1
# The block of a launch by `threads`, where the runtime does not say what the kernel allows.
_USUAL_BLOCK = 256
_WRITABLE = ("device", "")  # The second is a space that a typedef hides.


class Geometry(NamedTuple):
    threads: Size
    """In all. The last block along each axis is cut short to fit."""
    block: Size


class Pipeline(NamedTuple):
    """One kernel, made ready by a runtime."""

    signature: Signature
    max_threads: int | None
    launch: Callable[[Bindings, Geometry], None]


Specializer: TypeAlias = Callable[[Mapping[str | int, Any]], Pipeline]
"""Makes a kernel ready for the values of its function constants, or raises TypeError."""


class Shaders(NamedTuple):
    """A Metal library that a runtime has loaded."""

    native: object
    pipeline: Callable[[str, Signature | None], Pipeline | Specializer | None]
    """Takes a kernel's name and what its source says. None if there is none. Raises LoadError."""


@dataclass(frozen=True)
class LoadedPart:
    """One part of a source (see parts.py), loaded."""

    shaders: Shaders
    signatures: Mapping[str, Signature]


class MetalKernel:
    """Call as `kernel(*arguments, threads=)`, or with `grid=` blocks of `block=` threads.

    Every buffer takes a tensor, and all but a `device T*` take `bytes`. A CPU tensor of no
    dimensions counts as a number, and a list of vectors or structs may be flat. A parameter that
    the kernel does not use, or that a function constant switches off, takes None, and may be left
    out if it is the last.

    torch raises what `error_buf_idx` reports when it next waits for the GPU. With the `tvm_ffi`
    backend, the call itself raises RuntimeError.
    """

    def __init__(self, name: str, pipeline: Pipeline | Specializer) -> None:
        self.__name__ = name
        self._pipeline = pipeline
        self._warned = False
        self.max_threads = _limit(pipeline) if isinstance(pipeline, Pipeline) else None
        """The most threads that one block may have. None if that depends on function constants."""

    def __call__(self, /, *args: Any, grid: Any = None, block: Any = None, **named: Any) -> None:
        name, pipeline = self.__name__, self._pipeline
        if not isinstance(pipeline, Pipeline):
            pipeline = pipeline(named.pop("constants", {}))
        signature = pipeline.signature
        if signature.unsupported:
            raise TypeError(
                f"{name} cannot be launched: {signature.unsupported} is not a buffer. Textures and "
                "samplers cannot be bound, and a threadgroup parameter needs backend='tvm_ffi'"
            )
        # Beside `grid` and `block`, these names are free for a kernel's own parameters.
        threads = named.pop("threads", None) if grid is None else None
        if grid is None and block is None and not _declares(signature, "group_size"):
            block = named.pop("group_size", None)
        if threads is None and (grid is None or block is None):
            raise TypeError(f"{name} needs grid= and block=, or threads=")
        if "threads" in named and not _declares(signature, "threads"):
            raise TypeError(f"{name} takes grid= or threads=, not both")
        if isinstance(named.get("constants"), Mapping) and not _declares(signature, "constants"):
            if named["constants"]:
                raise TypeError(f"{name} has no function constants; got {named['constants']}")
            del named["constants"]
        geometry = _geometry(name, grid, threads, block, _limit(pipeline))
        error_buffer = named.pop("error_buf_idx", None)
        bindings = bind(name, signature.parameters, args, named, error_buffer)
        if not (self._warned or is_numbered(signature.parameters)):
            self._warned = True
            log.warning(
                "the buffer numbers of %s could not be read from its source, so argument i goes to "
                "buffer i; pass None for each number that the kernel skips",
                name,
            )
        pipeline.launch(bindings, geometry)

    def wrapped(self) -> Kernel:
        """As a module gives it."""
        traits = Traits(self.__name__, lambda: self._writes)
        return Kernel(traits.traceable(self), traits, self)

    def _writes(self, key: int | str) -> bool:
        """Whether any parameter that `bind` may match to this argument is writable."""
        pipeline = self._pipeline
        parameters = pipeline.signature.parameters if isinstance(pipeline, Pipeline) else None
        if parameters is None or not is_numbered(parameters):
            return True
        if isinstance(key, str):
            return any(p.space in _WRITABLE for p in parameters if p.name == key)
        if any(p.layout and p.layout.members for p in parameters[:key]):
            return True  # A struct may take several positions.
        # A writable parameter may be the error buffer, which takes no position.
        skips = any(p.space in _WRITABLE for p in parameters[:key])
        possible = [*parameters[key : key + 1 + skips], *(p for p in parameters if p.index == key)]
        return any(p.space in _WRITABLE for p in possible)

    def __repr__(self) -> str:
        return f"<Metal kernel {self.__name__}>"


def _declares(signature: Signature, name: str) -> bool:
    return any(
        name in (p.name, *(member for member, _, _ in (p.layout.members if p.layout else ())))
        for p in signature.parameters or ()
    )


def _limit(pipeline: Pipeline) -> int | None:
    return min(filter(None, (pipeline.max_threads, pipeline.signature.max_threads)), default=None)


def _geometry(name: str, grid: Any, threads: Any, block: Any, limit: int | None) -> Geometry:
    counts = _size(name, "threads", threads) if grid is None else _size(name, "grid", grid)
    if block is None:  # As torch chooses.
        block = min(counts[0], limit or _USUAL_BLOCK)
    size = _size(name, "block", block)
    if limit and math.prod(size) > limit:
        raise ValueError(
            f"{name}: block={block} has {math.prod(size)} threads, but this kernel's "
            f"maximum is {limit}; use a smaller block"
        )
    total = counts if grid is None else tuple(map(operator.mul, counts, size))
    if max(total) > _MAX_THREADS_PER_AXIS:
        asked = f"threads={threads}" if grid is None else f"grid={grid} of block={block}"
        advice = "" if grid is None else "; grid counts blocks, not threads"
        raise ValueError(
            f"{name}: {asked} is over {_MAX_THREADS_PER_AXIS} threads along one axis{advice}"
        )
    return Geometry(total, size)


def _size(kernel: str, what: str, value: Any) -> Size:
    try:
        size = tuple(map(operator.index, value if isinstance(value, Iterable) else [value]))
    except TypeError:
        raise TypeError(f"{kernel}: {what} must be 1 to 3 integers, not {value!r}") from None
    if not 1 <= len(size) <= 3 or min(size) < 1:
        raise ValueError(f"{kernel}: {what} must be 1 to 3 positive integers, not {value!r}")
    return size + (1,) * (3 - len(size))


def check_distinct(parts: Iterable[Mapping[str, Signature]]) -> None:
    """Refuse two different kernels of one name. Parts are never linked, so no tool would."""
    definitions: dict[str, str] = {}
    for signatures in parts:
        for name, signature in signatures.items():
            if definitions.setdefault(name, signature.definition) != signature.definition:
                raise SpecError(f"the source has two different kernels named {name}; rename one")


def assemble(parts: Sequence[LoadedPart], functions: Iterable[str]) -> Loaded:
    """Make one module of the parts. Raises SpecError if one of `functions` is in none."""
    kernels: dict[str, MetalKernel] = {}

    def kernel(name: str) -> MetalKernel:
        if name in kernels:
            return kernels[name]
        for part in sorted(parts, key=lambda part: name not in part.signatures):
            # Metal knows a kernel in a namespace by its full name.
            signature = part.signatures.get(name) or part.signatures.get(name.rpartition("::")[2])
            if pipeline := part.shaders.pipeline(name, signature):
                return kernels.setdefault(name, MetalKernel(name, pipeline))
        raise AttributeError(name)

    for name in functions:
        try:
            kernel(name)
        except AttributeError:
            found = sorted({other for part in parts for other in part.signatures} - {name})
            raise SpecError(
                f"functions= names {name!r}, but there is no such kernel; "
                f"the source has: {', '.join(found) or 'no other'}"
            ) from None
    natives = tuple(part.shaders.native for part in parts)
    return Loaded(natives if natives[1:] else natives[0], lambda name: kernel(name).wrapped())
