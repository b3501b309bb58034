"""One NVRTC build: the program's text, its headers, and an image for each architecture.

NVRTC does not say which headers it read. So every header that any directive can reach counts,
whichever way the conditionals go. If a macro builds a header's name with `#` or `##`, the kernel is
built but not stored.
"""

import os
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from kernelcache.adapters.calls.symbols import BINDING_FILE
from kernelcache.adapters.cuda.architectures import CudaArch
from kernelcache.adapters.cuda.libnvrtc import Job, NvrtcLibrary, Program
from kernelcache.adapters.interface import Request
from kernelcache.adapters.shared_library.backend import INCLUDE
from kernelcache.adapters.shared_library.binding import shielded
from kernelcache.adapters.shared_library.translation import line_directive
from kernelcache.adapters.sources import Unit
from kernelcache.adapters.toolchain import directives
from kernelcache.adapters.toolchain.arguments import Role, macros, parse, values
from kernelcache.adapters.toolchain.flags import Flags
from kernelcache.adapters.toolchain.headers import SearchPath, Text, trace_headers
from kernelcache.adapters.toolchain.input_recorder import InputRecorder
from kernelcache.adapters.toolchain.lexer import code_only
from kernelcache.adapters.toolchain.roots import Root, linked_place, with_folders
from kernelcache.base.stamps import Stamps
from kernelcache.cache.action import Library, Outputs
from kernelcache.errors import CompileError, SpecError

_CONDITIONAL = re.compile(r"(?:#|%:)\s*if")
# The kernel's clock ticks at 100 Hz or more.
_OVER_A_TICK_NS = 20_000_000
_C_HEADERS = ("kernelcache", "nvrtc")  # A root, and the folder in it that has <stdint.h>.
# It defines CUtensorMap, and declares host functions that NVRTC takes only as device ones.
_DRIVER_HEADER = re.compile(r'include\s*+[<"]cuda\.h[>"]')
_EXTERN_C = re.compile(r"\bextern\s*+(?:\"[^\"\n]*+\"\s*+)?__global__\b([^;{}#]*+)\{")
_CALLED = re.compile(r"\b(?!__)(\w++)\s*+\(")
# A kernel whose name is not mangled. In a cubin, each kernel has a section for its parameters.
_ENTRY = re.compile(rb"(?:\.nv\.constant0\.|\.entry )(?!_Z)(\w+)")
_MAGIC = {"cubin": re.compile(rb"\x7fELF"), "ptx": re.compile(rb"(?sm).*?^[^\S\n]*+\.version\s")}


