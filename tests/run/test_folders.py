"""`run --folder`. Unless a test names the folder, each run starts with an empty one."""

import base64
import gzip
import io
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tarfile
import zipfile

import pytest

import kernelcache as kc
from kernelcache.run import cut_files
from kernelcache.run.archives import unpack
from kernelcache.run.secrets import Secrets
from kernelcache.store import tags
from tests.integrations.programs import Site, program
from tests.support import cli, environment, wait_until, write

KEEP = ["run", "--folder", "MINE"]
linux = pytest.mark.skipif(sys.platform != "linux", reason="/proc is absent")
# Stands for a framework whose key has a hole: it never looks at VALUE again.
JIT = """
import os, pathlib, sys
sys.path.append(os.path.join(os.path.dirname(__file__), "../lib"))
from values import VALUE
for name in sys.argv[1:]:
    if not (path := pathlib.Path(os.environ["MINE"], name)).exists():
        path.write_text(str(VALUE))
    print(path.read_text(), end=" ")
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")


def shell(script, *options, **variables):
    return cli(*KEEP, *options, "sh", "-c", f'cd "$MINE"; {script}', **variables)


def restored(*options, **variables):
    return sorted(shell("find . ! -type d", *options, **variables).stdout.replace("./", "").split())


def start(script, **variables):
    command = [sys.executable, "-m", "kernelcache", *KEEP, "sh", "-c", f'cd "$MINE"; {script}']
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen(command, env=environment(**variables), **pipes)
    assert process.stdout.readline() == b"ready\n"
    return process


@pytest.mark.slow
def test_a_snapshot_belongs_to_its_program(tmp_path, cache):
    def run(project, *options, script="serve.py", **variables):
        words = [sys.executable, tmp_path / project / "bin" / script, "k"]
        done = cli(*KEEP, "--report", "r.json", *options, *words, **variables)
        misses = json.loads((tmp_path / "here/r.json").read_text())["misses"]
        return done.stdout.strip(), "".join(miss["reason"] for miss in misses)

    for name in ("serve.py", "other.py"):
        write(tmp_path / "a/bin" / name, JIT)
    write(tmp_path / "a/lib/values.py", "VALUE = 1")
    assert run("a")[0] == "1"
    shutil.copytree(tmp_path / "a", tmp_path / "deep/b")
    write(tmp_path / "deep/b/lib/unused.py", "")
    assert run("deep/b", "--strict") == ("1", "")
    write(tmp_path / "deep/b/lib/values.py", "VALUE = 22")
    value, reason = run("deep/b")
    assert value == "22" and "values.py changed" in reason
    assert "serve.py became other.py" in run("a", script="other.py")[1]
    assert "tag: v2" in run("a", "--tag", "v2")[1]
    write(tmp_path / "site-packages/myjit-2.0.dist-info/RECORD", "myjit.py,sha256=a,1")
    assert "myjit" in run("a", PYTHONPATH=tmp_path / "site-packages")[1]
    assert run("a") == ("1", "")
    assert {"cpu", "gpu", "driver"} <= next(cache.builds.store.scan()).record.abi.keys()


def test_code_that_is_edited_meanwhile_stores_nothing(tmp_path, cache):
    write(tmp_path / "lib/values.py", "VALUE = 1")
    edit = f"open({str(tmp_path / 'lib/values.py')!r}, 'w').write('VALUE = 22')"
    done = cli(*KEEP, sys.executable, write(tmp_path / "bin/serve.py", JIT + edit), "k")
    assert "values.py changed while the command ran" in done.stderr and not cache.entries()


def test_sources_that_the_program_reads_are_its_code_unless_it_wrote_them(tmp_path):
    code = """import os, pathlib
