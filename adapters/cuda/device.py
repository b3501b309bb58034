"""The GPUs of this machine, asked through the driver itself so that no package is needed."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

from kernelcache.errors import SpecError
from kernelcache.stamps import Watch
from kernelcache.target import CudaArch, Target

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CUdevice_attribute


class NoGpu(Exception):
    """Why there is no GPU to ask."""


class Driver:
    """libcuda, initialized. Raises NoGpu."""

    def __init__(self) -> None:
        try:
            self.library = ctypes.CDLL("libcuda.so.1")
        except OSError:
            raise NoGpu("there is no NVIDIA driver (libcuda.so.1)") from None
        self._call("cuInit", 0)

    def count(self) -> int:
        return self._integer("cuDeviceGetCount")

    def current(self) -> int:
        """The device that an unqualified `cuda` means to this thread."""
        torch = sys.modules.get("torch")
        # torch can have a current device that has no context yet.
        if torch is not None and hasattr(torch, "cuda") and torch.cuda.is_initialized():
            return int(torch.cuda.current_device())
        device = ctypes.c_int()
        return 0 if self.library.cuCtxGetDevice(ctypes.byref(device)) else device.value

    def arch(self, device: int) -> CudaArch:
        major = self._integer("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
        return CudaArch(major, self._integer("cuDeviceGetAttribute", _CAPABILITY_MINOR, device))

    def name(self, device: int) -> str:
        name = ctypes.create_string_buffer(256)
        self._call("cuDeviceGetName", name, len(name), device)
        return name.value.decode(errors="replace")

    def _integer(self, function: str, *arguments: int) -> int:
        value = ctypes.c_int()
        self._call(function, ctypes.byref(value), *arguments)
        return value.value

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self.library, function)(*arguments):
            text = ctypes.c_char_p()
            self.library.cuGetErrorString(status, ctypes.byref(text))
            raise NoGpu(f"{function} says: {(text.value or b'error').decode()} ({status})")


class Gpus:
    """A backend's view of the GPUs. The driver is opened on first need."""

    def __init__(self) -> None:
        self._archs: list[CudaArch] | None = None

    def archs(self) -> list[CudaArch]:
        """Of each visible device. Raises NoGpu."""
        if self._archs is None:
            self._driver = Driver()
            self._archs = list(map(self._driver.arch, range(self._driver.count())))
        if not self._archs:
            raise NoGpu("the driver sees no GPU")
        return self._archs

    def resolve(self, target: Target, watch: Watch) -> Target:
        """Give plain `cuda` or `cuda:N` that GPU's architecture, keeping its number in `device`."""
        if target.archs:
            return target
        try:
            archs = self.archs()
        except NoGpu as error:
            raise SpecError(
                f"target 'cuda' means this machine's GPU, but {error}; to build without one, "
                "name an architecture: target='cuda:sm_90', or 'cuda:sm_80,sm_90a' for several"
            ) from None
        device = target.device
        if device is None and len(set(archs)) > 1:
            device = self._driver.current()
            watch.require(lambda: archs[self._driver.current()] == archs[device or 0])
        if (device := device or 0) >= len(archs):
            raise SpecError(f"there is no cuda:{device}; this process sees {len(archs)} GPU(s)")
        return Target("cuda", (str(archs[device]),), device)

    def mismatch(self, target: Target) -> str | None:
        """Why a binary for `target` can run on no GPU here; None if it can."""
        advice = "build() stores a kernel without loading it"
        try:
            gpus = self.archs()
        except NoGpu as error:
            return f"{target} needs a GPU to load, but {error}; {advice}"
        if any(runs_on(",".join(target.archs), gpu) for gpu in gpus):
            return None
        here = ", ".join(sorted(set(map(str, gpus))))
        return f"{target} does not run on this machine's {here}; use target='cuda' ({advice})"


def runs_on(archs: str, gpu: CudaArch) -> bool:
    try:
        return any(CudaArch.parse(name).runs_on(gpu) for name in archs.split(","))
    except SpecError:  # Named by a later release.
        return False


def key_by_architecture(
    target: Target,
    parts: dict[str, str],
    abi: dict[str, str],
    compatible: dict[str, Callable[[str], bool]],
) -> None:
    """Make architectures variants of one request. Only "this GPU" accepts another's."""
    parts["target"] = "cuda"
    abi["arch"] = ",".join(target.archs)
    if target.device is not None:
        gpu = CudaArch.parse(target.archs[0])
        compatible["arch"] = lambda built: runs_on(built, gpu)


def describe_gpus() -> list[str]:
    try:
        driver = Driver()
        return [f"cuda:{n}: {driver.name(n)} ({driver.arch(n)})" for n in range(driver.count())]
    except NoGpu as error:
        return [f"cuda: none, {error}"]
