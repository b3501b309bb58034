"""Reading a compiler's command line, if it is one compile whose every option is understood."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence

from kernelcache.adapters.toolchain.arguments import (
    HEADER_FOLDERS,
    Argument,
    Role,
    parse,
    words_of,
)
from kernelcache.launcher.options import UNSAFE_VARIABLES, is_for_linker, is_harmless
from kernelcache.launcher.routing import NO_CODE, SOURCES

CWD = "cwd"
"""The root that stands for the working folder."""
NVCC_FLAGS = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")

_LINK_INPUT = re.compile(r"[^-@].*\.(o|a|so(\.\d+)*)")
# Each option that says what to make, and the suffix of that file.
_PRODUCTS = {
    **dict.fromkeys(("-c", "--compile", "-dc", "--device-c"), ".o"),
    **{dashes + kind: f".{kind}" for kind in ("cubin", "ptx", "fatbin") for dashes in ("-", "--")},
}
_SHORT_NAMES = {
    "--output-file": "-o",
    "--generate-dependencies-with-compile": "-MD",
    "--generate-nonsystem-dependencies-with-compile": "-MMD",
    "--generate-dependency-targets": "-MP",
    "--dependency-output": "-MF",
    "--dependency-target-name": "-MT",
}
_PREFIX_MAPS = ("-ffile-prefix-map=", "-fdebug-prefix-map=", "-fmacro-prefix-map=")
# Response files may name one another; this only has to stop a cycle.
_MAX_NESTING = 16


class NotUnderstood(Exception):
    """The command goes to the compiler as it is. The text says why."""


class Command:
    """One compile, or compiles and their link. Raises NotUnderstood for any other command line.

    Each folder that it names becomes a root. In `keyed`, a root's name takes the place of an
    absolute path, so that a moved project still hits. A relative path stays as it is.
    """

    def __init__(self, compiler: str, words: Sequence[str], environ: Mapping[str, str], nvcc: bool):
        self.compiler, self.words, self.is_nvcc = compiler, list(words), nvcc
        self.output = self.suffix = self.depfile = self.host_compiler = ""
        self._environ = environ
        self.sources: list[tuple[str, str]] = []
        """Each one's root, and its path as it was written. Only a link has several."""
        self.keyed: list[str] = []
        self.folders = {CWD: _working_folder(environ)}
        """Each root's folder, as it was written."""
        self.options: list[Argument] = []
        """All but those about the output, with response files and nvcc's lists opened."""
        self.without_outputs: list[str] = []
        """The words, less those that say what to make and where."""
        self.for_preprocessor: list[str] = []
        """The options, less the sources and what only the linker reads."""
        self.link_inputs: list[tuple[str, str]] = []
        """The objects and libraries that it names by path: each one's root and name."""
        self.library_roots: list[str] = []
        """Of the folders where the linker is told to search."""
        self.products: list[str] = []
        """The options that say what to make."""
        self.forced: list[tuple[str, str]] = []
        """The headers that options include: each one's root and name."""
        self.targets: list[tuple[str, bool]] = []
        """The depfile's targets, and whether each one is still to be quoted for make."""
        self.depfile_options: list[str] = []
        self.prefix_maps: list[tuple[str, str, str]] = []
        """Each one's option, and its old and new prefix."""

        if unsafe := [name for name in UNSAFE_VARIABLES if name in environ]:
            raise NotUnderstood(f"{unsafe[0]} is set")
        self.links = not any(a.words[0] in _PRODUCTS for a in self._opened(self._parse(words), 0))
        self.keyed.clear()  # Of what that first reading found.
        before, after = (environ.get(name, "") if nvcc else "" for name in NVCC_FLAGS)
        self._read_variable(before)
        for argument in self._parse(words):
            options = self._read(opened := list(self._opened([argument], 0)))
            # A response file stays shut, unless it is the one that names the outputs.
            self.without_outputs += argument.words if options == opened else words_of(options)
        self._read_variable(after)
        for name in ("CPATH", "CPLUS_INCLUDE_PATH", "C_INCLUDE_PATH"):
            for folder in environ[name].split(os.pathsep) if environ.get(name) else ():
                self.keyed.append(f"{name}={self._root(folder)[1]}")
        if self.links:
            self._read_link_variables()
        if re.search("missing-include-dirs|-Weverything", " ".join(words_of(self.options))):
            absent = (root for root, f in self.folders.items() if not os.path.isdir(f or "."))
            self.keyed += (f"no kc.{root}" for root in absent)
        self._settle_outputs()
        self.keyed += map(self._keyed_map, self.prefix_maps)

    @property
    def source(self) -> str:
        return self.sources[0][1]

    def read_again(self) -> "Command":
        """The same, unless a response file has changed."""
        return Command(self.compiler, self.words, self._environ, self.is_nvcc)

    def path(self, name: str) -> str:
        """A path of the command line, made absolute."""
        return os.path.join(self.folders[CWD], name)

    def absolute_folders(self) -> dict[str, str]:
        """The roots whose paths a move changes, although `keyed` stays the same."""
        return {root: folder for root, folder in self.folders.items() if os.path.isabs(folder)}

    def _parse(self, words: Iterable[str]) -> list[Argument]:
        remaining = iter(words)
        return parse(  # Only nvcc's -Werror takes the next word.
            f"{word}={next(remaining, '')}" if word == "-Werror" and self.is_nvcc else word
            for word in remaining
        )

    def _opened(self, arguments: Iterable[Argument], depth: int) -> Iterator[Argument]:
        """With the options of each response file in its place."""
        for argument in arguments:
            first = argument.words[0]
            if argument.role is Role.RESPONSE_FILE if self.is_nvcc else first[:1] == "@":
                if depth == _MAX_NESTING:
                    raise NotUnderstood("a response file names itself")
                text = _read_response_file(argument.value if self.is_nvcc else first[1:])
                yield from self._opened(self._parse(self._split(text)), depth + 1)
            else:
                yield argument

    def _split(self, text: str) -> list[str]:
        """Each tool has its own rules for a backslash, and nvcc has its own for quotes."""
        if "\\" in (text if "'" in text else text.replace('\\"', "")):
            raise NotUnderstood("a list of options has a backslash")
        if self.is_nvcc and re.search(r"""-D\S*["']|["']-D""", text):
            self.keyed.append(text)
        try:
            return shlex.split(text)
        except ValueError as error:
            raise NotUnderstood(f"a list of options cannot be split: {error}") from None

    def _read_variable(self, flags: str) -> None:
        arguments = list(self._opened(self._parse(self._split(flags)), 0))
        if self._read(arguments) != arguments:
            raise NotUnderstood("a variable of nvcc's names an output")

    def _read_link_variables(self) -> None:
        # Linking a program also opens the libraries that its libraries need.
        for name in [
            "LIBRARY_PATH",
            *["LD_LIBRARY_PATH"] * (not {"-shared", "--shared"} & {*self.keyed}),
        ]:
            for folder in self._environ[name].split(os.pathsep) if name in self._environ else ():
                root, keyed = self._root(folder)
                self.library_roots.append(root)
                self.keyed.append(f"{name}={keyed}")

    def _read(self, arguments: Iterable[Argument]) -> list[Argument]:
        """Returns those that are not about where results go."""
        options = []
        for argument in arguments:
            if not self._read_output(argument):
                options.append(argument)
                self.options.append(argument)
                if not self._read_operand(argument):
                    self.for_preprocessor += argument.words
                    self._read_option(argument, for_nvcc=self.is_nvcc)
        return options

    def _read_operand(self, argument: Argument) -> bool:
        """Take a source, or what only the linker reads. Whether it was one of these."""
        first = argument.words[0]
        if self.is_nvcc and {"$", "`"} & {*"".join(argument.words)}:
            raise NotUnderstood(f"nvcc hands {shlex.join(argument.words)} to a shell")
        if self.links and is_for_linker(argument):
            self.keyed += argument.words
            return True
        if first[:1] in "-@" or (self.sources and not self.links):
            return False
        folder, name = os.path.split(first)
        root, keyed = self._root(folder)
        self.keyed += [keyed, name, *_last_slashes(first)]
        if self.links and _LINK_INPUT.fullmatch(first):
            _check_regular(first)
            self.link_inputs.append((root, name))
        else:
            self.sources.append((root, first))
        return True

    def _read_output(self, argument: Argument) -> bool:
        """Take an option about where results go. Whether it was one."""
        name = argument.words[0]
        if self.is_nvcc:  # To gcc, the `=` of `-MF=FILE` is part of the file's name.
            name = name.partition("=")[0] if argument.value else name
            name = _SHORT_NAMES.get(name, name)
        if name in _PRODUCTS and (self.is_nvcc or name == "-c"):
            if self.suffix not in ("", _PRODUCTS[name]):
                raise NotUnderstood("it asks for two kinds of output")
            self.suffix = _PRODUCTS[name]
            self.products.append(name)
            self.keyed.append(name)
        elif name in ("-MD", "-MMD", "-MP"):
            self.depfile_options.append(name)
        elif not argument.value:
            return False
        elif name in ("-MT", "-MQ") and not (self.is_nvcc and (self.targets or name == "-MQ")):
            self.targets.append((argument.value, name == "-MQ"))
        elif name == "-MF" and not self.depfile:
            self.depfile = argument.value
        elif name == "-o" and not self.output:
            self.output = argument.value
        else:
            return False
        return True

    def _read_option(self, argument: Argument, *, for_nvcc: bool) -> None:
        role, value, words = argument
        first, keyed = words[0], list(words)
        option = first if len(words) == 2 else first.removesuffix(value)
        if role in (*HEADER_FOLDERS, Role.QUOTE_FOLDER, Role.LIBRARY_FOLDER):
            root, folder = self._root(self._plain_path(argument, for_nvcc))
            self.library_roots += [root] * (role is Role.LIBRARY_FOLDER)
            keyed = [option, folder]
        elif role in (Role.FORCED_HEADER, Role.MACRO_FILE):
            _check_regular(name := self._plain_path(argument, for_nvcc))
            if os.path.isabs(name):
                folder, name = os.path.split(name)
                root = self._root(folder)[0]
            else:
                root = CWD
            self.forced.append((root, name))
            keyed = [option, root, name]
        elif role is Role.FOR_HOST and for_nvcc:
            if {*";&|<>*?~#"} & {*value}:
                raise NotUnderstood(f"nvcc hands {shlex.join(words)} to a shell")
            self.keyed.append("host(")
            pieces = (piece for word in self._split(value) for piece in word.split(","))
            for forwarded in parse(filter(None, pieces)):
                self.options.append(forwarded)
                self._read_option(forwarded, for_nvcc=False)
            keyed = [")"]
        elif role is Role.HOST_COMPILER and for_nvcc:
            self.host_compiler = value
            keyed = ["-ccbin", os.path.basename(value)]
        elif first.startswith(_PREFIX_MAPS) and first.count("=") == 2:
            option, old, new = first.split("=")
            self.prefix_maps.append((option, old, new))
            keyed = []
        elif not is_harmless(argument, for_nvcc):
            raise NotUnderstood(f"kernelcache does not know all that {shlex.join(words)} does")
        self.keyed += keyed
        if role in (Role.FORCED_HEADER, Role.MACRO_FILE):
            self.keyed += _last_slashes(value)

    def _plain_path(self, argument: Argument, for_nvcc: bool) -> str:
        """nvcc reads `=` as a separator and a comma as a list; gcc reads `=` as the sysroot."""
        path = argument.value.removeprefix("=") if for_nvcc else argument.value
        odd = "," in path if for_nvcc else re.match(r"-i\w+=", argument.words[0])
        if odd or path[:1] in "=$-" or (self.is_nvcc and {*"\"'\\"} & {*path}):
            raise NotUnderstood(f"{shlex.join(argument.words)} is not a plain path")
        return path

    def _root(self, folder: str) -> tuple[str, str]:
        """A new root for `folder`, and what is keyed for it."""
        root = f"arg{len(self.folders) - 1}"
        self.folders[root] = folder
        return root, f"kc.{root}" if os.path.isabs(folder) else f"./{folder}"

    def _keyed_map(self, prefix_map: tuple[str, str, str]) -> str:
        """What a prefix map does to each root, which is the same after a move."""
        option, old, new = prefix_map
        folders = {root: os.path.join(f, "") for root, f in self.absolute_folders().items()}
        rests = [f"{root}:{f[len(old) :]}" for root, f in folders.items() if f.startswith(old)]
        del folders[CWD]  # What is reached from there has a relative path.
        deeper = [f"{root}>{old[len(f) :]}" for root, f in folders.items() if old.startswith(f)]
        return f"{option}={shlex.join(rests + deeper) if rests else old}={new}"

    def _settle_outputs(self) -> None:
        languages = [argument.value for argument in self.options if argument.role is Role.NAME]
        sources = [path for _, path in self.sources]
        if not (sources and all(map(os.path.isfile, sources))):
            raise NotUnderstood("it does not compile a source file")
        if self.is_nvcc and sources[1:]:
            raise NotUnderstood("it has nvcc compile several sources")
        for source in sources:
            is_cuda = "cu" in languages if languages else source.endswith(".cu")
            if not source.endswith(SOURCES) or (is_cuda and not self.is_nvcc):
                raise NotUnderstood(f"{source} is not C, C++, or CUDA for nvcc")
        if self.links:
            if languages or self.depfile_options:
                raise NotUnderstood("it links, and names a language or asks for a depfile")
            self.output = self.output or "a.out"
        stem = os.path.splitext(os.path.basename(self.source))[0]
        target = self.output or f"{stem}.o"  # nvcc says so of a cubin or PTX too.
        self.output = self.output or stem + self.suffix
        if len(kinds := {"-MD", "-MMD"} & {*self.depfile_options}) > 1:
            raise NotUnderstood("it asks for two kinds of depfile")
        if kinds:
            self.depfile = self.depfile or f"{os.path.splitext(self.output)[0]}.d"
            self.targets = self.targets or [(target, not self.is_nvcc)]
        elif self.depfile or self.targets or self.depfile_options:
            raise NotUnderstood("it has options for a depfile, and asks for none")
        self.keyed += self.depfile_options
        written = [path for path in (self.output, self.depfile) if path]
        for path in written:
            _check_regular(path)
            # Some tools write through a link, and others replace it.
            if os.path.islink(path) or (os.path.exists(path) and os.stat(path).st_nlink > 1):
                raise NotUnderstood(f"{path} is a link")
            folder = os.path.dirname(path) or "."
            if not all(os.access(p, os.W_OK) for p in (folder, *filter(os.path.exists, [path]))):
                raise NotUnderstood(f"{path} cannot be written")
        linked = (os.path.join(self.folders[root], name) for root, name in self.link_inputs)
        read = {*map(os.path.realpath, [*sources, *linked])}
        if len({*map(os.path.realpath, written)} - read) < len(written):
            raise NotUnderstood("it names one file for two purposes")


