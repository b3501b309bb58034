"""The paths of a spec, including those inside its flags, and moving them somewhere else."""

from collections.abc import Callable
from pathlib import Path

from kernelcache.adapters import platforms, targets
from kernelcache.adapters.toolchain.flags import Flags, read_flags
from kernelcache.adapters.toolchain.roots import with_folders
from kernelcache.base.stamps import Watch
from kernelcache.spec import KernelSpec, Source


def split_flags(spec: KernelSpec, base: str) -> Flags:
    """The flags with `kc.argN` for each folder that they name. Relative ones start at `base`.

    Raises SpecError. Another party's adapter keys its flags as written, so those stay as they are.
    """
    if _is_built_in(spec):
        return read_flags(spec.flags, spec.link_flags, Watch(), base)
    return Flags(list(spec.flags), list(spec.link_flags))


def _is_built_in(spec: KernelSpec) -> bool:
    if (name := spec.backend.strip().lower()) != "auto":
        return any(name in each.backends for each in platforms.installed())
    return not spec.target or bool(platforms.backends_of(targets.parse(spec.target).kind))


def moved(spec: KernelSpec, flags: Flags, move: Callable[[str], str]) -> KernelSpec:
    """The spec with `flags`, and with every path put through `move`. Its key is unchanged."""

    def source(item: str | Path | Source) -> str | Path | Source:
        if isinstance(item, Source) and item.folder:
            return Source(item.name, item.text, folder=move(item.folder))
        return Path(move(str(item))) if isinstance(item, Path) else item

    roots = {name: move(folder) for name, folder in flags.roots.items()}
    sources = list(map(source, spec.sources))
    return spec.replace(
        source=sources if isinstance(spec.source, tuple) else sources[0],
        include_dirs=[move(str(path)) for path in spec.include_dirs],
        flags=[with_folders(word, roots) for word in flags.compile],
        link_flags=[with_folders(word, roots) for word in flags.link],
    )
