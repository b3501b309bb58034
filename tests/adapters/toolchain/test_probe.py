"""What a compiler's identity depends on, and when it is asked again."""

import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from kernelcache.adapters.toolchain.probe import probe_host
from kernelcache.base.stamps import Stamps
from tests.support import need_program, write


def context(**variables):
    return SimpleNamespace(environ={**os.environ, **variables}, timeout=60, stamps=Stamps())


@pytest.fixture
def compiler():
    return need_program("c++")


def test_a_compiler_describes_itself_without_paths(compiler):
    tool, evidence = probe_host([compiler], context())
    assert tool.family in ("gcc", "clang") and {"sys0", "lib0"} <= tool.roots.keys()
    assert "/" not in "".join(tool.identity.values())
    assert evidence.complete and evidence.holds(context()) and not tool.native


def test_a_wrapper_counts_with_what_it_reads(compiler, tmp_path):
    settings = write(tmp_path / "settings", "MORE=-DA\n")
    script = f'#!/bin/sh\n. {settings}\nexec {compiler} $MORE $EXTRA "$@"\n'
    command = [str(write(tmp_path / "wrapper", script, 0o755))]
    tool, evidence = probe_host(command, context())
    assert evidence.holds(context(UNRELATED="1")) and not evidence.holds(context(EXTRA="-O1"))
    write(settings, "MORE=-DB\n")
    assert not evidence.holds(context())
    assert probe_host(command, context())[0].identity != tool.identity


def test_a_program_that_is_no_compiler_has_no_family(tmp_path):
    tool, _ = probe_host([str(write(tmp_path / "quiet", "#!/bin/sh\n", 0o755))], context())
    assert tool.family == "" and list(tool.identity) == ["programs"]


@pytest.mark.gnu
def test_gccs_specs_count_from_when_they_appear(tmp_path):
    command, here = [need_program("g++")], context(LIBRARY_PATH=str(tmp_path))
    plain, evidence = probe_host(command, here)
    assert plain.identity == probe_host(command, context())[0].identity
    assert set(plain.identity) == {"compiler", "compiler programs", "compiler options"}
    stock = subprocess.run([*command, "-dumpspecs"], capture_output=True, text=True).stdout
    seen = [plain.identity]
    for text in (stock, stock.replace("*cpp:\n", "*cpp:\n-DA ")):
        write(tmp_path / "specs", text)
        assert not evidence.holds(here)
        tool, evidence = probe_host(command, here)
        assert evidence.holds(here) and tool.identity not in seen and not tool.native
        seen.append(tool.identity)
    assert not evidence.holds(context())


def test_clangs_configuration_files_count_with_what_they_include(tmp_path):
    real = os.path.realpath(need_program("clang"))
    (tmp_path / "lib").symlink_to(f"{os.path.dirname(real)}/../lib")
    (tmp_path / "bin").mkdir()
    command = [shutil.copy(real, f"{tmp_path}/bin/clang++")]
    tool, evidence = probe_host(command, context())
    seen = [tool.identity]
    assert "compiler configuration" not in tool.identity
    for name, text in [("i386-linux-gnu.cfg", "@../more\n"), ("../more", "-march=native\n")]:
        write(tmp_path / "bin" / name, text)
        assert not evidence.holds(context())
        tool, evidence = probe_host(command, context())
        assert evidence.holds(context()) and tool.identity not in seen
        seen.append(tool.identity)
    assert tool.native
