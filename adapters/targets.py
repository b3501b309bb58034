"""Reading a target, and choosing one for a spec that names none."""

from functools import lru_cache

from kernelcache.adapters import DEFAULT_KIND, platforms
from kernelcache.adapters.platforms import Target
from kernelcache.spec import KernelSpec


@lru_cache
def parse(text: str) -> Target:
    """Read a target. An unknown kind is no error here, since adapters can add kinds."""
    text = text.strip().lower()
    if not platforms.backends_of(text.partition(":")[0]):
        text = next(filter(None, (each.respell(text) for each in platforms.installed())), text)
    kind, _, rest = text.partition(":")
    if rest.isdecimal():
        return Target(kind, device=int(rest))
    return Target(kind, platforms.find(kind).read_archs(rest) if rest else ())


def examples() -> str:
    """Targets of every platform, for an error message."""
    return ", ".join(text for each in platforms.installed() for text in (each.kind, *each.examples))


def kind_by_suffix(spec: KernelSpec) -> str:
    """The kind of target for a spec that names none."""
    for item in spec.sources:
        kind = None if isinstance(item, str) else kind_of_file(item.name.lower(), headers=True)
        if kind and kind != DEFAULT_KIND:
            return kind
    return DEFAULT_KIND


def kind_of_file(name: str, *, headers: bool = False) -> str | None:
    """The platform whose source files have the suffix of `name`."""
    suffix = "." + name.rpartition(".")[2]
    if "." not in name or not suffix[1:].isalnum():
        return None
    return _kind_of_suffix(suffix, headers)


@lru_cache(maxsize=64)
def _kind_of_suffix(suffix: str, headers: bool) -> str | None:
    for platform in platforms.installed():
        if suffix in platform.suffixes or (headers and suffix in platform.header_suffixes):
            return platform.kind
    return None
