"""The binding's runtime: code that is the same for every kernel, and is linked into each library.

It takes longer to compile than a small kernel, so its object is kept for each compiler. It is kept
as a note, like the compiler's description of itself, and so is never listed, counted or shipped.
"""

import re
from binascii import a2b_base64, b2a_base64
from dataclasses import replace
from pathlib import Path

from kernelcache.adapters.shared_library import command_lines, objects
from kernelcache.adapters.shared_library.recipe import Glue, Recipe
from kernelcache.adapters.shared_library.translation import Translation
from kernelcache.adapters.shared_library.workspace import Workspace
from kernelcache.adapters.sources import Unit
from kernelcache.adapters.toolchain import processes
from kernelcache.adapters.toolchain.arguments import Role, values, words_of
from kernelcache.adapters.toolchain.flags import Flags
from kernelcache.adapters.toolchain.roots import link_name
from kernelcache.base.hashes import digest, join
from kernelcache.cache.action import Inputs, Library, Outputs
from kernelcache.errors import CompileError
from kernelcache.store.inputs import InputSet

# The flags that decide whether two objects can be linked, or where the system's headers are.
_SHARED_FLAG = re.compile(
    r"-m|--?target|-arch|--sysroot|-isysroot|-isystem|-idirafter|-stdlib|--gcc-|-fcf-protection"
)
_EXCEPTION_FLAGS = ("-fexceptions", "-fno-exceptions")


class Runtime:
    def __init__(self, kernel: Recipe, text: str) -> None:
        request, given = kernel.request, list(command_lines.given(kernel))
        self._folders = [*map(link_name, request.include_roots())]
        self._folders += values(given, Role.HEADER_FOLDER)
        self._language = "c" if all(unit.is_c for unit in request.units) else "c++"
        self._source = Translation(Unit("kernelcache runtime", text), 0, Glue())
        words = words_of(argument for argument in given if _SHARED_FLAG.match(argument.words[0]))
        # Optimizing doubles this compile, which is little beside a device compiler's seconds.
        words += ["--for=host", "-O1" if len(kernel.compilers) > 1 else "-O0"]
        if len(kernel.compilers) == 1:  # Or else another compiler's sources may still throw.
            words += (a.words[0] for a in given if a.words[0] in _EXCEPTION_FLAGS)
        self._recipe = replace(
            kernel,
            request=replace(request, spec=request.spec.replace(defines={}, include_dirs=())),
            flags=Flags(words, roots=kernel.flags.roots),
            sdk=replace(kernel.sdk, flags=()),
        )
        flags = command_lines.host_flags(self._recipe, self._language)
        machine = {
            "tools": digest(kernel.action.toolchain),
            "cpu": kernel.action.abi.get("cpu", ""),
        }
        self._name = digest({"text": text, "flags": join([self._language, *flags]), **machine})

    def kept(self, folder: Path) -> Outputs | None:
        """The object, written into `folder`, if it is kept and its headers have not changed."""
        context, roots = self._recipe.context, self._recipe.action.roots
        if not (note := context.notes.read("runtime", self._name)):
            return None
        inputs = Inputs(InputSet(note["user"]), InputSet(note["system"]))
        if any(s.first_change(roots, context.stamps.digest) for s in (inputs.user, inputs.system)):
            return None
        try:
            (path := folder / "kc.runtime.o").write_bytes(a2b_base64(note["object"]))
        except OSError as error:
            raise processes.unwritable(error) from error
        return Outputs(Library(path), inputs)

    def compile(self, parent: Path) -> Outputs:
        """Compile the object in a new folder below `parent`, and keep it."""
        try:
            built = self._compile(self._recipe, parent / "kc.runtime")
        except CompileError as error:
            if not (self._folders and re.search("file not found|No such file", error.log)):
                raise
            # The compiler finds its standard headers only in this kernel's folders. Other kernels
            # may not name those, so the object is not kept.
            words = [*self._recipe.flags.compile, *(f"-I{folder}" for folder in self._folders)]
            recipe = replace(self._recipe, flags=replace(self._recipe.flags, compile=words))
            return self._compile(recipe, parent / "kc.own-runtime")
        if not built.inputs.untracked:
            encoded = b2a_base64(built.library.path.read_bytes()).decode()
            inputs = {"user": built.inputs.user.tree, "system": built.inputs.system.tree}
            self._recipe.context.notes.write("runtime", self._name, {"object": encoded, **inputs})
        return built

    def _compile(self, recipe: Recipe, folder: Path) -> Outputs:
        try:
            folder.mkdir()
        except OSError as error:
            raise processes.unwritable(error) from error
        return objects.Compilation(
            Workspace(recipe, folder), self._source, self._language
        ).plainly()
