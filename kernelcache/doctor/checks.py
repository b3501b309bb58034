"""What `doctor` checks besides the backends: all that is configured, and the integrations."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

from kernelcache.adapters.toolchain.host_compiler import find_host_compiler
from kernelcache.base.hashes import request_id
from kernelcache.errors import KernelCacheError, StoreError
from kernelcache.manager import KernelCache
from kernelcache.store.disk import Store

_IMPORT_SECONDS = 300
# Imports each framework as a program under `run` would, and prints the warnings that that gives.
_TRY_IMPORTS = """
import importlib, json, logging, sys
said, handler = [], logging.Handler(logging.WARNING)
handler.emit = lambda record: said.append(record.getMessage())
logging.getLogger("kernelcache").addHandler(handler)
for module in sys.argv[1:]:
    try:
        importlib.import_module(module)
    except Exception as error:
        said.append(f"cannot import {module}: {error!r}")
print("\\n" + json.dumps(said))
"""

Row = dict[str, object]


def run_checks(cache: KernelCache) -> list[Row]:
    """Each row has `check`, `ok` and `detail`."""
    settings, tiers = cache.settings, cache.builds.tiers
    rows = [] if settings.root_is_default else [_row("root", partial(_root, cache))]
    rows += [_row("layer", partial(_layer, cache, layer)) for layer in tiers.layers]
    if (
        settings.signing_key
        or settings.trusted_keys
        or settings.empty_keys
        or settings.unread_config
    ):
        rows.append(_row("keys", partial(_keys, cache)))
    if os.environ.get("CXX"):
        rows.append(
            _row("CXX", lambda: find_host_compiler(cache.planner.context).identity["compiler"])
        )
    if settings.remote:
        rows.append(_row("remote", partial(_remote, cache)))
    return [*rows, *_integrations()]


def _row(name: str, check: Callable[[], str]) -> Row:
    try:
        return {"check": name, "ok": True, "detail": check()}
    except KernelCacheError as error:
        return {"check": name, "ok": False, "detail": str(error)}


def _layer(cache: KernelCache, layer: Store) -> str:
    if problem := layer.absence() or cache.builds.tiers.distrust(layer):
        raise StoreError(problem)
    return f"{layer.root} has {sum(1 for _ in layer.scan()):,} entries"


def _root(cache: KernelCache) -> str:
    """One that can only be read still serves what it holds."""
    store = cache.builds.store
    if (problem := root_problem(cache)) and (store.absence() or cache.builds.tiers.distrust(store)):
        raise StoreError(problem)
    return store.root


def root_problem(cache: KernelCache) -> str | None:
    root = cache.settings.root
    nearest = next(folder for folder in (root, *root.parents) if os.path.exists(folder))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        return "it cannot be written, so new builds are not kept; set KERNELCACHE_DIR"
    return cache.builds.tiers.distrust(cache.builds.store)


def _keys(cache: KernelCache) -> str:
    from kernelcache.remote import signing

    if why := cache.settings.doubt("trusted_keys"):
        raise StoreError(why)
    trusted, own = signing.trusted_keys(cache.settings), signing.signing_key(cache.settings)
    signing.ed25519()  # Raises if the package for signatures is absent.
    return f"{len(trusted)} trusted; " + (f"signs as {own.public}" if own else "does not sign")


def _remote(cache: KernelCache) -> str:
    client = cache.builds.tiers.remote_for_command()
    found = client.read(
        cache.builds.store, lambda view: view.variants(request_id({})), download=False
    )
    if isinstance(found, str):
        raise StoreError(found)
    if doubt := client.doubt():
        raise StoreError(f"{client.name} {doubt}")
    return f"{client.name} answers"


def _integrations() -> Iterator[Row]:
    from kernelcache.integrations.registry import child_variables, integrations

    triggers = {name: trigger for name, trigger, _ in integrations()}
    installed = {n: t for n, t in triggers.items() if find_spec(t.partition(".")[0])}
    environ = {**os.environ, **child_variables(os.environ, ())}
    try:
        command = [sys.executable, "-c", _TRY_IMPORTS, *installed.values()]
        done = subprocess.run(command, env=environ, capture_output=True, timeout=_IMPORT_SECONDS)
        said = json.loads(done.stdout.rstrip().rpartition(b"\n")[2])
    except (subprocess.TimeoutExpired, ValueError):
        said = [f"cannot import {module}: Python hung or crashed" for module in installed.values()]
    skipped = environ["KERNELCACHE_SKIP"].split(",")
    for name, trigger in installed.items():
        about = [text for text in said if f"leaves {name} " in text or f"import {trigger}:" in text]
        state = "left out by KERNELCACHE_SKIP" if name in skipped else "cached under `run`"
        ok = name in skipped or not about
        yield {"check": name, "ok": ok, "detail": state if ok else "; ".join(about)}
