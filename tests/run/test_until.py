"""`run --until`: a server is stopped when its warm-up command ends."""

import os
import shlex
import sys

import pytest

from tests.support import cli, write

WAIT = "while [ ! -e up ]; do sleep 0.05; done"


@pytest.fixture
def serve(tmp_path):
    def serve(server, client, *options, status=0):
        (tmp_path / "up").unlink(missing_ok=True)
        words = ["run", *options, "--until", shlex.join(["sh", "-c", client]), "sh", "-c", server]
        return cli(*words, cwd=tmp_path, status=status)  # It returns once nothing holds its pipes.

    return serve


def test_the_status_is_the_commands_and_the_whole_tree_is_stopped(serve):
    server = "trap 'echo stopped; exit 9' TERM; (sleep 900 &); sleep 900 & touch up; wait"
    assert serve(server, f"{WAIT}; echo asked").stdout == "asked\nstopped\n"
    serve(server, f"{WAIT}; exit 7", status=7)
    serve(server, f"{WAIT}; kill -9 $$", status=137)


def test_strict_judges_the_server_alone(serve, tmp_path):
    write(tmp_path / "k.c", "")
    compiles = f"""{sys.executable} -c 'from kernelcache.integrations import FileGroup
FileGroup("myjit", "a").get()'"""
    idle = "touch up; sleep 900"
    assert "myjit: a" in serve(f"{compiles}; {idle}", WAIT, "--strict", status=1).stderr
    if sys.platform == "linux":
        serve(idle, f"{WAIT}; cc -c k.c; {compiles}", "--strict")


def test_a_server_that_ends_first(serve):
    assert "the server ended before" in serve("exit 3", "sleep 900", status=3).stderr
    if sys.platform == "linux":  # It has left a daemon.
        serve("(sleep 0.5; touch up; sleep 900) & exit 0", WAIT)


@pytest.mark.slow
def test_neither_command_can_make_it_wait_for_ever(serve):
    assert "outlasted SIGTERM" in serve("trap '' TERM; touch up; sleep 900", WAIT).stderr
    assert "the server ended before" in serve("exit 0", "sleep 900", status=1).stderr


def test_a_signal_to_run_is_no_success(serve):
    serve("trap 'exit 0' TERM; kill $PPID; sleep 900 & wait", "sleep 900", status=1)


def test_a_folder_is_saved(serve):
    keep = ("--folder", "MY_CACHE")
    assert "MY_CACHE" not in os.environ
    server = 'cat "$MY_CACHE/k" || echo built > "$MY_CACHE/k"; touch up; sleep 900'
    assert [serve(server, WAIT, *keep).stdout for _ in range(2)] == ["", "built\n"]


def test_the_command_is_split_into_words_and_no_shell_reads_it():
    done = cli("run", "--until", "echo '$HOME &&' a?b=1&c $(id) *", "sleep", "900")
    assert done.stdout == "$HOME && a?b=1&c $(id) *\n"
    wrong = {"true && true": "no shell", "absent": "no program", "": "no program", "a '": "split"}
    for text, said in wrong.items():
        done = cli("run", "--until", text, "echo", "started", status=2)
        assert said in done.stderr and not done.stdout
