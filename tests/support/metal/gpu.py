"""The GPU that the doubles share: buffers behind handles, queues, and kernels that execute."""

import ctypes
import math
from dataclasses import dataclass
from itertools import count

import numpy as np

_METAL = 8
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True)
class Memory:
    address: int
    size: int
    owner: object


class Queue:
    """Work waits here until someone asks for it, so a missing synchronization gives old data."""

    def __init__(self):
        self.pending = []

    def drain(self):
        while self.pending:
            self.pending.pop(0)()


class Gpu:
    def __init__(self):
        self._memories = {}
        # No address, so that reading through a handle crashes; far apart, so that an offset shows.
        self._handles = count(0x7FF0 << 48, 1 << 32)

    def handle(self, memory):
        known = (h for h, other in self._memories.items() if other.address == memory.address)
        handle = next(known, None) or next(self._handles)
        self._memories[handle] = memory
        return handle

    def memory(self, handle):
        assert handle in self._memories, f"{handle:#x} is no buffer handle; was an offset added?"
        return self._memories[handle]

    def export(self, capsule, memory, offset, *, fold=False):
        """Turn an unversioned DLPack capsule of host memory into one of Metal's."""
        tensor = _pointer(capsule, b"dltensor")
        ctypes.c_uint64.from_address(tensor).value = self.handle(memory) + offset * fold
        ctypes.c_int32.from_address(tensor + 8).value = _METAL
        ctypes.c_uint64.from_address(tensor + 40).value = 0 if fold else offset
        return capsule


class Function:
    def __init__(self, library, name):
        code = ctypes.CDLL(library["path"])
        self.name = name
        self._run, self._size = code[f"run_{name}"], code[f"size_{name}"]
        self._sources = library["kernels"][name]["sources"]
        # The fault that splitting avoids: the hungriest kernel of a library limits them all.
        self.limit = min(kernel["limit"] for kernel in library["kernels"].values())

    def prepare(self, bound, grid, block):
        """Check a dispatch as Metal's validation would, and return the work.

        `bound` has bytes, or (memory, offset), by buffer index.
        """
        assert math.prod(block) <= self.limit, "the threadgroup is too large"
        assert min(*grid, *block) > 0, "an empty dispatch"
        places = {}
        for position, index in enumerate(self._sources):
            if isinstance(index, str):
                continue
            assert index in bound, f"{self.name}: nothing is bound to buffer {index}"
            needed = self._size(position)
            if isinstance(data := bound[index], bytes):
                assert 0 < len(data) <= 4096
                assert needed in (0, len(data)), f"buffer {index}: {len(data)} bytes, not {needed}"
                copy = np.frombuffer(data, np.uint8).copy()
                places[index] = (Memory(copy.ctypes.data, len(data), copy), 0)
            else:
                places[index] = memory, offset = data
                assert 0 <= offset <= memory.size - max(needed, 1), "an offset past the buffer"

        def work():
            addresses = (ctypes.c_void_p * 31)()
            for index, (memory, offset) in places.items():
                addresses[index] = memory.address + offset
            self._run(addresses, (ctypes.c_uint * 3)(*grid), (ctypes.c_uint * 3)(*block))

        return work
