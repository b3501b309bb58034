"""Asking a compiler which programs and folders it is made of, through any wrappers."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from functools import partial

from kernelcache.adapters.toolchain import compilers, processes
from kernelcache.adapters.toolchain.arguments import Role, parse, values
from kernelcache.adapters.toolchain.compilers import Evidence, Tool, ToolContext, hashed, search
from kernelcache.adapters.toolchain.reports import search_list
from kernelcache.adapters.toolchain.roots import Root
from kernelcache.base import host
from kernelcache.base.hashes import digest
from kernelcache.base.scratch import Scratch
from kernelcache.base.stamps import ABSENT
from kernelcache.base.text import split_words
from kernelcache.base.threads import Pool
from kernelcache.errors import ToolchainError

# A compiler describes itself in milliseconds, even from a cold network disk in well under this.
_PROBE_SECONDS = 120
_MAX_SCRIPT_BYTES = 1024**2
_FAST_LINKERS = ("mold", "lld", "gold")
_COMPILER_NAME = re.compile(r"[\w.-]*?(g\+\+|c\+\+|gcc|cc|clang(\+\+)?|nvcc|cxx)(-[\d.]+)?")
_SCRIPT_WORD = re.compile(r""""([^"\n]*)"|'([^'\n]*)'|([^\s"'();|&<>`=:]+)""")
_SCRIPT_READS = re.compile(
    r"""(?:^|[\s;(&|`])(?:\.|source|cat|<)[ \t]+((?:"[^"\n]*"|[^\s;)`"])++)|@(/\S+)"""
)
_SCRIPT_VARIABLE = re.compile(r"""(?:\$\{?|environ(?:\.get\(|\[)["']|getenv\(["'])([A-Za-z_]\w*)""")
_SCRIPT_FOLDER = re.compile(
    r"\$\(cd (?>[^\n]{0,512}?pwd)[^\n)]{0,512}+\)|\$\(dirname (?:\([^()\n]*+\)|[^()\n])*+\)"
    r"|`dirname [^`\n]*`|\$\{0%/\*\}"
)
_OPTIONS_FILE = re.compile(
    r"(?:^|\s)(?:@|--?specs[= ]|--config[= ]|(?:-optf|--options-file)[= ])(\S+)"
)
_SPECS = re.compile(r"(?m)^(?:Reading specs from|could not find specs file) (.+)")
_CONFIG_FOLDER = re.compile(r"(?m)^(?:InstalledDir|\w+ configuration file directory): (.+)")
_XCODE_LINK = "/var/db/xcode_select_link"
_NO_DEVELOPER_TOOLS = re.compile(
    r"(?i)no developer tools were found|invalid active developer path"
    r"|not agreed to the Xcode[\w ]* license|Agreeing to the Xcode/iOS license"
)
_INSTALL_XCODE = (
    "run `xcode-select --install` or install Xcode, and accept its licence; for Metal, also run "
    "`xcodebuild -downloadComponent MetalToolchain`"
)
_EVER_CHANGING = {"PATH", "PWD", "OLDPWD", "TMPDIR", "_", "SHLVL"}


