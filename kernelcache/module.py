"""What `load` returns."""

import operator
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from kernelcache.adapters.calls import tokens
from kernelcache.adapters.calls.kernel import Portable, dynamo_is_tracing
from kernelcache.adapters.interface import Loaded
from kernelcache.adapters.origin import Origin


@dataclass(frozen=True)
class CacheInfo:
    """Where a loaded module came from."""

    key: str
    target: str
    backend: str
    origin: str
    """`built`, `disk` or `remote`: where this module came from when it was first loaded."""
    library_path: Path | None


class _ReceiversLoad:
    """Is unpickled as `kernelcache.load`, which has the receiver's default cache."""

    def __reduce__(self) -> tuple[Any, ...]:
        from pkgutil import resolve_name

        return resolve_name, ("kernelcache:load",)


def _signature(origin: Origin, name: str, kernel: Portable) -> Any:
    from kernelcache.adapters.signatures import signature_of

    return signature_of(origin.request, name, getattr(kernel, "details", None))


class Module:
    """A loaded library: `module.name` or `module["name"]` is a kernel.

    `unwrap` and `cache_info` are the only reserved names; index for a kernel called either.
    """

    def __init__(self, loaded: Loaded, info: CacheInfo, origin: Origin, name: str) -> None:
        self.__loaded = loaded
        self.__functions = origin.request.spec.functions
        self.__origin = origin
        self.__token = tokens.assign(self, name, info.key)
        self.__kernels: dict[str, Any] = {}
        self.cache_info = info

    def unwrap(self) -> Any:
        """The adapter's own object."""
        loaded = self.__loaded
        return loaded.make_native() if loaded.make_native else loaded.native

    def __getitem__(self, name: str) -> Any:
        if "torch._dynamo" in sys.modules and (traced := self.__traced(name)):
            return traced
        if name not in self.__kernels:
            try:
                kernel = self.__loaded.kernel(name)
            except AttributeError as error:
                listed = ", ".join(self.__functions) or "empty"
                raise KeyError(
                    f"no kernel {name!r} in this module; functions= is {listed}"
                ) from error
            if isinstance(kernel, Portable):
                kernel.traits.module, kernel.traits.token = self, self.__token
                kernel.traits.signature = partial(_signature, self.__origin, name, kernel)
            self.__kernels[name] = kernel
        return self.__kernels[name]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_Module__") or (name.startswith("__") and name.endswith("__")):
            raise AttributeError(name)
        if traced := self.__traced(name):
            return traced
        try:
            kernel = self.__dict__[name] = self[name]
        except KeyError as error:
            raise AttributeError(*error.args) from error.__cause__
        return kernel

    def __traced(self, name: str) -> Any:
        """Under torch.compile, a stand-in for the kernel, since making one cannot be traced."""
        if dynamo_is_tracing():
            from kernelcache.adapters.calls import torch_op

            if torch_op.is_kernel(self.__token, name):
                return partial(torch_op.call, self.__token, name)
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.call, (_ReceiversLoad(), self.__origin.spec())

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __contains__(self, name: str) -> bool:
        try:
            self[name]
        except KeyError:
            return False
        return True

    def __dir__(self) -> list[str]:
        return ["cache_info", "unwrap", *self.__functions]

    def __repr__(self) -> str:
        info = self.cache_info
        names = ", ".join(self.__functions)
        return f"<kernelcache.Module [{names}] {info.target} {info.backend} {info.key[:12]}>"
