"""Asking nvcc which programs and folders it is made of."""

import os
import re
import shlex
from collections.abc import Sequence
from functools import partial

from kernelcache.adapters.toolchain.arguments import parse
from kernelcache.adapters.toolchain.compilers import Evidence, Tool, ToolContext
from kernelcache.adapters.toolchain.probe import Probe
from kernelcache.base.threads import in_parallel
from kernelcache.errors import ToolchainError

_PROGRAMS = ("nvcc", "ptxas", "cudafe++", "fatbinary", "nvlink", "nvcc.profile")


def probe_nvcc(
    command: Sequence[str], compiler: Tool, context: ToolContext, variables: Sequence[str]
) -> tuple[Tool, Evidence]:
    """The nvcc on PATH may be a script far from the toolkit, so it is asked where that is."""
    probe = Probe(context, command, variables)
    plan = probe.ask("--dryrun", "-ccbin", compiler.command[-1], "-c", "-x", "cu", os.devnull)
    values = dict(re.findall(r"^#\$ (\w+)=(.*)$", plan, re.MULTILINE))
    version = re.search(r"-D__CUDACC_VER_MAJOR__=(\d+) \S+MINOR__=(\d+) \S+BUILD__=(\d+)", plan)
    if version is None or "_HERE_" not in values:
        raise ToolchainError(f"{command[0]} does not work: {plan.strip()[-500:]}")
    here = os.path.realpath(values["_HERE_"])
    top = os.path.dirname(here)
    probe.note_wrappers([os.path.join(here, "nvcc")])
    files = [
        os.path.join(values.get("CICC_PATH", f"{top}/nvvm/bin"), "cicc"),
        *(os.path.join(here, name) for name in _PROGRAMS),
        os.path.join(values.get("NVVMIR_LIBRARY_DIR", f"{top}/nvvm/libdevice"), "libdevice.10.bc"),
    ]
    in_parallel([partial(context.stamps.digest, path) for path in files])  # About 200 MB in all.
    for path in files:
        probe.file(path)

    def folders(name: str) -> list[str]:
        arguments = parse(shlex.split(values.get(name, "")))
        return [os.path.realpath(argument.value) for argument in arguments if argument.value]

    def holding(name: str, candidates: list[str]) -> str:
        return next(
            (c for c in candidates if os.path.isfile(os.path.join(c, name))), candidates[-1]
        )

    system = f"/usr/lib/{os.uname().machine}-linux-gnu"
    roots = {
        "cuda": holding("cuda_runtime.h", [*folders("INCLUDES"), "/usr/include", f"{top}/include"]),
        "cudalib": holding("libcudart_static.a", [*folders("LIBRARIES"), f"{top}/lib", system]),
        **{f"cuda{index}": folder for index, folder in enumerate(folders("SYSTEM_INCLUDES"))},
    }
    identity = {"nvcc": f"nvcc {'.'.join(version.groups())}", "nvcc programs": probe.fingerprint()}
    archs = re.findall(r"(?m)^sm_\d+$", probe.ask("--list-gpu-code"))
    tool = Tool(list(command), "nvcc", identity, roots, bool(probe.evidence.cpu), archs=archs)
    return tool, probe.evidence
