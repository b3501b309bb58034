"""Over random options, edits and moves, the launcher does exactly what the compiler alone does."""

import os
import random
import shutil
import subprocess
import tempfile

import pytest

from kernelcache.adapters.toolchain.reports import parse_depfile
from tests.support import environment, need_program, write

HASH = "constexpr unsigned hash(const char* s) { return *s ? *s + 31 * hash(s + 1) : 0; }\n"
FOLDED = HASH + "constexpr unsigned folded = hash(TEXT); unsigned id() { return folded; }"
FOLDED_FILE = FOLDED.replace("TEXT", "__builtin_FILE ()")
FOLDED_LAMBDA = (
    "template <class T> constexpr auto type(T) { return __PRETTY_FUNCTION__; }\n"
    f"auto lambda = [] {{}};\n{FOLDED.replace('TEXT', 'type(lambda)')}"
)
SOURCES = [
    "",
    "void warns() { int unused; }",
    '#warning "of the preprocessor"',
    "const char* name = __FILE__;",
    '#pragma message("in " __FILE__)',
    FOLDED_FILE,
    FOLDED_LAMBDA,
    '#if __has_include("optional.h")\nint optional;\n#endif',
    '#define D(a, b) "." #a #b\nasm(".data\\n" D(inc, bin) " \\"../data\\"\\n.text");',
    'static_assert(VALUE % 2, "fails after an edit");',
]
OPTIONS = [
    *("-O2", "-Wall", "-Wall -Werror", "-Wall -fdiagnostics-color=always", "@../flags"),
    *("-g", "-g -gz", "-g -g0", "-g -grecord-gcc-switches", "-frecord-gcc-switches"),
    *("-g -ffile-prefix-map={}=.", "-g -fdebug-prefix-map={}=.", "-fmacro-prefix-map={}=."),
    *("-flto -frandom-seed=1", "-fsanitize=undefined", "-fstack-usage", "-Wp,-MMD,other.d"),
    *("-MD", "-MMD -MP", "-MD -MF named.d -MT target", "-include optional.h", "-I{}"),
    *("-isystem ../second", "-Wmissing-include-dirs -I{}/absent"),
]
VARIABLES = [{"LC_ALL": "C"}, {"LANG": "C"}, {"LANG": "C.UTF-8"}, {"GCC_COLORS": "warning=32"}]


LINK_OPTIONS = [
    *("-O2", "-Wall", "-g", "-s", "-shared -fPIC", "-shared -fPIC -Wl,-z,defs,-soname,libx.so"),
    *("-Wl,-rpath,{}/second", "-Wl,--as-needed -lm", "-no-pie", "-Wl,-Map,a.map", "@../flags"),
    *("-static-libgcc", "-Wl,--gc-sections -ffunction-sections", "-include optional.h"),
]


class Project:
    def __init__(self, folder, rng, source):
        self.folder, self.rng, self.output = folder, rng, "a.o"
        self.options = " ".join(rng.sample(OPTIONS, rng.randint(1, 3))).split()
        self.base = rng.choice(["{}", "{}", ".."])
        self.variables = {"LC_ALL": None, "LC_CTYPE": None}
        write(folder / "src/a.cpp", f'#include "value.h"\nint f() {{ return VALUE; }}\n{source}\n')
        write(folder / "second/value.h", "#define VALUE 1\ninline void g() { int spare; }\n")
        write(folder / "second/optional.h", "")
        write(folder / "flags", "-DLISTED=1")
        write(folder / "data", "1")
        for name in ("first", "build"):
            (folder / name).mkdir()

    def move(self):
        name = self.folder.name + self.rng.choice(["x", " y", "é"])
        self.folder = self.folder.rename(self.folder.with_name(name))

    def edit(self):
        number = self.rng.randint(2, 9)
        header = self.rng.choice(["src", "first", "second"])
        if self.rng.random() < 0.5:
            write(self.folder / header / "value.h", f"#define VALUE {number}\n")
        write(self.folder / "data", str(number))

    def edit_options(self):
        write(self.folder / "flags", "-O1 -Wall")
        (self.folder / "absent").mkdir(exist_ok=True)
        (self.folder / "second/optional.h").unlink(missing_ok=True)

    def rename_output(self):
        self.output = self.rng.choice(["b.o", "c d.obj"])

    def set_variable(self):
        self.variables |= self.rng.choice(VARIABLES)

    def operands(self):
        return ["-c", f"{self.base}/src/a.cpp"]

    def results(self, *start):
        """The status, the messages and all files that the command leaves."""
        shutil.rmtree(build := self.folder / "build")
        write(build / self.output, "from an earlier build")
        search = [f"-I{self.base}/{name}" for name in ("first", "second")]
        words = ["-std=c++17", *search, *self.options, *self.operands()]
        done = subprocess.run(
            [*start, *(word.format(self.folder) for word in words), "-o", self.output],
            cwd=build,
            env=environment(**self.variables),
            capture_output=True,
        )
        files = {path.name: (path.stat().st_mode, content(path)) for path in build.iterdir()}
        return done.returncode, done.stdout, done.stderr, files


