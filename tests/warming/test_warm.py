import contextlib
import os
import pty
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import kernelcache as kc
from kernelcache.base import capacity
from tests.support import CountingCompiler, cli, cli_json, need_package, wait_until, write
from tests.support.shipping import Echo, echo, open_cache

GIB = 1024**3


class InMemory:
    name = "in_memory"
    targets = ("cpu",)

    def identity(self, spec):
        return {}

    def compile(self, spec):
        raise AssertionError("warming has nothing to gain from this")


class Scripted(Echo):
    def __init__(self, action):
        super().__init__()
        self.action = action

    def build(self, spec, workdir):
        self.action(spec)
        return super().build(spec, workdir)


def manifest_of(folder, values):
    write(folder / "f.cpp", "int f() { return N; }\n")
    fields = f'source = "f.cpp"\nfunctions = "f"\nbackend = "ctypes"\nmatrix.N = {values}'
    return write(folder / "k.toml", f"[[kernel]]\n{fields}\n")


def test_warm_goes_on_past_a_failure_and_exits_1(cxx, tmp_path):
    manifest = manifest_of(tmp_path, '["oops", 1, 2]')
    done = cli("warm", manifest, status=1)
    assert done.stdout.splitlines()[-1] == "2 built, 0 cached, 1 failed, 0 memory-only"
    assert "built f [N=2] (cpu) in" in done.stderr and "\x1b" not in done.stderr
    assert "oops" in done.stderr and "f.cpp:1" in done.stderr

    report = cli_json("warm", manifest, status=1, KERNELCACHE_ON_MISS="error")
    assert [(k["status"], k["defines"]["N"]) for k in report["kernels"]] == [
        ("failed", "oops"),
        ("cached", "1"),
        ("cached", "2"),
    ]
    assert (report["cached"], cxx.compiles) == (2, 4)


def test_dry_run_check_and_explain_build_nothing(cxx, tmp_path):
    kc.warm(manifest := manifest_of(tmp_path, [1]))
    assert cli_json("warm", manifest, "--check")["cached"] == 1
    manifest_of(tmp_path, [1, 2])
    assert "1 missing, 1 cached" in cli("warm", manifest, "--dry-run").stdout
    assert "N=1 became N=2" in cli("warm", manifest, "--check", status=1).stdout
    explained = cli_json("explain", manifest)
    assert [(row["name"], row["hit"]) for row in explained] == [
        ("f [N=1]", True),
        ("f [N=2]", False),
    ]
    assert cxx.compiles == 1


def test_shards_cover_every_kernel_once(tmp_path):
    manifest = manifest_of(tmp_path, list(range(5)))
    shards = [cli_json("warm", manifest, "--dry-run", "--shard", f"{i}/2") for i in (1, 2)]
    assert [[k["defines"]["N"] for k in s["kernels"]] for s in shards] == [list("024"), list("13")]
    assert cli_json("warm", manifest, "--shard", "9/9")["kernels"] == []


@pytest.mark.parametrize("wrong", ["--shard=0/2", "--jobs=0", "--target=cuda:big"])
def test_a_wrong_option_exits_2(tmp_path, wrong):
    assert "Invalid value" in cli("warm", manifest_of(tmp_path, [1]), wrong, status=2).stderr


def test_a_terminal_gets_a_bar(tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "kernelcache", "warm", manifest_of(tmp_path, '["[/x]"]')]
    shown = b""
    with subprocess.Popen(
        command, stderr=theirs, stdout=theirs, env={**os.environ, "TERM": "xterm"}
    ):
        os.close(theirs)
        with contextlib.suppress(OSError):
            while more := os.read(ours, 4096):
                shown += more
    os.close(ours)
    assert b"warming" in shown and b"failed f [N=[/x]]" in shown


def test_the_report_sorts_out_every_kind_of_outcome(root, caplog):
    def fail_on_bad(spec):
        if spec.source == "bad":
            raise RuntimeError("the adapter's own")

    cache = kc.KernelCache(root, adapters=[Scripted(fail_on_bad), InMemory()])
    cache.build(echo("old"))
    memory = kc.KernelSpec("x", backend="in_memory")
    report = kc.warm(
        iter([echo("bad"), echo("new"), echo("old"), memory, echo("new")]), cache=cache
    )
    assert [o.status for o in report.outcomes] == ["failed", "built", "cached", "memory-only"]
    assert not report.ok and "RuntimeError" in report.failed[0].detail in caplog.text


def test_what_is_not_stored_has_failed(root, tmp_path):
    unwritable = open_cache(write(tmp_path / "file", "") / "cache")
    assert "built but not stored" in kc.warm(echo(), cache=unwritable).failed[0].detail
    small = open_cache(root, max_size="500K")
    report = kc.warm([echo(letter * 100_000) for letter in "abcd"], cache=small, jobs=1)
    assert len(report.built) == len(small.entries()) < 4
    assert "raise max_size" in report.failed[0].detail


