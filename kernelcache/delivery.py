"""The last step: loading a product, from the store or from its build folder."""

from dataclasses import dataclass
from pathlib import Path

from kernelcache import publishing
from kernelcache.errors import LoadError
from kernelcache.lookup import Stored
from kernelcache.plan import Built, Inputs, Loaded, Plan
from kernelcache.scratch import Scratch


@dataclass
class Private:
    """A fresh build in its own folder, for when the store cannot supply it."""

    built: Built
    scratch: Scratch
    why: str


@dataclass
class Delivery:
    """A loaded kernel, and where it came from."""

    loaded: Loaded
    key: str
    inputs: Inputs
    origin: str = "built"
    library_path: Path | None = None
    stored: Stored | None = None


def deliver(plan: Plan, product: Stored | Private) -> Delivery:
    """Raises Damaged if stored files have gone since they were checked."""
    if isinstance(product, Private):
        library, inputs = product.built.library, product.built.inputs
        product.scratch.keep()
        key = publishing.unstored_key(plan, inputs)
        return Delivery(plan.load(library), key, inputs, library_path=library.path)

    library = product.library
    try:
        loaded = plan.load(library)
    except LoadError:
        # A prune may have taken the file since it was checked, or the store may be mounted noexec.
        with Scratch() as scratch:
            library = publishing.private_copy(product, scratch.path)
            loaded = plan.load(library)
            scratch.keep()
    return Delivery(
        loaded, product.record.key, product.inputs, product.origin, library.path, product
    )
