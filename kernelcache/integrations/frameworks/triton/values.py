"""The values that a kernel reads and Triton's key leaves out, as named parts of a key.

Triton's key has the source of the kernel and of the callees that it names, the text of its
constexpr arguments, and the text of each `tl.constexpr` global that they name directly.
"""

import builtins
import dataclasses
import os
import re
import sys
from types import ModuleType
from typing import Any

from kernelcache.integrations import Unkeyable, fingerprint
from kernelcache.integrations.frameworks.triton.source import names_in

_ALIASES = {"tl": "triton.language"} | dict.fromkeys(
    ("gl", "ttgl"), "triton.experimental.gluon.language"
)
_LIKE_A_LITERAL = re.compile(r"None|True|False|-?[\d.]+")


class Values:
    """Collects `parts`. If a value cannot be keyed, `refusal` says why."""

    def __init__(self) -> None:
        self.parts: dict[str, str] = {}
        self.refusal: str | None = None
        self.functions: dict[int, Any] = {}
        """The kernel and its callees."""
        self._language = sys.modules["triton.language"]
        self._jitted = sys.modules["triton.runtime.jit"].JITCallable

    def add_kernel(self, kernel: Any) -> None:
        """What the kernel's body reads. Its own defaults arrive as arguments."""
        if id(kernel) in self.functions:
            return
        self.functions[id(kernel)] = kernel
        scope, names = kernel.get_capture_scope(), names_in(kernel.src)
        for path in names.paths:
            if path[0] not in scope:
                continue
            # Triton falls back on the global wherever a local has not been assigned.
            may_show = isinstance(scope[path[0]], self._language.constexpr | self._jitted)
            if path[0] not in names.assigned or may_show:
                self._add_path(kernel, path, scope[path[0]], hidden=path[0] in names.assigned)
        if names.imports:  # Only a constexpr function can, and Python runs those.
            self.add(f"what {kernel.__name__} imports", kernel.fn)

    def add_argument(self, name: str, value: Any) -> None:
        """A value of which Triton's key has the text, or a function's source."""
        if self._is_jitted(value):
            self.add_callee(value)
        elif not self._is_as_printed(value):
            self.add(name, value)

    def add(self, name: str, value: Any) -> None:
        value = self._unwrapped(value)
        if isinstance(value, ModuleType) and not _is_tritons(value):
            value = {name: item for name, item in vars(value).items() if name[:2] != "__"}
        try:
            short = self._is_as_printed(value) and len(text := repr(value)) <= 60
            text = text if short else fingerprint(value, keyed=["triton"], reduce=self._reduce)
        except Unkeyable as error:
            self.refusal = self.refusal or f"{name}: {error}"
            return
        while name in self.parts:  # Two functions can have one name.
            name += "'"
        self.parts[name] = text

    def _add_path(self, kernel: Any, path: tuple[str, ...], value: Any, *, hidden: bool) -> None:
        """`value` is what the first name of a path such as `tuning.LIMIT` stands for."""
        name = f"{'.'.join(path)} in {kernel.__name__}"
        # Whether Triton's own search for callees gets this far.
        found = not (hidden or hasattr(builtins, path[0]))
        if self._is_keyed_global(kernel, path[0], value):
            return
        usual = self._is_usual(path[0], value)
        for attribute in path[1:]:
            found &= not (_is_tritons(value) or attribute.startswith("?"))
            attribute = attribute.removeprefix("?")
            owner = value if attribute in ("value", "type") else self._unwrapped(value)
            if not hasattr(owner, attribute):
                return  # It fails the compile, or is in a branch that is not taken.
            value = getattr(owner, attribute)
            usual = usual or (isinstance(value, ModuleType) and self._is_usual(attribute, value))
        if value is os.environ:
            value = kernel.fn  # Its code says which variables count.
        if usual and (_is_tritons(value) or not callable(value) or _module(value) == "math"):
            return
        self._add_reached(kernel, name, value, found=found)

    def _add_reached(self, kernel: Any, name: str, value: Any, *, found: bool) -> None:
        if found and getattr(value, "__triton_aggregate__", False):
            if id(value) not in self.functions:
                self.functions[id(value)] = value
                for method in value.hash_attrs:
                    if not _is_tritons(method):
                        self._add_reached(
                            kernel, f"{method.__name__} of {name}", method, found=True
                        )
                if defaults := getattr(value, "__aggregate_defaults__", None):
                    self.add(f"the defaults of {name}", defaults)
        elif found and self._is_jitted(value) and _is_as_hashed(kernel, name, value):
            self.add_callee(value)
        else:
            self.add(name, value)

    def add_callee(self, callee: Any) -> None:
        if _is_tritons(callee):
            return
        if id(callee) not in self.functions:
            scope = callee.get_capture_scope()
            for parameter, named in names_in(callee.src).defaults.items():
                if not all(self._is_usual(name, scope.get(name)) for name in named):
                    default = callee.signature.parameters[parameter].default
                    self.add(f"the default of {parameter} in {callee.__name__}", default)
        self.add_kernel(callee)

    def _reduce(self, value: Any) -> object:
        if not self._is_jitted(value):
            return NotImplemented
        self.add_callee(value)
        return value.cache_key, getattr(value, "noinline", None)

    def _is_keyed_global(self, kernel: Any, name: str, value: Any) -> bool:
        if not (isinstance(value, self._language.constexpr) and self._is_as_printed(value)):
            return False
        # Triton works out its key once, and the global may have changed since.
        hashed = kernel.cache_key and kernel.used_global_vals.items()
        return any(key[0] == name and repr(old) == repr(value) for key, (old, _) in hashed)

    def _is_usual(self, name: str, value: Any) -> bool:
        """Whether it is the part of Triton that goes by this name, as with `tl` or `tl_math`."""
        if isinstance(value, ModuleType):
            last = value.__name__.rpartition(".")[2]
            is_named = _ALIASES.get(name) == value.__name__ or name.rpartition("_")[2] == last
            return is_named and (_is_tritons(value) or value.__name__ == "math")
        if hasattr(self._language, name):
            return getattr(self._language, name) is value
        return _is_tritons(value) and getattr(value, "__name__", None) == name

    def _is_as_printed(self, value: Any) -> bool:
        """Whether its text tells it from every other value."""
        value = self._unwrapped(value)
        if type(value) is str:
            return not _LIKE_A_LITERAL.fullmatch(value)
        if isinstance(value, tuple | list | self._language.tuple):
            members = {name for name in dir(type(value)) if name[0] != "_"} - {"count", "index"}
            # A named tuple may have methods.
            is_bare = members <= set(getattr(type(value), "_fields", members))
            return is_bare and all(map(self._is_as_printed, value))
        if _is_tritons(value) and dataclasses.is_dataclass(value):  # Gluon's layouts.
            return not isinstance(value, type) and self._is_as_printed([*vars(value).values()])
        return (
            type(value) in (type(None), bool, int, float)
            or isinstance(value, self._language.dtype | self._language.PropagateNan)
            or repr(type(value)) == "<class 'torch.dtype'>"
        )

    def _is_jitted(self, value: Any) -> bool:
        return isinstance(value, self._jitted) and hasattr(value, "src")

    def _unwrapped(self, value: Any) -> Any:
        return value.value if isinstance(value, self._language.constexpr) else value


def compiler_variables() -> dict[str, str]:
    """Those that Triton keys, such as TRITON_DEFAULT_FP_FUSION, if they are set."""
    compiler = sys.modules.get("triton.compiler.compiler")
    found = dict(compiler.get_cache_invalidating_env_vars()) if compiler else {}
    # Triton keys this one among a kernel's options.
    return found | ({"PTXAS_OPTIONS": flags} if (flags := os.environ.get("PTXAS_OPTIONS")) else {})


def _is_as_hashed(kernel: Any, name: str, callee: Any) -> bool:
    """Triton works out a kernel's key once, and the name may since have got another function."""
    first = vars(kernel).setdefault("_kernelcache_callees", {})
    return bool(first.setdefault((kernel.cache_key, name), callee.cache_key) == callee.cache_key)


def _module(value: Any) -> str:
    return str(getattr(value, "__name__" if isinstance(value, ModuleType) else "__module__", ""))


def _is_tritons(value: Any) -> bool:
    return _module(value).partition(".")[0] == "triton"