pathlib.Path("made.py").write_text("")
import made
kernel = pathlib.Path(os.environ["MINE"], "k")
kernel.exists() or kernel.write_text(pathlib.Path("k.cu").read_text())"""
    words = [*KEEP, "--strict", sys.executable, write(tmp_path / "here/serve.py", code)]
    write(tmp_path / "here/k.cu", "1")
    cli(*words, status=1)
    os.remove("made.py")
    cli(*words)
    write(tmp_path / "here/k.cu", "22")
    assert "k.cu changed" in cli(*words, status=1).stderr


@pytest.mark.slow
def test_a_snapshot_grows_and_its_tag_holds_only_the_newest(tmp_path, cache):
    shell("echo > private", "--tag", "other")
    make = "mkdir d; echo > d/partial.o; chmod +x d/partial.o; ln -s $PWD/d/partial.o link"
    done = shell(f"{make}; ln -s /etc/hosts out; echo > a.lock", "--tag", "v1")
    assert "out is not stored" in done.stderr
    cli("export", "--tag", "v1", tmp_path / "old.kcb")
    shell("test -x link && echo > d/partial.o", "--tag", "v1", "--strict")  # The same bytes.
    done = shell("seq 6000 | xargs touch", "--tag", "v1", "--strict", status=1)
    assert "its snapshot lacks 1" in done.stderr
    assert len(tags.members(cache.builds.store, "v1")) == 1 and len(cache.entries()) == 2
    cli("export", "--tag", "v1", tmp_path / "new.kcb")
    for bundle in ("new.kcb", "old.kcb"):
        cli("import", tmp_path / bundle, KERNELCACHE_DIR=tmp_path / "pod")
    names = restored("--tag", "v1", KERNELCACHE_DIR=tmp_path / "pod", KERNELCACHE_ON_MISS="error")
    assert len(names) == 6002 and names[-2:] == ["d/partial.o", "link"]


def test_files_that_lay_in_the_folder_are_neither_stored_nor_replaced(tmp_path):
    notes = write(tmp_path / "mine/notes", "private\n")
    assert "is not empty" in shell("echo > k; echo more >> notes", MINE=notes.parent).stderr
    assert shell("echo > k2", MINE=notes.parent).stderr == ""  # It holds the snapshot.
    write(tmp_path / "mine/k", "edited")
    shell("echo > k3", MINE=notes.parent)
    assert (tmp_path / "mine/k").read_text() == "edited" and restored() == ["k", "k2"]


def test_two_runs_at_once_keep_their_files_apart(tmp_path):
    with start("echo > first; echo ready; read line", MINE=tmp_path / "mine") as first:
        shell("echo > second", "--tag", "v2", MINE=tmp_path / "mine")
        first.communicate(b"\n")
    assert restored() == ["first"] and restored("--tag", "v2") == ["second"]


@linux
def test_a_server_is_saved_at_rest_and_never_in_mid_write(cache):
    with start("echo > a; echo ready; read line; exec 3> half; echo; read line") as server:
        wait_until(cache.entries, "a save")
        os.write(server.stdin.fileno(), b"\n")
        server.stdout.readline()
        server.terminate()
        assert server.wait() == -signal.SIGTERM
    with start("trap 'exit 0' TERM; exec 3> half; echo ready; read line") as server:
        server.terminate()
        assert server.wait() == 0
    assert "half written" in shell("exec 3> half; kill -9 $$", status=-9).stderr
    with start("echo > b; echo ready; read line") as server:
        server.terminate()
        assert server.wait() == -signal.SIGTERM
    assert restored() == ["a", "b"]


@pytest.mark.parametrize(
    "ending", ["os.kill(os.getpid(), 9)", "os._exit(0)", "raise MemoryError", "subprocess"]
)
def test_a_file_that_a_worker_left_half_written_is_not_stored(tmp_path, cache, ending):
    opening = "import os, subprocess\nwith open('k', 'w') as f: f.write('half'); f.flush(); "
    worker = write(tmp_path / "worker.py", opening + ending)
    done = shell(f"{sys.executable} {worker}; exit 0")
    is_whole = ending == "subprocess"
    assert bool(cache.entries()) == is_whole == ("k may be half written" not in done.stderr)


def test_files_are_whole_however_python_closes_them(tmp_path):
    code = """import multiprocessing, os, pathlib, sys
def work(name): pathlib.Path(name).write_text("whole")
if os.fork() == 0:
    cut = open("again", "w"); os._exit(0)
os.wait(), work("again")
with multiprocessing.get_context("fork").Pool(1) as pool:  # It ends with SIGTERM.
    pool.map(work, ["pooled"])
