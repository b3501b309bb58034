"""Warming many kernels, warming them again, and the memory that importing a large bundle takes."""

import os
import resource
import shutil
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import Row, fresh, need, timed
from benchmarks.kernels import VIEW, VIEW_INCLUDES, check

KERNELS = 24
BUNDLE_BYTES = 2 * 10**9


def run(folder: Path, kernels: int = KERNELS, bundle_bytes: int = BUNDLE_BYTES) -> Iterator[Row]:
    need("numpy")
    (folder / "add.cpp").write_text(VIEW_INCLUDES + VIEW.replace("%d", "STEP"))
    manifest = folder / "kernels.toml"
    fields = f'source = "add.cpp"\nfunctions = "add"\nmatrix.STEP = {list(range(kernels))}'
    manifest.write_text(f"[[kernel]]\n{fields}\n")
    env = {"KERNELCACHE_DIR": folder / "cache", "TVM_FFI_CACHE_DIR": folder / "tvm-ffi"}
    first = fresh(_warm, manifest, "built", env=env)
    again = statistics.median(fresh(_warm, manifest, "cached", env=env) for _ in range(5))
    fresh(_check_warmed, manifest, env=env)
    loop = fresh(_load_inline_loop, kernels, env=env)
    yield Row(f"`warm`, {kernels} kernels", first, "a loop over tvm-ffi's `load_inline`", loop)
    yield Row("`warm` them again", again)

    entries = fresh(_make_bundle, folder / "large", folder / "large.kcb", bundle_bytes)
    shutil.rmtree(folder / "large")
    peak = fresh(_import, folder / "imported", folder / "large.kcb", entries)
    work = f"`import` a {bundle_bytes / 1e9:g} GB bundle, peak memory"
    yield Row(work, peak, unit="B")


def _warm(manifest: str, expected: str) -> float:
    """Like the peer's loop, this is timed from after its imports."""
    from kernelcache import warm

    times: list[float] = []
    with timed(times):
        report = warm(manifest)
    assert {outcome.status for outcome in report.outcomes} == {expected}, report
    return times[0]


def _check_warmed(manifest: str) -> None:
    import kernelcache as kc

    cache = kc.KernelCache(on_miss="error")
    _check([cache.load(outcome.spec) for outcome in kc.warm(manifest, cache=cache).cached])


def _load_inline_loop(kernels: int) -> float:
    from tvm_ffi.cpp import load_inline

    times: list[float] = []
    with timed(times):
        modules = [
            load_inline(f"add{n}", cpp_sources=VIEW % n, functions="add") for n in range(kernels)
        ]
    _check(modules)
    return times[0]


def _check(modules: list[Any]) -> None:
    assert modules
    for number, module in enumerate(modules):
        check(module.add, number)


class _Noise:
    """An adapter whose libraries cannot be compressed, so that the bundle is as large as they."""

    name = "noise"
    targets = ("cpu",)

    def identity(self, spec: Any) -> dict[str, str]:
        return {}

    def build(self, spec: Any, workdir: Path) -> Any:
        import kernelcache as kc

        (workdir / "noise.so").write_bytes(os.urandom(int(spec.source)))
        return kc.Library(workdir / "noise.so")

    def load(self, library: Any) -> object:
        return library


def _make_bundle(root: str, bundle: str, size: int) -> int:
    """Half of it is one file, which must not be read whole; the rest is a thousand smaller ones."""
    import kernelcache as kc
    from kernelcache.cli.app import app

    cache, sizes = kc.KernelCache(root, adapters=[_Noise()]), [size // 2, *[size // 2000] * 1000]
    for number, each in enumerate(sizes):
        cache.build(kc.KernelSpec(str(each), backend="noise", salt=str(number)))
    app(["--dir", root, "export", bundle], standalone_mode=False)
    assert os.path.getsize(bundle) >= size
    return len(sizes)


def _import(root: str, bundle: str, entries: int) -> int:
    import kernelcache as kc
    from kernelcache.cli.app import app

    app(["--dir", root, "import", bundle], standalone_mode=False)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    cache = kc.KernelCache(root)
    assert len(cache.entries()) == entries and not cache.verify()
    return peak * (1 if sys.platform == "darwin" else 1024)
