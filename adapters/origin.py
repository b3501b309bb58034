"""The spec that a pickled module travels as."""

from dataclasses import dataclass

from kernelcache.adapters import platforms
from kernelcache.adapters.interface import Request
from kernelcache.spec import KernelSpec, Source


@dataclass(eq=False, repr=False)
class Origin:
    """What a module was loaded from."""

    request: Request
    hooked: bool
    given_adapter: bool
    """Whether an adapter that was passed to the cache built it."""

    def spec(self) -> KernelSpec:
        """A spec that gives the same kernel in a cache with no hook, from any working folder.

        It holds the text that was compiled, since a file may have changed or be absent there.
        """
        from pickle import PicklingError

        from kernelcache.adapters import spec_paths

        request = self.request
        spec, units, label = request.spec, request.units, request.label
        if self.given_adapter:
            raise PicklingError(
                f"cannot pickle {label.name}: the receiver's cache would lack the adapter "
                f"{label.backend!r}; publish it as an entry point, or send the spec"
            )
        if any(unit.format for unit in units):
            raise PicklingError(
                f"cannot pickle {label.name}: a spec cannot hold the format that the hook "
                "returned; send the spec, and load it through a cache with that hook"
            )
        built_in = label.backend in platforms.backends_of(request.target.kind)
        if self.hooked or (built_in and len(units) == len(spec.sources)):
            sources = [Source(unit.name, unit.text, folder=unit.folder) for unit in units]
            spec = spec.replace(source=sources, target=spec.target or request.target.kind)
        return spec_paths.moved(spec, spec_paths.split_flags(spec, request.cwd), str)
