"""`export`, `import` and `keygen`."""

from collections import Counter
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kernelcache.adapters import targets
from kernelcache.bundles import is_image
from kernelcache.cli import options, output
from kernelcache.errors import StoreError
from kernelcache.manager import selection
from kernelcache.store.upkeep import Selection

if TYPE_CHECKING:
    from kernelcache.bundles.imports import Imported


class Format(StrEnum):
    bundle = "bundle"
    layer = "layer"
    hf = "hf"


def export(
    context: typer.Context,
    file: Annotated[
        str, typer.Argument(help="The bundle or folder to write, or oci://HOST/REPOSITORY:TAG.")
    ],
    manifests: Annotated[
        list[Path] | None,
        typer.Option(
            "--manifest", metavar="FILE", help="Only what this manifest or recording needs."
        ),
    ] = None,
    name: options.Name = None,
    target: Annotated[
        list[str] | None,
        typer.Option(
            "--target",
            metavar="TARGET",
            help="Only this target; with --manifest, as for warm. Can be repeated.",
            callback=options.checked(targets.parse),
        ),
    ] = None,
    backend: options.Backend = None,
    key: options.Key = None,
    tag: options.Tag = None,
    format: Annotated[
        Format,
        typer.Option(
            case_sensitive=False,
            help="layer is a read-only cache folder; hf is a Hugging Face kernel folder.",
        ),
    ] = Format.bundle,
    license: Annotated[str, typer.Option(help="For hf: the kernels' license.")] = "unknown",
    as_json: options.Json = False,
) -> None:
    """Write entries to a bundle, a layer or a registry.

    It signs them if signing_key is set, and replaces only an earlier export. With --manifest, it
    also takes entries from the layers and the remote, and exits 1 if one is missing. The same
    stored entries, tag, signing key and zlib give the same bytes.
    """
    from kernelcache.bundles import choosing, exports
    from kernelcache.warming.needed import needed
    from kernelcache.warming.reading import read_jobs

    cache = options.open_cache(context)
    if manifests and tag:
        raise typer.BadParameter("give --manifest or --tag, not both")
    if format is Format.hf and is_image(file):
        raise typer.BadParameter("--format hf writes a folder, not an image")
    if manifests:
        jobs = read_jobs(manifests, target or ())
        chosen = needed(cache, jobs, Selection(name, None, backend, key))
    else:
        wanted: list[str | None] = [*(target or [])] or [None]
        selections = [selection(name, each, backend, key) for each in wanted]
        chosen = choosing.matching(cache, selections, tag)

    if format is Format.hf:
        from kernelcache.bundles.huggingface.exports import export_folder

        variants, skipped = export_folder(chosen, Path(file), license)
        if as_json:
            output.print_json({"path": str(file), "variants": variants, "skipped": skipped})
        else:
            lines = [f"Wrote {file}/build/{v}: {', '.join(names)}" for v, names in variants.items()]
            output.say("\n".join([*lines, *(f"Skipped {note}" for note in skipped)]))
        return

    with output.progress("exporting") as progress:
        if is_image(file):
            done = exports.export_image(cache, chosen, file, progress, tag)
        else:
            write = exports.export_layer if format is Format.layer else exports.export_bundle
            done = write(cache, chosen, Path(file), progress, tag)
    if as_json:
        keys = sorted(entry.record.key for entry in chosen)
        output.print_json({"path": file, "entries": len(keys), **done._asdict(), "keys": keys})
    else:
        place = f"{file}@{done.digest}" if done.digest else file
        signed = f"signed by {done.signed_by}" if done.signed_by else "unsigned"
        output.say(f"Wrote {output.amount(len(chosen), done.size)} to {place}, {signed}")


def import_(
    context: typer.Context,
    file: Annotated[
        str, typer.Argument(help="A bundle, oci://HOST/REPOSITORY:TAG, or - for standard input.")
    ],
    as_json: options.Json = False,
) -> None:
    """Verify a bundle or image, and add its entries. Exits 1 if any is refused or skipped.

    It keeps any entry that the cache has already. It adds nothing if the bundle is damaged, is not
    trusted, or would unpack to more than max_size.
    """
    from kernelcache.bundles.imports import import_bundle

    with output.progress("importing") as progress:
        rows = import_bundle(options.open_cache(context), file, progress)
    rows.sort(key=lambda row: (row.name, row.target))
    actions, fitting = Counter(row.action for row in rows), sum(bool(row.fits) for row in rows)
    if as_json:
        counts = {action: actions[action] for action in ("added", "present", "skipped")}
        output.print_json({**counts, "fit": fitting, "entries": [row._asdict() for row in rows]})
    else:
        _print_imported(rows, actions, fitting)
    if notes := sorted({row.note for row in rows if row.action == "skipped"}):
        skipped = f"{actions['skipped']:,} of the {len(rows):,} entries were skipped"
        raise StoreError("\n  ".join([f"{skipped}:", *notes]))


def _print_imported(rows: "list[Imported]", actions: Counter[str], fitting: int) -> None:
    fits = {True: "yes", False: "no", None: "unknown"}
    output.print_table(
        ("KEY", "NAME", "TARGET", "BACKEND", "ACTION", "FITS", "NOTE"),
        ((r.key[:12], r.name, r.target, r.backend, r.action, fits[r.fits], r.note) for r in rows),
    )
    unknown = sum(row.fits is None for row in rows)
    summary = (
        f"{actions['added']:,} added, {actions['present']:,} already present, "
        f"{actions['skipped']:,} skipped"
    )
    if judged := len(rows) - unknown:
        summary += f"; {fitting:,} of {judged:,} fit this machine"
    if unknown:
        summary += f"; {unknown:,} cannot be judged before use"
    output.say(summary)


def keygen(
    file: Annotated[
        Path, typer.Argument(help="For the secret key. The public key goes to FILE.pub.")
    ] = Path("kernelcache.key"),
    as_json: options.Json = False,
) -> None:
    """Make an Ed25519 key pair for signing bundles and uploads."""
    from kernelcache.remote.signing import generate

    public = generate(file)
    if as_json:
        paths = {"secret_key_path": str(file), "public_key_path": f"{file}.pub"}
        output.print_json({**paths, "public_key": public})
    else:
        output.say(
            f"Wrote the secret key to {file}, and the public key to {file}.pub\n"
            f"Where kernels are built:  KERNELCACHE_SIGNING_KEY={file}\n"
            f"Where they are loaded:    KERNELCACHE_TRUSTED_KEYS={public}"
        )
