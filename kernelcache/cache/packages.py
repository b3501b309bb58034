"""The layers that installed packages offer through the entry point group `kernelcache.layers`."""

import os
from collections.abc import Iterator
from dataclasses import replace

from kernelcache.base.messages import Warnings
from kernelcache.store.disk import RecordFile, Store

ENTRY_POINT_GROUP = "kernelcache.layers"


class PackageLayer(Store):
    """Trusted as the package's Python code is, whoever owns it and whoever signed it.

    Its entries are taken as on a machine with no compiler.
    """

    def distrust(self) -> None:
        return None

    def read(self, path: str) -> RecordFile | None:
        file = super().read(path)
        if file is None or file.record is None:
            return file
        return file._replace(record=replace(file.record, signers=None))


def offered(warnings: Warnings) -> Iterator[PackageLayer]:
    """Imports none of the packages."""
    from importlib.metadata import entry_points

    for name in sorted({point.value for point in entry_points(group=ENTRY_POINT_GROUP)}):
        layers = [layer for layer in map(PackageLayer, _folders(name)) if not layer.absence()]
        if not layers:
            message = f"a package offers {name} as prebuilt kernels, but that is no layer's folder"
            warnings.once(name, message)
        yield from layers


def _folders(name: str) -> list[str]:
    from importlib.util import find_spec

    package, *inside = name.split(".")
    try:
        spec = find_spec(package)
    except (ImportError, ValueError):
        return []
    tops = spec and spec.submodule_search_locations
    return [os.path.abspath(os.path.join(top, *inside)) for top in tops or ()]
