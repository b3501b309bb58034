"""A binary that a framework compiles from C++, stored with the headers that went into it."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from kernelcache.adapters.platforms import architecture_abi
from kernelcache.adapters.toolchain.arguments import (
    HEADER_FOLDERS,
    Argument,
    Role,
    macros,
    parse,
    values,
)
from kernelcache.adapters.toolchain.flags import Flags
from kernelcache.adapters.toolchain.input_recorder import InputRecorder, Place, below
from kernelcache.base import host
from kernelcache.cache.action import Action, Inputs, Label, Library, Outputs
from kernelcache.cache.build_cache import Claim
from kernelcache.cache.hit import Hit
from kernelcache.default import default_cache
from kernelcache.errors import ToolchainError
from kernelcache.manager import KernelCache
from kernelcache.store.files import Damaged
from kernelcache.store.records import LIBRARY


class TracedBinary:
    """One entry. An edit to a header makes a miss, and so does a new one that would hide it.

    `parts` is the key, and holds no path. The headers in `flags.roots` and `user` are checked at
    every look-up. Those in `system` are checked once a process, and not at all if `toolchain` is
    None, which means that there is no compiler here.
    """

    def __init__(
        self,
        label: Label,
        parts: Mapping[str, str],
        flags: Flags,
        *,
        user: Mapping[str, str],
        system: Mapping[str, str],
        toolchain: Mapping[str, str] | None,
        cache: KernelCache | None,
    ) -> None:
        self._builds = (cache or default_cache()).builds
        self._flags, self._system = flags, system
        self._user = {
            name: path for name, path in {**user, **flags.roots}.items() if name not in system
        }
        self._pending: tuple[Claim, InputRecorder] | None = None
        # A header is recorded under one name for its folder, so which names are one folder counts.
        folders = list(map(os.path.realpath, self._user.values()))
        aliases = " ".join(str(folders.index(folder)) for folder in folders)
        abi = host.platform_abi()
        if "=native" in " ".join([*flags.compile, *(toolchain or {}).values()]):
            abi = abi | {"cpu": host.cpu_identity()}
        self._action = Action(
            label=label,
            parts={**parts, "framework": label.backend, "folders": aliases},
            roots={**self._user, **system},
            toolchain=dict(toolchain or {}),
            missing_tool=ToolchainError("no compiler") if toolchain is None else None,
            abi=abi | architecture_abi(label.target)[0],
            compatible={"libc": host.no_newer_than(abi["libc"])},
        )

    @contextmanager
    def claim(self) -> Iterator[bytes | None]:
        """The binary, or None. After a miss, others wait for the block, which should `put` it."""
        builds = self._builds
        with ExitStack() as stack:
            content = None
            with suppress(ToolchainError):  # The framework has its own error for that.
                found = stack.enter_context(builds.claim(self._action, builds.settings.on_miss))
                if isinstance(found, Hit):
                    with suppress(Damaged):  # It was evicted just now.
                        content = found.store.read_blob(found.record.files[LIBRARY])
                else:
                    self._pending = found, InputRecorder(builds.stamps, self._user, self._system)
                    stack.callback(setattr, self, "_pending", None)
            yield content

    def put(
        self,
        binary: Path,
        words: Sequence[str],
        *,
        text: str = "",
        sources: Iterable[Path] = (),
        read: Iterable[str] | None = None,
        linked: Iterable[Place] = (),
        traces: dict[str, Inputs] | None = None,
    ) -> None:
        """Store what the flags in `words` made of `text` or `sources`.

        `read` is the compiler's report. Without one, every header that can be reached counts.
        That walk can take longer than the compile, so `traces` keeps it for texts that are alike.
        """
        from kernelcache.adapters.toolchain.headers import SearchPath, Text, trace_headers

        if self._pending is None:
            return
        claim, recorder = self._pending
        given = _arguments(words)
        listed = ":".join(os.environ.get(name, "") for name in ("CPATH", "CPLUS_INCLUDE_PATH"))
        folders = [
            *values(given, Role.HEADER_FOLDER),
            *filter(None, listed.split(":")),
            *values(given, Role.SYSTEM_HEADER_FOLDER),
        ]
        last = map(self._place, values(given, Role.LAST_HEADER_FOLDER))
        quote = list(map(self._place, values(given, Role.QUOTE_FOLDER)))
        search = [*map(self._place, folders), *((name, "") for name in self._system), *last]
        defines = macros(given)
        texts = [Text("the source", text), Text("a define", " ".join(defines.values()))]
        for path in [*map(str, sources), *values(given, Role.FORCED_HEADER, Role.MACRO_FILE)]:
            folder, name = os.path.split(os.path.abspath(path))
            on_disk = os.path.isfile(path)
            directive = f'#include "{name if on_disk else path}"'
            texts.append(Text("a flag", directive, self._place(folder) if on_disk else None))
        search_path = SearchPath(list(dict.fromkeys(search)), quote)
        shape = None if traces is None or read else _shape(text)
        walk = repr((shape, texts[1:], search_path, defines, self._action.roots))
        earlier = traces.get(walk) if traces and shape else None
        if earlier and self._still_holds(earlier):
            for root, path, _ in earlier.user:
                recorder.note((root, path))
        else:
            earlier = None
            trace_headers(recorder, texts, search_path, read, defines)
        for place in [*self._flags.compile_files, *self._flags.link_files, *linked]:
            recorder.note(place)
        if self._flags.untracked:
            recorder.refuse(self._flags.untracked)
        inputs = recorder.finish()
        if earlier:
            inputs.system.update(earlier.system)
        elif traces is not None and shape and not inputs.untracked:
            traces[walk] = inputs
        self._builds.usable(claim.put(Outputs(Library(binary), inputs, [list(words)])))

    def _still_holds(self, inputs: Inputs) -> bool:
        roots, digest = self._action.roots, self._builds.stamps.digest
        return not any(each.first_change(roots, digest) for each in (inputs.user, inputs.system))

    def _place(self, folder: str) -> Place:
        """By the nearest root that holds it."""
        real = os.path.join(os.path.realpath(folder), "")
        roots = {n: os.path.join(os.path.realpath(p), "") for n, p in self._action.roots.items()}
        holding = [name for name, path in roots.items() if real.startswith(path)] or ["/"]
        name = max(holding, key=lambda name: len(roots.get(name, "")))
        return below((name, ""), real.removeprefix(roots.get(name, "/")))


def _shape(text: str) -> str | None:
    """All in a source that decides which headers it reaches; None if that is hard to say."""
    from kernelcache.adapters.toolchain.directives import scan

    found = scan(text)
    if found.hides_names or found.hazard() or "has_include" in found.text.lower():
        return None
    may_name_one = [each for each in found.definitions if re.match(r'[A-Za-z_"<]', each[2])]
    return repr((found.includes, may_name_one))


def appended_flags(*variables: str) -> list[str]:
    return [word for name in variables for word in shlex.split(os.environ.get(name, ""))]


def _arguments(words: Sequence[str]) -> list[Argument]:
    """With those that nvcc forwards to the host compiler, and each of its lists of folders."""
    found = []
    for argument in parse(words):
        role, value, written = argument
        if role is Role.FOR_HOST:
            found += parse(re.split(r"[, ]+", value))
        elif role in HEADER_FOLDERS and not os.path.isdir(value):
            found += [Argument(role, part, written) for part in value.lstrip("=").split(",")]
        else:
            found.append(argument)
    return found
