"""A `Transport` that also works after a fork.

obstore's threads do not survive one, and a child that calls it hangs past any timeout. So only the
process that imported it for us calls it. Any other sends its requests to a new interpreter, which
runs this file: one request at a time, as one line of JSON each way, with bytes in base64.
"""

import json
import os
import subprocess
import sys
import tempfile
import weakref
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from kernelcache.base.forks import KeyedLocks, no_fork
from kernelcache.remote.causes import Unreachable
from kernelcache.remote.transport import Stat, Transport
from kernelcache.store.files import Damaged, chunks_of

_importers: set[int] = set()
"""The id of the process in which we were the first to import obstore, if there is one."""


def _may_call_obstore() -> bool:
    if "obstore" not in sys.modules:
        _importers.add(os.getpid())
    return os.getpid() in _importers


class Relay(Transport):
    def __init__(self, url: str, timeout: float) -> None:
        super().__init__(url, timeout)
        self._helpers: dict[int, subprocess.Popen[bytes]] = {}
        self._turns = KeyedLocks()
        weakref.finalize(self, _dismiss, self._helpers)

    def read(self, name: str, limit: int) -> bytes | None:
        if _may_call_obstore():
            return super().read(name, limit)
        data = self._ask("read", name, limit)
        return None if data is None else b64decode(data)

    def stream(self, name: str, size: int) -> Iterator[bytes]:
        if _may_call_obstore():
            yield from super().stream(name, size)
            return
        with tempfile.NamedTemporaryFile(prefix="kernelcache-download-") as file:
            self._ask("download", name, size, file.name)
            yield from chunks_of(file.name)

    def stat(self, name: str) -> Stat | None:
        found = super().stat(name) if _may_call_obstore() else self._ask("stat", name)
        return None if found is None else Stat(*found)

    def listing(self, folder: str) -> dict[str, Stat] | None:
        found = super().listing(folder) if _may_call_obstore() else self._ask("listing", folder)
        return None if found is None else {name: Stat(*stat) for name, stat in found.items()}

    def delete(self, name: str) -> None:
        if _may_call_obstore():
            super().delete(name)
        else:
            self._ask("delete", name)

    def write(self, name: str, content: bytes | Path) -> None:
        if _may_call_obstore():
            super().write(name, content)
        elif isinstance(content, Path):
            self._ask("upload", name, str(content))
        else:
            self._ask("write", name, b64encode(content).decode())

    def _ask(self, *request: object) -> Any:
        with self._turns.hold(None):
            try:
                helper = self._helper()
                assert helper.stdin is not None and helper.stdout is not None
                helper.stdin.write(_line([self._url.geturl(), self._timeout, *request]))
                helper.stdin.flush()
                kind, *reply = json.loads(helper.stdout.readline())
            except BaseException as error:
                _dismiss(self._helpers)  # Its next line would answer the wrong request.
                if isinstance(error, OSError | ValueError):
                    raise Unreachable("the helper process that a fork needs did not run") from error
                raise
        if kind != "result":
            raise (Damaged if kind == "damaged" else Unreachable)(*reply)
        return reply[0]

    def _helper(self) -> "subprocess.Popen[bytes]":
        if os.getpid() not in self._helpers:
            with no_fork:
                self._helpers[os.getpid()] = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__],
                    env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    process_group=0,  # Ctrl-C is for the program, whose end then ends this.
                )
        return self._helpers[os.getpid()]


def _dismiss(helpers: "dict[int, subprocess.Popen[bytes]]") -> None:
    if (helper := helpers.pop(os.getpid(), None)) is not None:
        with suppress(OSError), helper:
            helper.kill()


def _line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _answer(transport: Transport, verb: str, name: str, *more: Any) -> object:
    match verb:
        case "read":
            data = transport.read(name, *more)
            return None if data is None else b64encode(data).decode()
        case "stat" | "listing" | "delete":
            return getattr(transport, verb)(name)
        case "download":
            with open(more[1], "wb") as file:
                file.writelines(transport.stream(name, more[0]))
        case _:
            transport.write(name, Path(more[0]) if verb == "upload" else b64decode(more[0]))
    return None


def _serve() -> None:
    transport, requests = None, os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # A program that gives keys must not read them.
    for line in requests:
        url, timeout, *request = json.loads(line)
        transport = transport or Transport(url, timeout)
        try:
            reply = ["result", _answer(transport, *request)]
        except Damaged as error:
            reply = ["damaged", str(error)]
        except Unreachable as error:
            reply = ["unreachable", str(error), error.status, error.passing, error.wait]
        except OSError as error:
            reply = ["unreachable", str(error)]
        sys.stdout.buffer.write(_line(reply))
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
