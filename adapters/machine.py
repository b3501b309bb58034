"""What an entry needs of a machine. Every ABI is put together here, and judged by these facts."""

from collections.abc import Callable, Mapping
from types import MappingProxyType

from kernelcache.adapters import platforms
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
    found = needs(native=native)
    archs = _architectures(target)
    gpu = {"gpu": device} if isinstance(device, str) else this_machine(*["gpu"] * device)
    found.assume(**archs, **gpu, **{name: fact for name, fact in more.items() if fact is not None})
    found.compatible = {
        **found.compatible,
        **{name: _anything if fact is None else _nothing for name, fact in more.items()},
        "arch": _nothing if archs else _anything,  # Either side may name none.
    }
    return found


def needs_like(record: Record) -> Needs:
    """This machine's answer to each fact that a record assumes, as far as it has one."""
    found = needs()
    found.abi = {**record.abi, **found.abi, **this_machine(*record.abi.keys() & FACTS)}
    return found


def _architectures(target: str) -> dict[str, str]:
    try:
        parsed = platforms.parse_target(target)
    except SpecError:  # A framework's own label.
        return {}
    if parsed.archs:  # Of these, only `native` is left to the machine.
        target = str(platforms.find(parsed.kind).resolve(parsed, Watch()))
    return platforms.architecture_abi(target)[0]


def _anything(built: str) -> bool:
    return True


def _nothing(built: str) -> bool:
    return not built
