"""The cache folders of frameworks that compile where no integration can step in."""

import atexit
import getpass
import os
import re
import stat
import sys
import tempfile
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType

import platformdirs

from kernelcache.cache import journal
from kernelcache.cache.events import Event, write_to_log
from kernelcache.compat.shared import ORIGINAL

# A part of a path that marks a lock, or a file or folder that is still being written.
_PASSING = re.compile(
    r"(.*\.)?lock|.*\.(tmp|temp|part|partial)|\..*\.tmp\..*|.*_tmp_\d+|tmp\.pid_.*"
    r"|__pycache__|\.nfs\w+"
)
_CUTE = "cutlass.base_dsl.cache_helpers:load_cache_from_path"


@dataclass(frozen=True)
class CacheFolder:
    variable: str
    framework: str
    module: str = ""
    """Whose import shows that a program uses the folder. Empty for a folder that is not known."""
    default: str = ""
    """Where it is without the variable. It may start with `{cache}` or `{temporary}`."""
    entries: str = ".+"
    """A pattern for the paths, below the folder, of finished files."""
    pickles: bool = False
    """Whether any file but Python source and JSON may hold pickles, however it begins."""
    movable: bool = True
    """False if its files hold the folder's path."""
    switches: Mapping[str, str] = field(default_factory=dict)
    """Variables without which the framework writes no cache."""
    advice: str = ""
    """Set where `--folder` is the wrong way to keep it."""
    seam: str = ""
    """A function, as `MODULE:NAME`. If an integration has replaced it, that sees each compile."""

    def place(self, environ: Mapping[str, str]) -> Path:
        user = str(os.geteuid())
        with suppress(KeyError, OSError):
            user = getpass.getuser()
        default = self.default.format(
            cache=platformdirs.user_cache_dir(), temporary=os.path.join(tempfile.gettempdir(), user)
        )
        return Path(os.path.abspath(os.path.expanduser(environ.get(self.variable) or default)))

    def files(self, folder: Path) -> Iterator[tuple[str, os.stat_result]]:
        """The files and links that are worth keeping, by their paths below `folder`."""
        for parent, children, names in os.walk(folder):
            children[:] = [name for name in children if not _PASSING.fullmatch(name)]
            start = os.path.join(parent, "")[len(os.path.join(folder, "")) :]
            for name in [*names, *children]:
                if re.fullmatch(self.entries, start + name, re.S) and not _PASSING.fullmatch(name):
                    with suppress(OSError):
                        status = os.lstat(f"{parent}/{name}")
                        if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                            yield start + name, status

    def growth(self, folder: Path, since: float) -> Event | None:
        """A compile outside the cache, if the folder has gained files."""
        gained = sum(status.st_mtime >= since for _, status in self.files(folder))
        what = f"{gained} new {'file' if gained == 1 else 'files'} in {folder}"
        advice = self.advice or f"keep them with `kernelcache run --folder {self.variable}`"
        return Event("outside", self.framework, what, reason=advice) if gained else None


KNOWN = {
    folder.variable: folder
    for folder in (
        # Warp builds in wp_NAME_pPID_tTHREAD, and renames that.
        CacheFolder(
            "WARP_CACHE_PATH",
            "warp",
            "warp",
            "{cache}/warp",
            r"(?!.*_p\d+_t\d+(/|\.|$)).+/.+",
            seam="warp._src.build:build_cpu",
        ),
        CacheFolder(
            "SGLANG_JIT_CACHE_DIR",
            "sglang",
            "sglang.kernels.jit.utils.compile.loader",
            "~/.cache/sglang/jit",
            r".+/build-[^/]+/deps-[^/]+/.+",
            seam="sglang.kernels.jit.utils.compile.loader:_find_prebuilt",
        ),
        CacheFolder(
            "VLLM_CACHE_ROOT",
            "vllm",
            "vllm.compilation.decorators",
            "{cache}/vllm",
            # That file lists vLLM's variables for diagnosis, up to 0.28 with the API key.
            r"torch_compile_cache/(?!(.*/)?cache_key_factors\.json$).+",
            pickles=True,
            movable=False,
            seam="vllm.compilation.decorators:_try_load_aot_compiled_fn",
        ),
        CacheFolder(
            "QUACK_CACHE_DIR", "quack", "quack", "{temporary}/quack_cache", r".+\.o", seam=_CUTE
        ),
        CacheFolder(
            "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR",
            "flash_attn",
            "flash_attn.cute",
            "{temporary}/flash_attention_cute_dsl_cache",
            r".+\.o",
            switches={"FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "1"},
            seam=_CUTE,
        ),
        CacheFolder(
            "CUPY_CACHE_DIR",
            "cupy",
            "cupy",
            "~/.cupy/kernel_cache",
            r".+\.(cubin|hsaco)",
            advice="leave CuPy to the cupy integration, since its own keys miss edits to headers",
        ),
    )
}


def notice(module: ModuleType, cache: object) -> None:
    """Runs when a known framework is imported, to have its folder looked at in the end."""
    known = next(folder for folder in KNOWN.values() if folder.module == module.__name__)
    owner, _, function = known.seam.partition(":")
    if hasattr(getattr(sys.modules.get(owner), function, None), ORIGINAL):
        return
    since, importer, journals = time.time(), os.getpid(), journal.paths()

    def note() -> None:
        place = str(known.place(os.environ))
        if journals:  # The nearest `run` looks, since a signal may kill this process.
            used = Event("folder", known.framework, known.variable, kind="note", target=place)
            journal.write(replace(used, cause=journals[0], ended=since))
        elif os.getpid() == importer and (event := known.growth(Path(place), since)):
            write_to_log("warn", event)

    if journals:
        note()
    atexit.register(note)  # The program may yet set the variable.


def growth(events: Iterable[Event], own_journal: Path, kept: Collection[str]) -> Iterator[Event]:
    """An event for each folder that `notice` told of and that has gained files, unless `kept`."""
    noticed: dict[tuple[str, str], float] = {}
    for event in events:
        if (event.what, event.cause) == ("folder", str(own_journal)) and event.name not in kept:
            noticed.setdefault((event.name, event.target), event.ended)
    for (variable, place), since in noticed.items():
        if gained := KNOWN[variable].growth(Path(place), since):
            yield gained