def is_compile(words: Sequence[str]) -> bool:
    """Whether a command line makes code from a source, as a link or `--version` does not."""
    if {*NO_CODE} & {*words}:
        return False
    return any(a.role is Role.OTHER and a.words[0].endswith(SOURCES) for a in parse(words))


def _last_slashes(path: str) -> list[str]:
    """Those before the file's name, if there are several. `__FILE__` keeps them."""
    return re.findall(r"//+(?=[^/]+$)", path)


def _check_regular(path: str) -> None:
    """The file need not exist."""
    special = path == "-" or (os.path.exists(path) and not os.path.isfile(path))
    if special or path.startswith(("/dev/std", "/dev/fd/")):
        raise NotUnderstood(f"{path} is not a regular file")


def _read_response_file(path: str) -> str:
    _check_regular(path)  # Reading a pipe would leave nothing for the compiler.
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        raise NotUnderstood(f"the response file {path} cannot be read") from None


def _working_folder(environ: Mapping[str, str]) -> str:
    """As compilers name it: by PWD, where that is right."""
    try:
        named = environ.get("PWD", "")
        same = os.path.isabs(named) and os.path.isdir(named) and os.path.samefile(named, ".")
        return named if same else os.getcwd()
    except OSError:
        raise NotUnderstood("the working folder was deleted") from None
