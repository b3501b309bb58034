"""NVIDIA's management library, which names the GPUs without starting CUDA."""

import ctypes
from functools import cache

_NAME_BYTES = 96  # NVML_DEVICE_NAME_V2_BUFFER_SIZE


@cache
def models() -> frozenset[str]:
    """Of all the GPUs in this machine or container. Empty if the library cannot say."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return frozenset()
    count, device, names = ctypes.c_uint(), ctypes.c_void_p(), set()
    name = ctypes.create_string_buffer(_NAME_BYTES)
    if not nvml.nvmlInit_v2():
        nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
        for index in range(count.value):
            if not (
                nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(device))
                or nvml.nvmlDeviceGetName(device, name, _NAME_BYTES)
            ):
                names.add(name.value.decode(errors="replace"))
        nvml.nvmlShutdown()
    return frozenset(names)
