"""Running a command as a child that behaves as if it ran alone.

The command stays in our process group, so a terminal, a shell's job control and a pipeline treat
it as they always would. What is sent to this process alone is passed on.
"""

import gc
import os
import resource
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

from kernelcache.run.helpers import all_signals_blocked, end_with, own, state_and_parent

_CAUGHT = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
_ENDING = {signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP}
_SUSPENDING = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
# systemd and Slurm signal a job's processes one by one, within about this time.
_SPREAD_SECONDS = 0.01
_SHUTDOWN_SECONDS = 60
_POLL_SECONDS = 0.1


class Supervisor:
    """Starts the command. From then on, no signal but SIGKILL ends this process.

    So a second SIGTERM cannot cut short what is saved after the command's end.
    """

    def __init__(
        self,
        command: Sequence[str],
        environ: Mapping[str, str],
        *,
        prints: bool,
        prepare: Callable[[], None] | None = None,
    ) -> None:
        """Unless this process `prints` later, the command is left the only holder of stdout.

        `prepare` runs in the process that is to become the command.
        """
        self.statuses: dict[int, int | None] = {}
        """Of each child that is awaited: None while it runs, negative if a signal killed it."""
        self.told_to_end: float | None = None
        """When the last signal came that asks a program to end."""
        self._leads = os.getpgrp() == os.getpid()
        self._has_terminal = self._leads and os.isatty(0) and os.isatty(1)
        self._witness = _Witness(command)
        own.update(self._witness.processes)
        self._signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        parent = os.getpid()
        with all_signals_blocked() as mask:
            before = {number: signal.signal(number, lambda *_: None) for number in _CAUGHT}
            self._child = os.fork()
            if not self._child:
                end_with(parent)
                if prepare:
                    prepare()
                before |= dict.fromkeys([signal.SIGPIPE, signal.SIGXFSZ])  # Python ignored them.
                for number, handler in before.items():
                    signal.signal(number, handler if handler is signal.SIG_IGN else signal.SIG_DFL)
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                _become(command, environ, parent)
            self.statuses[self._child] = None
            signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        _let_go_of_descriptors(kept={2, *[1] * prints, *[0] * self._has_terminal})

    @property
    def status(self) -> int | None:
        return self.statuses[self._child]

    def wait(self, look: Callable[[], float] | None = None) -> int:
        """The command's status."""
        self.serve(look)
        self._witness.dismiss()
        self._move_terminal(self._child, os.getpgrp())
        for number in _SUSPENDING:
            signal.signal(number, signal.SIG_DFL)
        assert self.status is not None
        return self.status

    def serve(
        self, look: Callable[[], float] | None, is_over: Callable[[], bool] | None = None
    ) -> None:
        """Pass signals on until `is_over`, or else until the command ends.

        `look` returns the seconds until it is to be called again. It is also called just before
        the command is told to end, and not while the command shuts down.
        """
        due = 0.0
        self._reap()
        while not (is_over() if is_over else self.status is not None):
            self._hand_over_terminal()
            if look and time.monotonic() >= due and self._is_undisturbed():
                due = look() + time.monotonic()
            pause = _POLL_SECONDS if look or is_over or self._has_terminal else None
            if select.select([self._signals, *self._witness.pipes], [], [], pause)[0]:
                self._pass_signals_on(look)
            self._reap()

    def _pass_signals_on(self, look: Callable[[], object] | None) -> None:
        numbers = self._received()
        time.sleep(_SPREAD_SECONDS if numbers else 0)
        to_group = self._witness.received()
        while more := self._received():  # Until both have told of the same signals.
            numbers += more
            to_group |= self._witness.received()
        for number in numbers:
            if number in _ENDING:
                if look and number not in to_group and self._is_undisturbed():
                    look(), look()  # It takes two looks to see that nothing changes.
                self.told_to_end = time.monotonic()
            self._hand_over_terminal()
            with suppress(OSError):
                if number not in to_group and self.status is None:
                    os.kill(self._child, number)
                elif self._has_own_group():
                    os.killpg(self._child, number)

    def _is_undisturbed(self) -> bool:
        """Whether the command runs, and has not just been told to end."""
        if self.told_to_end and time.monotonic() < self.told_to_end + _SHUTDOWN_SECONDS:
            return False
        peek = os.WEXITED | os.WNOHANG | os.WNOWAIT
        is_unknown = sys.platform != "linux" or self.status is not None  # Its daemons may go on.
        return is_unknown or not os.waitid(os.P_PID, self._child, peek)

    def _received(self) -> list[int]:
        ready = select.select([self._signals], [], [], 0)[0]
        return [
            n for n in (os.read(self._signals, 1 << 16) if ready else b"") if n != signal.SIGCHLD
        ]

    def _reap(self) -> None:
        """Also takes the helpers, and the orphans that process 1 inherits."""
        with suppress(ChildProcessError):
            while (changed := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                if changed[0] in self.statuses and not os.WIFSTOPPED(changed[1]):
                    self.statuses[changed[0]] = os.waitstatus_to_exitcode(changed[1])
                elif changed[0] == self._child:
                    self._stop_too(os.WSTOPSIG(changed[1]))

    def _stop_too(self, number: int) -> None:
        """So that a shell sees its job stop. A fork wakes us if only the command is continued."""
        parent = os.getpid()
        with all_signals_blocked():
            if not (waker := os.fork()):
                end_with(parent)
                with suppress(OSError, ValueError):
                    while state_and_parent(self._child)[0] in b"Tt":  # It is stopped.
                        time.sleep(_POLL_SECONDS)
                    time.sleep(_POLL_SECONDS)  # If we were continued too, this fork ends first.
                    os.kill(parent, signal.SIGCONT)
                os._exit(0)
        handler = signal.signal(number, signal.SIG_DFL) if number in _SUSPENDING else None
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCONT])
        os.kill(parent, number)
        os.kill(waker, signal.SIGKILL)
        if handler:
            signal.signal(number, handler)
            if signal.SIGCONT not in signal.sigpending() and self._has_own_group():
                os.killpg(self._child, signal.SIGCONT)  # No shell is above us, so nothing stops.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCONT])

    def _has_own_group(self) -> bool:
        """Whether it has left a group that it would lead if it ran alone, as `timeout` does."""
        with suppress(OSError):
            return self._leads and os.getpgid(self._child) == self._child
        return False

    def _hand_over_terminal(self) -> None:
        if self._has_own_group() and self._move_terminal(os.getpgrp(), self._child):
            os.killpg(self._child, signal.SIGCONT)  # It may have tried to read already.

    def _move_terminal(self, old_group: int, new_group: int) -> bool:
        with suppress(OSError), all_signals_blocked():
            if self._has_terminal and os.tcgetpgrp(0) == old_group:
                os.tcsetpgrp(0, new_group)
                return True
        return False