class LinkedProject(Project):
    """Two sources, an object, and a library that the linker has to search for."""

    def __init__(self, folder, rng, source):
        super().__init__(folder, rng, source)
        self.options = " ".join(rng.sample(LINK_OPTIONS, 2)).split()
        uses = "extern int given, sought; int main() { return VALUE + given + sought; }"
        write(folder / "src/b.cpp", f'#include "value.h"\n{uses}\n')
        self.assemble("given", "src/given.o")
        self.assemble("sought", "second/libsought.a")

    def assemble(self, name, path):
        text = f".data\n.globl {name}\n{name}: .long {self.rng.randint(1, 1 << 30)}\n"
        subprocess.run(["as", "--noexecstack", "-o", "x.o"], input=text.encode(), cwd=self.folder)
        (self.folder / path).unlink(missing_ok=True)
        make = {".o": ["cp", "x.o", path], ".a": ["ar", "rcD", path, "x.o"]}
        command = make.get(path[-2:], ["ld", "-shared", "x.o", "-o", path])
        subprocess.run(command, cwd=self.folder, check=True)

    def edit_object(self):
        self.assemble("given", "src/given.o")

    def edit_library(self):
        self.assemble("sought", "second/libsought.a")

    def shadow_library(self):
        self.assemble("sought", self.rng.choice(["first/libsought.a", "second/libsought.so"]))

    def operands(self):
        files = [f"{self.base}/src/{name}" for name in ("a.cpp", "b.cpp", "given.o")]
        return [*files, f"-L{self.base}/first", f"-L{self.base}/second", "-lsought"]


def content(path):
    """A depfile's lines may be wrapped elsewhere, and a path in it spelled in another way."""
    if path.suffix != ".d":
        return path.read_bytes()
    text = path.read_text()
    files = [os.path.realpath(path.parent / name) for name in parse_depfile(text)]
    return text.partition(":")[0], list(dict.fromkeys(files)), ":\n" in text.partition(":")[2]


def compare_after_each(changes, project, source, launch, compiler):
    story = [source, project.base, project.options]
    for change in changes:
        if change:
            change()
            story.append(change.__name__)
        ours = project.results(launch.folder / "kernelcache-cc", compiler)
        assert ours == project.results(compiler), story


@pytest.mark.parametrize(
    ("compiler", "seed"),
    [
        ("g++", 1),
        pytest.param("g++", 2, marks=pytest.mark.slow),
        pytest.param("clang++", 3, marks=pytest.mark.slow),
    ],
)
def test_every_result_is_the_compilers_own(launch, tmp_path, compiler, seed):
    need_program(compiler)
    rng = random.Random(seed)
    for number, source in enumerate(SOURCES):
        project = Project(tmp_path / f"project{number}", rng, source)
        others = [project.edit, project.edit_options, project.rename_output, project.set_variable]
        changes = (None, project.move, *rng.sample(others, 2))
        compare_after_each(changes, project, source, launch, compiler)
    builds, hits = launch.counts
    assert builds and hits >= 3


@pytest.mark.parametrize(
    ("compiler", "seed"), [("g++", 1), pytest.param("clang++", 2, marks=pytest.mark.slow)]
)
def test_so_is_every_result_of_a_compile_and_link(launch, tmp_path, compiler, seed):
    need_program(compiler)
    rng = random.Random(seed)
    for number, source in enumerate([SOURCES[1], SOURCES[3], SOURCES[-1]]):
        project = LinkedProject(tmp_path / f"project{number}", rng, source)
        edits = [project.edit_object, project.edit_library, project.shadow_library]
        changes = (None, project.move, project.rename_output, *edits, project.edit)
        compare_after_each(changes, project, source, launch, compiler)
    builds, hits = launch.counts
    assert builds and hits >= 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiler", "source", "prefix_map", "builds"),
    [
        ("g++", FOLDED_FILE, "debug", 2),
        ("g++", FOLDED_FILE, "file", 1),
        ("clang++", FOLDED_LAMBDA, "file", 2),
    ],
    ids=["not mapped", "mapped", "never mapped"],
)
def test_a_path_that_is_folded_into_a_number(
    launch, tmp_path, compiler, source, prefix_map, builds
):
    need_program(compiler)
    project = Project(tmp_path / "project", random.Random(0), source)
    project.base, project.options = "{}", ["-O2", f"-f{prefix_map}-prefix-map={{}}=."]
    for _ in range(2):
        ours = project.results(launch.folder / "kernelcache-cc", compiler)
        assert ours == project.results(compiler)
        project.move()
    assert launch.counts == (builds, 2 - builds)


@pytest.mark.parametrize("product", ["-c", "-shared"])
def test_an_empty_output_that_is_open_gets_the_result(launch, tmp_path, product):
    write(tmp_path / "a.c", "int a;")
    results = []
    for start in ([], [launch.folder / "kernelcache-cc"], [launch.folder / "kernelcache-cc"]):
        with tempfile.NamedTemporaryFile(dir=tmp_path) as file:
            subprocess.run(
                [*start, "gcc", product, "a.c", "-o", file.name], cwd=tmp_path, check=True
            )
            results.append((file.read(), os.stat(file.name).st_mode))
    assert results[0] == results[1] == results[2] and launch.counts == (1, 1)
