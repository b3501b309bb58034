"""The callable that a module gives for a kernel. It can be pickled, and torch can trace it."""

import operator
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, Self, TypeAlias

Writes: TypeAlias = Callable[[int | str], bool]
"""Whether a kernel may write the argument at a position (from 0), or with a keyword."""
SEES_TRACERS = "kernelcache_sees_tracers"
"""A symbol of each library whose native calls go to Python while torch is tracing."""
_VECTORCALL = 1 << 11  # Py_TPFLAGS_HAVE_VECTORCALL
_FLAGS_WORD = 21  # Of `tp_flags` in a type object.


class Traits:
    """What a backend says of one kernel. The module that holds the kernel fills in its own place.

    `effects` gives the arguments that the kernel writes, or else the reason why a graph cannot
    hold the call.
    """

    module: Any = None
    token = ""
    signature: Callable[[], Any]

    def __init__(self, name: str, effects: Callable[[], Writes | str]) -> None:
        self.name = name
        self.effects = effects

    def traceable(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap the Python path of a call, which is where torch.export and make_fx arrive."""

        def function(*args: Any, **options: Any) -> Any:
            if may_be_tracing():
                from kernelcache.adapters.calls import torch_op

                if torch_op.is_traced([*args, *options.values()]):
                    return torch_op.record(self.token, self.name, args, options)
            return call(*args, **options)

        function.__name__ = function.__qualname__ = self.name
        return function


class _Help:
    """A `__doc__` that is written only when it is asked for. `help()` shows no other signature."""

    def __init__(self, of_class: str | None) -> None:
        self._of_class = of_class

    def __get__(self, kernel: "Portable | None", owner: type | None = None) -> str | None:
        if kernel is None or not hasattr(kernel, "__signature__"):
            return self._of_class
        return f"{kernel.traits.name}{kernel.__signature__}"


class Portable:
    """A kernel that is pickled as its module and its name. A copy of one is itself."""

    traits: Traits

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.__doc__ = _Help(cls.__doc__)  # type: ignore[assignment]

    @property
    def __signature__(self) -> Any:
        return self.traits.signature()

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, (self.traits.module, self.traits.name)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


class _NoBinding:
    """A `__get__` for a kernel that is a class's attribute, which must not be given `self`.

    A partial warns of that in Python 3.13 and does it from 3.14. torch 2.11 cannot trace an
    attribute whose type has a `__get__` written in Python, so a look-up finds a built-in one.
    """

    def __call__(self, kernel: object, instance: object, owner: type | None = None) -> object:
        return kernel

    def __get__(self, instance: object, owner: type | None = None) -> object:
        return property.__get__ if instance is None else partial(self, instance)


class Kernel(Portable, partial[Any]):
    """Calls `call`, and has the other attributes of `details`.

    It is a `partial` so that an eager call runs no Python. torch.compile traces a partial's
    `func`, which the call itself never reads, so `func` gives the operator's side of the kernel.
    """

    call: Callable[..., Any]
    details: object
    __name__: str
    __qualname__: str

    def __new__(cls, call: Callable[..., Any], traits: Traits, details: object = None) -> Self:
        if not cls.__flags__ & _VECTORCALL:
            _inherit_vectorcall(cls)
        self = super().__new__(cls, call)
        self.call, self.traits, self.details = call, traits, details
        self.__name__ = self.__qualname__ = traits.name
        return self

    @property
    def func(self) -> Callable[..., Any]:
        if "torch._dynamo" not in sys.modules:
            return self.call
        if "_traced" not in vars(self):
            from kernelcache.adapters.calls import torch_op

            self._traced = partial(torch_op.call, self.traits.token, self.traits.name)
        return self._traced

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and (found := getattr(self.details, name, self)) is not self:
            return found
        raise AttributeError(f"the kernel {self.__name__} has no attribute {name!r}")

    if sys.version_info >= (3, 13):
        __get__ = _NoBinding()

    def __repr__(self) -> str:
        return f"<kernelcache kernel {self.__name__}>"


def _inherit_vectorcall(subclass: type) -> None:
    """Set the flag that Python hands to such a subclass itself from 3.12 on.

    Without it, every call's arguments are first packed into a tuple and a dict.
    """
    if sys.implementation.cache_tag == "cpython-311":
        import ctypes

        flags = ctypes.c_ulong.from_address(
            id(subclass) + _FLAGS_WORD * ctypes.sizeof(ctypes.c_void_p)
        )
        if flags.value == subclass.__flags__:
            flags.value |= _VECTORCALL


def may_be_tracing() -> bool:
    """A quick test for the tracers that run the program: torch.export, make_fx, torch.jit.trace."""
    if (core := sys.modules.get("torch._C")) is None:
        return False
    if core._len_torch_dispatch_stack() or core._is_tracing():  # noqa: SLF001
        return True
    if not core._is_torch_function_mode_enabled():  # noqa: SLF001 - `pre_dispatch` sets only this.
        return False
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return proxies is not None and proxies.get_proxy_mode() is not None


def dynamo_is_tracing() -> bool:
    torch = sys.modules.get("torch")
    return "torch._dynamo" in sys.modules and torch.compiler.is_dynamo_compiling()  # type: ignore[union-attr]
