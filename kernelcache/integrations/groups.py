"""`FileGroup`: files that a framework built, stored under the framework's own key."""

import os
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

from kernelcache.adapters.platforms import architecture_abi
from kernelcache.adapters.toolchain.input_recorder import InputRecorder
from kernelcache.base import host
from kernelcache.base.scratch import Scratch
from kernelcache.cache.action import Action, Inputs, Label, Outputs
from kernelcache.cache.hit import Hit
from kernelcache.default import default_cache
from kernelcache.errors import SpecError, StoreError, ToolchainError
from kernelcache.integrations.named_files import as_library, copy_out, stored_names
from kernelcache.manager import KernelCache
from kernelcache.store.files import Damaged

Files = dict[str, Path]
Content = bytes | os.PathLike[str]
PathName = str | os.PathLike[str]

# The file that `ls` shows as a group's library, where it has one of these.
_BINARIES = (".so", ".dylib", ".cubin", ".hsaco", ".metallib")


class FileGroup:
    """One entry of the store. Its files are stored, checked and evicted together.

    `framework` and `key` find it, and `name` labels it. It fits where `toolchain` is equal, or is
    None for want of a compiler, and where the GPU architectures in `target`, if any, are equal.
    Set `native` if the files suit only this CPU model, and `pickles` if reading them runs code that
    they hold. `roots` names folders that may move, for the `inputs` of `put`.

    Paths that come back are the store's own: read-only, and named by content with the original
    suffix. Read them at once, since an eviction can take them.
    """

    def __init__(
        self,
        framework: str,
        key: str,
        *,
        name: str | None = None,
        target: str = "cpu",
        toolchain: Mapping[str, str] | None = MappingProxyType({}),
        native: bool = False,
        pickles: bool = False,
        roots: Mapping[str, PathName] = MappingProxyType({}),
        cache: KernelCache | None = None,
    ) -> None:
        texts = [framework, key, target, name or "", *(toolchain or {}).values(), *roots]
        if not (framework and key and all(isinstance(text, str) for text in texts)):
            raise SpecError(
                "a FileGroup needs a framework and a key; they, the name, the target and the "
                f"toolchain's values must be text, not {texts!r}"
            )
        self.name = name or key[:12]
        self.target = target
        self._pickles = pickles
        self._builds = (cache or default_cache()).builds
        self._missed_at: float | None = None
        self._recorder: InputRecorder | None = None
        self._open_claims = 0
        abi = host.platform_abi() | ({"cpu": host.cpu_identity()} if native else {})
        archs = architecture_abi(target)[0]
        self._action = Action(
            label=Label(self.name, target, framework),
            parts={"framework": framework, "key": key}
            | ({"roots": " ".join(sorted(roots))} if roots else {}),
            roots={f"group {root}": os.path.abspath(folder) for root, folder in roots.items()},
            toolchain=dict(toolchain or {}),
            missing_tool=ToolchainError("no compiler") if toolchain is None else None,
            abi=abi | archs,
            compatible={
                "libc": host.no_newer_than(abi["libc"]),
                "arch": lambda built: not (built and archs),  # Either side may name none.
            },
        )

    def get(self) -> Files | None:
        """The files by name, all of them whole; or None. A miss is subject to `on_miss`."""
        with self.claim() as files:
            return files

    @contextmanager
    def claim(self) -> Iterator[Files | None]:
        """Like `get`; but after a miss, others who claim this group wait for the block to end."""
        with self._claim() as hit:
            yield None if hit is None else self._files(hit)

    def copy_to(self, folder: PathName) -> bool:
        """Write the files below `folder`, with their names and executable bits. False on a miss."""
        with self._claim() as hit, suppress(Damaged):
            if hit is None:
                return False
            for name, stored_as in stored_names(hit).items():
                try:
                    copy_out(hit, name, stored_as, Path(folder))
                except OSError as error:
                    raise StoreError(f"cannot write {name} to {folder}: {error}") from error
            return True
        return False

    def put(self, files: Mapping[str, Content], inputs: Iterable[PathName] = ()) -> Files:
        """Store bytes or files by name, in place of any earlier ones, and return their paths.

        A change to a file in `inputs` makes a miss. If the store cannot take the files, it warns
        once and returns copies that last until exit.
        """
        seconds = 0.0 if self._missed_at is None else time.monotonic() - self._missed_at
        self._missed_at = None
        label = replace(self._action.label, name=self.name, target=self.target)
        with Scratch() as scratch:
            paths = _copies(files, scratch.path)
            main = min(paths, key=lambda name: (not name.endswith(_BINARIES), name))
            outputs = Outputs(as_library(paths, main, pickles=self._pickles), self._inputs(inputs))
            return self._files(
                self._builds.put(replace(self._action, label=label), outputs, seconds)
            )

    @contextmanager
    def _claim(self) -> Iterator[Hit | None]:
        with ExitStack() as stack:
            found = None
            with suppress(ToolchainError):  # The framework knows whether it needs that compiler.
                on_miss = self._builds.settings.on_miss
                found = stack.enter_context(self._builds.claim(self._action, on_miss))
            if not self._open_claims:
                self._recorder = None
            if not isinstance(found, Hit):
                self._missed_at, found = time.monotonic(), None
                if self._recorder is None:  # Until `put`, an edit to an input spoils the build.
                    self._recorder = InputRecorder(self._builds.stamps, self._action.roots, {})
            self._open_claims += 1
            try:
                yield found
            finally:
                self._open_claims -= 1

    def _inputs(self, paths: Iterable[PathName]) -> Inputs:
        roots = self._action.roots
        recorder = self._recorder or InputRecorder(self._builds.stamps, roots, {})
        self._recorder = None
        for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
            if not os.path.isfile(path):
                raise SpecError(f"the input {os.fspath(path)} is not a file")
            recorder.reported(str(Path(path).absolute()), ())
        return recorder.finish()

    def _files(self, hit: Hit) -> Files:
        hit = self._builds.usable(hit)
        return {name: hit.path(stored_as) for name, stored_as in stored_names(hit).items()}


def _checked_name(name: object) -> str:
    if not (isinstance(name, str) and name.isprintable()) or {"", ".", ".."} & {*name.split("/")}:
        raise SpecError(
            f"a file in a FileGroup needs a plain file name, or one below a folder, not {name!r}"
        )
    return name


def _copies(files: Mapping[str, Content], folder: Path) -> Files:
    if not files:
        raise SpecError("a FileGroup needs at least one file")
    paths = {}
    for index, (name, content) in enumerate(files.items()):
        if clash := files.keys() & set(map(str, Path(_checked_name(name)).parents)):
            raise SpecError(f"{clash.pop()} cannot be both a file and the folder of {name}")
        if not isinstance(content, bytes | bytearray | os.PathLike):
            raise SpecError(
                f"{name} must be given as bytes or a Path, not {type(content).__name__}"
            )
        if isinstance(content, os.PathLike) and not os.path.isfile(content):
            raise SpecError(f"{name} was given as {os.fspath(content)}, which is not a file")
        path = paths[name] = folder / f"{index}{Path(name).suffix}"
        try:
            if isinstance(content, os.PathLike):
                shutil.copy(content, path)
            else:
                path.write_bytes(content)
        except OSError as error:
            raise StoreError(
                f"cannot copy {name}: {error}; set TMPDIR to one with space"
            ) from error
    return paths
