"""Launching a device kernel from Python.

launcher.h does the usual call without running any Python. Whatever it does not accept comes to
`DeviceKernel.__call__`, which is also the whole launch path where there is no host compiler.
"""

import ctypes
import math
import operator
import struct
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from kernelcache.adapters.calls import codes
from kernelcache.adapters.calls.codes import POINTER, VOID, Code
from kernelcache.adapters.calls.kernel import Writes
from kernelcache.adapters.cuda import arguments, streams
from kernelcache.adapters.cuda.images import Function, Images
from kernelcache.migrations.older_kernels import type_code

_COOPERATIVE, _CLUSTER, _DEPENDENT_LAUNCH = 2, 4, 6  # CUlaunchAttributeID
_ATTRIBUTE = struct.Struct("I4x3I52x")  # CUlaunchAttribute
_CONFIG = struct.Struct("7IPPI4x")  # CUlaunchConfig


@dataclass(frozen=True)
class Attributes:
    """The driver's figures for a kernel on one GPU. Memory is in bytes."""

    # In the order of CUfunction_attribute.
    max_threads: int
    shared_memory: int
    constant_memory: int
    local_memory: int
    registers: int
    occupancy: Callable[..., int] = field(repr=False, compare=False)
    """Given `block` and `shared=0`, the most blocks that one multiprocessor holds at once."""


