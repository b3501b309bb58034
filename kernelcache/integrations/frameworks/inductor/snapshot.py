"""Release 0.1 stored Inductor's whole folder as one archive. Such an entry is still restored."""

import sys
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from kernelcache.base import host
from kernelcache.cache.action import Label
from kernelcache.cache.build_cache import BuildCache
from kernelcache.errors import ToolchainError
from kernelcache.integrations.keyed_files import KeyedFiles
from kernelcache.integrations.named_files import below
from kernelcache.store import files
from kernelcache.store.files import Damaged


def restore_snapshot(builds: BuildCache, toolchain: Mapping[str, str] | None, folder: Path) -> None:
    torch = sys.modules["torch"]
    key = (
        f"torch {torch.__version__} ({torch.version.git_version}) in {torch.__path__[0]}, "
        f"{sys.implementation.cache_tag} in {sys.base_prefix}"
    )
    label = Label("torch.compile", "cpu", "inductor")
    entry = KeyedFiles(builds, label, key, {"cpu": host.cpu_identity()})
    absent = ToolchainError("no compiler") if toolchain is None else None
    entry.action = replace(entry.action, toolchain=toolchain or {}, missing_tool=absent)
    if hit := next(entry.variants(set()), None):
        try:
            with zipfile.ZipFile(hit.library.path) as archive:
                for name in archive.namelist():
                    place, content = below(folder, name), archive.read(name)
                    if not place.is_file() or place.read_bytes() != content:
                        files.write_atomically(place, [content])
        except (OSError, zipfile.BadZipFile, Damaged) as error:
            builds.warnings.once(key, f"cannot restore torch.compile to {folder}: {error}")