@pytest.mark.parametrize(
    "call",
    [
        lambda: kc.warm("int f() { return 1; }"),
        lambda: kc.warm("absent.toml"),
        lambda: kc.warm([1]),
        lambda: kc.warm([], jobs=0),
        lambda: kc.warm([], executor="tcp://127.0.0.1:1"),
    ],
)
def test_a_wrong_call_is_a_spec_error(call):
    with pytest.raises(kc.SpecError):
        call()


@pytest.mark.parametrize("by", ["jobs", "executor"])
def test_builds_run_at_once(root, by):
    together = threading.Barrier(3)
    cache = kc.KernelCache(root, adapters=[Scripted(lambda spec: together.wait(60))])
    with ThreadPoolExecutor(3) as pool:
        options = {"jobs": 3} if by == "jobs" else {"executor": pool}
        assert len(kc.warm(map(echo, "abc"), cache=cache, **options).built) == 3


def test_memory_and_cores_bound_the_builds(monkeypatch):
    monkeypatch.setattr(capacity, "cores", lambda: 2)
    free = [3 * GIB]
    machine = capacity.Capacity(None, lambda: free[0])
    with machine.slot(2 * GIB):
        assert machine._admits(GIB) and not machine._admits(2 * GIB)
        with machine.slot(1):
            assert not machine._admits(1)
        free[0] = 0
        assert not machine._admits(GIB)
    assert machine._admits(99 * GIB)


def test_a_containers_limits_count(tmp_path):
    write(tmp_path / "proc/meminfo", f"MemTotal: 1 kB\nMemAvailable: {64 * 1024**2} kB\n")
    assert capacity.free_memory(tmp_path) == 64 * GIB
    write(tmp_path / "proc/self/cgroup", "0::/pod/job\n")
    write(tmp_path / "sys/fs/cgroup/pod/job/memory.max", "max\n")
    for name, text in {
        "memory.max": 4 * GIB,
        "memory.current": 3 * GIB,
        "memory.stat": f"anon 1\ninactive_file {GIB}",
    }.items():
        write(tmp_path / "sys/fs/cgroup/pod" / name, f"{text}\n")
    assert capacity.free_memory(tmp_path) == 2 * GIB


def test_ctrl_c_ends_the_compilers(cache, tmp_path):
    pid_file = tmp_path / "pid"
    compiler = CountingCompiler(tmp_path / "bin", before=f"echo $$ > '{pid_file}'; sleep 500")
    command = [sys.executable, "-m", "kernelcache", "warm", "-j1", manifest_of(tmp_path, [1, 2, 3])]
    process = subprocess.Popen(
        command,
        env={**os.environ, "CXX": str(compiler.path)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_until(lambda: pid_file.exists() and pid_file.read_text(), "the compiler")
    process.send_signal(signal.SIGINT)
    assert process.wait() != 0
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid_file.read_text()), 0)
    assert (compiler.compiles, cache.entries()) == (1, [])


@pytest.mark.slow
def test_a_cuda_kernel_is_warmed_and_exported_with_its_launcher(cache, tmp_path):
    need_package("cuda")
    write(tmp_path / "k.cu", 'extern "C" __global__ void k(float* x) { *x = 1; }')
    text = '[[kernel]]\nsource = "k.cu"\nfunctions = "k"\nbackend = "nvrtc"\ntarget = "cuda"'
    manifest, aims = (
        write(tmp_path / "k.toml", text),
        ["--target=cuda:sm_80", "--target=cuda:SM_90"],
    )
    assert cli_json("warm", manifest, *aims)["built"] == 2
    cli("export", bundle := tmp_path / "b.kcb", "--manifest", manifest, *aims)
    rows = cli_json("--dir", tmp_path / "other", "import", bundle)["entries"]
    assert sorted((row["kind"], row["target"]) for row in rows) == [
        ("kernel", "cuda:sm_80"),
        ("kernel", "cuda:sm_90"),
        ("support", "cpu"),
    ]


def test_the_limits_of_a_version_1_cgroup_count(tmp_path):
    write(tmp_path / "proc/meminfo", f"MemAvailable: {64 * 1024**2} kB\n")
    write(tmp_path / "proc/self/cgroup", "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n")
    for name, text in {
        "memory/memory.limit_in_bytes": 4 * GIB,
        "memory/memory.usage_in_bytes": 3 * GIB,
        "memory/memory.stat": "total_inactive_file 0",
    }.items():
        write(tmp_path / "sys/fs/cgroup" / name, f"{text}\n")
    assert capacity.free_memory(tmp_path) == GIB
