"""The command line. Exit 0 on success, 1 on failure, 2 on a wrong call. It never imports torch."""

import logging
import sys

from kernelcache.errors import KernelCacheError


def main() -> None:
    from kernelcache.cli.app import app
    from kernelcache.cli.output import printable

    logging.basicConfig(format="kernelcache: %(message)s")
    try:
        app(prog_name="kernelcache")
    except KernelCacheError as error:
        sys.exit(f"kernelcache: error: {printable(str(error), lines=True)}")
