"""Inductor's two caches of pickled graphs: the FX graph cache, and AOTAutograd's in front of it.

Under one key, each has a pickle for every set of guards on shapes. Each pickle is a variant of
ours. Only FX graphs are counted, since AOTAutograd's entries merely point to them.

A graph comes from the store, and never from a file that merely lies in Inductor's folder.
"""

import base64
import functools
import json
import secrets
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._inductor.codecache import FxGraphCache

from kernelcache.integrations import FileGroup, Files, Unkeyable, compiled_outside, fingerprint
from kernelcache.integrations.frameworks.inductor import compared, eager
from kernelcache.integrations.frameworks.inductor.keys import Keys, Prints
from kernelcache.integrations.frameworks.inductor.labels import (
    describe,
    hashed_parts,
    keyed_by,
    modes,
)
from kernelcache.integrations.frameworks.inductor.quoted_lines import blanked
from kernelcache.integrations.frameworks.inductor.session import Session
from kernelcache.integrations.patches import Original, arguments

_POINTERS = "pointers.json"
"""In an entry of AOTAutograd's: the key and the parts of each FX graph that has parts."""
_BYPASS_ADVICE = "remove what torch cannot key; a custom pass needs a uuid()"


@dataclass
class Request:
    owner: Any
    key: str
    """The one that torch made, before the parts were mixed in."""
    parts: dict[str, str] = field(default_factory=dict)
    name: str = "torch.compile"
    about: dict[str, str] = field(default_factory=dict)
    refused: str = ""
    holds_code: bool = True
    built: FileGroup | None = None
    """Set from the time that this process builds it, until it is stored."""
    result: Any = None
    """The object that is to be pickled."""


@dataclass
class Compile:
    """torch makes a key, looks it up, compiles and saves in separate calls on one thread."""

    prints: Prints = field(default_factory=dict)
    autograd: Request | None = None
    graph: Request | None = None
    bypass: str = ""
    modes: dict[str, str] = field(default_factory=dict)
    """As the program had set them. AOTAutograd changes them before Inductor gets the graph."""
    compiled: list[Request] = field(default_factory=list)


