"""However a program forks or ends, nothing of ours hangs or stays behind."""

import os
import signal
import time
from pathlib import Path

import pytest

from tests.support import CountingCompiler, finish, run_python, start_python, wait_until

SPEC = """
import signal, threading, time
def spec(value=7, sources=1):
    others = [f"int g{n}() {{ return 0; }}" for n in range(1, sources)]
    text = f"int f() {{ return {value}; }}"
    return kc.KernelSpec([text, *others], functions=["f"], backend="ctypes")
cache = kc.KernelCache()
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
"""
WAYS_TO_BUILD = {
    "main thread": "cache.load(spec(sources=2))",
    "submit": "[future.result() for future in [cache.submit(spec(n)) for n in range(6)]]",
    "own thread": """threading.Thread(target=cache.load, args=[spec()]).start()
while True: time.sleep(0.05)""",
    "own pool": """from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor() as pool: pool.submit(cache.load, spec()).result()""",
    "handler": """signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
cache.submit(spec()).result()""",
    "beside a fork": """future = cache.submit(spec())
while not os.path.exists(sys.argv[1]): time.sleep(0.01)
if os.fork() == 0:
    os.close(1), os.close(2), Path(sys.argv[1] + ".fork").touch()
    while os.path.exists(sys.argv[1]): time.sleep(0.05)
    os._exit(0)
future.result()""",
}


def alive(pid):
    try:
        os.kill(pid, 0)
        status = Path(f"/proc/{pid}/stat")
        return not (status.exists() and status.read_text().split()[2] == "Z")
    except (ProcessLookupError, FileNotFoundError):
        return False


@pytest.mark.parametrize(
    ("way", "send", "number"),
    [
        ("main thread", os.kill, signal.SIGKILL),
        ("main thread", os.killpg, signal.SIGKILL),
        ("main thread", os.killpg, signal.SIGHUP),
        ("submit", os.kill, signal.SIGINT),
        ("submit", os.kill, signal.SIGTERM),
        ("own thread", os.kill, signal.SIGINT),
        ("own pool", os.killpg, signal.SIGINT),
        ("handler", os.kill, signal.SIGTERM),
        ("beside a fork", os.kill, signal.SIGKILL),
    ],
)
def test_compilers_and_build_folders_end_with_the_program(tmp_path, way, send, number):
    pids, temporary = tmp_path / "pids", tmp_path / "tmp"
    temporary.mkdir()
    compiler = CountingCompiler(tmp_path, before=f"echo $$ >> {pids}; sleep 999")
    program = start_python(
        "os.setsid()" + SPEC + WAYS_TO_BUILD[way],
        pids,
        CXX=compiler.path,
        TMPDIR=temporary,
        MAX_JOBS=2,
    )
    ready = Path(f"{pids}.fork") if way == "beside a fork" else pids
    # All that will start, since a folder that is killed before it has a guard is left to the sweep.
    count = 2 if way in ("main thread", "submit") else 1
    wait_until(lambda: ready.exists() and len(pids.read_text().split()) == count, "the compilers")
    compilers = list(map(int, pids.read_text().split()))
    time.sleep(0.5 * (way == "own pool"))  # Only the guard can end these, once it has started.
    send(program.pid, number)
    try:
        wait_until(lambda: not any(map(alive, compilers)), "the compilers to end")
        program.communicate(timeout=120)
        wait_until(lambda: not os.listdir(temporary), "the build folders to go")
    finally:
        pids.unlink()


def test_a_program_that_runs_to_its_end_finishes_what_it_submitted(cache):
    run_python(SPEC + "for n in range(3): cache.submit(spec(n))")
    assert len(cache.entries()) == 3


def test_a_thread_builds_after_the_main_thread_has_returned():
    serve = """
def serve():
    threading.main_thread().join()
    print(cache.load(spec(1, 2)).f(), cache.submit(spec(2)).result().f(), kc.warm(spec(3)).ok)
threading.Thread(target=serve).start()"""
    assert run_python(SPEC + serve).stdout == "1 2 True\n"


