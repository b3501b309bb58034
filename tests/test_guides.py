"""The guides' shell commands, run as they are written."""

import os
import re
import shutil
import subprocess

import pytest

from tests.support import (
    LOAD_VALUE,
    REPOSITORY,
    environment,
    need_program,
    servers,
    unprivileged,
    write,
)


def blocks(page, language):
    text = (REPOSITORY / "docs" / page).read_text()
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)


def shell(script, folder, *, prefix=(), status=0, **variables):
    done = subprocess.run(
        [*prefix, shutil.which("sh"), "-ec", script],
        cwd=folder,
        env=environment(**variables),
        capture_output=True,
        text=True,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_warming_in_ci_and_asking_why(tmp_path):
    write(tmp_path / "program.py", "import sys, kernelcache as kc\nsys.argv += ['7']" + LOAD_VALUE)
    record, build, deploy = blocks("guides/warm-in-ci.md", "sh")
    shell(record, tmp_path)
    shell(build, tmp_path, KERNELCACHE_DIR=tmp_path / "ci")
    assert "7 disk" in shell(deploy, tmp_path, KERNELCACHE_DIR=tmp_path / "pod")
    (ask,) = blocks("guides/why-it-compiled.md", "sh")
    assert "not built before" in shell(ask, tmp_path, KERNELCACHE_DIR=tmp_path / "cold")


@pytest.mark.slow
@pytest.mark.needs("torch", "obstore", "cryptography")
def test_serving_a_compiled_model_from_s3_under_another_user(tmp_path, monkeypatch):
    keygen, warm, start = blocks("guides/serving.md", "sh")
    (program,) = blocks("guides/serving.md", "python")
    ci = write(tmp_path / "ci/serve.py", program).parent
    (tmp_path / "s3").mkdir()
    with servers.seaweedfs(tmp_path / "s3") as endpoint, servers.another_users_folder() as pod:
        servers.point_clouds_at(endpoint, monkeypatch)
        shell(keygen + warm, ci, TMPDIR=ci)
        for name in ("serve.py", "ci.key.pub"):
            shutil.copy(ci / name, pod)
        own = dict.fromkeys(("HOME", "TMPDIR", "XDG_CONFIG_HOME"), pod)
        own |= {"KERNELCACHE_DIR": None, "XDG_CACHE_HOME": None}
        said = shell(start, pod, prefix=unprivileged(servers.NOBODY), **own)
        assert "[0.0, 0.0, 0.0, 2.0]" in said and os.listdir(pod / ".cache/kernelcache/v1/records")


@pytest.mark.slow
@pytest.mark.parametrize("page", ["guides/serving.md", "reference/shipping.md"])
def test_the_workflows_pass_actionlint(page, tmp_path):
    (workflow,) = blocks(page, "yaml")
    subprocess.run([need_program("actionlint"), write(tmp_path / "w.yml", workflow)], check=True)
