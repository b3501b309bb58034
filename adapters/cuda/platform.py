"""NVIDIA's GPUs: those of this machine, and what they mean for a target and a key."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from kernelcache.adapters.cuda import nvml, releases, toolkit
from kernelcache.adapters.cuda.architectures import NAME, CudaArch, parse_all, runs_on
from kernelcache.adapters.cuda.driver import Driver, DriverError
from kernelcache.adapters.platforms import Abi, Target
from kernelcache.adapters.shared_library.recipe import NativePlatform
from kernelcache.adapters.toolchain.arguments import Argument, Role, parse
from kernelcache.adapters.toolchain.compilers import Tool, ToolContext
from kernelcache.base.capacity import GIB
from kernelcache.base.forks import cached_property
from kernelcache.base.stamps import Watch
from kernelcache.errors import SpecError, ToolchainError
from kernelcache.store.records import Record

# Flags that nvcc and a host compiler read alike, or that nvcc passes on to it.
_PORTABLE = re.compile(
    r"-[DUILO]|-l(?!ineinfo|to$|ib$|ink$)|-g\d?$|-std=|-i(system|nclude)|-pthread"
    r"|-W(?!error$|error=[\w-]*(call|launch|this|warnings)|reorder"
    r"|(no-)?(deprecated-gpu|default-stream|ext-lambda|missing-launch))"
    r"|-f(?!tz|mad|atbin|orward-unknown)|-m(arch|tune|cpu|avx|sse|fma|f16c)"
)
# From this release on, a driver runs the same cubins on Tegra chips as on other GPUs.
_ONE_KIND_OF_CUBIN = (13, 2)
_NATIVE = "native"
_MAPS = Path("/proc/self/maps")


class Cuda(NativePlatform):
    """The driver is opened on first need."""

    backends = {
        "tvm_ffi": "kernelcache.adapters.cuda.backends:CudaTvmFfi",
        "nvrtc": "kernelcache.adapters.cuda.nvrtc:Nvrtc",
        "torch_extension": "kernelcache.adapters.cuda.backends:CudaTorchExtension",
    }
    suffixes, header_suffixes = (".cu",), (".cuh",)
    examples, mistaken_for = ("cuda:native", "cuda:sm_90a"), ("gpu",)
    memory = 2 * GIB
    builder = "kernelcache.adapters.cuda.nvcc:NvccBuilder"
    header_roots, library_roots = ("cuda",), ("cudalib",)
    libraries = ("-lcudart_static", "-ldl", "-lrt", "-lpthread")

    @cached_property
    def driver(self) -> Driver:
        return Driver()

    @cached_property
    def gpus(self) -> list[CudaArch]:
        """The architecture of each visible device. Raises DriverError."""
        if not (count := self.driver.count()):
            raise DriverError("the driver sees no GPU")
        alike = self.release >= _ONE_KIND_OF_CUBIN
        return [replace(self.driver.arch(n), takes_desktop_code=alike) for n in range(count)]

    @cached_property
    def release(self) -> releases.Release:
        """The newest CUDA that the driver runs."""
        return releases.of_driver()

    def respell(self, text: str) -> str | None:
        return f"cuda:{text}" if NAME.fullmatch(text.partition(",")[0]) else None

    def read_archs(self, text: str) -> tuple[str, ...]:
        if text.strip() == _NATIVE:
            return (_NATIVE,)
        names = (name.strip().removeprefix("cuda:") for name in text.split(","))
        return tuple(map(str, sorted(set(map(CudaArch.parse, names)))))

    def resolve(self, target: Target, watch: Watch) -> Target:
        """Give plain `cuda` or `cuda:N` that GPU's architecture, keeping its number in `device`.

        `cuda:native` gets it with the features that only that GPU has, from Hopper on.
        """
        native = target.archs == (_NATIVE,)
        if target.archs and not native:
            return target
        try:
            gpus = self.gpus
        except DriverError as error:
            raise SpecError(
                f"target '{target}' means this machine's GPU, but {error}; to build without one, "
                "name an architecture: target='cuda:sm_90', or 'cuda:sm_80,sm_90a' for several"
            ) from None
        device = target.device
        if device is None and len(set(gpus)) > 1:
            device = self.driver.current()
            watch.require(lambda: gpus[self.driver.current()] == gpus[device or 0])
        if (device := device or 0) >= len(gpus):
            raise SpecError(f"there is no cuda:{device}; this process sees {len(gpus)} GPU(s)")
        return Target(
            "cuda", (f"{gpus[device]}{'a' * (native and gpus[device].major >= 9)}",), device
        )

    def abi(self, target: Target) -> Abi:
        def fits(built: str) -> bool:
            if target.archs == (_NATIVE,):  # Not resolved, so no GPU is known.
                return False
            if target.device is not None and target.archs[0].endswith("a"):  # Resolved `native`.
                return target.archs[0] in built.split(",")
            if target.device is not None and str(gpu := self.gpus[target.device]) in target.archs:
                return runs_on(built, gpu)
            return all(runs_on(built, CudaArch.parse(name)) for name in target.archs)

        return {"arch": ",".join(target.archs)}, {"arch": fits}

    def mismatch(self, target: Target) -> str | None:
        advice = "build() stores a kernel without loading it"
        try:
            gpus = self.gpus
        except DriverError as error:
            return f"{target} needs a GPU to load, but {error}; {advice}"
        if any(runs_on(",".join(target.archs), gpu) for gpu in gpus):
            return None
        here = ", ".join(sorted(set(map(str, gpus))))
        return f"{target} does not run on this machine's {here}; use target='cuda' ({advice})"

    def obstacle(self, target: Target, record: Record) -> str | None:
        built = releases.of_toolchain(record.toolchain)
        if needed := self._newer_driver(built, record.abi.get("arch", ""), target.device):
            return (
                f"it was built with CUDA {releases.dotted(built)} and {self._needing(needed)}; "
                f"upgrade the driver, or build it with CUDA {releases.dotted(self.release)}"
            )
        return None

    def buildable(
        self, target: Target, identity: Mapping[str, str], known: Sequence[str]
    ) -> Target:
        """What a compiler that lists the architectures `known` builds for `target`.

        For a GPU of this machine that is newer than the compiler, that is an older architecture.
        Raises ToolchainError if it cannot build one, or if this GPU's driver would refuse it.
        """
        name = identity.get("nvcc") or identity["compiler"]
        release, listed = releases.of_toolchain(identity), parse_all(",".join(known))
        for arch in map(CudaArch.parse, target.archs):
            if releases.can_build(arch, release, listed):
                continue
            older = target.device is not None and releases.stand_in(arch, listed)
            if not older:
                advice = "use a newer CUDA, or name an older architecture"
                if listed and arch < min(listed):
                    advice = f"use an older CUDA; for NVRTC 12, {releases.extra((12,))}"
                raise ToolchainError(f"{name} cannot build for {arch}; {advice}")
            target = target._replace(archs=(str(older),))
        archs = ",".join(target.archs)
        if target.device is not None and (
            needed := self._newer_driver(release, archs, target.device)
        ):
            how = "set CUDA_HOME to one" if "nvcc" in identity else releases.extra(self.release)
            raise ToolchainError(
                f"what {name} builds {self._needing(needed)}; upgrade the driver, or use a "
                f"compiler of CUDA {releases.dotted(self.release)}: {how}"
            )
        return target

    def own_targets(self) -> list[Target]:
        """What `cuda:N` means, for each GPU here."""
        with suppress(DriverError):
            return [Target("cuda", (str(gpu),), n) for n, gpu in enumerate(self.gpus)]
        return []

    def _newer_driver(
        self, built: releases.Release, archs: str, device: int | None
    ) -> releases.Release:
        """The driver that a binary needs, if only this one's age keeps it from running here."""
        if not (built and self.release) or built <= self.release:
            return ()
        images = parse_all(archs)
        if built[0] == self.release[0] and not any(image.ptx for image in images):
            return ()  # Known without initializing the driver.
        try:
            gpus = self.gpus if device is None else [self.gpus[device]]
        except DriverError:
            return ()
        usable = [image for image in images if any(map(image.runs_on, gpus))]
        needed = releases.oldest_driver(built, usable)
        return needed if usable and needed > self.release else ()

    def _needing(self, needed: releases.Release) -> str:
        return (
            f"needs a driver for CUDA {releases.dotted(needed)}, "
            f"but this one is for CUDA {releases.dotted(self.release)}"
        )

    def architectures(self) -> set[str]:
        return {target.archs[0] for target in self.own_targets()}

    def model(self) -> str:
        if len(models := nvml.models()) == 1:  # A process that starts CUDA can no longer fork.
            return min(models)
        with suppress(DriverError):
            return self.driver.name(self.driver.current())
        return super().model()

    def driver_release(self) -> str:
        """The driver tells only its CUDA release. The name of its file has the rest."""
        with suppress(OSError):
            if self.release:
                named = re.findall(rb"/libcuda\.so\.(\d+\.[\d.]+)", _MAPS.read_bytes())
                return b"".join(named[:1]).decode() or f"for CUDA {releases.dotted(self.release)}"
        return super().driver_release()

    def devices(self) -> list[str]:
        try:
            lines = [f"cuda:{n}: {self.driver.name(n)} ({gpu})" for n, gpu in enumerate(self.gpus)]
            return [*lines, f"cuda driver: for CUDA {releases.dotted(self.release) or 'unknown'}"]
        except DriverError as error:
            return [f"cuda: none, {error}"]

    def find_compilers(self, context: ToolContext) -> list[Tool]:
        return toolkit.find_compilers(context)

    def target_for(self, target: Target, compilers: Sequence[Tool]) -> Target:
        return self.buildable(target, compilers[0].identity, compilers[0].archs)

    def for_host(self, argument: Argument) -> list[Argument]:
        if argument.role is Role.FOR_HOST:
            return parse(re.split(r"[, ]+", argument.value))
        return [argument] if _PORTABLE.match(argument.words[0]) else []


PLATFORM = Cuda
