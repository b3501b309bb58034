"""Writing entries as a Hugging Face kernel folder, which loads with tvm-ffi alone.

FOLDER/build/VARIANT/__init__.py, metadata.json, and one library for each entry
"""

import json
import logging
import os
import re
import shlex
import shutil
from base64 import b64encode
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path

from kernelcache.adapters import targets
from kernelcache.adapters.calls.symbols import symbol_of
from kernelcache.adapters.cuda import releases
from kernelcache.adapters.cuda.architectures import CudaArch, parse_all
from kernelcache.base.stamps import hash_file
from kernelcache.base.versions import parse_version
from kernelcache.bundles.archive import exported
from kernelcache.bundles.choosing import Chosen
from kernelcache.errors import StoreError
from kernelcache.store.files import write_atomically
from kernelcache.store.records import LIBRARY, Record

log = logging.getLogger("kernelcache")

# The newest symbol versions of manylinux_2_28, which the Hub requires.
_HUB_LIMITS = {"GLIBC": (2, 28), "GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11)}
_SYMBOL_VERSION = re.compile(rb"\0(GLIBC|GLIBCXX|CXXABI)_([\d.]+)(?=\0)")
_MARK = '"""Prebuilt kernels, exported by kernelcache."""\n'
_MODULE = """
from pathlib import Path as _Path

import tvm_ffi as _tvm_ffi

_FILES = {files}

_libraries = [_tvm_ffi.load_module(str(_Path(__file__).with_name(name))) for name in _FILES]
__all__ = [name for symbols in _FILES.values() for name in symbols]
globals().update(
    (name, library.get_function(symbol))
    for library, symbols in zip(_libraries, _FILES.values())
    for name, symbol in symbols.items()
)


def __getattr__(name):
    # What a source exports by itself.
    for library in _libraries:
        if not name.startswith("__") and library.implements_function(name):
            return library.get_function(name)
    raise AttributeError(f"no kernel {{name!r}} in this module; it has {{', '.join(__all__)}}")
"""


class _Unfit(Exception):
    """Why an entry has no place in such a folder."""


def export_folder(
    chosen: Sequence[Chosen], folder: Path, license: str
) -> tuple[dict[str, list[str]], list[str]]:
    """Returns each variant's functions, and notes on what was left out. Other variants stay."""
    variants: dict[str, list[Chosen]] = {}
    skipped = []
    for entry in sorted(chosen, key=lambda entry: entry.record.key):
        if (record := entry.record).kind == "kernel":
            try:
                variants.setdefault(_variant(record), []).append(entry)
            except _Unfit as why:
                skipped.append(f"{record.name} ({record.key[:12]}): {why}")
    if not variants:
        raise StoreError("\n  ".join(["no entry can be a Hugging Face kernel:", *skipped]))
    functions = {variant: _functions(entries) for variant, entries in variants.items()}
    name = _kernel_name(folder)
    try:
        for variant in variants:
            _check_replaceable(folder / "build" / variant)
        for variant, entries in variants.items():
            _replace(folder / "build" / variant, entries, name, license)
            _warn_of_symbols(folder / "build" / variant)
            # Loaders prefer a higher minor release, so an earlier export there would hide this one.
            for stale in {_variant(record, exact=True) for _, record in entries} - variants.keys():
                if _is_ours(folder / "build" / stale):
                    shutil.rmtree(folder / "build" / stale)
    except OSError as error:
        raise StoreError(f"cannot write {folder}: {error.strerror}") from None
    return functions, skipped


def _warn_of_symbols(variant: Path) -> None:
    found = {
        pair for file in variant.glob("*.so") for pair in _SYMBOL_VERSION.findall(file.read_bytes())
    }
    needed = sorted((name.decode(), parse_version(number.decode())) for name, number in found)
    newest = {name: number for name, number in needed if number > _HUB_LIMITS[name]}
    if newest:
        log.warning(
            "%s loads only where the system has %s, which is more than the Hugging Face Hub "
            "allows; to publish it, build in a manylinux_2_28 image",
            variant.name,
            " and ".join(f"{name}_{releases.dotted(number)}" for name, number in newest.items()),
        )


def _variant(record: Record, *, exact: bool = False) -> str:
    """Cubins run on any driver of their major release, so only PTX or `exact` names the minor."""
    kind = record.target.partition(":")[0]
    series = parse_version(record.abi.get("tvm_ffi", ""), 2)
    if record.backend != "tvm_ffi" or kind not in ("cpu", "cuda") or len(series) < 2:
        raise _Unfit("only the tvm_ffi backend of cpu and cuda loads without kernelcache")
    if "cpu" in record.abi or (kind == "cpu" and record.target not in ("cpu", "cpu:x86-64")):
        raise _Unfit("a variant's name cannot say which CPU features it needs; build it for `cpu`")
    if kind == "cuda":
        if len(nvcc := releases.of_toolchain(record.toolchain)) < 2:
            raise _Unfit("its CUDA version is unknown")
        has_ptx = any(arch.ptx for arch in parse_all(record.target.partition(":")[2]))
        kind = f"cu{nvcc[0]}{nvcc[1] if exact or has_ptx else 0}"
    machine = record.abi.get("machine", "").replace("arm64", "aarch64")
    name = f"tvm-ffi{series[0]}{series[1]}-{kind}-{machine}-{record.abi.get('os')}"
    if not re.fullmatch(r"[\w-]+", name):
        raise _Unfit(f"{name!r} is not the name of a variant")
    return name


def _names(record: Record) -> list[str]:
    return shlex.split(record.parts.get("functions", ""))


def _functions(entries: Sequence[Chosen]) -> list[str]:
    owners: dict[str, Record] = {}
    for _, record in entries:
        for name in _names(record):
            if (other := owners.setdefault(name, record)) is not record:
                raise StoreError(
                    f"a module has one function of each name, but {name} is in both "
                    f"{other.key[:12]} ({other.target}) and {record.key[:12]} ({record.target}); "
                    "choose with --manifest or --key, and build for several GPUs as one target, "
                    "such as cuda:sm_80,sm_90"
                )
    return sorted(owners)


def _kernel_name(folder: Path) -> str:
    """The loader takes lower-case words with dashes between them, and a letter first."""
    name = "-".join(re.findall(r"[a-z0-9]+", os.path.basename(os.path.abspath(folder)).lower()))
    return name if re.match(r"[a-z].", name) else f"kernels-{name}".rstrip("-")


def _is_ours(variant: Path) -> bool:
    module = variant / "__init__.py"
    return module.is_file() and module.read_bytes().startswith(_MARK.encode())


def _check_replaceable(variant: Path) -> None:
    if os.path.lexists(variant) and not _is_ours(variant):
        raise StoreError(
            f"{variant} was not written by kernelcache; move it, or name another folder"
        )


def _replace(variant: Path, entries: Sequence[Chosen], name: str, license: str) -> None:
    new, old = (variant.with_name(f".{os.urandom(8).hex()}.{end}") for end in ("new", "old"))
    new.mkdir(parents=True)
    try:
        _fill(new, entries, name, license)
        if variant.exists():
            variant.rename(old)
        new.rename(variant)
    finally:
        shutil.rmtree(new, ignore_errors=True)
        shutil.rmtree(old, ignore_errors=True)


def _fill(folder: Path, entries: Sequence[Chosen], name: str, license: str) -> None:
    libraries = {}
    for store, record in entries:
        blob = record.files[LIBRARY]
        # Named by content, because dlopen returns old code for a path that it has seen.
        file = f"_kernel_{blob.digest[:16]}.so"
        write_atomically(folder / file, exported(store, record, blob))
        libraries[file] = {function: symbol_of(function) for function in _names(record)}
    module = _MARK + _MODULE.format(files=json.dumps(libraries, indent=4))
    (folder / "__init__.py").write_text(module, encoding="ascii")

    backend: dict[str, object] = {"type": entries[0].record.target.partition(":")[0]}
    if backend["type"] == "cuda":
        backend["archs"] = _common_archs([record for _, record in entries])
    digests = {
        file: b64encode(bytes.fromhex(hash_file(str(folder / file)))).decode()
        for file in sorted([*libraries, "__init__.py"])
    }
    # The loader returns the first module that it saw under an id, so the id follows the content.
    identity = sha256(json.dumps([[r.key for _, r in entries], digests]).encode()).hexdigest()[:16]
    metadata = {
        "name": name,
        "id": f"_{name.replace('-', '_')}_{backend['type']}_{identity}",
        "version": 1,
        "license": license,
        "python-depends": ["tvm-ffi"],
        "backend": backend,
        "digest": {"algorithm": "sha256", "files": digests},
    }
    (folder / "metadata.json").write_text(json.dumps(metadata, indent=2) + "\n", encoding="ascii")


def _common_archs(records: Sequence[Record]) -> list[str]:
    if len(names := sorted({record.target for record in records})) > 1:
        raise StoreError(
            f"a variant states one list of GPU architectures, but its kernels are for "
            f"{' and '.join(names)}; choose one with --target"
        )
    return [CudaArch.parse(name).dotted for name in targets.parse(names[0]).archs]
