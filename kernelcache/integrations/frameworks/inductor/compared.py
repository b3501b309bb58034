"""What `run --verify` compares of a pickled graph."""

import hashlib
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

_COMMENT = re.compile(r"^\s*#( .*)?\n|  # .*", re.MULTILINE)
_BENCHMARK = re.compile(r"^def (?:get_args|benchmark_compiled_module)\(", re.MULTILINE)
_SIZE = re.compile(r"^ +\w+ = (\d+)$", re.MULTILINE)
_FOLDER = re.compile(r"""/[^"'\n]*/work/inductor-[0-9a-f]{16}""")


def code(name: str, files: Mapping[str, Path]) -> dict[str, str]:
    (path,) = (path for file, path in files.items() if not file.endswith(".json"))
    entry = pickle.loads(path.read_bytes())  # noqa: S301 - torch would, for a hit.
    if not hasattr(entry, "compiled_fw"):
        return _generated("the graph", entry)
    parts = {}
    for way, graph in (("forward", entry.compiled_fw), ("backward", entry.compiled_bw)):
        if hasattr(graph, "fx_graph_cache_info"):  # It points to an entry, which is compared too.
            parts[f"the {way} graph of {name}"] = graph.fx_graph_cache_info[0]
        elif graph is not None:
            parts |= _generated(f"the {way} graph", graph.result)
    return parts


def timings() -> int:
    """Grows whenever Inductor times something, such as a product with and without padding."""
    counts = list(torch._dynamo.utils.counters["inductor"].items())
    return sum(n for what, n in counts if what.startswith(("benchmarking.", "select_algorithm_")))


def _generated(name: str, graph: Any) -> dict[str, str]:
    source, *benchmark = _BENCHMARK.split(graph.source_code, maxsplit=1)
    return {
        f"the code of {name}": _FOLDER.sub("", _COMMENT.sub("", source)),
        # They are not keyed, and decide such things as whether a loop runs in parallel.
        f"if the first sizes of {name}": " ".join(_SIZE.findall("".join(benchmark))),
        **{f"{n} of {name}": _digest(value) for n, value in (graph.constants or {}).items()},
    }


def _digest(tensor: Any) -> str:
    with torch.utils._python_dispatch._disable_current_modes():
        dense = tensor.detach().to_dense().cpu().contiguous().flatten()
        return hashlib.sha256(bytes(dense.view(torch.uint8).tolist())).hexdigest()
