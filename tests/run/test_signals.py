"""Signals, terminals and descriptors under `run` are as if the command ran alone."""

import os
import pty
import select
import shlex
import signal
import subprocess
import sys

import pytest

from tests.support import cli, need_program, write

RUN = [sys.executable, "-m", "kernelcache", "run"]
linux = pytest.mark.skipif(sys.platform != "linux", reason="Linux is absent")
# Prints the number of each signal as it comes.
ECHO = """
import os, signal, sys
if sys.argv[1:]:
    os.setpgrp()
wanted = signal.valid_signals()
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("ready", flush=True)
while True:
    print(int(signal.sigwait(wanted)), flush=True)
"""


def start(*command, **options):
    return subprocess.Popen([*RUN, *command], stdout=subprocess.PIPE, process_group=0, **options)


@linux
@pytest.mark.parametrize("own_group", [[], ["own group"]])
def test_each_signal_arrives_once_and_sigkill_takes_the_command(own_group):
    names = ["TERM", "INT", "HUP", "ABRT", "SEGV", "PIPE", "XCPU", "TSTP", "CONT", "WINCH"]
    last = signal.SIGRTMAX
    with start(sys.executable, "-c", ECHO, *own_group) as process:
        try:
            assert process.stdout.readline() == b"ready\n"
            for number in [*(signal.Signals[f"SIG{name}"] for name in names), signal.SIGRTMIN + 3]:
                for send in (os.killpg, os.kill):
                    send(process.pid, number)
                    assert int(process.stdout.readline()) == number
                    process.send_signal(last)  # A second copy would come before it.
                    assert int(process.stdout.readline()) == last
        finally:
            process.kill()
        assert process.stdout.read() == b""


@linux
def test_masks_ignored_signals_and_descriptors_are_inherited():
    def prepare():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGCHLD])
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGCHLD):
            signal.signal(number, signal.SIG_IGN)
        os.close(0)

    with open(os.devnull) as extra:
        options = {"preexec_fn": prepare, "pass_fds": [extra.fileno()]}
        for probe in (["grep", "^Sig[BI]", "/proc/self/status"], ["ls", "/proc/self/fd"]):
            alone = subprocess.check_output(probe, **options)
            assert subprocess.check_output([*RUN, "--strict", *probe], **options) == alone


def test_a_stream_that_the_command_closes_is_closed_and_the_status_is_its_own():
    with start("sh", "-c", "exec >&-; read line; kill -PIPE $$", stdin=subprocess.PIPE) as process:
        assert process.stdout.read() == b""
        process.stdin.close()
        assert process.wait() == -signal.SIGPIPE
    closed = ["sh", "-c", '"$@" >&- 2>&-', "sh", *RUN, "--report", "-", "sh", "-c", "exit 7"]
    assert subprocess.run(closed).returncode == 7


@linux
def test_it_stops_with_the_command_and_goes_on_when_either_is_continued():
    with start("sh", "-c", "echo $$; kill -STOP $$; kill -STOP $$; exit 4") as process:
        for continued in (process.pid, int(process.stdout.readline())):
            assert os.WSTOPSIG(os.waitpid(process.pid, os.WUNTRACED)[1]) == signal.SIGSTOP
            os.kill(continued, signal.SIGCONT)
        assert process.wait() == 4


@linux
@pytest.mark.parametrize(("before", "after"), [("", "| cat"), ("timeout 100", "")])
def test_the_terminal_and_job_control_under_a_shell(tmp_path, before, after):
    def send(keys, awaited):
        os.write(ours, keys.encode())
        text = b""
        while awaited.encode() not in text:
            assert select.select([ours], [], [], 60)[0], text
            text += os.read(ours, 1000)

    script = write(tmp_path / "echo", 'echo up; while read line; do echo "got $line"; done')
    ours, theirs = pty.openpty()
    shell = ["setsid", "--ctty", "env", "PS1=$?> ", need_program("dash"), "-i"]
    with subprocess.Popen(shell, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        try:
            send(f"{shlex.join(RUN)} --strict {before} sh {script} {after}\n", "up\r")
            send("a\n", "got a")
            send("\x1a", "Stopped")
            send("fg\n", "--strict")
            send("b\n", "got b")
            send("\x03", "130> ")
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


@linux
def test_as_process_1_it_takes_the_orphans_and_the_command_has_no_stray_child(tmp_path):
    container = ["unshare", *["--map-root-user"] * bool(os.geteuid()), "--pid", "--fork"]
    code = """import os, subprocess, time
orphan = int(subprocess.check_output("true & echo $!", shell=True))
try:
    while True:
        os.kill(orphan, 0), time.sleep(0.01)
except ProcessLookupError:
    try:
        os.wait()
    except ChildProcessError:
        os.kill(1, 15), time.sleep(100)"""
    command = [*container, *RUN, "--tag", "model", sys.executable, "-c", code]
    environ = {**os.environ, "KERNELCACHE_REMOTE": str(tmp_path)}
    assert subprocess.run(command, env=environ).returncode == 128 + signal.SIGTERM


def test_systemds_sockets_are_the_commands():
    script = f"LISTEN_PID=$$ exec {shlex.join(RUN)} sh -c 'test $LISTEN_PID = $$'"
    cli("run", "sh", "-c", script)
