"""`kernelcache run` and `install()`. The frameworks here are stand-ins."""

import inspect
import json
import os
import sys
import venv

import pytest

import kernelcache as kc
from kernelcache import integrations
from kernelcache.compat import torch as drop_ins
from tests.support import cli, run_python, write


def run(code, *options, status=0, **variables):
    return cli("run", *options, "--", sys.executable, "-c", code, status=status, **variables)


def python_path(folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


@pytest.fixture
def old_triton(tmp_path):
    write(tmp_path / "site/triton/__init__.py", "__version__ = '1.0.0'")
    return python_path(tmp_path / "site")


def test_arguments_input_and_status_pass_through(tmp_path):
    code = "import sys; print(sys.argv[1:], input()); sys.exit(7)"
    done = cli("run", sys.executable, "-c", code, "--help", "a b", "--", status=7, stdin="typed\n")
    assert done.stdout == "['--help', 'a b', '--'] typed\n"
    assert cli("-v", "run", "echo", "--dir", "its own").stdout == "--dir its own\n"
    done = cli("--dir", "run", "run", "--skip=jax", "echo", "-v", "--t", cwd=tmp_path)
    assert done.stdout == "-v --t\n"


def test_the_command_waits_for_no_heavy_import_and_the_shell_still_completes_options():
    lines = cli("run", "true", PYTHONPROFILEIMPORTTIME=1).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "argparse" in imported and not {"typer", "pydantic", "rich", "filelock"} & imported
    words = {"COMP_WORDS": "kernelcache run --stri", "COMP_CWORD": 2}
    assert cli(_KERNELCACHE_COMPLETE="complete_bash", **words).stdout.split() == ["--strict"]


def test_children_inherit_every_setting(tmp_path):
    show = "import kernelcache as kc; s = kc.default_cache().settings; print(s.max_size, s.on_miss)"
    code = f"""
        import subprocess
        kc.integrations.install(cache=kc.KernelCache(max_size="3GiB", on_miss="warn"))
        subprocess.run([sys.executable, "-c", {show!r}])
    """
    assert run_python(code).stdout == f"{3 << 30} warn\n"
    write(tmp_path / "config/kernelcache/config.toml", "max_size = '2GiB'")
    elsewhere = ["env", f"XDG_CONFIG_HOME={tmp_path}/other", sys.executable, "-c", show]
    assert cli("run", *elsewhere).stdout == f"{2 << 30} build\n"


def test_dir_reaches_a_program_that_changes_folder(tmp_path):
    code = "import os, kernelcache as kc; os.chdir('/'); print(kc.default_cache().settings.root)"
    done = cli("--dir", "here", "run", "--", sys.executable, "-c", code, cwd=tmp_path)
    assert done.stdout.strip() == str(tmp_path.resolve() / "here")


def test_relative_layers_reach_a_program_that_changes_folder(tmp_path):
    code = "import os, kernelcache as kc; os.chdir('/'); print(*kc.default_cache().settings.layers)"
    done = cli("run", "--", sys.executable, "-c", code, cwd=tmp_path, KERNELCACHE_LAYERS="a:b")
    assert done.stdout.split() == [str(tmp_path.resolve() / name) for name in "ab"]


def test_install_gives_a_subprocess_in_another_folder_the_same_store(tmp_path):
    inner = "import kernelcache as kc; print(kc.default_cache().settings.root)"
    code = f"""
        import os, subprocess
        from kernelcache.integrations import install
        os.chdir({str(tmp_path)!r})
        install()
        subprocess.run([sys.executable, "-c", {inner!r}], cwd="/")
    """
    done = run_python(code, KERNELCACHE_DIR="here")
    assert done.stdout.strip() == str(tmp_path.resolve() / "here")


def test_wrong_calls_say_what_to_do(tmp_path):
    assert "put `python` before" in cli("run", "--", "absent.py", status=127).stderr
    assert "Permission denied" in cli("run", "--", write(tmp_path / "a", ""), status=126).stderr
    assert "COMMAND" in cli("run", status=2).stderr
    assert "is not a tag" in run("", "--tag", "a b", status=2).stderr
    assert "did you mean 'triton'" in run("", "--skip", "tritn", status=2).stderr
    assert "KERNELCACHE_ON_MISS" in run("", status=1, KERNELCACHE_ON_MISS="maybe").stderr


def test_nothing_is_imported_until_the_program_imports_a_framework(old_triton):
    code = "import sys, json; print(json.dumps([*sys.modules]))"
    loaded = json.loads(run(code, PYTHONPATH=old_triton).stdout)
    assert not {"kernelcache", "torch", "triton", "tvm_ffi", "tilelang"} & set(loaded)
    installing = "from kernelcache.integrations import install; install(); " + code
    assert not {"torch", "triton", "tvm_ffi"} & set(json.loads(run_python(installing).stdout))


def test_an_existing_sitecustomize_runs_once_and_stays_importable(tmp_path):
    write(tmp_path / "site/sitecustomize.py", "print('theirs'); VALUE = 3")
    nested = [sys.executable, "-m", "kernelcache", "run", "--", sys.executable, "-c"]
    code = "import sitecustomize; print(sitecustomize.VALUE)"
    done = cli("run", "--", *nested, code, PYTHONPATH=python_path(tmp_path / "site"))
    assert done.stdout.split() == ["theirs"] * 3 + ["3"]  # Once for each of the three Pythons.


def test_too_old_a_release_warns_once_in_a_subprocess_too(old_triton):
    inner = "import triton, importlib; importlib.reload(triton); print(type(triton.__loader__))"
    outer = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {inner!r}])"
    installed = run_python(
        f"from kernelcache.integrations import install; install(); {outer}",
        PYTHONPATH=old_triton,
    )
    for done in (run(outer, PYTHONPATH=old_triton), installed):
        (warning,) = done.stderr.splitlines()
        assert "Triton 1.0.0" in warning
        assert "its own cache" in warning
        assert "SourceFileLoader" in done.stdout