class Probe:
    """Runs a compiler's command, and collects the programs and files behind it as evidence."""

    def __init__(
        self, context: ToolContext, command: Sequence[str], variables: Sequence[str]
    ) -> None:
        self._context = context
        self._command = list(command)
        self._keyed: set[str] = set()
        self._called: set[str] = set()
        self._configuration: dict[str, str] = {}
        self.evidence = Evidence(
            variables={name: hashed(context.environ, name) for name in variables}
        )
        self.mentions(" ".join([*command[1:], *(context.environ.get(n, "") for n in variables)]))
        for word in command:
            if not word.startswith("-"):
                self._called.add(self.program(word, keyed=not self._is_apple_shim(word)))
        # ccache and its like, installed under the compiler's name, go on along PATH.
        self.program(os.path.basename(command[0]), keyed=False)

    def ask(self, *arguments: str, **variables: str) -> str:
        """What the command prints. A build shows any failure but a hang or a missing Xcode."""
        context = self._context
        environ = {n: v for n, v in context.environ.items() if n not in compilers.FOLDER_VARIABLES}
        with Scratch() as scratch:
            finished = processes.run(
                [*self._command, *arguments],
                environ=environ | variables,
                timeout=min(context.timeout, _PROBE_SECONDS),
                cwd=scratch.path,
            )
        if finished.timed_out:
            finished.check("identifying the compiler")
        if finished.failure and (said := _NO_DEVELOPER_TOOLS.search(finished.log)):
            raise ToolchainError(f"{self._command[0]} cannot compile: {said[0]}; {_INSTALL_XCODE}")
        return finished.log.replace(str(scratch.path), "")

    def _is_apple_shim(self, word: str) -> bool:
        """Whether a program only starts the selected Xcode's. It changes with each macOS release.

        Raises ToolchainError if no Xcode is selected, since the program would then open a dialog.
        """
        environ = self._context.environ
        path = os.path.realpath(next(iter(search(word, environ)), "/"))
        selector = os.path.join(os.path.dirname(path), "xcode-select")
        if not os.path.isfile(selector):
            return False
        with Scratch() as scratch:
            asked = processes.run(
                [selector, "-p"], environ=environ, timeout=_PROBE_SECONDS, cwd=scratch.path
            )
        if asked.failure:
            raise ToolchainError(f"this Mac has no developer tools for {word}; {_INSTALL_XCODE}")
        with open(path, "rb") as file:
            return b"libxcselect" in file.read(1 << 24)

    def program(self, name: str, *, keyed: bool = True) -> str:
        """Add a program, given by path or by name, to the evidence. Returns its path, if any."""
        found = search(name, self._context.environ) if "/" not in name else [name]
        if "/" not in name:
            self.evidence.searches[name] = found
        for index, path in enumerate(found):
            self.file(path, keyed=keyed and not index)
        return found[0] if found else ""

    def file(self, path: str, *, keyed: bool = True, script: bool = False) -> None:
        known = path in self.evidence.files
        content = self.evidence.files[path] = self._context.stamps.digest(path)
        if keyed and content != ABSENT:
            self._keyed.add(content)
        if known or content == ABSENT:
            return
        if os.path.islink(path):
            self.evidence.links[path] = os.path.realpath(path)
        with open(path, "rb") as file:
            start = file.read(2)
            if start == b"#!" or script:
                self._read_script(path, os.fsdecode(start + file.read(_MAX_SCRIPT_BYTES)), keyed)

    def mentions(self, text: str) -> None:
        """Add what the options in `text` depend on: files of more options, and this CPU."""
        for path in filter(os.path.isfile, _OPTIONS_FILE.findall(text)):
            self.file(os.path.abspath(path), script=True)
        if "=native" in text:
            self.evidence.cpu = host.cpu_identity()

    def note_wrappers(self, compilers: Sequence[str]) -> None:
        """Have each process ask again if the command leads through a binary that is no compiler."""
        real = set(map(os.path.realpath, filter(os.path.isabs, compilers)))
        for path in filter(os.path.isfile, self._called):
            if os.path.realpath(path) not in real and not _is_script(path) and not _is_driver(path):
                self.evidence.complete = False

    def note_xcode(self) -> str:
        """Make the answer depend on which Xcode is selected. Returns that one's folder."""
        return self.evidence.links.setdefault(_XCODE_LINK, os.path.realpath(_XCODE_LINK))

    def fingerprint(self) -> str:
        return digest({"programs": " ".join(sorted(self._keyed))})

    def find_specs(self) -> None:
        """Add the `specs` files that gcc reads unasked, and each place where one could appear."""
        environ = self._context.environ
        libraries = compilers.variable_folders(environ).get("LIBRARY_PATH", {})
        path = os.pathsep.join(libraries.values())
        for name in ("LIBRARY_PATH", *["PWD"] * (path != environ.get("LIBRARY_PATH", ""))):
            self.evidence.variables[name] = hashed(environ, name)
        said = self.ask("-v", "-print-search-dirs", **{"LIBRARY_PATH": path} if path else {})
        lists = re.findall(r"(?m)^(?:programs|libraries): =(.+)", said)
        read = _SPECS.findall(said)
        for name in {"specs", *map(os.path.basename, read)}:
            for place in (os.path.join(f, name) for listed in lists for f in listed.split(":")):
                self.evidence.files[place] = self._context.stamps.digest(place)
        for place in filter(os.path.isabs, read):
            self._configure(place)

    def find_configs(self, driver: str) -> None:
        """Add the `.cfg` files that clang reads unasked, and the folders where one could appear."""
        said = self.ask("-v", "-print-search-dirs")
        for folder in {os.path.dirname(driver), *_CONFIG_FOLDER.findall(said)}:
            names = self.evidence.configs[folder] = compilers.config_files(folder)
            for name in names:
                self._configure(os.path.join(folder, name))
        for place in re.findall(r"(?m)^Configuration file: (/.+)", said):
            self._configure(place)

    def configuration(self) -> dict[str, str]:
        """The identity's part for those files, if there are any that the command does not name."""
        found = {
            f"{os.path.basename(path)}:{content[:16]}"
            for path, content in self._configuration.items()
            if content != ABSENT and content not in self._keyed
        }
        return {"compiler configuration": " ".join(sorted(found))} if found else {}

    def _configure(self, path: str) -> None:
        if (real := os.path.realpath(path)) in map(os.path.realpath, self._configuration):
            self.evidence.files[path] = self._context.stamps.digest(real)
            return
        content = self._context.stamps.digest(path)
        self._configuration[path] = self.evidence.files[path] = content
        if content == ABSENT:
            return
        with open(path, "rb") as file:
            text = os.fsdecode(file.read(_MAX_SCRIPT_BYTES))
        if re.search(r"-m\w+=native", text):  # gcc's stock specs have the word, without the dash.
            self.evidence.cpu = host.cpu_identity()
        for name in _OPTIONS_FILE.findall(text):
            self._configure(os.path.join(os.path.dirname(path), name.replace("<CFGDIR>", ".")))

    def _read_script(self, path: str, text: str, keyed: bool) -> None:
        """Add all that a wrapper script may run or read: any of it can change the compiler."""
        environ, folder = self._context.environ, os.path.dirname(os.path.realpath(path))
        text = text.partition("\n")[2] if text.startswith("#!") else text
        text = _SCRIPT_FOLDER.sub("${KC_HERE}", text)
        words = ["".join(match) for match in _SCRIPT_WORD.findall(text)]
        words += [part for word in words if " " in word for part in word.split()]
        for name in set(_SCRIPT_VARIABLE.findall(text)) - _EVER_CHANGING:
            self.evidence.variables[name] = hashed(environ, name)
            words += environ.get(name, "").split()
        self.mentions(" ".join(words))

        def places(word: str) -> list[str]:
            word = re.sub(
                r"\$\{?(\w+)\}?", lambda m: environ.get(m[1], ""), re.sub("[\"']", "", word)
            )
            beside = f"{folder}/{word.rpartition(')')[2].rpartition('}')[2].lstrip('/')}"
            return [place for place in (word, beside) if place[:1] == "/" and os.path.isfile(place)]

        for match in _SCRIPT_READS.finditer(text):
            for place in places(match[1] or match[2]):
                self.file(place, keyed=False, script=True)
        for word in dict.fromkeys(words):
            if _COMPILER_NAME.fullmatch(word):
                self._called.add(self.program(word, keyed=False))
            for place in places(word) if "/" in word and "\0" not in word else ():
                if os.access(place, os.X_OK):
                    self.file(place, keyed=keyed and _is_script(place))
                    if _COMPILER_NAME.fullmatch(os.path.basename(place)):
                        self._called.add(place)