class Graphs:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._keys = Keys()
        self._write = {
            each: each._write_to_local_cache for each in (FxGraphCache, AOTAutogradCache)
        }
        self._current: ContextVar[Compile | None] = ContextVar("kernelcache_graph", default=None)
        self._requests: dict[str, Request] = {}
        self._written: set[str] = set()

    def run(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        """Around a whole compile, and again around each of its graphs."""
        self._session.start()
        outer = self._current.get()
        token = self._current.set(current := outer or Compile())
        earlier = len(current.compiled)
        try:
            return original(*args, **kwargs)
        finally:
            self._current.reset(token)
            current.graph, current.bypass = None, ""
            for request in current.compiled[earlier:]:
                if group := request.built:  # It counts as a build, though nothing is stored.
                    request.built = request.result = None
                    group.refuse(request.refused or "torch did not save it")
                    group.put({})
            if outer is None:
                self._keys.settle(current.prints)

    def key(self, owner: Any, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        """Mix our parts into torch's key. What cannot be keyed gets a key that nothing has."""
        key, lines = original(*args, **kwargs)
        gm, inputs, options, *_ = arguments(original, *args, **kwargs).values()
        current, request = self._current.get() or Compile(), Request(owner, key)
        try:
            if owner is FxGraphCache:
                current.graph, table = request, None
                weights, backward = options.get("static_input_idxs"), options.get("is_backward")
            else:
                current.autograd, table = request, options.decompositions
                weights, backward = options.static_input_indices, False
                request.holds_code = torch._functorch.config.bundled_autograd_cache
                gm = gm.gm if isinstance(gm, torch._dynamo.utils.GmWrapper) else gm
            request.name, request.about = describe(inputs, weights, backward)
            request.about |= hashed_parts(lines)
            if owner is not FxGraphCache:
                current.modes = modes()
            request.about |= {} if backward else current.modes
            request.parts = self._keys.parts(gm, inputs, table, current.prints)
        except Exception as error:  # noqa: BLE001 - the miss tells it; a compile needs no key.
            request.refused = str(error) if isinstance(error, Unkeyable) else repr(error)
        if not key[0].isalpha():  # Where it must have a key, torch takes a random number.
            request.refused = "torch cannot cache this graph"
        if request.parts or request.refused:
            mixed = fingerprint(
                [key, sorted(request.parts.items()), request.refused and secrets.token_hex()]
            )
            key = key[0] + mixed[: len(key) - 1]
        self._requests[key] = request
        return key, lines

    def prepare_key(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        keyed, info = result = original(*args, **kwargs)
        if not keyed and (current := self._current.get()):
            current.bypass = info.get("cache_bypass_reason") or "no reason given"
        return result

    def find(self, owner: Any, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        """Offer torch one variant after another, until it accepts one's guards and loads it."""
        given = arguments(original, *args, **kwargs)
        key, current = given["key"], self._current.get()
        tried: list[Any] = []
        if not given["local"] or self._session.disabled:
            return original(**given)

        def look(local: bool, remote: Any) -> Any:
            return original(**given | {"local": local, "remote_cache": remote})

        def accept(files: Files) -> bool:
            (content,) = (path.read_bytes() for name, path in files.items() if name != _POINTERS)
            tried[:] = content, look(False, {key: {"data": base64.b64encode(content)}})
            return tried[1][0] is not None

        # A program such as vLLM loads what it saved, by the key that it noted then.
        by_name = current is None and key not in self._requests
        if by_name and (saved := look(True, None))[0] is not None:
            return saved
        request = self._requests.get(key) or Request(owner, key, holds_code=owner is FxGraphCache)
        if current and current.autograd and not request.about:
            request = replace(request, name=current.autograd.name)
        if not (files := self._group(request).peek(accept)):
            return look(key in self._written, given["remote_cache"])
        if _POINTERS in files:
            for mixed, named in json.loads(files[_POINTERS].read_bytes()).items():
                self._requests.setdefault(mixed, Request(FxGraphCache, *named))
        self._write[owner](key, tried[0])  # The program may save the folder.
        return tried[1]

    def compile(self, original: Original, /, gm: Any, inputs: Any, *args: Any, **more: Any) -> Any:
        """Inductor calls this for every graph that it compiles, whether or not it has a key."""
        current = self._current.get() or Compile()
        request, current.graph = current.graph, None
        if not request and current.autograd and current.autograd.holds_code:
            request, current.autograd = current.autograd, None
        if not request:
            label = describe(inputs, more.get("static_input_idxs"), more.get("is_backward"))
            why = f"torch cannot cache this graph: {current.bypass or 'its cache is off'}"
            request = Request(FxGraphCache, "", {}, *label, refused=why)
        group = self._group(request)
        group.get(lambda files: False)  # torch has turned down all that there is.
        if eager.is_possible(gm, backward=bool(more.get("is_backward"))) and group.skip_build():
            raise eager.Uncompiled
        if current.bypass:
            what = f"a graph that torch cannot cache ({current.bypass.splitlines()[0]})"
            compiled_outside("inductor", what, _BYPASS_ADVICE, self._session.cache)
        request.built = group
        if request.refused or request.owner is FxGraphCache:  # The other is saved much later.
            current.compiled.append(request)
        self._session.compiling.append(group)
        timings = compared.timings()
        try:
            request.result = original(gm, inputs, *args, **more)
            if compared.timings() != timings:
                group.may_vary("Inductor chose its code by timing")
        finally:
            self._session.compiling.remove(group)
        return request.result

    def save(self, original: Original, /, key: str, entry: Any, *args: Any, **more: Any) -> Any:
        """AOTAutograd calls this for what it has traced."""
        if (request := self._requests.get(key)) and not request.refused:
            request.built = request.built or self._group(replace(request, holds_code=False))
            request.result = entry
        return original(key, entry, *args, **more)

    def write(self, original: Original, /, key: str, content: bytes) -> None:
        """Also called for `torch.compiler.load_cache_artifacts`, whose graphs we do not store."""
        self._session.start()
        original(key, content)
        self._written.add(key)
        request = self._requests.get(key)
        if request is None or request.refused or (group := request.built) is None:
            return
        result, request.built, request.result = request.result, None, None
        files = {"graph.pickle": blanked(content)}
        if request.owner is AOTAutogradCache:
            known = [(k, r) for k, r in list(self._requests.items()) if r.owner is FxGraphCache]
            pointed = {k: r for k, r in known if k != r.key and k.encode() in content}
            if any(each.refused for each in pointed.values()):
                return
            if pointed:
                named = {mixed: [each.key, each.parts] for mixed, each in pointed.items()}
                files[_POINTERS] = json.dumps(named).encode()
        for_cpu = request.holds_code and "cpu" in (getattr(result, "device_types", ()) or ["cpu"])
        variant = fingerprint([result.guards_expr, getattr(result, "extern_libs_key", None)])
        group.target = "gpu" if request.holds_code and not for_cpu else "cpu"
        group.try_put(files, variant=variant, machine=None if for_cpu else {})
        if group.was_verified:  # The next use of this key must compile too.
            self._written.discard(key)

    def _group(self, request: Request) -> FileGroup:
        what = "graph" if request.owner is FxGraphCache else "autograd"
        label: dict[str, Any] = {"name": request.name, "kind": "kernel", "about": request.about}
        label = (label if request.holds_code else {}) | {"keyed": keyed_by(request.about)}
        label["code"] = functools.partial(compared.code, request.name)
        group = self._session.group(what, request.key, request.parts, pickles=True, **label)
        if request.refused:
            group.refuse(request.refused)
        return group
