"""A library with tvm-ffi's entry points, opened without the `tvm_ffi` package.

Importing that package takes a tenth of a second, and seconds where it finds torch to import. The
usual call (direct.h) does not need it, so it is imported for the first use that does.
"""

import builtins
import ctypes
import os
import re
import struct
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from kernelcache.adapters.calls.kernel import SEES_TRACERS, may_be_tracing
from kernelcache.adapters.calls.symbols import symbol_of, unloadable
from kernelcache.base.forks import cached_property
from kernelcache.errors import ToolchainError
from kernelcache.migrations.older_kernels import seeing_tracers

ADVICE = "run `pip install apache-tvm-ffi`, or pass backend='ctypes'"

_ADDRESS = ctypes.c_void_p
# Not `ctypes.CDLL`, which binds every symbol at once. tvm-ffi lets a library leave some unresolved.
_dlopen = ctypes.CFUNCTYPE(_ADDRESS, ctypes.c_char_p, ctypes.c_int)(("dlopen", ctypes.pythonapi))
_dlsym = ctypes.CFUNCTYPE(_ADDRESS, _ADDRESS, ctypes.c_char_p)(("dlsym", ctypes.pythonapi))
_dlerror = ctypes.PYFUNCTYPE(ctypes.c_char_p)(("dlerror", ctypes.pythonapi))
_ENTRY_POINT = ctypes.PYFUNCTYPE(ctypes.c_int, _ADDRESS, ctypes.c_char_p, ctypes.c_int, _ADDRESS)
_TAKES_ADDRESS = ctypes.PYFUNCTYPE(None, _ADDRESS)
_TWO_VALUES = struct.Struct("8xP8xP")  # Two of TVMFFIAny, with no type.
_ERROR = struct.Struct("24xPNPNPN")  # A TVMFFIObject, then its kind, message and backtrace.
_ERROR_KINDS = "Assertion Attribute Index Key Memory Overflow Runtime Type Value"
_UNSIGNED_RESULT = r": the result (\d+) does not fit in int64"


def import_tvm_ffi() -> Any:
    try:
        import tvm_ffi
    except ImportError as error:
        raise ToolchainError(f"cannot import tvm_ffi ({error}); {ADVICE}") from error
    tvm_ffi.register_error("OverflowError", OverflowError)  # It would become a RuntimeError.
    return tvm_ffi


def open_core(folder: str) -> None:
    """Load tvm-ffi's own shared library, which every library of ours links, as its package does."""
    path = os.path.join(folder, "libtvm_ffi.dylib" if sys.platform == "darwin" else "libtvm_ffi.so")
    if "tvm_ffi.core" not in sys.modules and not _dlopen(
        os.fsencode(path), os.RTLD_LAZY | os.RTLD_GLOBAL
    ):
        import_tvm_ffi()  # It knows the other places where an install may keep it.


def unsigned_result(error: Exception) -> int:
    """Raises `error`, unless it only carries a result that tvm-ffi's integers cannot hold."""
    if isinstance(error, OverflowError) and (result := re.search(_UNSIGNED_RESULT, str(error))):
        return int(result[1])
    raise error from None


class TvmLibrary:
    """It stays loaded until the process ends, so an eviction of its file does no harm."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._handle = _dlopen(os.fsencode(path), os.RTLD_LAZY)
        if not self._handle:
            raise unloadable(path, os.fsdecode(_dlerror() or b"the loader gives no reason"))
        # Two cases need tvm_ffi at once: a library with this variable, which tvm-ffi fills in, and
        # an older torch, which gets DLPack's exchange API from tvm-ffi's import.
        tensor = getattr(sys.modules.get("torch"), "Tensor", None)
        if _dlsym(self._handle, b"__tvm_ffi__library_ctx") or (
            tensor and not hasattr(tensor, "__dlpack_c_exchange_api__")
        ):
            _ = self.module

    @cached_property
    def module(self) -> Any:
        """The `tvm_ffi.Module`."""
        tvm_ffi = import_tvm_ffi()
        try:
            return tvm_ffi.load_module(self._path)
        except RuntimeError as error:
            raise unloadable(self._path, error) from error

    def direct(self, name: str, checked: Any, unchecked: Any) -> Callable[..., Any] | None:
        """The function of direct.h, if the library has one.

        It hands a call that it cannot check to `checked`, and one that it has checked but cannot
        make to `unchecked`.
        """
        symbol = f"__tvm_ffi_kernelcache_direct2_{symbol_of(name)}"
        if not (offer := _dlsym(self._handle, symbol.encode(errors="replace"))):
            return None
        made: list[Callable[..., Any]] = []
        fallbacks = (checked, partial(self._take_error, name), unchecked)
        _ENTRY_POINT(offer)(None, _TWO_VALUES.pack(id(made), id(fallbacks)), 2, None)
        if made and not _dlsym(self._handle, SEES_TRACERS.encode()):
            return seeing_tracers(made[0], checked, may_be_tracing)
        return made[0] if made else None

    def _take_error(self, name: str) -> int:
        """Raise in Python the error that an entry point has just raised in this thread."""
        error = _ADDRESS()
        self._c_function(b"TVMFFIErrorMoveFromRaised")(ctypes.byref(error))
        fields = _ERROR.unpack(ctypes.string_at(error, _ERROR.size))
        kind, text, backtrace = (
            ctypes.string_at(*fields[at : at + 2]).decode(errors="replace") for at in (0, 2, 4)
        )
        self._c_function(b"TVMFFIObjectDecRef")(error)
        known = {f"{name}Error": getattr(builtins, f"{name}Error") for name in _ERROR_KINDS.split()}
        known |= getattr(sys.modules.get("tvm_ffi.core"), "ERROR_NAME_TO_TYPE", {})
        raised = known.get(kind, RuntimeError)(text)
        if backtrace and not text.startswith(f"{name}: "):  # The binding's own errors need none.
            raised.add_note(f"In C++ (most recent call first):\n{backtrace.rstrip()}")
        return unsigned_result(raised)

    def _c_function(self, name: bytes) -> Any:
        return _TAKES_ADDRESS(_dlsym(self._handle, name))
