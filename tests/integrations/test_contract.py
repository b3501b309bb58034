"""One story, which every integration must go through.

`clients/NAME.py` is a small program that makes the integration NAME compile, asserts that the
result is right, and prints it. Its line `# contract: {JSON}` may give `needs` (packages), `marks`,
`fixture`, which returns variables, and `framework`, if reports have another name for it.
`uncompared` lists how the names begin of the entries that `--verify` cannot compare.
"""

import hashlib
import json
import os
import pkgutil
import re
import shutil
import sys
from pathlib import Path

import pytest

from kernelcache.integrations import frameworks
from tests.integrations.programs import Site, truncate
from tests.support import finish, write

CLIENTS = Path(__file__).with_name("clients")
# Their entries come with another integration's program.
PARTS_OF_OTHERS = {"inductor_tuning"}

# Each entry goes at the worst moment: the cache has checked it, and the framework has not read it.
EVICTING = """
import os, runpy, sys
from kernelcache.cache.build_cache import BuildCache

def paths(builds, hit, real=BuildCache.paths, **options):
    found = real(builds, hit, **options)
    for path in [hit.store.record_path(hit.record), *map(hit.path, hit.record.files)]:
        if os.path.exists(path):
            os.unlink(path)
    return found

BuildCache.paths = paths
runpy.run_path(sys.argv.pop(), run_name="__main__")
"""


def terms(client):
    line = re.search(r"^# contract: (.*)", client.read_text(), re.MULTILINE)
    return json.loads(line[1]) if line else {}


def case(client):
    marks = [getattr(pytest.mark, name) for name in terms(client).get("marks", ())]
    if needs := terms(client).get("needs"):
        marks += [pytest.mark.slow, pytest.mark.needs(*needs)]
    return pytest.param(client, id=client.stem, marks=marks)


class Machine(Site):
    """It has its own copy of the program."""

    def __init__(self, folder, client, **variables):
        super().__init__(folder, KERNELCACHE_TRUST_PICKLES=1, **variables)
        self.framework = terms(client).get("framework", client.stem)
        self.program = shutil.copy(client, folder / "program.py")

    def serve(self, *options, before=(), status=0, **variables):
        """Returns the last line that the program printed, and its framework's counts."""
        command = ("run", "--report", "report.json", *options, "--", sys.executable, *before)
        done = finish(self.start("-m", "kernelcache", *command, self.program, **variables), status)
        self.log, report = done.stderr, json.loads((self.folder / "report.json").read_text())
        self.report = report
        assert report["uncovered"] == [] and "kernelcache leaves" not in self.log
        tally = report["frameworks"][self.framework]
        return done.stdout.splitlines()[-1:], (tally["hits"], tally["misses"], tally["builds"])


def binaries(folder):
    contents = (path.read_bytes() for path in folder.rglob("*") if path.is_file())
    return {hashlib.sha256(data).hexdigest() for data in contents if data.startswith(b"\x7fELF")}


def test_every_integration_has_a_client():
    names = {file.name for file in pkgutil.iter_modules(frameworks.__path__)}
    assert names - PARTS_OF_OTHERS <= {client.stem for client in CLIENTS.glob("*.py")}


@pytest.mark.parametrize("client", [case(path) for path in sorted(CLIENTS.glob("*.py"))])
def test_the_story(client, request, tmp_path):
    fixture = terms(client).get("fixture")
    variables = request.getfixturevalue(fixture) if fixture else {}
    ci, moved, pod, unlucky = (
        Machine(tmp_path / name, client, **variables) for name in ("ci", "moved", "pod", "unlucky")
    )

    result, (hits, misses, builds) = ci.serve("--tag", "model")
    assert result and hits == 0 and misses == builds > 0
    warm = (result, (builds, 0, 0))
    assert ci.serve("--strict") == warm

    ci.cli("export", tmp_path / "bundle", "--tag", "model")
    shutil.move(ci.root, moved.root)
    shutil.rmtree(ci.folder)
    assert moved.serve(before=[write(tmp_path / "evicting.py", EVICTING)])[0] == result

    pod.cli("import", tmp_path / "bundle")
    shutil.copytree(pod.root, unlucky.root)
    explained = pod.start("-m", "kernelcache", "explain", "--tag", "model", "--json").communicate()
    misfits = {row["reason"] for row in json.loads(explained[0]) if row["fits"] is False}
    assert all(reason.endswith("this machine has no GPU") for reason in misfits)
    assert pod.serve("--strict", KERNELCACHE_ON_MISS="error") == warm
    # A witness apart from the report: the home folder has gained no binary but those it was given.
    assert binaries(pod.home) <= binaries(unlucky.root)
    assert pod.serve("--verify", KERNELCACHE_ON_MISS="error") == (result, (0, builds, builds))
    verdicts, excused = pod.report["verified"], tuple(terms(client).get("uncompared", ()))
    assert len(verdicts) >= builds
    assert all(v["result"] == "same" or v["name"].startswith(excused) for v in verdicts), pod.log

    for entry in unlucky.entries():
        if os.path.getsize(entry.library_path):
            truncate(entry)
    unlucky.serve(status=1, KERNELCACHE_ON_MISS="error")
    assert "is not cached: damaged" in unlucky.log
    assert unlucky.serve() == (result, (0, builds, builds))
    unlucky.cli("verify")
