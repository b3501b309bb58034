"""A command's action: its request, with this machine's compilers."""

import os
import re
from collections.abc import Mapping, Sequence

from kernelcache.adapters.toolchain.arguments import Role, values, words_of
from kernelcache.adapters.toolchain.compilers import Tool
from kernelcache.base import host
from kernelcache.cache.action import Action, Label, Needs
from kernelcache.errors import ToolchainError
from kernelcache.launcher.command import Command
from kernelcache.launcher.request import BACKEND, PINNED, Request


def compile_action(
    request: Request, tools: Sequence[Tool], missing_tool: ToolchainError | None
) -> Action:
    command, system = request.command, system_roots(tools)
    label = Label(os.path.basename(command.source), _target(command), BACKEND)
    toolchain = identity(tools) | {"system folders named": request.also_among(system)}
    action = machine_action(label, request.parts, toolchain)
    action.roots, action.missing_tool = request.roots | system, missing_tool
    action.compatible = {
        **action.compatible,
        PINNED: request.is_in_place,
        "cpu": lambda built: built == host.cpu_identity(),
    }
    if any(tool.native for tool in tools) or "=native" in " ".join(words_of(command.options)):
        action.abi = {**action.abi, "cpu": host.cpu_identity()}
    return action


def machine_action(label: Label, parts: Mapping[str, str], toolchain: Mapping[str, str]) -> Action:
    """For this operating system and processor family, and this C library or an older one."""
    action = Action(label=label, parts=parts, **vars(Needs.of_machine()))
    action.toolchain = toolchain
    return action


def identity(tools: Sequence[Tool]) -> dict[str, str]:
    return {name: value for tool in tools for name, value in tool.identity.items()}


def system_roots(tools: Sequence[Tool]) -> dict[str, str]:
    """The compilers' own header folders."""
    return {root: path for tool in tools for root, path in tool.roots.items() if "lib" not in root}


def _target(command: Command) -> str:
    if not command.is_nvcc:
        return "cpu"
    named = " ".join(values(command.options, Role.ARCHITECTURE, Role.GPU_CODE))
    archs = ",".join(sorted(set(re.findall(r"sm_[1-9]\d+[af]?", named))))
    return f"cuda:{archs}" if archs else "cuda"
