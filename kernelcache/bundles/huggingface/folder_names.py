"""The names of Hugging Face kernel variants: reading them, and ranking them for a machine.

torch213-cxx11-cu130-x86_64-linux                   built for one torch release
torch-stable-abi210-cpu-aarch64-linux               for that release and later ones
tvm-ffi01-cpu-x86_64-linux                          for one series of tvm-ffi
tvm-ffi-0.1-cuda-13.0-cpython-3.9-abi3-x86_64-linux the newer spelling of each of those
torch-cuda, tvm-ffi-universal                       no compiled code, so no architecture
mlx-metal                                           the same, for MLX
sdk, sdk-cuda, sdk-cpython-3.9-abi3-x86_64-linux    for no framework; the backend is optional
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from kernelcache.base.versions import parse_version

Version = tuple[int, ...]

BACKENDS = ("cpu", "cuda", "metal", "rocm", "xpu")

_FIRST_MACOS = 26  # No name says so, but the Hub's Metal variants fail to load before it.
_FRAMEWORKS = ("torch-stable-abi", "torch", "tvm-ffi", "mlx", "sdk")  # Best first.
_WITH_ARCHITECTURE = re.compile(
    r"(?:sdk|(?P<framework>torch-stable-abi|torch|tvm-ffi)(?P<version>\d{2,3}|-\d+\.\d+))"
    r"(?:-(?P<cxx>cxx11|cxx98))?"
    r"(?:-(?P<plain>cpu|metal)"
    r"|-(?P<versioned>cuda(?=-)|cu(?=\d)|rocm|xpu)(?P<runtime>\d{2,5}|-\d+\.\d+))?"
    r"(?:-cpython(?P<python>-\d+\.\d+)-(?P<abi>abi3t?))?"
    r"-(?P<machine>\w+)-(?P<os>[a-z]+)",
    re.ASCII,
)
_WITHOUT = re.compile(rf"sdk|(torch|tvm-ffi|mlx|sdk)-({'|'.join(BACKENDS)}|universal)")


@dataclass(frozen=True)
class Machine:
    machine: str
    os: str
    backends: Mapping[str, Version | None]
    """Those that may be used, best first, each with the version of its runtime."""
    torch: Version | None = None
    cxx11: bool = True
    tvm_ffi: Version | None = None
    python: Version = (3, 11)
    free_threaded: bool = False
    mlx: bool = False
    macos: Version = ()


@dataclass(frozen=True)
class Variant:
    name: str
    framework: str
    backend: str
    version: Version | None = None
    """Of the framework. It and all that follows are None where the name does not say."""
    runtime: Version | None = None
    cxx11: bool | None = None
    python: Version | None = None
    python_abi: str | None = None
    machine: str | None = None
    os: str | None = None

    def mismatch(self, here: Machine) -> str | None:
        if self.machine is not None and (self.machine, self.os) != (here.machine, here.os):
            return f"it is for {self.machine}-{self.os}, and this is {here.machine}-{here.os}"
        return self._framework_mismatch(here) or self._backend_mismatch(here) or self._python(here)

    def _framework_mismatch(self, here: Machine) -> str | None:
        if self.framework in ("mlx", "sdk"):
            return None if self.framework == "sdk" or here.mlx else "mlx is not installed"
        package = "tvm-ffi" if self.framework == "tvm-ffi" else "torch"
        if (installed := here.tvm_ffi if package == "tvm-ffi" else here.torch) is None:
            return f"{package} is not installed"
        if self.version is None:
            return None
        stable = self.framework == "torch-stable-abi"
        if self.version > installed if stable else self.version != installed:
            needed = _dotted(self.version) + " or later" * stable
            return f"it needs {package} {needed}, and this is {_dotted(installed)}"
        if self.cxx11 not in (None, here.cxx11):
            return f"it needs a torch built {'with' if self.cxx11 else 'without'} the C++11 ABI"
        return None

    def _backend_mismatch(self, here: Machine) -> str | None:
        if self.backend == "universal":
            return None
        if self.backend not in here.backends:
            return f"it is for {self.backend}, not {' or '.join(here.backends)}"
        if self.backend == "metal" and self.machine is not None and here.macos < (_FIRST_MACOS,):
            return f"its compiled Metal code needs macOS {_FIRST_MACOS} or later"
        needed, have = self.runtime, here.backends[self.backend]
        if needed is None or needed == have:
            return None
        if have and self.backend != "xpu" and needed[0] == have[0] and needed < have:
            return None
        return f"it needs {self.backend} {_dotted(needed)}, and this is {_dotted(have)}"

    def _python(self, here: Machine) -> str | None:
        if self.python is not None and self.python > here.python:
            return f"it needs Python {_dotted(self.python)} or later"
        if self.python_abi == "abi3" and here.free_threaded:
            return "it is not built for free-threaded Python"
        return None

    def rank(self, here: Machine) -> tuple[object, ...]:
        """Lower is better. Only for a variant that fits."""
        return (
            [*here.backends, "universal"].index(self.backend),
            self.machine is None,
            _FRAMEWORKS.index(self.framework),
            _newest_first(self.version),
            self.cxx11 is not None,
            _newest_first(self.runtime),
            self.python_abi == "abi3t",
            _newest_first(self.python),
            self.name,
        )


def parse(name: str) -> Variant | None:
    if match := _WITHOUT.fullmatch(name):
        return Variant(name, match[1] or "sdk", match[2] or "universal")
    match = _WITH_ARCHITECTURE.fullmatch(name)
    if match is None or (match["cxx"] and match["framework"] != "torch"):
        return None
    backend = match["plain"] or {"cu": "cuda"}.get(match["versioned"], match["versioned"])
    if not (backend if match["framework"] else match["python"]):
        return None
    runtime = None
    if digits := match["runtime"]:
        # With no dot, the minor version is the last digit; ROCm 7.14 is the one exception so far.
        runtime = _version(digits, 1 if (backend, digits) == ("rocm", "714") else -1)
    return Variant(
        name,
        match["framework"] or "sdk",
        backend or "universal",
        _version(match["version"], 1) if match["version"] else None,
        runtime,
        match["cxx"] == "cxx11" if match["cxx"] else None,
        _version(match["python"] or "-3.9", 1),
        # A tvm-ffi library is no Python extension, so any build of Python loads it.
        match["abi"] or (None if match["framework"] == "tvm-ffi" else "abi3"),
        match["machine"],
        match["os"],
    )


def choose(names: Iterable[str], here: Machine) -> tuple[list[Variant], dict[str, str]]:
    """The variants that fit, best first; and why each other name does not."""
    fitting, reasons = [], {}
    for name in sorted(names):
        if (variant := parse(name)) is None:
            reasons[name] = "it is not the name of a variant"
        elif why := variant.mismatch(here):
            reasons[name] = why
        else:
            fitting.append(variant)
    return sorted(fitting, key=lambda variant: variant.rank(here)), reasons


def _version(text: str, cut: int) -> Version:
    return parse_version(text if "." in text else f"{text[:cut]}.{text[cut:]}")


def _dotted(version: Version | None) -> str:
    return "unknown" if version is None else f"{version[0]}.{version[1]}"


def _newest_first(version: Version | None) -> list[int]:
    return [-number for number in version or ()]
