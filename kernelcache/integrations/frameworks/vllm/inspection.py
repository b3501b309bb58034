"""What a model's class can do. To find out, vLLM starts a Python that imports all of vLLM again.

Its own note of the answer, in `modelinfos`, goes by one source file. It is not read.
"""

import dataclasses
import functools
import json
import os
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from kernelcache.integrations import Cache, FileGroup
from kernelcache.integrations.frameworks.vllm import code
from kernelcache.integrations.patches import require, require_named

_FILE = "model.json"


def attach(registry: ModuleType, cache: Cache) -> None:
    lazy, info = require(registry, "_LazyRegisteredModel"), require(registry, "_ModelInfo")
    require_named(lazy, "__init__", "module_name class_name")
    require(lazy, "load_model_cls", "")
    require(info, "from_model_cls", "model")
    in_subprocess = require(registry, "_run_in_subprocess", "fn")

    @functools.wraps(require(lazy, "inspect_model_cls", ""))
    def inspect_model_cls(self: Any) -> Any:
        group = _group(self, cache)
        with group.claim() as files:
            if files:
                fields = json.loads(files[_FILE].read_bytes())
                return info(**{n: tuple(v) if type(v) is list else v for n, v in fields.items()})
            found, sources = in_subprocess(functools.partial(_inspect, info, self))
            group.try_put({_FILE: json.dumps(dataclasses.asdict(found)).encode()}, sources)
            return found

    lazy.inspect_model_cls = inspect_model_cls


def _group(model: Any, cache: Cache) -> FileGroup:
    parts, about = code.describe()
    parts |= {f"the module {name}": code.content(p) for name, p in code.plugin_files().items()}
    spec = find_spec(model.module_name.partition(".")[0])
    places = spec and (spec.submodule_search_locations or [spec.origin or ""])
    return FileGroup(
        "vllm",
        {"class": f"{model.module_name}:{model.class_name}", **parts},
        name=f"inspection of {model.class_name}",
        kind="support",
        roots={"project": os.path.dirname(next(iter(places)))} if places else {},
        keyed=("python", "vllm"),
        about=about,
        cache=cache,
    )


def _inspect(info: Any, model: Any) -> tuple[Any, list[os.PathLike[str]]]:
    """Runs in the other Python. Returns the answer, and the foreign files that it came from."""
    found = info.from_model_cls(model.load_model_cls())
    return found, [*code.foreign_files(also=[model.module_name.partition(".")[0]]).values()]