def build(
    compiler: NvrtcLibrary, request: Request, flags: Flags, stamps: Stamps, folder: Path
) -> Outputs:
    system = {"kernelcache": INCLUDE} | compiler.roots
    spec, roots = request.spec, request.roots() | flags.roots
    arguments = parse(flags.compile)
    if values(arguments, Role.ARCHITECTURE):
        raise SpecError("remove -arch from the flags, and name it in the target (cuda:sm_90a)")
    defines = macros(a for a in arguments if a.role is Role.DEFINE) | dict(spec.defines)
    forced = [with_folders(name, roots) for name in values(arguments, Role.FORCED_HEADER)]
    sources = [(Root.SOURCE.at(i), "") if u.folder else None for i, u in enumerate(request.units)]
    scans = [directives.scan(unit.text) for unit in request.units]
    alone = not forced and not any(scan.includes or scan.hides_names for scan in scans)
    # With no header of the user's, which may have been written just now, an earlier start does no
    # harm, and spares the recorder its wait for the clock.
    started = time.time_ns() - _OVER_A_TICK_NS if alone else None
    recorder = InputRecorder(stamps, roots, system, folder, started)
    if why := flags.untracked or _appended_paths(compiler):
        recorder.refuse(why)

    # A name that a macro hides cannot be pointed at the source's folder, so that is searched.
    hiding = [place[0] for place, s in zip(sources, scans, strict=True) if place and s.hides_names]
    first = [*hiding, *request.include_roots()]
    options = [
        *([] if values(arguments, Role.STANDARD) else ["-std=c++17"]),
        *(["-default-device"] * any(_DRIVER_HEADER.search(scan.text) for scan in scans)),
        *(f"-I{roots[root]}" for root in first),
        *(with_folders(word, roots) for word in flags.compile),
        *(f"-I{path}" for path in system.values()),
        f"-I{os.path.join(system[_C_HEADERS[0]], _C_HEADERS[1])}",
        *(f"-D{name}={value}" for name, value in spec.defines.items()),
    ]
    in_source = (name for unit in request.units for name in directives.defined_macros(unit.text))
    glue = shielded("parameters.h", [*defines, *in_source])
    text = "".join(map(_text_of, request.units)) + line_directive(BINDING_FILE) + glue
    plain = alone and not any(_CONDITIONAL.search(scan.text) for scan in scans)
    paths, metadata, commands, log = {}, {}, [], ""
    for arch in map(CudaArch.parse, request.target.archs):
        command = [f"-arch={arch}", *options]
        # Quoted includes are tried beside the program's name, so that is in an empty folder.
        job = Job(text, f"{folder}/empty/program", command, (), arch.ptx)
        names, compiled = _compile(
            partial(compiler.compile, try_minimal=plain), job, spec.functions
        )
        path = paths[str(arch)] = folder / f"{arch}.{'ptx' if arch.ptx else 'cubin'}"
        path.write_bytes(_payload(request) or compiled.image)
        metadata[str(arch)] = {
            name: {
                "symbol": compiled.lowered[name],
                "codes": list(
                    map(int, re.findall(r"Lj(\d+)E", compiled.lowered[_description(name)]))
                ),
            }
            for name in names
        }
        commands.append(["nvrtc", *compiled.options])
        log += compiled.log

    named = (linked_place(name, roots) for name in values(arguments, Role.HEADER_FOLDER))
    search = [*((root, "") for root in first), *filter(None, named), *((r, "") for r in system)]
    search.append(_C_HEADERS)
    texts = [
        *(Text(u.name, u.text, place) for u, place in zip(request.units, sources, strict=True)),
        *(Text(name, f'#include "{name}"') for name in forced),
        Text("a define", " ".join(defines.values())),
        Text("the binding", glue),
    ]
    trace_headers(recorder, texts, SearchPath(search), None, defines)
    main = next(iter(paths))
    library = Library(paths.pop(main), extras=paths, metadata={"main": main, "kernels": metadata})
    return Outputs(library, recorder.finish(), commands, log)


def _compile(
    run: Callable[[Job], Program], job: Job, functions: Iterable[str]
) -> tuple[list[str], Program]:
    """Compile, describing `functions` and every `extern "C"` kernel. Gives their names too.

    NVRTC needs the names beforehand, and only the image lists them surely. So they are guessed from
    the text, and a wrong guess costs another compile.
    """

    def describing(names: set[str]) -> tuple[list[str], Program]:
        expressions = [*sorted(names), *map(_description, sorted(names))]
        return sorted(names), run(replace(job, expressions=expressions))

    named, result = set(functions), None
    heads = _EXTERN_C.findall(code_only(job.text))
    if guessed := {found[1] for found in map(_CALLED.search, heads) if found} - named:
        with suppress(CompileError):
            result = describing(named | guessed)
    names, compiled = result = result or describing(named)
    symbols = {compiled.lowered[name] for name in names}
    if missed := {name.decode() for name in _ENTRY.findall(compiled.image)} - symbols:
        with suppress(CompileError):  # One inside a namespace must be named with it.
            return describing({*names, *missed})
    return result


def _appended_paths(compiler: NvrtcLibrary) -> str | None:
    appended = compiler.identity.get("NVRTC_APPEND_FLAGS", "")
    if values(parse(appended.split()), Role.HEADER_FOLDER, Role.FORCED_HEADER):
        return "NVRTC_APPEND_FLAGS names headers; pass them in include_dirs or flags"
    return None


def _text_of(unit: Unit) -> str:
    name = os.path.join(unit.folder or "", unit.name) if unit.on_disk else unit.name
    folder = unit.folder
    body = directives.point_at_folder(unit.text, folder, folder) if folder else unit.text
    return f"{line_directive(name)}{body}\n\n"


def _description(name: str) -> str:
    detail = "kernelcache::detail"
    return f"{detail}::described<{detail}::Parameters<decltype(&{name})>::codes>"


def _payload(request: Request) -> bytes | None:
    """A hook's binary replaces the image. The source still gives the names and parameters."""
    unit = request.units[0]
    if all(each.payload is None for each in request.units):
        return None
    if len(request.units) > 1 or len(request.target.archs) > 1 or unit.payload is None:
        raise SpecError("a hook can return a cubin or PTX only for one source and one architecture")
    if not _MAGIC[unit.format or ""].match(unit.payload):
        raise CompileError(f"the hook's payload for {unit.name} is not the {unit.format} it claims")
    return unit.payload
