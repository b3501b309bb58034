"""What pip and other installers record of the packages that they install."""

from collections.abc import Iterable
from pathlib import Path


def package_infos(sites: Iterable[str | Path]) -> list[Path]:
    """The folder `NAME-VERSION.dist-info`, or `.egg-info`, of each package in these folders."""
    return [info for site in sites for info in Path(site).glob("*.*-info")]


def recorded_files(info: Path, start: bytes = b"") -> list[bytes]:
    """The sorted rows `PATH,HASH,SIZE` of a package's RECORD that begin with `start`.

    They stand for its code. Its version does not, since a package that is built again keeps it.
    """
    try:
        text = (info / "RECORD").read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return []
    rows = text.splitlines() if start in text else []
    return sorted(row for row in rows if row.startswith(start) and not _is_installers(row))


def _is_installers(row: bytes) -> bool:
    """Scripts, the installer's own notes and bytecode depend on where and how it was installed."""
    return row.startswith(b"../") or b".dist-info/" in row or b".pyc," in row
