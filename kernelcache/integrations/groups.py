"""`FileGroup`: files that a framework built, stored under the framework's own key."""

import functools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, ParamSpec, TypeAlias

from kernelcache.adapters.machine import needs_of_files
from kernelcache.adapters.toolchain.input_recorder import InputRecorder
from kernelcache.base.scratch import Scratch
from kernelcache.cache.action import VARIANT, Action, Check, Code, Inputs, Label, Outputs
from kernelcache.cache.build_cache import BuildCache, Claim
from kernelcache.cache.events import Event
from kernelcache.cache.hit import Hit
from kernelcache.default import default_cache
from kernelcache.errors import SpecError, StoreError, ToolchainError
from kernelcache.integrations.headers import Headers, Trace
from kernelcache.integrations.named_files import Content, Files, as_library, named
from kernelcache.integrations.surroundings import values_here
from kernelcache.manager import KernelCache
from kernelcache.store.files import Damaged
from kernelcache.store.records import LIBRARY

Cache: TypeAlias = KernelCache | None
"""None stands for the default cache."""
PathName: TypeAlias = str | os.PathLike[str]
Accept: TypeAlias = Callable[[Files], object] | None

_NONE: Mapping[str, Any] = MappingProxyType({})
_P = ParamSpec("_P")


def _or_no_files(put: Callable[_P, Files]) -> Callable[_P, Files]:
    def try_put(*args: _P.args, **kwargs: _P.kwargs) -> Files:
        with suppress(StoreError):
            return put(*args, **kwargs)
        return Files()

    return try_put


