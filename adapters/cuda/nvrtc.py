"""The `nvrtc` backend: device code to a cubin or PTX on disk, loaded by the driver."""

from pathlib import Path

from kernelcache.adapters.calls.symbols import check_function_names
from kernelcache.adapters.cuda import releases
from kernelcache.adapters.cuda.advice import with_advice
from kernelcache.adapters.cuda.architectures import CudaArch
from kernelcache.adapters.cuda.images import Images
from kernelcache.adapters.cuda.launcher import SPEC, Launcher
from kernelcache.adapters.cuda.libnvrtc import NvrtcLibrary, installed
from kernelcache.adapters.cuda.platform import Cuda
from kernelcache.adapters.cuda.variables import Variable
from kernelcache.adapters.interface import Backend, Loaded, Plan, Request
from kernelcache.adapters.platforms import Target
from kernelcache.adapters.shared_library.backend import BINDING_ABI
from kernelcache.adapters.sources import check_format
from kernelcache.base.forks import cached_property
from kernelcache.base.hashes import join
from kernelcache.base.versions import parse_version
from kernelcache.cache.action import Library, Needs, Outputs
from kernelcache.errors import LoadError, SpecError, ToolchainError
from kernelcache.migrations import older_kernels


class Nvrtc(Backend):
    platform: Cuda

    def describe(self) -> str:
        chosen = [self._choose(target)[0] for target in self.platform.own_targets()]
        used = chosen or [next(installed(self.context))]
        return ", ".join(dict.fromkeys(f"NVRTC {each.release} ({each.path})" for each in used))

    def needs(self, target: Target) -> Needs:
        return self._prepare(target)[0]

    def plan(self, request: Request) -> Plan:
        spec = request.spec
        if spec.link_flags:
            raise SpecError("nvrtc links nothing; remove link_flags, or use backend='tvm_ffi'")
        check_function_names(spec.functions)
        for unit in request.units:
            check_format(unit, {"cu", "cuda", "source"}, {"cubin", "ptx"})
        flags, (needs, compiler, target) = request.read_flags(), self._prepare(request.target)
        request = request.aimed_at(target, needs)
        if any(unit.payload is not None for unit in request.units):  # Not NVRTC's own image.
            needs.obstacle = lambda record: None

        def build(folder: Path) -> Outputs:
            from kernelcache.adapters.cuda.programs import build

            assert compiler is not None
            return build(compiler, request, flags, self.context.stamps, folder)

        return Plan(
            **request.keyed(needs, flags.roots, flags=join(flags.compile)),
            build=with_advice(build),
            load=lambda library: self._load(request.target, library),
            support=[SPEC],
        )

    def _load(self, target: Target, library: Library) -> Loaded:
        if why := self.platform.mismatch(target):
            raise LoadError(why)
        images = Images(self.platform, library)
        images.preload(target.device)

        def member(name: str) -> object:
            is_kernel = images.codes(name) is not None
            return self._launcher.kernel(images, name) if is_kernel else Variable(images, name)

        return Loaded(images, member)

    def _prepare(self, target: Target) -> tuple[Needs, NvrtcLibrary | None, Target]:
        needs = self._on(target, Needs(abi=BINDING_ABI, compatible=older_kernels.COMPATIBLE))
        if target not in self._chosen:
            try:
                self._chosen[target] = self._choose(target)
            except ToolchainError as error:
                self._chosen[target] = error
        if isinstance(chosen := self._chosen[target], ToolchainError):
            needs.missing_tool = chosen
            return needs, None, target
        compiler, built = chosen
        needs.toolchain, needs.roots = compiler.identity, compiler.roots
        return needs, compiler, built

    def _choose(self, target: Target) -> tuple[NvrtcLibrary, Target]:
        """The first NVRTC that the driver can run and that knows the target, and what it builds.

        Failing that, one that builds an older architecture, or one that builds for other machines.
        """
        second_best, errors = [], []
        for compiler in installed(self.context):
            try:
                built = self.platform.buildable(target, compiler.identity, compiler.archs)
            except ToolchainError as error:
                errors.append(error)
                continue
            driver, release = self.platform.release, parse_version(compiler.release, 2)
            archs = [CudaArch.parse(name) for name in built.archs]
            too_new = bool(driver) and releases.oldest_driver(release, archs) > driver
            if built == target and not too_new:
                return compiler, built
            second_best.append((compiler, built))
        if not second_best:
            raise errors[0]
        return second_best[0]

    @cached_property
    def _chosen(self) -> dict[Target, tuple[NvrtcLibrary, Target] | ToolchainError]:
        return {}

    @cached_property
    def _launcher(self) -> Launcher:
        return Launcher(self.context, self.platform.driver)
