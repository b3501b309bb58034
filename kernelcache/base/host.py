"""Facts about this machine: its C library, its processor, and its folders and mounts."""

import os
import sys
from collections.abc import Callable
from hashlib import sha256

from kernelcache.base.versions import parse_version

# What each x86-64 level adds, as Linux spells the features (x86-64 psABI, table 3.1).
_X86_LEVELS = {
    "x86-64": "sse2",
    "x86-64-v2": "cx16 lahf_lm popcnt pni sse4_1 sse4_2 ssse3",
    "x86-64-v3": "avx avx2 bmi1 bmi2 f16c fma abm movbe xsave",
    "x86-64-v4": "avx512f avx512bw avx512cd avx512dq avx512vl",
}
# How the names of x86 extensions begin, for those that a compiler or an intrinsic can put in code.
_X86_INSTRUCTIONS = (
    *("sse", "ssse", "pni", "avx", "amx", "apx", "fma", "f16c", "xop", "bmi", "tbm", "abm", "adx"),
    *("popcnt", "movbe", "cx16", "lahf_lm", "gfni", "aes", "vaes", "pclmul", "vpclmul", "sha"),
    *("3dnow", "prefetch", "cmpccxadd", "movrs"),
)
_NOT_ARM_INSTRUCTIONS = {"evtstrm", "cpuid", "ssbs", "dit", "bti", "paca", "pacg", "ecv"}
_FEATURE_FIELDS = ("flags", "Features")
_MODEL_FIELDS = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part", "cpu", "isa")


def platform_abi() -> dict[str, str]:
    """The operating system, processor family and C library."""
    return {"os": sys.platform, "machine": os.uname().machine, "libc": _libc()}


def _libc() -> str:
    if sys.platform == "darwin":
        return f"darwin {os.uname().release.partition('.')[0]}"
    try:
        return os.confstr("CS_GNU_LIBC_VERSION") or "musl"
    except (ValueError, OSError):
        return "musl"


def no_newer_than(here: str) -> Callable[[str], bool]:
    """A test for "NAME VERSION" strings: C libraries run what their older releases built."""
    name, _, version = here.partition(" ")
    newest = parse_version(version)

    def accepts(built: str) -> bool:
        their_name, _, their_version = built.partition(" ")
        return their_name == name and parse_version(their_version) <= newest

    return accepts


def cpu_identity() -> str:
    """Equal on two machines only if `-march=native` code from one runs on the other."""
    info = _cpuinfo()
    described = [info.get(name, "") for name in _MODEL_FIELDS] + sorted(_features(info))
    return sha256(" ".join(described).encode()).hexdigest()[:16]


def instruction_set() -> str:
    """The CPU's features that compiled code can use, without mitigations, timers and the like."""
    info = _cpuinfo()
    if "flags" in info:  # x86, where the model decides only how the code is tuned.
        return " ".join(sorted(f for f in _features(info) if f.startswith(_X86_INSTRUCTIONS)))
    model = [info[name] for name in _MODEL_FIELDS if name in info]
    return " ".join(model + sorted(_features(info) - _NOT_ARM_INSTRUCTIONS))


def missing_features(level: str) -> list[str]:
    """The features of an x86-64 level that this CPU lacks; empty where it cannot be known."""
    have = _features(_cpuinfo())
    if not have or level not in _X86_LEVELS:
        return []
    needed = " ".join(names for name, names in _X86_LEVELS.items() if name <= level)
    return [feature for feature in needed.split() if feature not in have]


def _features(info: dict[str, str]) -> set[str]:
    return {feature for name in _FEATURE_FIELDS for feature in info.get(name, "").split()}


def _cpuinfo() -> dict[str, str]:
    if sys.platform == "darwin":
        return {"cpu": _sysctl(b"machdep.cpu.brand_string")}
    info: dict[str, str] = {}
    try:
        with open("/proc/cpuinfo", encoding="ascii", errors="replace") as lines:
            # The first processor only: the kernel samples each one's clock as it is read.
            for line in iter(lambda: lines.readline().strip(), ""):
                name, _, value = line.partition(":")
                info[name.strip()] = value.strip()
    except OSError:
        return {"cpu": os.uname().nodename}  # Unknown, so trusted on this host alone.
    return info


def _sysctl(name: bytes) -> str:
    import ctypes

    value = ctypes.create_string_buffer(256)
    size = ctypes.c_size_t(len(value))
    ctypes.CDLL(None).sysctlbyname(name, value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value.decode(errors="replace") or os.uname().nodename


def usable_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def working_folder() -> str:
    """The current folder. If it was deleted, a path that holds no files, as it holds none."""
    try:
        return os.getcwd()
    except OSError:
        return os.path.join(os.devnull, "the-working-folder-was-deleted")


def is_noexec(folder: str) -> bool:
    """Whether it is mounted so that no library in it can be loaded."""
    try:
        return bool(os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0))
    except OSError:
        return False


def mount_of(path: str) -> str:
    path = os.path.realpath(path)
    while not os.path.ismount(path):
        path = os.path.dirname(path)
    return path