@pytest.mark.parametrize(
    "module", ["filelock", "subprocess", "kernelcache.adapters.toolchain.processes"]
)
def test_a_fork_during_another_threads_import_leaves_both_able_to_build(module):
    code = """
threading.Thread(target=cache.load, args=[spec(1)]).start()
while sys.argv[1] not in sys.modules: time.sleep(0.0002)
if (pid := os.fork()) == 0:
    os._exit(cache.load(spec(2)).f())
print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), cache.load(spec(1)).f())"""
    assert run_python(SPEC + code, module).stdout == "2 1\n"


@pytest.mark.parametrize("handler", ["signal.SIG_IGN", "reap"])
def test_a_program_that_reaps_children_still_learns_why_a_build_failed(handler):
    code = f"""
def reap(*_):
    try:
        while os.waitpid(-1, os.WNOHANG)[0]: pass
    except ChildProcessError: pass
signal.signal(signal.SIGCHLD, {handler})
print(cache.load(spec()).f())
try: cache.load(spec("undeclared_name"))
except kc.CompileError as error: print("undeclared_name" in error.log)"""
    assert run_python(SPEC + code).stdout == "7\nTrue\n"


KEEPS_A_COPY = """
import time
from kernelcache.integrations import FileGroup
path = FileGroup("jit", "key", cache=kc.KernelCache("/dev/null/root")).put({"a": b"1"})["a"]
if sys.argv[2] == "fork" and os.fork():
    sys.exit()
print(path, flush=True)
while not os.path.exists(sys.argv[1]): time.sleep(0.01)
os._exit(0)
"""


@pytest.mark.parametrize("holder", ["process", "fork"])
def test_a_kept_folder_lasts_exactly_as_long_as_its_holder(tmp_path, holder):
    (temporary := tmp_path / "tmp").mkdir()
    program = start_python(KEEPS_A_COPY, tmp_path / "end", holder, TMPDIR=temporary)
    copy = Path(program.stdout.readline().strip())
    for folder in temporary.iterdir():
        os.utime(folder, (0, 0))
    run_python(SPEC + "cache.load(spec())", TMPDIR=temporary)
    assert copy.read_bytes() == b"1"
    (tmp_path / "end").touch()
    finish(program)
    wait_until(lambda: not os.listdir(temporary), "the folder to go")


@pytest.mark.parametrize(
    ("variables", "call"),
    [
        ({"MAX_JOBS": 1}, "[f.result() for f in [cache.submit(spec(n, 2)) for n in range(2)]]"),
        ({"MAX_JOBS": 8}, "assert kc.warm([spec(1, 2), spec(2, 2)], jobs=1).ok"),
    ],
)
def test_one_limit_governs_all_compilers(tmp_path, variables, call):
    busy = tmp_path / "busy"
    compiler = CountingCompiler(tmp_path, before=f"mkdir {busy} || exit 9", after=f"rmdir {busy}")
    run_python(SPEC + call, CXX=compiler.path, **variables)
    assert compiler.compiles >= 3


def test_a_fork_waits_for_an_import_that_is_long_in_one_module(tmp_path):
    slow = "import time\ntime.sleep(1.5)\nimport concurrent.futures.thread\n"
    (tmp_path / "slow_import.py").write_text(slow)
    code = """
sys.path.append(sys.argv[1])
cache = kc.KernelCache(hook=lambda source, target: __import__("slow_import") and None)
future = cache.submit(spec())
while "slow_import" not in sys.modules: time.sleep(0.001)
if (pid := os.fork()) == 0:
    os._exit("slow_import" not in sys.modules)
print(os.waitpid(pid, 0)[1], future.result().f())"""
    done = run_python(SPEC + code, tmp_path)
    assert (done.stdout, done.stderr) == ("0 7\n", "")
