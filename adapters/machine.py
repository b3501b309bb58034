"""What an entry needs of a machine. Every ABI is put together here, and judged by these facts."""

from collections.abc import Callable, Mapping
from types import MappingProxyType

from kernelcache.adapters import platforms, targets
from kernelcache.adapters.platforms import Target
from kernelcache.base import host
from kernelcache.base.messages import suggest
from kernelcache.base.stamps import Watch
from kernelcache.cache.action import Needs
from kernelcache.errors import SpecError
from kernelcache.store.records import Record

FACTS: dict[str, Callable[[], str]] = {
    "cpu": lambda: host.cpu_identity(),
    "instructions": lambda: host.instruction_set(),
    "cores": lambda: str(host.usable_cores()),
    "gpu": lambda: platforms.find("cuda").model(),
    "driver": lambda: platforms.find("cuda").driver_release(),
}


def this_machine(*names: str) -> dict[str, str]:
    """Facts of this machine by name: `cpu`, `instructions`, `cores`, `gpu` and `driver`."""
    if unknown := [name for name in names if name not in FACTS]:
        raise SpecError(f"{unknown[0]!r} is no fact of a machine{suggest(unknown[0], FACTS)}")
    return {name: FACTS[name]() for name in names}


def needs(*, native: bool = False) -> Needs:
    """This operating system and processor family, and this C library or an older one.

    With `native`, this CPU model too.
    """
    abi = host.platform_abi() | (this_machine("cpu") if native else {})
    return Needs(abi=abi, compatible={"libc": host.no_newer_than(abi["libc"])})


def needs_of_files(
    target: str,
    *,
    native: bool = False,
    device: bool | str = False,
    more: Mapping[str, str | None] = MappingProxyType({}),
) -> Needs:
    """For files that a framework built. `device` may be the name of the GPU's model.

    An entry that was stored without one of the facts in `more` does not assume it. A fact whose
    value is None is unknown here, and any value fits.
    """
    resolved = _resolved(target)
    found = needs(native=native or str(resolved) == "cpu:native")
    archs = _architectures(resolved)
    gpu = {"gpu": device} if isinstance(device, str) else this_machine("gpu") if device else {}
    found.assume(**archs, **gpu, **{name: fact for name, fact in more.items() if fact is not None})
    found.compatible = {
        **found.compatible,
        **{name: _anything if fact is None else _unstated for name, fact in more.items()},
        "arch": _unstated if archs else _anything,  # Either side may name none.
    }
    return found


def needs_like(record: Record) -> Needs:
    """This machine's answer to each fact that a record assumes, as far as it has one."""
    found = needs()
    found.abi = {**record.abi, **found.abi, **this_machine(*record.abi.keys() & FACTS)}
    return found


def _resolved(text: str) -> Target:
    """With the GPU's architecture in place of `native`. A target that names none is left so."""
    try:
        target = targets.parse(text)
    except SpecError:  # A framework's own label.
        return Target(text)
    return platforms.find(target.kind).resolve(target, Watch()) if target.archs else target


def _architectures(target: Target) -> dict[str, str]:
    if not target.archs:
        return {}
    platform = platforms.find(target.kind)
    # For a kind that no platform knows, such as `hip`, only equal architectures fit.
    return platform.abi(target)[0] if platform.backends else {"arch": ",".join(target.archs)}


def _anything(built: str) -> bool:
    return True


def _unstated(built: str) -> bool:
    return not built
