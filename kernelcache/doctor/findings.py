"""The report of `doctor`, as `--json` prints it."""

import sys
from typing import Any

from kernelcache import __version__
from kernelcache.adapters import platforms
from kernelcache.base import host
from kernelcache.doctor.checks import root_problem, run_checks
from kernelcache.errors import KernelCacheError
from kernelcache.manager import KernelCache


def examine(cache: KernelCache, *, self_test: bool) -> tuple[dict[str, Any], bool]:
    """The report, and whether it shows a fault."""
    report: dict[str, Any] = {
        "version": __version__,
        "python": sys.version.split()[0],
        "platform": ", ".join(host.platform_abi().values()),
        "config": str(cache.settings.config),
        "root": str(cache.settings.root),
        "root_problem": root_problem(cache),
        "devices": [line for platform in platforms.installed() for line in platform.devices()],
        "backends": [_backend(cache, kind, name) for kind, name in cache.planner.pairs()],
    }
    report["checks"] = run_checks(cache)
    report["backends"] += [
        {"target": "", "backend": name, "available": False, "detail": f"failed to load: {error!r}"}
        for name, error in cache.planner.broken.items()
    ]
    if self_test:
        from kernelcache.doctor.self_test import run

        working = [row for row in report["backends"] if row["available"]]
        report["self_test"] = [run(row["target"], row["backend"]) for row in working]
    results = [row["ok"] for row in report.get("self_test", ())]
    failed = self_test and (False in results or True not in results)
    all_pass = all(check["ok"] for check in report["checks"])
    return report, failed or bool(cache.planner.broken) or not all_pass


def _backend(cache: KernelCache, kind: str, name: str) -> dict[str, Any]:
    try:
        available, detail = True, cache.planner.backend(kind, name).describe()
    except KernelCacheError as error:
        available, detail = False, " ".join(str(error).split())
    return {"target": kind, "backend": name, "available": available, "detail": detail}
