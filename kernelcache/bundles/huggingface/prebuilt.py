"""`load_prebuilt`: import the best variant of a Hugging Face kernel folder."""

import importlib.metadata
import importlib.util
import os
import platform
import sys
import sysconfig
from base64 import b64encode
from hashlib import file_digest, sha256
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from packaging.version import parse
from pydantic import BaseModel, ValidationError

from kernelcache.adapters.cuda import releases
from kernelcache.adapters.cuda.architectures import from_dotted
from kernelcache.adapters.cuda.driver import Driver, DriverError
from kernelcache.adapters.platforms import Target, find
from kernelcache.base.forks import KeyedLocks
from kernelcache.base.messages import suggest
from kernelcache.base.versions import parse_version
from kernelcache.bundles.huggingface import folder_names
from kernelcache.bundles.huggingface.folder_names import Machine, Version
from kernelcache.errors import LoadError, SpecError

# sys.modules shows a module before its code has run, and other threads must not get it then.
_importing = KeyedLocks()


class _Digest(BaseModel):
    algorithm: Literal["sha256", "sha512"]
    files: dict[str, str]


class _Backend(BaseModel):
    archs: list[str] | None = None


class _Metadata(BaseModel):
    id: str = ""
    name: str = ""
    backend: _Backend | None = None
    digest: _Digest | None = None


class _Unfit(Exception):
    """Why a variant whose name fits cannot be used after all."""


def load_prebuilt(folder: str | os.PathLike[str], *, backend: str | None = None) -> ModuleType:
    """Import the variant in `folder` that suits this machine best. This runs the folder's code.

    The accelerator's variants come before the CPU's, and compiled ones before the rest. Then the
    framework decides (torch's stable ABI, torch, tvm-ffi, MLX, none), and then the newest runtime.
    `backend` (cpu, cuda, metal, rocm or xpu) rules out the others. Raises LoadError, with the
    reason for each variant, if none fits.
    """
    base = Path(folder).absolute()
    base = base / "build" if os.path.isdir(base / "build") else base
    try:
        names = [path.name for path in base.iterdir() if path.is_dir() and path.name[0] != "."]
    except OSError as error:
        raise LoadError(f"cannot read {folder}: {error.strerror}; name a kernel folder") from None
    if folder_names.parse(base.name):
        base, names = base.parent, [base.name]
    if not names:
        raise LoadError(f"{folder} has no variants; `kernelcache export --format hf` writes some")

    fitting, reasons = folder_names.choose(names, this_machine(backend))
    for variant in fitting:
        try:
            metadata = _read_metadata(base / variant.name)
            if variant.backend == "cuda":
                _check_gpu(metadata)
        except _Unfit as why:
            reasons[variant.name] = str(why)
        else:
            return _import(base / variant.name, metadata)
    lines = [f"  {name}: {why}" for name, why in sorted(reasons.items())]
    raise LoadError("\n".join([f"no variant in {folder} fits this machine:", *lines]))


def this_machine(backend: str | None = None) -> Machine:
    if backend is not None and backend not in folder_names.BACKENDS:
        raise SpecError(
            f"unknown backend {backend!r}{suggest(str(backend), folder_names.BACKENDS)}"
        )
    torch: Any = None
    if importlib.util.find_spec("torch") is not None:
        torch = importlib.import_module("torch")
    mlx = importlib.util.find_spec("mlx") is not None
    accelerators = {"metal": None} if mlx and sys.platform == "darwin" else _accelerators(torch)
    backends: dict[str, Version | None] = {**accelerators, "cpu": None}
    if backend is not None:
        if backend not in backends:
            raise LoadError(f"this machine has no {backend} device; it has {', '.join(backends)}")
        backends = {backend: backends[backend]}
    try:
        tvm_ffi = parse(importlib.metadata.version("apache-tvm-ffi")).release[:2]
    except importlib.metadata.PackageNotFoundError:
        tvm_ffi = None
    return Machine(
        machine=os.uname().machine.replace("arm64", "aarch64"),
        os=sys.platform,
        backends=backends,
        torch=torch and parse(torch.__version__).release[:2],
        cxx11=torch is None or torch.compiled_with_cxx11_abi(),
        tvm_ffi=tvm_ffi,
        python=sys.version_info[:2],
        free_threaded=bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
        mlx=mlx,
        macos=parse_version(platform.mac_ver()[0], 2),
    )


def _accelerators(torch: Any) -> dict[str, Version | None]:
    """The runtime that torch was built with, given a device for it; or else Metal or CUDA's."""
    if torch is not None:
        built = torch.version
        if torch.cuda.is_available() and built.hip:
            return {"rocm": parse_version(getattr(built, "rocm", None) or built.hip, 2)}
        if torch.cuda.is_available():
            return {"cuda": parse_version(built.cuda, 2)}
        if torch.backends.mps.is_available():
            return {"metal": None}
        if getattr(built, "xpu", None) and torch.xpu.is_available():  # Such as 20250301.
            return {"xpu": (int(built.xpu[:4]), int(built.xpu[4:6]))}
    elif sys.platform == "darwin":  # Every Mac that this Python runs on has a Metal GPU.
        return {"metal": None}
    try:
        Driver()
    except DriverError:
        return {}
    return {"cuda": releases.of_driver() or None}


def _read_metadata(variant: Path) -> _Metadata:
    try:
        return _Metadata.model_validate_json((variant / "metadata.json").read_bytes())
    except FileNotFoundError:  # Early kernels have none.
        return _Metadata()
    except OSError as error:
        raise _Unfit(f"cannot read its metadata.json: {error.strerror}") from None
    except ValidationError as error:
        raise _Unfit(f"its metadata.json is damaged: {error.errors()[0]['msg']}") from None


def _check_gpu(metadata: _Metadata) -> None:
    listed = (metadata.backend and metadata.backend.archs) or ()
    archs = [name for text in listed for name in from_dotted(text)[-1:]]  # PTX, if it has both.
    if archs and (why := find("cuda").mismatch(Target("cuda", tuple(archs)))):
        raise _Unfit(why.partition("; ")[0])


def _check_files(variant: Path, digest: _Digest) -> None:
    """A truncated library would end the process, not raise."""
    for name, expected in digest.files.items():
        path, found = variant / name, None
        if path.is_file() and not os.path.isabs(name) and ".." not in name.split("/"):
            with open(path, "rb") as file:
                found = b64encode(file_digest(file, digest.algorithm).digest()).decode()
        if found != expected:
            raise LoadError(
                f"{path} is missing or does not match its digest; copy or export the folder again"
            )


def _import(variant: Path, metadata: _Metadata) -> ModuleType:
    identity = sha256(os.fsencode(variant.resolve()) + metadata.model_dump_json().encode())
    name = f"_kernelcache_prebuilt_{identity.hexdigest()[:16]}"
    with _importing.hold(name):
        if name in sys.modules:
            return sys.modules[name]
        if metadata.digest is not None:
            _check_files(variant, metadata.digest)
        # Early kernels keep their package in a folder of its own name.
        places = [variant / "__init__.py", *sorted(variant.glob("*/__init__.py"))]
        if (file := next(filter(Path.is_file, places), None)) is None:
            raise LoadError(f"{variant} has no __init__.py; load it with the kernels package")
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None and spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException as error:
            del sys.modules[name]
            if not isinstance(error, Exception):
                raise
            raise LoadError(f"cannot import {file}: {error!r}") from error
    return module
