"""The guides' shell commands, run as they are written."""

import os
import re
import shutil
import subprocess

import pytest

from tests.support import (
    REPOSITORY,
    environment,
    need_program,
    servers,
    unprivileged,
    write,
)
from tests.support.shipping import unpacked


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


def test_the_first_kernel_then_warming_it_in_ci_and_asking_why(tmp_path):
    program = blocks("guides/first-kernel.md", "python")[0]
    write(tmp_path / "scale.py", program)
    write(tmp_path / "program.py", program)
    session = blocks("guides/first-kernel.md", "console")[0]
    runs = re.findall(r"\$ (.*)\n(.*\n)", session)
    assert [shell(command, tmp_path) for command, _ in runs] == [shown for _, shown in runs] != []

    record, build, deploy = blocks("guides/warm-in-ci.md", "sh")
    shell(record, tmp_path)
    shell(build, tmp_path, KERNELCACHE_DIR=tmp_path / "ci")
    assert "[3. 3. 3. 3.] disk" in shell(deploy, tmp_path, KERNELCACHE_DIR=tmp_path / "pod")

    write(tmp_path / "program.py", program.replace('"FACTOR": 3', '"FACTOR": 4'))
    ask, trace = blocks("guides/why-it-compiled.md", "sh")
    (shown,) = blocks("guides/why-it-compiled.md", "text")
    said = shell(ask, tmp_path, KERNELCACHE_DIR=tmp_path / "pod")
    for line in shown.splitlines():
        assert re.sub(r" \w{12}\)$| \d\.\d,.*", "", line) in said  # Keys and seconds vary.
    shell(trace, tmp_path, KERNELCACHE_DIR=tmp_path / "pod")
    assert "loading scale" in (tmp_path / "start.json").read_text()


@pytest.mark.slow
@pytest.mark.needs("torch", "obstore", "oras", "cryptography")
def test_serving_a_model_from_s3_under_another_user_and_from_an_image(tmp_path, monkeypatch):
    need_program("curl")
    port, page = str(servers.free_ports(1)[0]), "guides/serving.md"
    texts = [text.replace("8000", port) for text in blocks(page, "sh") + blocks(page, "python")]
    keygen, warm, start, export, program = texts
    ci = write(tmp_path / "ci/serve.py", program).parent
    (tmp_path / "s3").mkdir()
    with servers.seaweedfs(tmp_path / "s3") as endpoint, servers.another_users_folder() as pod:
        servers.point_clouds_at(endpoint, monkeypatch)
        with servers.registry(tmp_path / "registry") as host:
            export, count = re.subn(r"(?<=oci://)[^/]+", host, export)
            assert count == 1
            said = shell(keygen + warm + export, ci, TMPDIR=ci, DOCKER_CONFIG=tmp_path)
            digest = re.search(r"@sha256:\w+", said)[0]
            mounted = unpacked(f"{host}/kernels{digest}", tmp_path)
        for name in ("serve.py", "ci.key.pub"):
            shutil.copy(ci / name, pod)
        own = dict.fromkeys(("HOME", "TMPDIR", "XDG_CONFIG_HOME"), pod)
        own |= {"KERNELCACHE_DIR": None, "XDG_CACHE_HOME": None}
        said = shell(start, pod, prefix=unprivileged(servers.NOBODY), **own)
        assert "[0.0, 0.0, 0.0, 2.0]" in said and os.listdir(pod / ".cache/kernelcache/v1/records")

    from_image = {"KERNELCACHE_DIR": tmp_path / "pod", "KERNELCACHE_LAYERS": mounted}
    start = re.sub(r"export KERNELCACHE_REMOTE.*", "", start)
    assert "[0.0, 0.0, 0.0, 2.0]" in shell(start, ci, TMPDIR=tmp_path / "s3", **from_image)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["guides/serving.md", "guides/warm-in-ci.md"])
def test_the_workflows_pass_actionlint(page, tmp_path):
    (workflow,) = [text for text in blocks(page, "yaml") if text.startswith("on:")]
    subprocess.run([need_program("actionlint"), write(tmp_path / "w.yml", workflow)], check=True)