class _Witness:
    """An idle shell in our group. A signal that it gets too has reached the command already.

    Nothing else tells a signal to the group from one to this process. The shell's arguments are
    the command's words, which it never reads, so `pkill -f` finds either both or neither.
    """

    _SCRIPT = """for n in $NUMBERS; do trap "echo $n || exit; again=1" $n; done
        while read -r _ && echo . || [ "$again" ]; do again=; done"""

    def __init__(self, command: Sequence[str]) -> None:
        numbers = _CAUGHT - {signal.SIGCHLD}

        def prepare() -> None:  # A shell cannot trap a signal that it inherits as ignored.
            for number in numbers:
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, [])

        # The first end stays open here, so that a question never raises SIGPIPE.
        (questions, self._questions), (answers, output) = os.pipe(), os.pipe()
        self.pipes, self._unanswered, self._shell = [answers], 0, None
        with suppress(OSError):  # In an image with no shell, every signal is passed on.
            self._shell = subprocess.Popen(
                ["/bin/sh", "-c", self._SCRIPT, "witness", *command],
                env={"NUMBERS": " ".join(str(int(number)) for number in numbers)},
                stdin=questions,
                stdout=output,
                stderr=subprocess.DEVNULL,
                preexec_fn=prepare,
            )
        self.processes = [self._shell.pid] if self._shell else []
        os.close(output)
        self.received()  # Its traps are set once it answers.

    def received(self) -> set[int]:
        """The signals that it has had since the last call."""
        words: list[bytes] = []
        if self.pipes:
            self._unanswered += os.write(self._questions, b"\n")
        while self._unanswered and self.pipes and select.select(self.pipes, [], [], 2)[0]:
            if not (text := os.read(self.pipes[0], 1 << 16)):
                self.pipes = []
            words += text.split()
            self._unanswered -= text.count(b".")
        return {int(word) for word in words if word.isdigit()}

    def dismiss(self) -> None:
        if self._shell is not None:
            self._shell.kill()
            self._shell.wait()


def _become(command: Sequence[str], environ: Mapping[str, str], parent: int) -> NoReturn:
    # systemd says in these which process its sockets and its watchdog are for.
    named = [name for name in ("LISTEN_PID", "WATCHDOG_PID") if environ.get(name) == str(parent)]
    status = 126
    try:
        os.execvpe(command[0], list(command), {**environ, **dict.fromkeys(named, str(os.getpid()))})
    except (OSError, ValueError) as error:
        status += isinstance(error, FileNotFoundError)
        advice = "; put `python` before a script" if command[0].endswith(".py") else ""
        why = f"cannot run {repr(command[0])[1:-1]}: {getattr(error, 'strerror', error)}{advice}"
        print(f"kernelcache: error: {why}", file=sys.stderr, flush=True)
    finally:
        os._exit(status)


def _let_go_of_descriptors(kept: set[int]) -> None:
    """When the command closes a pipe or a locked file, no copy of ours may hold it open."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for number in map(int, os.listdir("/dev/fd")) if os.path.isdir("/dev/fd") else range(1024):
        with suppress(OSError):
            if number not in kept and os.get_inheritable(number):
                os.dup2(nothing, number, inheritable=False)
    os.close(nothing)


def end_like(status: int) -> NoReturn:
    """Exit with a command's status, or die of its signal."""
    if status < 0:
        sys.stdout.flush()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would replace the command's dump.
        if -status in _CAUGHT:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    gc.freeze()  # Python then exits without taking its modules apart.
    sys.exit(128 - status if status < 0 else status)  # Process 1 survives its own signals.