def _is_script(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(2) == b"#!"


def _is_driver(path: str) -> bool:
    """Whether a binary is gcc's own driver, or Apple's stand-in for the selected Xcode."""
    with open(path, "rb") as file:
        # A message is whole in any build of gcc. An optimiser may cut up a variable's name.
        return b"Using built-in specs" in (data := file.read(1 << 24)) or b"libxcselect" in data


def probe_host(command: Sequence[str], context: ToolContext) -> tuple[Tool, Evidence]:
    probe = Probe(context, command, compilers.HOST_VARIABLES)
    plan = probe.ask("-###", "-shared", "-x", "c++", os.devnull, "-o", "probe.so")
    steps = [split_words(line) for line in plan.splitlines() if re.match(r' ["/\w]', line)]
    version = re.search(r"\b(gcc|clang) version (\S+)", plan)
    if version is None or not steps:
        return Tool(list(command), "", {"programs": probe.fingerprint()}, {}), probe.evidence

    # Hashing gcc's two compilers is a third of a first build, so it goes on beside a question.
    large = [steps[0][0], os.path.join(os.path.dirname(steps[0][0]), "cc1")]
    pool = Pool(lambda: len(large))
    hashing = [pool.submit(partial(context.stamps.digest, path)) for path in large]
    headers = search_list(probe.ask("-E", "-Wp,-v", "-x", "c++", os.devnull))
    for each in hashing:
        each.result()
    if driver := re.search(r"^COLLECT_GCC=(.+)", plan, re.MULTILINE):
        probe.program(driver[1])
    for step in steps:
        probe.program(step[0])
    probe.note_wrappers([step[0] for step in steps])
    helpers = re.search(r"^COMPILER_PATH=(.+)", plan, re.MULTILINE)
    if version[1] == "gcc":
        probe.file(large[1])
        own = [os.path.join(folder, "ld") for folder in (helpers[1].split(":") if helpers else ())]
        probe.program(next(filter(os.path.isfile, own), "ld"))
        probe.find_specs()
    else:
        probe.find_configs(steps[0][0])
    if sys.platform == "darwin":  # /usr/bin/c++ stands in for whichever Xcode is selected.
        probe.note_xcode()

    folders = {
        Root.SYSTEM_HEADERS: headers.angle if headers else [],
        Root.SYSTEM_LIBRARIES: values(parse(steps[-1]), Role.LIBRARY_FOLDER),
    }
    roots = {
        kind.at(index): folder
        for kind, listed in folders.items()
        for index, folder in enumerate(dict.fromkeys(map(os.path.realpath, listed)))
    }
    # What a wrapper adds shows in the steps. Paths are left out: they count by their content.
    options = [
        word
        for step in steps
        for word in step[1:]
        if word.startswith("-D") or not ("/" in word or "probe" in word or word.startswith("-L"))
    ]
    identity = {
        "compiler": f"{'g++' if version[1] == 'gcc' else 'clang++'} {version[2]}",
        "compiler programs": probe.fingerprint(),
        "compiler options": digest({"options": shlex.join(options), "roots": " ".join(roots)}),
        **probe.configuration(),
    }
    linker = "" if "-fuse-ld" in plan else _fast_linker(context)
    tool = Tool(list(command), version[1], identity, roots, bool(probe.evidence.cpu), linker)
    return tool, probe.evidence


def _fast_linker(context: ToolContext) -> str:
    if sys.platform != "linux":
        return ""
    return next(
        (path for name in _FAST_LINKERS for path in search(f"ld.{name}", context.environ)), ""
    )
