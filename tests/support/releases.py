"""The code of earlier releases, from the repository's history."""

import subprocess

from tests.support import REPOSITORY, absent

COMMITS = {
    "0.1.0": "5fc09d6afb1195d508cf62b215f046fffd5da474",
    "0.2.0": "f85ca5517f67b6059274b938205fb5ebe789f669",
}


def unpack(release, folder):
    """Returns a folder for PYTHONPATH. Its own dependencies are among today's."""
    packages = ("kernelcache", "adapters", "store")
    command = ["git", "-C", REPOSITORY, "archive", COMMITS[release], *packages]
    if (archive := subprocess.run(command, capture_output=True)).returncode:
        absent(f"the history back to release {release} (git fetch --unshallow)")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    assert f'__version__ = "{release}"' in (folder / "kernelcache/__init__.py").read_text()
    return folder
