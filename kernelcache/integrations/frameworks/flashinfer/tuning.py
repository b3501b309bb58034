"""What FlashInfer's autotuner chose for each operation and bucket of shapes, by GPU model.

A result comes back only at the moment when the tuner would measure it, and goes where a measured
one would. So a program that does not tune gets none, and a file of its own takes precedence.
"""

import enum
import functools
import json
import sys
import threading
from dataclasses import dataclass
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from kernelcache.errors import CacheMiss
from kernelcache.integrations import Cache, FileGroup, Unkeyable, fingerprint, phase
from kernelcache.integrations.patches import arguments, require, require_named

_FILE = "choice.json"
_TOGETHER = "its ranks may tune together, and one that missed would wait for those that hit"

_first_seen: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


@dataclass
class _Search:
    """One that found nothing, so the tuner may be measuring now."""

    given: dict[str, Any]
    group: FileGroup
    measured: bool = False
    forbidden: CacheMiss | None = None


class _Thread(threading.local):
    search: _Search | None = None


def attach(package: ModuleType, cache: Cache) -> None:
    tuner_type = require(package, "AutoTuner")
    module = sys.modules[tuner_type.__module__]
    parameters = "custom_op runners input_shapes tuning_config inputs"
    search = require_named(tuner_type, "search_cache", parameters)
    measure = require_named(tuner_type, "_profile_single_kernel", "runner")
    require_named(tuner_type, "_get_cache_key", "custom_op runner input_shapes extras")
    for name in ("_collect_metadata", "_tactic_to_json", "_json_to_tactic"):
        require(module, name)
    thread = _Thread()

    @functools.wraps(search)
    def search_cache(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        """The tuner searches before it measures a bucket, and once more after the last."""
        if not tuner.is_tuning_mode:
            return search(tuner, *args, **kwargs)
        last, thread.search = thread.search, None
        if last and last.measured:
            _store(module, last, search(**last.given))
        given = arguments(search, tuner, *args, **kwargs)
        found = search(**given)
        if given["inputs"] is None or given.get("validation_profile", True) is None:
            return found  # Nothing is measured after this one.
        if found[0] and _ranks(module) is None:
            return found  # With other ranks, it is measured again unless they have it too.
        group = _group(module, given, cache)
        if not found[0] and (files := group.peek()):
            index, tactic = json.loads(files[_FILE].read_bytes())
            _remember(given, given["runners"][index], module._json_to_tactic(tactic))
            found = search(**given)
        thread.search = _Search(given, group)
        return found

    @functools.wraps(measure)
    def measure_one(*args: Any, **kwargs: Any) -> Any:
        last = thread.search
        runner = last and arguments(measure, *args, **kwargs)["runner"]
        if last and not last.measured and any(each is runner for each in last.given["runners"]):
            last.measured = True
            try:
                last.group.get(accept=lambda files: False)  # It counts the miss.
            except CacheMiss as error:  # Were it raised here, the tuner would blame the tactic.
                last.forbidden = error
        with phase("tuning", "flashinfer", last.group.name if last else "a tactic"):
            return measure(*args, **kwargs)

    tuner_type.search_cache, tuner_type._profile_single_kernel = search_cache, measure_one


def _store(module: Any, search: _Search, found: Any) -> None:
    if search.forbidden:
        raise search.forbidden
    chosen, index, tactic, _ = found
    files = {}
    try:
        if chosen:
            files[_FILE] = json.dumps([index, module._tactic_to_json(tactic)]).encode()
        else:
            search.group.refuse("the autotuner could not compare the tactics")
    except TypeError:
        search.group.refuse(f"JSON cannot hold the tactic {tactic!r}")
    search.group.try_put(files)


def _remember(given: dict[str, Any], runner: Any, tactic: Any) -> None:
    tuner, key = given["self"], _their_key(given, runner)
    if profile := given.get("validation_profile"):
        candidates = given["profiling_candidates"]
        tuner._cache_profile_result(
            key, profile, given["tuning_config"], tactic, {}, profiling_candidates=candidates
        )
    else:  # Older releases keep nothing beside the choice.
        tuner.profiling_cache[key], tuner._dirty = (tactic, None), True


def _their_key(given: dict[str, Any], runner: Any) -> Any:
    extras = runner.get_cache_key_extras(given["inputs"])
    shapes, config = given["input_shapes"], given["tuning_config"]
    return given["self"]._get_cache_key(given["custom_op"], runner, shapes, config, extras)


def _group(module: Any, given: dict[str, Any], cache: Cache) -> FileGroup:
    tuner, runners, refusal = given["self"], given["runners"], None
    versions = dict(_metadata(module))
    gpu, size = _gpu()
    versions.pop("gpu", None)
    policy = getattr(tuner, "_profiling_policy", lambda config: None)(given["tuning_config"])
    more = [getattr(tuner, name, None) for name in ("_effective_measure_policy", "_tie_tolerance")]
    key = versions | {
        "operation": given["custom_op"],
        "shapes": str([tuple(shape) for shape in given["input_shapes"]]),
        "types": " ".join(str(getattr(each, "dtype", "")) for each in given["inputs"]),
        "way of measuring": repr([policy, *more]),
        "candidates": repr(getattr(given.get("profiling_candidates"), "file_keys", None)),
        "multiprocessors": size,
    }
    for index, runner in enumerate(runners):
        key[f"runner {index}"] = _their_key(given, runner).file_key
        key[f"settings of runner {index}"] = _settings(runner)
        try:
            key[f"code of runner {index}"] = _code(runner.__class__)
        except Unkeyable as error:
            refusal = str(error)
    group = FileGroup(
        "flashinfer",
        key,
        name=f"{given['custom_op']} tuning({key['shapes'][:100]})",
        target="gpu",
        device=gpu,
        keyed=["flashinfer"],
        cache=cache,
    )
    if refusal or _may_hang(module, runners):
        group.refuse(refusal or _TOGETHER)
    return group


def _ranks(module: Any) -> Any:
    """The process group that tunes together, if the program has named one."""
    return getattr(module, "_tune_process_group", None)


def _may_hang(module: Any, runners: Any) -> bool:
    if _ranks(module) is not None:
        return not hasattr(module, "_all_ranks_hit_cache")  # It has all measure if one must.
    distributed = sys.modules["torch"].distributed
    homes = [type(runner).__module__ for runner in runners]
    local = all(h.startswith("flashinfer.") and not h.startswith("flashinfer.comm") for h in homes)
    several = distributed.is_available() and distributed.is_initialized()
    return not local and several and distributed.get_world_size() > 1


@functools.cache
def _metadata(module: Any) -> dict[str, str]:
    return {name: str(value) for name, value in module._collect_metadata().items()}


def _gpu() -> tuple[str, str]:
    """Its model and size, since a slice of a GPU may have the name of the whole."""
    cuda = sys.modules["torch"].cuda
    found = cuda.get_device_properties(cuda.current_device())
    return found.name, str(found.multi_processor_count)


@functools.lru_cache(maxsize=256)
def _code(kind: type) -> str:
    """FlashInfer's own runners count by its release."""
    return fingerprint(kind, keyed=["flashinfer", "torch"])


def _settings(runner: Any) -> str:
    """FlashInfer's key for a file leaves these out, though its key in memory has them.

    They are read once, since some runners fill in more as they run.
    """
    if runner not in _first_seen:
        public = {name: v for name, v in vars(runner).items() if not name.endswith("_cache")}
        _first_seen[runner] = _plain(public, 3)
    return _first_seen[runner]


def _plain(value: Any, depth: int) -> str:
    torch = sys.modules["torch"]
    if isinstance(value, int | float | str | enum.Enum | torch.dtype | None):
        return repr(value)
    if isinstance(value, torch.Tensor):
        return f"{value.dtype}{tuple(value.shape)}"
    if depth and isinstance(value, tuple | list):
        return f"({', '.join(_plain(item, depth - 1) for item in value)})"
    if depth and isinstance(value, dict):
        return ", ".join(f"{_plain(k, 0)}={_plain(v, depth - 1)}" for k, v in value.items())
    if depth and hasattr(type(value), "__dataclass_fields__"):
        return _plain([getattr(value, name, None) for name in value.__dataclass_fields__], depth)
    return type(value).__name__
