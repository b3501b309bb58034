"""The command line. Exit 0 on success, 1 on failure, 2 on a wrong call. It never imports torch."""

import logging
import sys

from kernelcache.errors import KernelCacheError


def main() -> None:
    from kernelcache.cli.app import app
    from kernelcache.cli.output import printable

    logging.basicConfig(format="kernelcache: %(message)s")
    try:
        app(_with_dir_first(sys.argv[1:]), prog_name="kernelcache")
    except KernelCacheError as error:
        sys.exit(f"kernelcache: error: {printable(str(error), lines=True)}")


def _with_dir_first(words: list[str]) -> list[str]:
    """`ls --dir ROOT` means `--dir ROOT ls`. What follows `run` is another program's."""
    for index, word in enumerate(words):
        if word in ("run", "--"):
            break
        end = index + (2 if word == "--dir" else 1)
        if word.partition("=")[0] == "--dir" and end <= len(words):
            return [*words[index:end], *words[:index], *words[end:]]
    return words
