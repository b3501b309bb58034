"""`run --until`: a second command runs beside a server, and the server is stopped at its end."""

import logging
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

from kernelcache.errors import SpecError
from kernelcache.run.helpers import end_with, libc, own, state_and_parent
from kernelcache.run.supervisor import Supervisor

log = logging.getLogger("kernelcache")

_GRACE_SECONDS = 10
"""How long a process has after SIGTERM, as with `docker stop`."""
_OPERATORS = {"&&", "||", "|", ";", "&", "<", ">", ">>"}
_PR_SET_CHILD_SUBREAPER = 36


class Until:
    def __init__(self, text: str, environ: Mapping[str, str]) -> None:
        """Raises SpecError now, and not after a server has taken minutes to start."""
        try:
            self._words, self._environ = shlex.split(text), dict(environ)
        except ValueError as error:
            raise SpecError(f"cannot split the command of --until: {error}") from None
        quoted = re.sub(r"""\\.|'[^']*'|"(\\.|[^"\\])*\"""", "_", text.strip(), flags=re.S)
        if "\n" in quoted or any(w in _OPERATORS or w.endswith(";") for w in quoted.split()):
            raise SpecError("--until starts no shell; write --until \"sh -c '...'\" for one")
        if not (self._words and shutil.which(self._words[0])):
            raise SpecError(f"--until names no program that can be run: {text!r}")

    def before_server(self) -> None:
        own.update(_descendants())
        if sys.platform == "linux":  # The server's orphans then stay below this process.
            libc("prctl", _PR_SET_CHILD_SUBREAPER, 1)

    def run(self, server: Supervisor, look: Callable[[], float] | None) -> int:
        """The status to end with. By then, the processes of both commands are gone."""
        client, alive = self._start(), time.monotonic()
        server.statuses[client] = None

        def is_over() -> bool:
            # A server that exits with 0 may have left a daemon, or been told to by the client.
            nonlocal alive
            if server.status is None or _descendants(but=client):
                alive = time.monotonic()
            if server.statuses[client] is not None or server.status or server.told_to_end:
                return True
            return time.monotonic() > alive + _GRACE_SECONDS

        server.serve(look, is_over)
        status, own_status = server.statuses[client], server.status
        if server.told_to_end:  # It has the signal, and takes the time that it needs.
            server.serve(None)
            status = server.status or 1
        elif own_status or status is None:
            log.error("the server ended before the command of --until did")
            status = own_status or 1
        elif status < 0:
            status = 128 - status
        if look and not own_status and not server.told_to_end:
            look(), look()  # It takes two looks to see that nothing changes.
        server.told_to_end = time.monotonic()
        _stop_all()
        server.wait()
        return status

    def _start(self) -> int:
        """Its process. It gets none of run's variables, so what it compiles does not count."""
        parent = os.getpid()
        if not (process := os.fork()):
            try:
                end_with(parent)
                for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignored them.
                    signal.signal(number, signal.SIG_DFL)
                os.execvpe(self._words[0], self._words, self._environ)
            except OSError as error:
                log.error("cannot run %s: %s", self._words[0], error.strerror)
            finally:
                os._exit(126)
        return process


def _descendants(*, but: int = 0) -> list[int]:
    """All living processes below this one, but for its helpers and the tree of `but`."""
    children: dict[int, list[int]] = {}
    for process, parent in _parents():
        children.setdefault(parent, []).append(process)
    found = [child for child in children.get(os.getpid(), []) if child not in {*own, but}]
    for process in found:
        found += children.get(process, [])
    return found


def _stop_all() -> None:
    """Send SIGTERM to each descendant, and SIGKILL to those that outlast the grace."""
    told, deadline = _descendants(), time.monotonic() + _GRACE_SECONDS
    _send(told, signal.SIGTERM)
    _send(told, signal.SIGCONT)
    # Outside Linux, an orphan is no descendant any more.
    while left := _descendants() or [process for process, _ in _parents() if process in told]:
        if time.monotonic() > deadline:
            log.warning("killing what outlasted SIGTERM by %d seconds", _GRACE_SECONDS)
            _send(left, signal.SIGKILL)
            return
        time.sleep(0.05)


def _send(processes: list[int], number: int) -> None:
    for process in processes:
        with suppress(OSError):
            os.kill(process, number)


def _parents() -> Iterator[tuple[int, int]]:
    """Each living process, and its parent."""
    if sys.platform == "linux":
        for number in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(OSError, ValueError):
                letter, above = state_and_parent(number)
                if letter != b"Z":
                    yield number, above
    else:
        words = ["ps", "-axo", "pid=,ppid=,state="]
        with subprocess.Popen(words, stdout=subprocess.PIPE) as ps:
            for process, parent, state in map(bytes.split, ps.communicate()[0].splitlines()):
                if int(process) != ps.pid and not state.startswith(b"Z"):
                    yield int(process), int(parent)