try: open("again", "x")
except FileExistsError: open("dropped", "w").write("whole"), (kept := open("kept", "w"))
kept.write("whole")
raw = open("raw", "wb", 0)
os.fdopen(os.open("by-number", os.O_WRONLY | os.O_CREAT), "w").close()"""
    done = shell(f"{sys.executable} {write(tmp_path / 'workers.py', code)} && cat kept dropped")
    assert (done.stdout, done.stderr) == ("wholewhole", "")
    names = shell(f"ls # {tmp_path}/workers.py").stdout.split()
    assert names == ["again", "by-number", "dropped", "kept", "pooled", "raw"]


def test_a_kill_for_memory_puts_the_changing_files_in_doubt(tmp_path, monkeypatch):
    counts = write(tmp_path / "memory.events", "oom 0\noom_kill 0\n")
    monkeypatch.setattr(cut_files, "_OOM_COUNTS", ["absent", counts])
    cut, state = cut_files.CutFiles(tmp_path, tmp_path / "marks"), {"old": 1, "new": 1}
    cut.note_kills(state, {"old": 1})
    assert cut.among(state) == []
    write(counts, "oom 1\noom_kill 1\n")
    cut.note_kills(state, {"old": 1})
    assert cut.among(state) == ["new"] and cut.among(state | {"new": 2}) == []


def test_the_secrets_of_a_script_and_of_dotenv_stay_out(tmp_path):
    write(tmp_path / ".env", '\ufeffDB_PASSWORD = "from-dotenv"  # Production.\r\n')
    lines = "export HF_TOKEN=from-script\ncd $MINE; echo $HF_TOKEN > a; echo from-dotenv > b; >c"
    done = cli(*KEEP, "sh", write(tmp_path / "here/serve.sh", lines))
    assert "value of HF_TOKEN" in done.stderr and "value of DB_PASSWORD" in done.stderr
    assert restored() == ["c"]


def test_secrets_stay_out_and_pickles_are_marked(tmp_path, cache):
    write(tmp_path / "model", "").write_bytes(pickle.dumps([1]))
    done = shell(f"echo $HF_TOKEN > settings; cp {tmp_path}/model .", HF_TOKEN="hf_0123456789")
    assert "holds the value of HF_TOKEN" in done.stderr and restored() == ["model"]
    assert [file.record.metadata["pickles"] for file in cache.builds.store.scan()] == [True]


def test_a_secret_is_found_however_it_is_spelled(tmp_path):
    value = 'sk-é"/+ 0123456789'
    raw, zipped = value.encode(), io.BytesIO()
    with zipfile.ZipFile(zipped, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a", raw * 9)
    spellings = [json.dumps([value]).encode(), value.encode("utf-16-be"), raw.hex().encode()]
    spellings += [base64.b64encode(b"x" * shift + raw + b"yz") for shift in range(3)]
    spellings += [gzip.compress(raw * 9), zipped.getvalue(), bytes((1 << 22) - 5) + raw]
    harmless = {"TOKENIZERS_PARALLELISM": "enabled!", "MAX_TOKENS": "100000", "A_KEY": "/etc/hosts"}
    environ = {**harmless, "API_KEY": value, "DATABASE": "pg://me:pass%2Fword@host"}
    secrets = Secrets(environ, ["serve", "--api-key=given-here", "A=1 MY_TOKEN='in-a-line' serve"])
    expected = dict.fromkeys(spellings, "API_KEY")
    expected |= {b"pass/word": "DATABASE", b"given-here": "--api-key", b"in-a-line": "MY_TOKEN"}
    expected |= {b"\x1f\x8b" + " ".join(harmless.values()).encode(): None}
    for data, name in expected.items():
        (tmp_path / "file").write_bytes(data)
        assert secrets.held_by(tmp_path / "file", "file") == name


@pytest.mark.parametrize(("name", "link"), [("../outside", ""), ("k", "../outside")])
def test_an_archive_that_leads_out_of_the_folder_is_refused_whole(tmp_path, name, link):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = tarfile.SYMTYPE if link else tarfile.REGTYPE, link
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.addfile(tarfile.TarInfo("plain"))
        tar.addfile(member)
    with pytest.raises(kc.StoreError, match="leads out of the folder"):
        unpack(tmp_path / "a.tar", tmp_path / "here")
    assert not os.listdir(tmp_path / "here")


def test_wrong_folders_say_why(tmp_path):
    def refusal(variable, **variables):
        return cli("run", "--folder", variable, "true", status=2, **variables).stderr

    assert "takes a variable" in refusal("/some/path")
    assert "holds the cache itself" in refusal("MINE", MINE=tmp_path)
    assert "cannot be made a folder" in refusal("MINE", MINE=write(tmp_path / "file", ""))


WARP = """
import warp as wp

@wp.kernel
def double(x: wp.array(dtype=float)):
    x[wp.tid()] *= 2.0

x = wp.array([1.0, 2.0], dtype=float, device="cpu")
wp.launch(double, 2, [x], device="cpu")
report(x=x.numpy().tolist())
"""


@pytest.mark.slow
@pytest.mark.needs("warp")
def test_warp(tmp_path):
    script = program(tmp_path, WARP)

    def run(site, *options):
        done = site.cli("run", "--report", "r.json", *options, "--", sys.executable, script)
        assert json.loads(done.stdout.splitlines()[-1]) == {"x": [2.0, 4.0]}
        return json.loads((site.folder / "r.json").read_text()), done.stdout

    first = Site(tmp_path / "first")
    alone, folder = ("--skip", "warp"), ("--folder", "WARP_CACHE_PATH")
    assert [line["framework"] for line in run(first, *alone)[0]["uncovered"]] == ["warp"]
    for options, count in [((*alone, *folder), 1), (folder, 2)]:  # The integration adds its own.
        builder = Site(tmp_path / f"builder{count}")
        report, log = run(builder, *options)
        assert report["frameworks"]["warp"]["builds"] == count and "(compiled)" in log
        report, log = run(builder.copy_to(tmp_path / f"pod{count}"), *options, "--strict")
        assert report["frameworks"]["warp"]["hits"] == count and "(cached)" in log