class FileGroup:
    """One entry of the store. Its files are stored, checked and evicted together.

    docs/reference/file-groups.md describes the arguments. These are the finer points:

    key      A part that is None is left out.
    name     A miss is compared with the entries whose name is the same up to the first `(`.
    target   `cuda:native` is this machine's architecture. If either side names none, they match.
    device   True for this machine's NVIDIA GPU, or else the model's name.
    machine  An entry fits if each fact that it was stored with is equal here, or is None here.
    kind     `support` is a compile that kernels need, and `note` saves time but is no compile.
             `on_miss` and the counts of hits apply only to kernels. `--strict` passes over notes.
    about    A function that returns the mapping spares a hit the work. A fact whose name starts
             with `else ` is told only if no other differs. One that starts with `guarded ` is
             compared only among a key's variants.
    keyed    Packages by name, `python`, `compiler`, `$VARIABLE`, and what `this_machine` takes.
    code     It takes an entry's files, and returns text, bytes or paths by name. A name that starts
             with `if ` is a premise: where it differs, other differences count as not compared.
             Without `code`, all files are compared, or none if there is `pickles` or `device`.

    Set `name` or `target` before `put` if only the compile shows them. That changes how the entry
    is listed and selected, but not where it fits.
    """

    def __init__(
        self,
        framework: str,
        key: str | Mapping[str, str | None],
        *,
        name: str | None = None,
        target: str = "cpu",
        toolchain: Mapping[str, str] | None = _NONE,
        native: bool = False,
        device: bool | str = False,
        machine: Mapping[str, str | None] = _NONE,
        roots: Mapping[str, PathName] = _NONE,
        headers: Headers | None = None,
        pickles: bool = False,
        kind: str = "kernel",
        about: Mapping[str, object] | Callable[[], Mapping[str, object]] = _NONE,
        keyed: Iterable[str] = (),
        code: Code | None = None,
        cache: Cache = None,
    ) -> None:
        given = key if isinstance(key, Mapping) else {"key": key} if key else {}
        parts = {part: text for part, text in given.items() if text is not None}
        texts = [framework, *parts, *parts.values(), target, name or "", *roots]
        texts += [*(toolchain or {}).values(), *filter(None, machine.values())]
        if not (framework and parts and all(isinstance(text, str) for text in texts)):
            raise SpecError(
                "a FileGroup needs a framework and a key; they, the name, the target and the "
                f"values of the toolchain and the machine must be text, not {texts!r}"
            )
        if kind not in ("kernel", "support", "note"):
            raise SpecError(f"a FileGroup's kind is kernel, support or note, not {kind!r}")
        own = {"framework": framework} | ({"roots": " ".join(sorted(roots))} if roots else {})
        own |= {"folders": headers.aliases} if headers else {}
        if taken := parts.keys() & own:
            raise SpecError(f"a part of a FileGroup's key cannot be named {taken.pop()!r}")
        self.name = name or next(iter(parts.values()))[:12]
        self.target = target
        self.headers = headers
        self._pickles, self._facts = pickles, set(machine)
        self._keyed = functools.partial(values_here, tuple(keyed), cache)
        self._builds = (cache or default_cache()).builds
        # From a miss until its `put`: when and why it missed, and a watch for edits to inputs.
        self._missed: Claim | None = None
        self._recorder: InputRecorder | None = None
        self._open_claims = 0
        native |= bool(headers and "=native" in repr([headers.compile, toolchain]))
        # A fact that is None fits any value, so every variant is found.
        needs = needs_of_files(
            target, native=native, device=device, more={**machine, VARIANT: None}
        )
        needs.roots = {f"group {root}": os.path.abspath(path) for root, path in roots.items()}
        needs.roots |= headers.roots | headers.system if headers else {}
        needs.toolchain = dict(toolchain or {})
        needs.missing_tool = ToolchainError("no compiler") if toolchain is None else None
        no_code = "it holds pickles" if pickles else ""
        no_code = no_code or ("it is tuned or made for one device" if device else "")
        self._action = Action(
            **vars(needs),
            label=Label(self.name, target, framework, "support" if kind == "note" else kind),
            parts=parts | own,
            about=functools.cache(lambda: _as_text(about() if callable(about) else about)),
            untracked=headers.untracked if headers else None,
            counted=kind != "note",
            # Other tools are a framework's own release, whose Python must fit what it built.
            exact_tools=not any("compiler" in tool for tool in needs.toolchain),
            check=Check(code, no_code),
        )

    def refuse(self, why: str) -> None:
        """Say that the key cannot cover this build. It then misses, and `put` stores nothing.

        `put({})` counts its build.
        """
        self._action.untracked = why

    def may_vary(self, why: str) -> None:
        """Say that two right builds may differ, so that `run --verify` does not fail for it."""
        self._action.check.varies = why

    @property
    def was_verified(self) -> bool:
        """Whether `run --verify` has seen its `put`. No cache of the framework's should keep it."""
        return self._action.check.is_done

    def get(self, accept: Accept = None) -> Files | None:
        """The files by name, all of them whole; or None. A miss is subject to `on_miss`.

        With `accept`, the files are those of the first variant for which it returns true, and they
        outlast an eviction. Without it they are the store's own, so read them at once.
        """
        with self._claim(accept, held=accept is not None) as files:
            return files

    @contextmanager
    def claim(self, accept: Accept = None) -> Iterator[Files | None]:
        """Like `get`, but the files outlast an eviction. After a miss, others wait for the end.

        The same thread may claim the group again inside the block.
        """
        with self._claim(accept, held=True) as files:
            yield files

    def peek(self, accept: Accept = None) -> Files | None:
        """Like `get`, but a miss is neither reported nor forbidden: no compile need follow it.

        If one does follow, count its miss with `get(lambda files: False)`.
        """
        search = _Search(self._builds, self._action, accept, held=True)
        return search.files if self._builds.peek(search.action, search.want) else None

    @property
    def reason(self) -> str | None:
        """Why the last `get` or `claim` missed, until the next `put`."""
        missed = self._missed
        return self._builds.reason(missed.action, missed.miss) if missed else None

    def skip_build(self) -> bool:
        """After a miss, for code that can run uncompiled: whether it must. It is then counted."""
        if skips := self._builds.settings.on_miss == "eager":
            self._missed = None
            self._builds.left_uncompiled(self._action)
        return skips

    def copy_to(self, folder: PathName) -> bool:
        """Write the files below `folder`, with their names and executable bits. False on a miss."""
        with self.claim() as files:
            if files is not None:
                files.copy_to(folder)
            return files is not None

    def put(
        self,
        files: Mapping[str, Content],
        inputs: Iterable[PathName] | Trace = (),
        *,
        variant: str = "",
        machine: Mapping[str, str] | None = None,
    ) -> Files:
        """Store bytes or files by name, in place of the variant's earlier ones, and return them.

        Call it on the object that missed, which knows when the build began. A change to a file in
        `inputs` makes a miss, and if one has changed since then, nothing is stored. `machine` holds
        the facts that these files assume, if not all of the group's.

        If the store cannot take the files, this warns once and returns copies that last until exit.
        If there is no room for those, it raises StoreError.
        """
        builds, action, missed = self._builds, self._action, self._missed
        self._missed = None
        started, reason = (missed.started, missed.reason) if missed else (time.monotonic(), "")
        abi = {n: v for n, v in action.abi.items() if machine is None or n not in self._facts}
        abi |= {**(machine or {}), **({VARIANT: variant} if variant else {})}
        label = replace(action.label, name=self.name, target=self.target)
        action = replace(action, label=label, abi=abi)
        if action.untracked and not files:
            builds.remember_untracked(action, action.untracked)
            builds.built(action, time.monotonic() - started, reason=reason)
            return Files()
        keyed = self._keyed()
        try:
            with Scratch() as scratch:
                library = as_library(files, scratch.path, pickles=self._pickles, keyed=keyed)
                outputs = Outputs(library, self._inputs(inputs))
                seconds = time.monotonic() - started if missed else 0
                hit = builds.put(action, outputs, seconds, reason)
                held = self._open_claims > 0
                return builds.use_built(
                    action, outputs, hit, lambda hit: named(hit, builds.paths(hit, held=held))
                )
        except StoreError as error:
            builds.warnings.once(label.backend, f"{self.name} was built but not stored: {error}")
            raise

    try_put = _or_no_files(put)
    """Like `put`, for a caller that keeps its own copy. With no room, it returns no files."""

    @contextmanager
    def _claim(self, accept: Accept, *, held: bool) -> Iterator[Files | None]:
        builds, action = self._builds, self._action
        search = _Search(builds, action, accept, held=held)
        on_miss = builds.settings.on_miss if action.kind == "kernel" else "build"
        with ExitStack() as stack:
            found: Hit | Claim | None = None
            with suppress(ToolchainError):  # The framework knows whether it needs that compiler.
                found = stack.enter_context(builds.claim(search.action, on_miss, search.want))
            if not self._open_claims:
                self._recorder = None
            if isinstance(found, Hit):
                self._missed = None
                stack.close()  # This emits the hit, whose time must not include the caller's block.
            else:  # Until `put`, an edit to an input spoils the build.
                self._missed = found or Claim(builds, search.action)
                action.about()  # Before the compile changes what it reads.
                self._recorder = self._recorder or self._new_recorder()
            self._open_claims += 1
            try:
                yield search.files if isinstance(found, Hit) else None
            finally:
                self._open_claims -= 1

    def _new_recorder(self) -> InputRecorder:
        system = self.headers.system if self.headers else {}
        own = {name: path for name, path in self._action.roots.items() if name not in system}
        return InputRecorder(self._builds.stamps, own, system)

    def _inputs(self, given: Iterable[PathName] | Trace) -> Inputs:
        recorder, self._recorder = self._recorder or self._new_recorder(), None
        if callable(given):
            return given(recorder, self._builds.stamps)
        for path in [given] if isinstance(given, str | os.PathLike) else given:
            if not os.path.isfile(path):
                raise SpecError(f"the input {os.fspath(path)} is not a file")
            recorder.reported(str(Path(path).absolute()), ())
        return recorder.finish()


class _Search:
    """One look-up. The cache offers `want` each variant that fits, until it takes one."""

    def __init__(self, builds: BuildCache, action: Action, accept: Accept, *, held: bool) -> None:
        """Files that are `held` outlast an eviction."""
        self._builds, self._accept, self._held = builds, accept, held
        self.action = replace(action, refused={}, passed_over=set())
        self.files: Files | None = None
        """Those of the variant that it last took."""

    def want(self, hit: Hit) -> bool:
        try:
            files = named(hit, self._builds.paths(hit, held=self._held))
        except Damaged as error:  # Such as by an eviction just now.
            self.action.refused[hit.record.files[LIBRARY].name] = str(error)
            return False
        self.files = files if self._accept is None or self._accept(files) else None
        return self.files is not None


def _as_text(facts: Mapping[str, object]) -> dict[str, str]:
    return {topic: str(value) for topic, value in facts.items()}


def compiled_outside(framework: str, what: str, advice: str, cache: Cache = None) -> None:
    """Report a compile that no `FileGroup` covers. It shows in reports, and fails `--strict`."""
    (cache or default_cache()).builds.emit(Event("outside", framework, what, reason=advice))
