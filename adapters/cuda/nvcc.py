"""Building a shared library with nvcc."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from kernelcache.adapters.cuda.architectures import CudaArch
from kernelcache.adapters.cuda.device_kernels import kernels_in_ptx, refuse_kernels
from kernelcache.adapters.cuda.nvcc_host import compile_host_code
from kernelcache.adapters.cuda.nvcc_passes import KEPT, list_passes
from kernelcache.adapters.shared_library import command_lines, objects
from kernelcache.adapters.shared_library.builder import Builder
from kernelcache.adapters.shared_library.recipe import Glue
from kernelcache.adapters.shared_library.translation import Translation
from kernelcache.adapters.shared_library.workspace import Workspace
from kernelcache.adapters.toolchain import reports
from kernelcache.adapters.toolchain.arguments import (
    Argument,
    Role,
    optimizes,
    parse_for_linker,
    words_of,
)
from kernelcache.cache.action import Outputs
from kernelcache.errors import SpecError

_SOURCE = "kc.unit.cu"
# nvcc runs its passes through a shell, and splits values at commas.
_PLAIN_VALUE = re.compile(r"[\w.+-]*", re.ASCII)
_PLAIN_PATHS = re.compile(r"[\w./=+@-]*")
_SHELL_SYNTAX = re.compile(r"[$`;&|<>(){}\\'\"\n*?!#]")
# A relocatable object calls a function of this name, which only a device link defines.
_REGISTERS = b"__cudaRegisterLinkedBinary_"
_HOST_SUFFIXES = (".cc", ".cpp", ".cxx", ".c++", ".c")


class NvccBuilder(Builder):
    def build(self, glue: Sequence[Glue], folder: Path) -> Outputs:
        self._refuse_own_device_link()
        return super().build(glue, folder)

    def compile(self, space: Workspace, source: Translation) -> Outputs:
        if source.unit.is_c or source.unit.suffix.lower() in _HOST_SUFFIXES:
            return super().compile(space, source)
        recipe, defines = self.recipe, self.recipe.request.spec.defines
        given, late = self._given()
        late |= {name: text for name, text in defines.items() if not _PLAIN_VALUE.fullmatch(text)}
        early = {name: text for name, text in defines.items() if name not in late}
        (space.folder / KEPT).mkdir()
        recorder = space.recorder()
        texts = source.write(space, _SOURCE, late)
        for_host = [*command_lines.code_generation(recipe), *source.search_flags]
        for_host += filter(_PLAIN_PATHS.fullmatch, command_lines.debug_paths(space))
        command = [
            *self._nvcc(),
            *([] if any(a.role is Role.STANDARD for a in given) else ["-std=c++17"]),
            *([] if optimizes(words_of(given)) else ["-O3"]),
            *_forwarded([*for_host, "-Xpreprocessor", "-v"]),
            *command_lines.search_flags(recipe),
            *words_of(given),
            *objects.define_flags(early),
            *("--keep", "--keep-dir", KEPT, "-c", _SOURCE, "-o", objects.OBJECT),
        ]

        # Each pass, the host's and every device's, leaves its preprocessed text.
        def preprocessed() -> Iterator[str]:
            return map(space.read, space.folder.glob(f"{KEPT}/*.ii"))

        def trace(log: str) -> None:
            read = dict.fromkeys(chain.from_iterable(map(reports.entered_files, preprocessed())))
            objects.trace(space, recorder, texts, log, list(read), preprocessed, "cuda")

        if passes := list_passes(space, command, f"/{recipe.action.label.name}/{source.shown}"):
            if not passes.run_early(meanwhile=trace).failure:
                compile_host_code(passes, _SOURCE)
            finished = passes.so_far
        elif not (finished := space.run(command)).failure:
            trace(finished.log)
        space.accept(finished, f"compiling {source.unit.name}")
        for ptx in map(space.read, space.folder.glob(f"{KEPT}/*.ptx")):
            refuse_kernels(kernels_in_ptx(ptx, recipe.request.spec.functions))
        return space.built(objects.OBJECT, recorder)

    def link(self, space: Workspace, names: Sequence[str]) -> Outputs:
        """Relocatable device code needs one more object, from a link of its own."""
        if any(_REGISTERS in (space.folder / name).read_bytes() for name in names):
            inputs = [word for word in self._libraries() if not _SHELL_SYNTAX.search(word)]
            command = [*self._nvcc(), "-Xcompiler", "-fPIC", "-dlink", *names, *inputs]
            space.accept(space.run([*command, "-o", "kc.device.o"]), "linking device code")
            names = [*names, "kc.device.o"]
        return super().link(space, names)

    def _libraries(self) -> list[str]:
        """The link's objects, static libraries and their folders, which may hold device code."""
        words = []
        for role, value, (first, *_) in parse_for_linker(self.recipe.flags.link):
            if role in (Role.LIBRARY, Role.LIBRARY_FOLDER):
                words.append(f"{'-l' if role is Role.LIBRARY else '-L'}{value}")
            elif role is Role.OTHER and first.endswith((".a", ".o")) and first[0] != "-":
                words.append(first)
        return words

    def _refuse_own_device_link(self) -> None:
        """Its object names each source's device code by a path, and we compile a copy elsewhere."""
        recipe = self.recipe
        sources = (re.sub(r"\W", "_", unit.name, flags=re.ASCII) for unit in recipe.request.units)
        registers = re.compile(rb"%s\w*_(?:%s)_" % (_REGISTERS, "|".join(sources).encode()))
        for root, name in recipe.flags.link_files:
            content = Path(recipe.flags.roots[root], name).read_bytes()
            if b"link.stub" in content and registers.search(content):
                raise SpecError(
                    f"{name} is the result of `nvcc -dlink` for these sources; remove it from the "
                    "link flags, since kernelcache links device code itself"
                )

    def _nvcc(self) -> list[str]:
        nvcc, host = (tool.command for tool in self.recipe.compilers)
        # -ccbin takes one program, so a launcher before it (ccache) is left out.
        at = max(index for index, word in enumerate(host) if not word.startswith("-"))
        archs = map(CudaArch.parse, self.recipe.request.target.archs)
        return [
            *(*nvcc, "-ccbin", host[at], *_forwarded(host[at + 1 :])),
            *(f"-gencode=arch=compute_{arch.number},code={arch}" for arch in archs),
            "-forward-unknown-to-host-compiler",
        ]

    def _given(self) -> tuple[list[Argument], dict[str, str]]:
        """The flags for nvcc, and apart from them the defines that are safe only in the source."""
        flags, defines = [], {}
        for argument in command_lines.given(self.recipe, "cuda"):
            name, _, value = argument.value.partition("=")
            written = " ".join(argument.words)
            if written[:2] == "-D" and name.isidentifier() and not _PLAIN_VALUE.fullmatch(value):
                defines[name] = value.replace("\n", " ")
            elif argument.role in (Role.ARCHITECTURE, Role.GPU_CODE):
                raise SpecError(
                    f"remove {argument.words[0]} from the flags, and name the architectures in the "
                    "target (target='cuda:sm_80,sm_90a'), so that no other GPU is given this binary"
                )
            elif _SHELL_SYNTAX.search(written):
                raise SpecError(f"nvcc would hand the flag {written!r} to a shell; remove it")
            else:
                flags.append(argument)
        return flags, defines


def _forwarded(host_flags: Sequence[str]) -> list[str]:
    return [word for flag in host_flags for word in ("-Xcompiler", flag)]