class DeviceKernel:
    def __init__(self, images: Images, name: str) -> None:
        self._images, self._driver = images, images.driver
        self._functions: dict[tuple[int, int], Function] = {}
        self._cupy_kinds: dict[int, tuple[Any, Any, Any]] = {}
        self.codes = [Code(type_code(code)) for code in images.codes(name) or ()]
        self.__name__ = name

    def __call__(
        self,
        *args: Any,
        grid: Any = None,
        block: Any = None,
        shared: int = 0,
        stream: Any = None,
        cluster: Any = None,
        cooperative: bool = False,
        pdl: bool = False,
    ) -> None:
        """Launch the kernel. An empty grid launches nothing, and `cluster` must divide `grid`.

        Without `cooperative`, `this_grid().sync()` traps and destroys the CUDA context. The largest
        cooperative grid is `attributes.occupancy(block)` times the number of multiprocessors.
        """
        name, driver = self.__name__, self._driver
        if len(args) != len(self.codes):
            raise TypeError(f"{name}: takes {len(self.codes)} arguments, got {len(args)}")
        if grid is None or block is None:
            raise TypeError(f"{name}: needs grid= (in blocks) and block= (in threads)")
        blocks = arguments.dimensions(grid, f"{name}: grid")
        shape = [*blocks, *arguments.dimensions(block, f"{name}: block")]
        shared = self._shared(shared)
        extras = [(_COOPERATIVE, 1, 0, 0)] * bool(cooperative)
        extras += [(_DEPENDENT_LAUNCH, 1, 0, 0)] * bool(pdl)
        if cluster is not None:
            sizes = arguments.dimensions(cluster, f"{name}: cluster")
            if 0 in sizes or any(map(operator.mod, blocks, sizes)):
                raise ValueError(f"{name}: grid={grid} is not a multiple of cluster={cluster}")
            extras.append((_CLUSTER, *sizes))
        given = [
            (code, value, f"{name}: argument {index}")
            for index, (code, value) in enumerate(zip(self.codes, args, strict=True), 1)
        ]
        places = [arguments.place(v, where, driver) for c, v, where in given if c.kind == POINTER]
        devices = {each.device for each in places if each.device is not None}
        if len(devices) > 1:
            raise ValueError(f"{name}: the tensors are on different devices, {sorted(devices)}")
        device = devices.pop() if devices else driver.current()
        queue = (
            arguments.stream_for(places, device) if stream is None else self.stream_handle(stream)
        )
        values = [
            bytes(ctypes.c_void_p(arguments.address(code, value, where, queue, device, driver)))
            if code.kind == POINTER
            else arguments.by_value(code, value, where)
            for code, value, where in given
        ]
        if 0 not in blocks and (
            status := self._launch(device, shape, shared, queue, values, extras)
        ):
            self.fail(status, *shape)

    @property
    def attributes(self) -> Attributes:
        """On the current GPU."""
        driver = self._driver
        device = driver.current()

        def ask(function: str, shared: int, arrange: Callable[[Any], Sequence[Any]]) -> int:
            handle = ctypes.c_void_p(self.prepare(device, shared)[0])
            with driver.on(device):
                return driver.integer(function, *arrange(handle))

        def figure(number: int) -> int:
            return ask("cuFuncGetAttribute", 0, lambda handle: (number, handle))

        def occupancy(block: Any, shared: int = 0) -> int:
            threads = math.prod(arguments.dimensions(block, f"{self.__name__}: block"))
            return ask(
                "cuOccupancyMaxActiveBlocksPerMultiprocessor",
                self._shared(shared),
                lambda handle: (handle, threads, ctypes.c_size_t(shared)),
            )

        return Attributes(figure(0), figure(1), figure(2), figure(3), figure(4), occupancy)

    def effects(self) -> Writes | str:
        return codes.effects(Code(VOID), self.codes)

    def _shared(self, shared: int) -> int:
        if not 0 <= (size := operator.index(shared)) < 2**31:
            raise ValueError(f"{self.__name__}: shared must be a number of bytes, got {shared}")
        return size

    def _launch(
        self,
        device: int,
        shape: Sequence[int],
        shared: int,
        stream: int,
        values: Sequence[bytes],
        extras: Sequence[tuple[int, int, int, int]],
    ) -> int:
        """Gives the driver's status."""
        library, (handle, context, _) = self._driver.library, self.prepare(device, shared)
        function, table = ctypes.c_void_p(handle), (ctypes.c_char_p * len(values))(*values)
        with self._driver.on(device, context):
            if not extras:
                queue = ctypes.c_void_p(stream)
                return int(library.cuLaunchKernel(function, *shape, shared, queue, table, None))
            if not hasattr(library, "cuLaunchKernelEx"):
                raise RuntimeError(
                    f"{self.__name__}: cluster, cooperative and pdl need a driver for CUDA 11.8"
                )
            packed = b"".join(_ATTRIBUTE.pack(*extra) for extra in extras)
            kept = ctypes.create_string_buffer(packed)
            config = _CONFIG.pack(*shape, shared, stream, ctypes.addressof(kept), len(extras))
            return int(library.cuLaunchKernelEx(config, function, table, None))

    # The rest is shared with launcher.h, which calls it by name.

    def pointer(self, index: int, value: Any) -> tuple[int, int, int]:
        """A tensor's address, device and current stream.

        A CuPy array like the last one here skips most of the checks. It comes here if cupy.h does
        not know its dtype, and always from the launcher that 0.2.0 stored.
        """
        if (known := self._cupy_kinds.get(index)) and type(value) is known[0]:
            _, dtype, current_stream = known
            if value.dtype is dtype and value._c_contiguous:  # noqa: SLF001 - `flags` is slow.
                data = value.data
                return data.ptr, data.device_id, current_stream(data.device_id).ptr
        where = f"{self.__name__}: argument {index + 1}"
        device, stream, _ = arguments.place(value, where, self._driver)
        if device is None or stream is None:  # The launcher then hands the call to `__call__`.
            raise TypeError(f"{where} must be exported for the launch's stream")
        found = arguments.address(self.codes[index], value, where, stream, device, self._driver)
        if streams.is_cupy(value) and hasattr(value, "_c_contiguous"):
            current_stream = sys.modules["cupy"].cuda.get_current_stream
            self._cupy_kinds[index] = (type(value), value.dtype, current_stream)
        return found, device, stream

    def packed(self, index: int, value: Any) -> bytes:
        return arguments.by_value(self.codes[index], value, self.__name__)

    def default_place(self) -> tuple[int, int]:
        """The device and the stream for a launch with no tensor."""
        device = self._driver.current()
        return device, streams.of_either(device)

    def stream_handle(self, stream: Any) -> int:
        return arguments.stream_handle(stream, f"{self.__name__}: stream")

    def prepare(self, device: int, shared: int) -> tuple[int, int, int]:
        """The function, the context to launch it in, and its limit of dynamic shared memory."""
        place = device, self._driver.module_space(device)
        function = self._functions.get(place)
        if function is None or shared > function.shared_limit:
            function = self._functions[place] = self._images.function(self.__name__, device, shared)
        return function.handle, self._driver.context(device), function.shared_limit

    def primary_context(self, device: int) -> int:
        return self._driver.primary(device)

    def fail(self, status: int, *shape: int) -> None:
        raise RuntimeError(
            f"{self.__name__}: the launch with grid={shape[:3]}, block={shape[3:]} failed: "
            f"{self._driver.error_text(status)}"
        )