def test_install_reaches_a_framework_that_is_imported_already(old_triton):
    code = "import triton; from kernelcache.integrations import install; install(); install()"
    assert run_python(code, PYTHONPATH=old_triton).stderr.count("Triton 1.0.0") == 1


def test_a_moved_seam_warns_and_changes_nothing(tmp_path):
    write(tmp_path / "site/tvm_ffi/__init__.py", "")
    write(tmp_path / "site/tvm_ffi/_version.py", "__version__ = '0.1.16'")
    write(tmp_path / "site/tvm_ffi/cpp.py", "def build(name, novelty): return 'theirs'")
    code = "import tvm_ffi.cpp; print(tvm_ffi.cpp.build('a', 1))"
    done = run(code, PYTHONPATH=python_path(tmp_path / "site"))
    assert done.stdout == "theirs\n"
    (warning,) = done.stderr.splitlines()
    assert "tvm_ffi.cpp.build no longer takes" in warning


def test_a_later_release_is_judged_by_its_signatures(tmp_path):
    write(tmp_path / "site/torch/__init__.py", "")
    write(tmp_path / "site/torch/version.py", "__version__ = '99.0.0'")
    write(tmp_path / "site/torch/utils/__init__.py", "")
    builders = ""
    for function in (drop_ins.load, drop_ins.load_inline):
        names = [f"{name}=None" for name in inspect.signature(function).parameters]
        names.insert(1, "novelty=None")
        builders += f"def {function.__name__}({', '.join(names)}): return 'theirs'\n"
    write(tmp_path / "site/torch/utils/cpp_extension.py", builders)
    code = """if True:
        from torch.utils.cpp_extension import load
        print(load("m", 1, ["m.cpp"]), load("m", None, ["m.f90"]))"""
    variables = {"PYTHONPATH": python_path(tmp_path / "site"), "KERNELCACHE_ON_MISS": "warn"}
    done = run(code, "--skip", "inductor", **variables)
    assert done.stdout == "theirs theirs\n"
    new_argument, reached_ours = done.stderr.splitlines()
    assert "does not know the argument novelty" in new_argument
    assert "m.f90 is not C" in reached_ours


def test_a_broken_kernelcache_does_not_break_the_import(tmp_path, old_triton):
    write(tmp_path / "late/kernelcache.py", "raise OSError('broken')")
    code = f"import sys; sys.path.insert(0, {str(tmp_path / 'late')!r}); import triton; print(1)"
    done = run(code, PYTHONPATH=old_triton)
    assert done.stdout == "1\n" and "broken" in done.stderr


def test_a_skipped_framework_is_left_alone(old_triton):
    assert run("import triton", "--skip", "triton", PYTHONPATH=old_triton).stderr == ""
    assert run("import triton", KERNELCACHE_SKIP="triton", PYTHONPATH=old_triton).stderr == ""
    with pytest.raises(kc.SpecError, match="valid: compilers, cu"):
        integrations.install(skip=["mojo"])


def test_a_python_without_kernelcache_runs_with_a_warning(tmp_path, old_triton):
    venv.create(tmp_path / "bare", symlinks=True)
    code = "import triton; print(triton.__version__)"
    python = tmp_path / "bare/bin/python"
    done = cli("run", "--", python, "-P", "-c", code, PYTHONPATH=tmp_path / "site")
    assert done.stdout == "1.0.0\n"
    assert "install kernelcache for that Python" in done.stderr


PLUGIN = """
from kernelcache.integrations import FileGroup
def attach(module, cache):
    module.save = lambda: FileGroup("myjit", "key", cache=cache).put({"k": b""})
"""


@pytest.fixture
def myjit(tmp_path):
    write(tmp_path / "site/myjit.py", "")
    write(tmp_path / "site/myjit_cache.py", PLUGIN)
    write(tmp_path / "site/myjit-1.dist-info/METADATA", "Name: myjit\nVersion: 1\n")
    points = "[kernelcache.integrations]\nmyjit = myjit_cache:attach\n"
    write(tmp_path / "site/myjit-1.dist-info/entry_points.txt", points)
    return python_path(tmp_path / "site")


def test_another_package_publishes_an_integration(myjit, cache):
    run("import myjit; myjit.save()", PYTHONPATH=myjit)
    assert [entry.backend for entry in cache.entries()] == ["myjit"]
    run("import myjit; assert not hasattr(myjit, 'save')", "--skip", "myjit", PYTHONPATH=myjit)


def test_install_takes_any_cache(myjit, cache, tmp_path):
    code = """
        kc.integrations.install(cache=(chosen := kc.KernelCache(sys.argv[1])))
        import myjit
        myjit.save()
        print(chosen.stats.builds)"""
    assert run_python(code, tmp_path / "chosen", PYTHONPATH=myjit).stdout == "1\n"
    assert not cache.entries()


def test_an_integration_that_fails_does_not_break_the_import(myjit, tmp_path):
    write(tmp_path / "site/myjit_cache.py", "def attach(module, cache): module.__version__")
    done = run("import myjit; print('imported')", PYTHONPATH=myjit)
    assert done.stdout == "imported\n" and "AttributeError" in done.stderr
