"""Refusing torch tensors whose memory is not their value. A kernel sees only the memory.

DLPack cannot say that a tensor is a lazy view or has no storage, and torch exports many such
tensors all the same. So each backend asks torch first. include/kernelcache/python.h has the same
checks in C, for calls that run no Python; it hands a tensor that fails them to this module.
"""

import struct
import sys
from collections.abc import Iterable
from typing import Any

from kernelcache.adapters.calls.pointers import is_array, ptr

_NEVER_TENSORS = frozenset({int, float, bool, str, bytes, type(None)})
# In the order of `KcProbes` in python.h: at::native::is_neg and is_conj, two of torch's C ABI, and
# c10::impl::tls_is_dispatch_key_included.
_PROBES = (
    "_ZN2at6native6is_negERKNS_6TensorE",
    "_ZN2at6native7is_conjERKNS_6TensorE",
    "aoti_torch_get_storage_offset",
    "aoti_torch_get_storage_size",
    "_ZN3c104impl28tls_is_dispatch_key_includedENS_11DispatchKeyE",
)
_TRACERS = ("Tracer", "Python", "PreDispatch")  # The dispatch keys of torch.jit.trace and make_fx.
_LAYOUT = struct.Struct("6P3H")


def torch_type() -> Any:
    """For `isinstance`. Imports nothing: whoever has a torch tensor has torch."""
    return getattr(sys.modules.get("torch"), "Tensor", ())


def check(value: object, where: str) -> None:
    """Raises ValueError for a tensor that no kernel may take. `where` names the argument."""
    if isinstance(value, plain := torch_type()) and (fault := _fault(value, plain)):
        raise ValueError(f"{where} {fault}")


def check_call(name: str, args: Iterable[Any], position: int = 0) -> list[Any]:
    """Checks each tensor in a call, also those in lists, tuples and dicts, and returns them all."""
    plain, found, place = torch_type(), [], position
    for arg in args:
        place = position or place + 1
        if type(arg) in _NEVER_TENSORS:
            continue
        if type(arg) is ptr:
            arg = arg.value
        if isinstance(arg, plain):
            if fault := _fault(arg, plain):
                subject = "holds a tensor that " if position else ""
                raise ValueError(f"{name}: argument {place} {subject}{fault}")
            found.append(arg)
        elif is_array(arg):
            found.append(arg)
        elif isinstance(arg, (list, tuple, dict)):
            found += check_call(name, arg.values() if isinstance(arg, dict) else arg, place)
    return found


def torch_probes(kind: type) -> bytes | None:
    """The `KcProbes` that python.h asks for, or None for a type that is not torch's.

    Asking through torch's Python methods would take longer than the rest of a call. The result is
    all zeros if this torch lacks a function or holds its tensor elsewhere. Python then checks.
    """
    if not issubclass(kind, torch_type()):
        return None
    import ctypes

    torch, core = sys.modules["torch"], sys.modules["torch._C"]
    sample, word = torch.empty(0, device="cpu"), ctypes.sizeof(ctypes.c_void_p)
    # An at::Tensor is one pointer, whose value Python knows as `_cdata`.
    places = range(object.__basicsize__, core.TensorBase.__basicsize__, word)
    held = [ctypes.c_void_p.from_address(id(sample) + place).value for place in places]
    try:
        library = ctypes.CDLL(core.__file__)  # A look-up also searches what it links.
        functions = [ctypes.cast(library[name], ctypes.c_void_p).value for name in _PROBES]
        keys = [int(core._parse_dispatch_key(name)) for name in _TRACERS]  # noqa: SLF001
        return _LAYOUT.pack(places[held.index(sample._cdata)], *functions, *keys)  # noqa: SLF001
    except (OSError, AttributeError, TypeError, ValueError):
        return bytes(_LAYOUT.size)


def _fault(tensor: Any, plain: type) -> str | None:
    try:
        if tensor.is_neg():
            return "is a negative view, whose memory has the other sign; pass x.resolve_neg()"
        dtype = tensor.dtype
        if dtype.is_complex and tensor.is_conj():
            return "is a conjugate view, whose memory is not conjugated; pass x.resolve_conj()"
        if tensor.is_nested or tensor.is_quantized:
            return _no_data(tensor)
        storage = tensor.untyped_storage()
        # A FakeTensor claims a real device, and warns if it is asked for its address.
        if type(tensor) is not plain and storage.device.type == "meta":
            return _no_data(tensor)
        if not (size := tensor.nbytes):
            return _no_data(tensor) if tensor.is_meta else None
        if not storage.data_ptr():
            return _no_data(tensor)
        if not tensor.is_contiguous():
            steps = zip(tensor.shape, tensor.stride(), strict=True)
            size = (1 + sum((length - 1) * step for length, step in steps)) * dtype.itemsize
        size += tensor.storage_offset() * dtype.itemsize
        if size > storage.nbytes():
            return (
                f"needs {size} bytes of storage, but its storage was resized to {storage.nbytes()}"
            )
    except (RuntimeError, ValueError):  # How torch says that there is no storage to ask about.
        return _no_data(tensor)
    return None


def _no_data(tensor: Any) -> str:
    torch = sys.modules["torch"]
    if tensor.is_meta:
        what = "a meta tensor"
    elif tensor.is_nested:
        what = "a nested tensor"
    elif tensor.is_quantized:
        what = "a quantized tensor"
    elif tensor.layout != torch.strided:
        what = f"a tensor of layout {tensor.layout}"
    elif type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        what = f"a {type(tensor).__name__}"
    else:
        what = "a tensor whose storage was freed, a lazy zero tensor, or a wrapper from torch.func"
    return f"has no data that a kernel can read: it is {what}; pass a dense tensor with storage"
