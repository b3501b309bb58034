"""A graph in the user's terms: its name, and the facts with which a miss says what differs."""

import os
import re
import sys
from collections import defaultdict
from inspect import CO_VARARGS
from typing import Any

import torch

from kernelcache.integrations import digest, fingerprint, this_machine
from kernelcache.integrations.frameworks.inductor.keys import changed_settings

_SHOWN = 3
_PACKAGE = re.compile(r"/(?:site|dist)-packages/(\w+)")
_PLAIN = (type(None), bool, int, float, str)
_NOT_KEYED = ("TORCHINDUCTOR_CACHE_DIR", "TORCHINDUCTOR_COMPILE_THREADS")
_HASHED = re.compile(r"\[(\w+)\] (\w+)")
# The fields of torch's key that change along with others, or that `describe` has too.
_FIELDS = {
    "gm": "the traced operations, or a value that they read",
    "example_inputs": "the strides or the shape of an input or a weight",
    "fx_kwargs": "the graph's mode, such as CUDA graphs",
    "inputs_to_check": "the alignment of an input",
    "user_defined_triton_source": "the code of a Triton kernel",
    "torch_version": "torch's own files",
    "system_info": "the release of Triton or CUDA",
    "inductor_config": "a setting of Inductor's that a variable has changed",
    "cuda_matmul_settings": "a setting in torch.backends.cuda.matmul",
}


def describe(inputs: Any, weights: Any, backward: Any) -> tuple[str, dict[str, str]]:
    """`weights` has the positions of the inputs that are the same at each call."""
    # `standalone_compile` hides Dynamo's context, but runs while Dynamo is at the frame.
    frame = getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)
    traced = torch._guards.TracingContext.get_traced_code()
    traced = traced or (frame.output.tracing_context.traced_code if frame else [])
    own = [code for code in traced if f"{os.sep}_dynamo{os.sep}" not in code.co_filename]
    if own and _is_decorator(own[0]):  # Dynamo lists a call when it returns, so the outermost last.
        inner = [code for code in reversed(own) if not _is_decorator(code)]
        own = [code for code in inner if code.co_name == "forward"] or inner or own
    function = own[0].co_qualname.rpartition("<locals>.")[2] if own else "graph"
    function = f"backward of {function}" if backward else function
    by_position = {at: each for at, each in enumerate(inputs) if isinstance(each, torch.Tensor)}
    fixed = [by_position.pop(at) for at in weights or () if at in by_position]
    tensors = list(by_position.values())
    shapes = [str(list(tensor.shape)) for tensor in tensors]
    about = {
        "function": function,
        "input shapes": ", ".join(shapes),
        "input dtypes": ", ".join(dict.fromkeys(str(tensor.dtype) for tensor in tensors)),
        "input devices": ", ".join(dict.fromkeys(str(tensor.device) for tensor in tensors)),
        "inputs that require gradients": str(sum(tensor.requires_grad for tensor in tensors)),
        "weights": f"{len(fixed)} tensors, {sum(tensor.numel() for tensor in fixed)} values",
        "weight dtypes": " ".join(dict.fromkeys(str(tensor.dtype) for tensor in fixed)),
        "torch": str(torch.__version__),
        "GPU": _gpu(),
        **_settings(),
        **_code(traced),
    }
    sizes = [size for tensor in tensors for size in tensor.shape]
    symbols = [each for each in [*inputs, *sizes] if isinstance(each, torch.SymInt)]
    if hints := {f"{symbol}={symbol.node.hint}" for symbol in symbols}:
        about["guarded sizes"] = ", ".join(sorted(hints))
    if any(tensor.device.type == "cpu" for tensor in tensors):
        about["thread count"] = str(torch.get_num_threads())
    return f"{function}({', '.join(shapes[:_SHOWN] + ['...'] * (len(shapes) > _SHOWN))})", about


def keyed_by(about: dict[str, str]) -> list[str]:
    """What a graph's key holds of the machine. The cores count unless the program sets threads."""
    if "thread count" not in about:
        return ["gpu"]
    cores, threads = int(this_machine("cores")["cores"]), int(about["thread count"])
    by_cores = "OMP_NUM_THREADS" not in os.environ and threads in (cores, cores // 2)
    return ["gpu", "compiler", "$OMP_NUM_THREADS", *["cores"] * by_cores]


def modes() -> dict[str, str]:
    cast = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
    return {
        "gradients": "on" if torch.is_grad_enabled() else "off",
        "autocast": ", ".join(str(torch.get_autocast_dtype(device)) for device in cast) or "off",
    }


def hashed_parts(lines: list[str]) -> dict[str, str]:
    """A digest of each field of torch's key, so that no miss is left without a cause."""
    hashes: dict[str, str] = defaultdict(str)
    for found in filter(None, map(_HASHED.match, lines)):
        hashes[found[2]] += found[1]
    return {
        f"else {_FIELDS.get(name, name)}": digest({name: text})[:16]
        for name, text in hashes.items()
    }


def _is_decorator(code: Any) -> bool:
    return "<locals>" in code.co_qualname and bool(code.co_flags & CO_VARARGS)


def _gpu() -> str:
    """As it is in torch's keys, even those of graphs for the CPU."""
    system = torch._inductor.codecache.CacheBase.get_system()
    return str(system.get("device", {}).get("name") or "none")


def _settings() -> dict[str, str]:
    config = torch._inductor.config
    changed, ignored = changed_settings(config), tuple(config._cache_config_ignore_prefix)
    found = {
        f"setting {name}": repr(value) if type(value) in _PLAIN else type(value).__name__
        for name, value in changed.items()
        if not name.startswith(ignored)
    }
    found["float32 matmul precision"] = str(torch.backends.cuda.matmul.fp32_precision)
    found["default dtype"] = str(torch.get_default_dtype())
    found["setting cache_key_tag"] = str(torch.compiler.config.cache_key_tag)
    found["deterministic algorithms"] = str(torch.are_deterministic_algorithms_enabled())
    names = [name for name in os.environ if name.startswith("TORCHINDUCTOR_")]
    # A variable with a longer value may hold an address with a password.
    names = [name for name in names if name not in _NOT_KEYED and len(os.environ[name]) < 6]
    return found | {name: os.environ[name] for name in names}


def _code(traced: list[Any]) -> dict[str, str]:
    """The release of each package that was traced, and a digest of each function of the program."""
    found = {}
    for code in dict.fromkeys(traced):
        if installed := _PACKAGE.search(code.co_filename):
            module = sys.modules.get(installed[1])
            found[installed[1]] = str(getattr(module, "__version__", "unknown"))
        else:
            constants = [repr(each) for each in code.co_consts if type(each) in _PLAIN]
            found[f"code of {code.co_qualname}"] = fingerprint(
                [code.co_code, code.co_names, constants]
            )
    return found
