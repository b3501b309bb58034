"""The entries of older releases whose keys have proved too weak. Each is rebuilt once.

They still list, verify and travel. A rule here lets `explain --tag` name such an entry before a
rollout. Where only the program's request can show the weakness, gaps.py applies.
"""

from kernelcache.migrations import launcher
from kernelcache.store.records import Record


def weakness(record: Record) -> str | None:
    """Why the entry must not be used, if so."""
    if record.backend == "launcher":
        return launcher.weakness(record)
    if left_out := _left_out(record):
        return f"an older release of kernelcache stored it, and left {left_out} out of its key"
    return None


def _left_out(record: Record) -> str | None:
    backend, name, abi = record.backend, record.name, record.abi
    if backend == "jax" and record.target == "cpu" and "cores" not in abi:
        return "the number of cores"
    if backend == "tilelang" and "folders" not in record.parts:
        return "its headers"
    is_tuning = (backend == "triton" and name.endswith(".autotune")) or (
        backend == "inductor" and name == "torch.compile tuning"
    )
    if is_tuning and "gpu" not in abi:
        return "the GPU's model"
    if backend == "inductor" and record.metadata.get("library") == "snapshot.zip":
        return "the code of custom operators"  # Release 0.1.0 stored Inductor's whole folder.
    words = record.parts.get("key", "").split(" ", 3)
    if record.warmed is None and words[0] == "folder" and words[2:3] in (["batch"], ["index"]):
        return "the program and the machine"  # What 0.2.0 kept for `run --folder`.
    return None
