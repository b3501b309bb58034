"""The flag parser, and taking the paths out of flags."""

import random

import pytest

import kernelcache as kc
from kernelcache.adapters.toolchain import arguments
from kernelcache.adapters.toolchain.arguments import Role, parse
from kernelcache.adapters.toolchain.flags import read_flags
from kernelcache.adapters.toolchain.roots import with_folders
from kernelcache.base.stamps import Watch
from tests.support import write


@pytest.mark.parametrize(
    ("text", "role", "value"),
    [
        ("-Idir", Role.HEADER_FOLDER, "dir"),
        ("-I dir", Role.HEADER_FOLDER, "dir"),
        ("-I=dir", Role.HEADER_FOLDER, "=dir"),
        ("--include-path=a=b", Role.HEADER_FOLDER, "a=b"),
        ("-isystemdir", Role.SYSTEM_HEADER_FOLDER, "dir"),
        ("-include-pch a.pch", Role.PRECOMPILED_HEADER, "a.pch"),
        ("-DN=1", Role.DEFINE, "N=1"),
        ("-D -I", Role.DEFINE, "-I"),
        ("-std=c++20", Role.STANDARD, "c++20"),
        ("-Xcompiler -O2", Role.FOR_HOST, "-O2"),
        ("-Xcompiler,-O2,-g", Role.FOR_HOST, "-O2,-g"),
        ("-gencode=arch=compute_80,code=sm_80", Role.ARCHITECTURE, "arch=compute_80,code=sm_80"),
        ("-L", Role.LIBRARY_FOLDER, ""),
        ("-stdlib=libc++", Role.OTHER, "-stdlib=libc++"),
        ("-lineinfo", Role.OTHER, ""),
    ],
)
def test_one_argument(text, role, value):
    assert parse(text.split()) == [(role, value, tuple(text.split()))]


def test_parsing_loses_no_word():
    chance, pool = random.Random(0), [*arguments.ROLES, "x", "", "-Ia", "-O2"]
    for _ in range(500):
        words = chance.choices(pool, k=5)
        assert arguments.words_of(parse(words)) == words


def test_macros_and_linker_lists():
    assert arguments.macros(parse(["-DA", "-D", "B=", "-DC=2", "-UC"])) == {"A": "1", "B": ""}
    parsed = arguments.parse_for_linker(["-Wl,-l,a,-lb", "-Wl,-l", "-Wl,c"])
    assert arguments.values(parsed, Role.LIBRARY) == ["a", "b", "c"]


def test_paths_become_roots(tmp_path):
    write(tmp_path / "h/a.h", "")
    write(tmp_path / "more", "-isystem sys -MD -MF x.d")
    given = ["-Iinc", "-include", "h/a.h", "-DP=h/a.h", "@more", "-include", "cmath"]
    flags = read_flags(given, ["-Wl,-L", "-Wl,lib,-rpath,h/a.h"], Watch(), str(tmp_path))
    assert " ".join(flags.compile) == (
        "-Ikc.arg0 -include kc.arg1/a.h -DP=h/a.h -isystem kc.arg2 -include cmath"
    )
    assert flags.link == ["-Wl,-L", "-Wl,kc.arg3,-rpath,h/a.h"]
    assert flags.compile_files == [("arg1", "a.h")] and flags.untracked is None
    assert with_folders(flags.compile[2], flags.roots) == f"{tmp_path}/h/a.h"


def test_only_the_depfile_is_taken_out_of_a_preprocessor_list():
    given = ["-Wp,-MD,x.d", "-Wp,-MMD,x.d,-DA,-MP", "-Wp,-DB,-MT,x.o", "-Wl,-Map,x.map"]
    assert read_flags(given, [], Watch(), "/").compile == ["-Wp,-DA", "-Wp,-DB", given[-1]]


@pytest.mark.parametrize(("flag", "message"), [("-o", "chooses the output"), ("a.cc", "source")])
def test_refused_flags(flag, message):
    with pytest.raises(kc.SpecError, match=message):
        read_flags([flag], [], Watch(), "/")
