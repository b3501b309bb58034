"""A folder for a framework that must have its files under their own names."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from kernelcache.base.hashes import digest
from kernelcache.default import default_cache
from kernelcache.errors import StoreError
from kernelcache.manager import KernelCache


def working_folder(
    framework: str,
    identity: Mapping[str, str],
    cache: KernelCache | None = None,
    *,
    lasting: bool = True,
) -> Path:
    """This user's processes with one `identity` share it, until `clear` or an eviction takes it.

    It is in the root. If libraries cannot be written and loaded there, it lasts only until exit.
    Entries' files that are `lasting` there must not outlive their keys, so other trusted keys give
    another folder. Raises StoreError.
    """
    from kernelcache.store.work import open_folder

    builds = (cache or default_cache()).builds
    name = f"{framework}-{digest({**identity, **(builds.tiers.trust() if lasting else {})})[:16]}"
    if not builds.tiers.distrust(builds.store):
        with suppress(OSError):
            builds.store.prepare()
            if not builds.store.noexec:
                return open_folder(builds.store, name, builds.settings.max_size)
    try:
        return open_folder(builds.tiers.temporary, name)
    except OSError as error:
        raise StoreError(f"cannot make a folder for {framework}: {error}; set TMPDIR") from error
