"""Work that no caller waits for, and that ends with the program."""

import atexit
import logging
import os
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import Context
from functools import partial

from kernelcache.base.threads import POLL_SECONDS, Pool, Scope, may_have_been_stopped

log = logging.getLogger("kernelcache")

_QUIET_SECONDS = 2.0


class Background:
    """Runs `function` in a thread. Its compilers count against the caller's limit on jobs.

    The program's end stops them, unless `finish_at_exit` is set and the program ran to its end.
    """

    def __init__(self, what: str, function: Callable[[], object]) -> None:
        self.finish_at_exit = False
        self._what, self._pid = what, os.getpid()
        # In an empty context, so that it is not stopped along with the build that began it.
        self._scope = Context().run(Scope, Scope.current().capacity)
        self.future = Pool(lambda: 1).submit(partial(self._scope.call, function))
        self.future.add_done_callback(self._report)
        atexit.register(self._end)

    @property
    def running(self) -> bool:
        return os.getpid() == self._pid and not self.future.done()

    def _report(self, future: "Future[object]") -> None:
        if error := future.exception():
            log.warning("%s failed in the background", self._what, exc_info=error)

    def _end(self) -> None:
        try:
            if self.running and self.finish_at_exit and not may_have_been_stopped():
                if not wait([self.future], _QUIET_SECONDS).done:
                    log.warning(
                        "the program is done, and is finishing %s; Ctrl-C skips it", self._what
                    )
                while self.running:
                    wait([self.future], POLL_SECONDS)
        except KeyboardInterrupt:
            pass
        self._scope.cancel()
        if self.running:
            wait([self.future], _QUIET_SECONDS)
