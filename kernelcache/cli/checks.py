"""What `doctor` checks besides the backends: the layers, the remote, the keys, the integrations."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

from kernelcache.base.hashes import request_id
from kernelcache.cli import options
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
    rows = [_row("layer", partial(_layer, cache, layer)) for layer in tiers.layers]
    if (
        settings.signing_key
        or settings.trusted_keys
        or settings.empty_keys
        or settings.unread_config
    ):
        rows.append(_row("keys", partial(_keys, cache)))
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


def _keys(cache: KernelCache) -> str:
    from kernelcache.remote import signing

    if why := cache.settings.doubt("trusted_keys"):
        raise StoreError(why)
    trusted, own = signing.trusted_keys(cache.settings), signing.signing_key(cache.settings)
    signing.ed25519()  # Raises if the package for signatures is absent.
    return f"{len(trusted)} trusted; " + (f"signs as {own.public}" if own else "does not sign")


def _remote(cache: KernelCache) -> str:
    client = options.remote_of(cache)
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
        about += ["it is in KERNELCACHE_SKIP"] * (name in skipped)
        yield {"check": name, "ok": not about, "detail": "; ".join(about) or "cached under `run`"}
