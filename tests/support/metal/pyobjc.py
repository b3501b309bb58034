"""Doubles of the modules `Metal`, `Foundation` and `objc`. An unknown selector is an error."""

import ctypes
from collections import namedtuple
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np

from tests.support.metal.compiler import Rejected, from_metallib
from tests.support.metal.gpu import Function, Memory, Queue

Size = namedtuple("Size", "width height depth")
Url = namedtuple("Url", "path")


def module(name, **members):
    made = ModuleType(name)
    vars(made).update(members)
    return made


def modules(gpu, device):
    def objc_object(*, c_void_p):
        return _Buffer(gpu.memory(c_void_p))

    def url(path):
        assert type(path) is str
        return Url(path)

    return {
        "Metal": module("Metal", MTLCreateSystemDefaultDevice=lambda: device, MTLSizeMake=Size),
        "Foundation": module("Foundation", NSURL=SimpleNamespace(fileURLWithPath_=url)),
        "objc": module("objc", objc_object=objc_object, autorelease_pool=nullcontext),
    }


class Device:
    def __init__(self):
        self.loaded = []
        self.fault = None
        """Set it, and command buffers end in this error instead of running."""

    def newCommandQueue(self):
        queue = Queue()
        return SimpleNamespace(commandBuffer=lambda: _CommandBuffer(self, queue))

    def newLibraryWithURL_error_(self, url, error):
        assert isinstance(url, Url) and error is None
        self.loaded.append(Path(url.path))
        try:
            library = from_metallib(Path(url.path).read_bytes())
        except (OSError, Rejected) as problem:
            return None, str(problem)

        def function(name):
            return Function(library, name) if name in library["kernels"] else None

        return SimpleNamespace(newFunctionWithName_=function), None

    def newComputePipelineStateWithFunction_error_(self, function, error):
        assert isinstance(function, Function) and error is None
        return _State(function), None

    def newBufferWithLength_options_(self, length, options):
        assert length > 0 and options == 0
        data = np.full(length, 0xAB, np.uint8)
        return _Buffer(Memory(data.ctypes.data, length, data))


class _Buffer:
    def __init__(self, memory):
        self._memory = memory

    def contents(self):
        def as_buffer(length):
            assert length <= self._memory.size
            return memoryview((ctypes.c_ubyte * length).from_address(self._memory.address))

        return SimpleNamespace(as_buffer=as_buffer)


class _State:
    def __init__(self, function):
        self._function = function

    def maxTotalThreadsPerThreadgroup(self):
        return self._function.limit


class _CommandBuffer:
    def __init__(self, device, queue):
        self._device = device
        self._queue = queue
        self._encoders = []
        self._status = 0

    def computeCommandEncoder(self):
        assert self._status == 0 and all(encoder._ended for encoder in self._encoders)
        self._encoders.append(_Encoder())
        return self._encoders[-1]

    def commit(self):
        assert self._status == 0 and all(encoder._ended for encoder in self._encoders)
        self._status = 2
        if not self._device.fault:
            self._queue.pending += [work for encoder in self._encoders for work in encoder._work]

    def waitUntilCompleted(self):
        assert self._status >= 2, "waiting for a command buffer that was never committed hangs"
        self._queue.drain()
        self._status = 5 if self._device.fault else 4

    def status(self):
        return self._status

    def error(self):
        return self._device.fault


class _Encoder:
    def __init__(self):
        self._function = None
        self._bound = {}
        self._work = []
        self._ended = False

    def setComputePipelineState_(self, state):
        self._function = state._function

    def setBuffer_offset_atIndex_(self, buffer, offset, index):
        assert isinstance(buffer, _Buffer) and type(offset) is int and 0 <= index < 31
        self._bound[index] = (buffer._memory, offset)

    def setBytes_length_atIndex_(self, data, length, index):
        assert len(data) == length and 0 <= index < 31
        self._bound[index] = bytes(data)

    def dispatchThreadgroups_threadsPerThreadgroup_(self, grid, block):
        assert not self._ended and isinstance(grid, Size) and isinstance(block, Size)
        self._work.append(self._function.prepare(self._bound, grid, block))

    def endEncoding(self):
        assert not self._ended
        self._ended = True
