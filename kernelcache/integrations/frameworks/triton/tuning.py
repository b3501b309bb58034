"""The timings of `triton.autotune`, kept for each GPU model.

Triton's own way to save them is off by default, skips configurations that have a `pre_hook`, and
fails on values that JSON cannot hold. Here only the timings are stored, in the order of the
configurations, so the tuner goes on with the program's own objects.
"""

import base64
import functools
import hashlib
import inspect
import json
import os
import re
import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from kernelcache.integrations import Cache, FileGroup, phase
from kernelcache.integrations.frameworks.triton.manager import about_source
from kernelcache.integrations.frameworks.triton.values import Values, compiler_variables
from kernelcache.integrations.patches import replace_function, require

_FILE = "timings.json"
_VARIABLE = "TRITON_CACHE_AUTOTUNING"
# How a kernel's source shows that it may wait for another GPU.
_ACROSS_GPUS = re.compile(r"""["']sys["']|\.sys\.|shmem[._]|multimem\.""")
_TOGETHER = "its ranks tune together, and one that missed would wait for ever for those that hit"


def attach(triton: ModuleType, cache: Cache, is_debugging: Callable[[], bool]) -> None:
    module = import_module("triton.runtime.autotuner")
    require(require(module, "Autotuner"), "check_disk_cache", "tuning_key configs bench_fn")
    autotune = require(module, "autotune")
    require(module, "triton_key")
    knob = require(triton.knobs, "autotuning").knob_descriptors["cache"]

    def check_disk_cache(self: Any, tuning_key: Any, configs: Any, bench_fn: Any) -> bool:
        if is_debugging():
            bench_fn()
            return False
        return _tune(self, tuning_key, configs, bench_fn, cache)

    @functools.wraps(autotune)
    def autotune_as_asked(*args: Any, **kwargs: Any) -> Any:
        def decorate(function: Any) -> Any:
            tuner = decorator(function)
            if not kwargs.get("cache_results", True) and _VARIABLE not in os.environ:
                tuner.cache_results = False
            return tuner

        decorator = autotune(*args, **kwargs)
        return decorate

    knob.default = True
    module.Autotuner.check_disk_cache = check_disk_cache
    replace_function("triton", autotune, autotune_as_asked)


def _tune(tuner: Any, key: Any, configs: Any, measure: Any, cache: Cache) -> bool:
    """Fills in the tuner's choice for `key`. True if nothing had to be measured."""
    # Triton hands over the launch's keywords only inside `measure`.
    enclosed = inspect.getclosurevars(measure).nonlocals if inspect.isfunction(measure) else {}
    given = tuner.nargs | enclosed["kwargs"] if "kwargs" in enclosed else {}
    group = _group(tuner, key, configs, given, cache)
    # Not a claim: ranks that tune together would wait for the one that held it, and it for them.
    # With an `accept`, the files outlast an eviction.
    if files := group.get(accept=bool):
        stored = json.loads(files[_FILE].read_bytes())
        tuner.configs_timings = timings = dict(zip(configs, stored, strict=True))
        tuner.cache[key] = best = min(timings, key=timings.__getitem__)
        if given:  # Measuring ends with this, which clears the arguments in `reset_to_zero`.
            tuner.pre_hook(given | best.all_kwargs(), reset_only=True)
        return True
    collectives = _collectives()
    with phase("tuning", "triton", group.name):
        measure()
    if _collectives() != collectives:
        group.refuse(_TOGETHER)
    measured = [tuner.configs_timings.get(config) for config in configs]
    if None in measured:
        group.refuse(f"{type(tuner).__name__} does not time every configuration")
    group.try_put({_FILE: json.dumps(measured, default=float).encode()})
    return False


def _group(tuner: Any, key: Any, configs: Any, given: dict[str, Any], cache: Cache) -> FileGroup:
    triton, values, kernel = sys.modules["triton"], Values(), tuner.fn
    while not isinstance(kernel, triton.JITFunction):
        for name, heuristic in getattr(kernel, "values", {}).items():
            values.add(f"the heuristic for {name}", heuristic)
        kernel = kernel.fn
    values.add_callee(kernel)
    for index, item in enumerate(key):
        values.add_argument(f"item {index} of the tuning key", item)
    for index, config in enumerate(configs):
        for name, value in config.kwargs.items():
            values.add_argument(f"{name} in configuration {index}", value)
    for parameter in kernel.params:  # The best configuration for one value may not fit another.
        if parameter.is_constexpr and parameter.name in given:
            values.add(f"the argument {parameter.name}", given[parameter.name])
    name, gpu = f"{kernel.__name__[:150]}.autotune", _gpu(triton.runtime.driver.active)
    group = FileGroup(
        "triton",
        {"key": f"{_tritons_key(kernel, key, configs)} file {name}.json", "the GPU": gpu[1]}
        | values.parts,
        name=name,
        target="gpu",
        device=gpu[0] or True,
        native=not gpu[0],
        about=lambda: {
            "Triton": triton.__version__,
            "the tuning key": key,
            "the configurations": hashlib.sha256(_text(configs).encode()).hexdigest(),
            **about_source(kernel),
            **compiler_variables(),
        },
        cache=cache,
    )
    sources = (getattr(function, "src", "") for function in values.functions.values())
    if values.refusal or (_process_groups() and any(map(_ACROSS_GPUS.search, sources))):
        group.refuse(values.refusal or _TOGETHER)
    return group


def _tritons_key(kernel: Any, key: Any, configs: Any) -> str:
    module = sys.modules["triton.runtime.autotuner"]
    backend = sys.modules["triton.compiler"].make_backend(module.driver.active.get_current_target())
    variables = sorted(compiler_variables().items())
    text = _text([module.triton_key(), backend.hash(), kernel.cache_key, variables, key, *configs])
    return base64.b32encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")


def _text(items: Any) -> str:
    """Without addresses: an object that prints one is a part of the key by itself."""
    return re.sub(r" at 0x[0-9a-f]+", "", "-".join(map(str, items)))


def _gpu(driver: Any) -> tuple[str, str]:
    """The model; and that with its size, since a slice of a GPU may have the name of the whole."""
    try:
        found = driver.get_device_interface().get_device_properties(driver.get_current_device())
        return found.name, f"{found.name} ({found.multi_processor_count} multiprocessors)"
    except AttributeError:  # Another backend's driver, such as that for CPUs.
        return "", type(driver).__name__


def _process_groups() -> list[Any]:
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    return [group for group in getattr(world, "pg_map", ()) if group.size() > 1]


def _collectives() -> list[int]:
    """For each group of ranks, how many collective operations this one has taken part in."""
    backends = [g._get_backend(device) for g in _process_groups() for device in g._device_types]
    return [b._get_sequence_number_for_group() for b in backends if b.name() in ("nccl", "gloo")]
