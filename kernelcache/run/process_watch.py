"""Having Linux hold each program that starts below the command, until we have looked at it.

Neither way depends on a process's environment or on who started it, and neither needs a privilege.

- A seccomp filter tells of the call `set_tid_address`. musl, and glibc from 2.34, make it once in
  each program, before any of the program's own code. Unlike at `execve`, /proc then shows the
  program that really started, no signal handler can interrupt the call, and a program still runs
  if the listener has been killed.
- Where that is not to be had (gVisor, an older system, a `run` inside another), ptrace stops each
  process after `execve`. It comes second, since a process can have only one tracer or debugger.
"""

import ctypes
import errno
import fcntl
import os
import select
import signal
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress

from kernelcache.base.versions import parse_version
from kernelcache.run.helpers import all_signals_blocked, end_with, libc

# By machine: its AUDIT_ARCH, and the numbers of the calls `seccomp` and `set_tid_address`.
_CALLS = {"x86_64": (0xC000003E, 317, 218), "aarch64": (0xC00000B7, 277, 96)}
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_NOTIFY, _ALLOW = 0x7FC00000, 0x7FFF0000
_SET_FILTER, _KEEP_SPECULATION, _NEW_LISTENER = 1, 4, 8
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_PR_SET_NO_NEW_PRIVS, _PR_SET_PTRACER = 38, 0x59616D61

_PTRACE_CONT, _PTRACE_SEIZE, _PTRACE_LISTEN = 7, 0x4206, 0x4208
_FORKS_THREADS_AND_EXEC = 0x1E
_EVENT_EXEC, _EVENT_STOP = 4, 128
_WAIT_FOR_THREADS_TOO = 0x40000000


class ProcessWatch:
    """Calls `look` with each process that has just become a new program, in a fork of its own."""

    def __init__(self, look: Callable[[int], None]) -> None:
        self._channel, theirs = socket.socketpair()
        parent = os.getpid()
        with all_signals_blocked():
            self._watcher = os.fork()
            if not self._watcher:
                try:
                    _watch(theirs, look, parent)
                finally:
                    os._exit(0)
        theirs.close()

    def enter(self) -> None:
        """In the fork that is to become the command."""
        with suppress(OSError):  # `failure` will tell.
            listeners = _install_filter()
            if not listeners and sys.platform == "linux":
                libc("prctl", _PR_SET_PTRACER, self._watcher)  # Yama allows only ancestors.
            socket.send_fds(self._channel, [b"%d" % os.getpid()], listeners)
            if not listeners:
                self._channel.recv(1)
            for listener in listeners:
                os.close(listener)

    def failure(self) -> str | None:
        """After the command's end: why programs may have started unseen."""
        with self._channel, suppress(BlockingIOError):
            said = self._channel.recv(1024, socket.MSG_DONTWAIT).decode()
            return None if said == "." else said or "the process that watched them was killed"
        return None


def _watch(channel: socket.socket, look: Callable[[int], None], parent: int) -> None:
    """It holds no pipe, terminal or folder, since it lasts as long as the command's daemons."""
    os.setsid()
    os.chdir("/")
    os.closerange(0, channel.fileno())
    os.closerange(channel.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
    command, listeners, _, _ = socket.recv_fds(channel, 32, 1)
    try:
        if listeners:
            _listen(listeners[0], look)
        else:
            end_with(parent)  # Which lets go of the daemons.
            why = _attach(int(command))
            channel.send(b"+" + why.encode())
            if why:
                return
            _trace(look)
        channel.send(b".")
    except OSError as error:
        channel.send(f"the watch failed: {error}".encode())


def _has_own_proc() -> bool:
    return os.path.realpath("/proc/self") == f"/proc/{os.getpid()}"


def _install_filter() -> list[int]:
    """The filter's listener, if this system can do it."""
    system = os.uname()
    if not (system.sysname == "Linux" and system.machine in _CALLS and _has_own_proc()):
        return []
    with suppress(OSError, ValueError):  # musl has no such name.
        if parse_version(os.confstr("CS_GNU_LIBC_VERSION") or "") < (2, 34):
            return []
    # Before this release, the listener would not learn of the last process's end.
    if parse_version(system.release) < (5, 9):
        return []
    arch, seccomp, first_call = _CALLS[system.machine]
    steps = [(_LOAD, 0, 0, 4), (_JUMP_IF_EQUAL, 0, 3, arch), (_LOAD, 0, 0, 0)]
    steps += [(_JUMP_IF_EQUAL, 0, 1, first_call), (_RETURN, 0, 0, _NOTIFY), (_RETURN, 0, 0, _ALLOW)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(code)))
    call = (seccomp, _SET_FILTER, _NEW_LISTENER | _KEEP_SPECULATION, ctypes.addressof(program))
    listener = libc("syscall", *call)
    if listener < 0 and ctypes.get_errno() == errno.EACCES:  # It lacks CAP_SYS_ADMIN.
        libc("prctl", _PR_SET_NO_NEW_PRIVS, 1)
        listener = libc("syscall", *call)
    return [listener] if listener >= 0 else []


def _listen(listener: int, look: Callable[[int], None]) -> None:
    """Until no process is left that has the filter."""
    poller = select.poll()
    poller.register(listener, select.POLLIN)
    while poller.poll()[0][1] & select.POLLIN:
        with suppress(FileNotFoundError):  # It was killed meanwhile.
            notice = fcntl.ioctl(listener, _RECEIVE, bytes(80))
            number, process = struct.unpack_from("QI", notice)
            look(process)
            fcntl.ioctl(listener, _SEND, struct.pack("QqiI", number, 0, 0, _CONTINUE))


def _attach(command: int) -> str:
    """Why it could not."""
    if sys.platform != "linux":
        return "only Linux can tell which programs a command starts"
    if not _has_own_proc():
        return "/proc does not show this container's processes"
    if libc("ptrace", _PTRACE_SEIZE, command, 0, _FORKS_THREADS_AND_EXEC):
        return f"neither seccomp nor ptrace is allowed here ({os.strerror(ctypes.get_errno())})"
    return ""


def _trace(look: Callable[[int], None]) -> None:
    """Until no process is left. Each signal, stop and status goes where it would have gone."""
    with suppress(ChildProcessError):
        while True:
            process, status = os.waitpid(-1, _WAIT_FOR_THREADS_TOO)
            if os.WIFSTOPPED(status):
                event, number = status >> 16, os.WSTOPSIG(status)
                if event == _EVENT_EXEC:
                    look(process)
                stays = event == _EVENT_STOP and number != signal.SIGTRAP
                request = _PTRACE_LISTEN if stays else _PTRACE_CONT
                libc("ptrace", request, process, 0, 0 if event else number)
