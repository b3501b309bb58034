"""The command line. It exits with 0 on success, 1 on failure and 2 on a wrong call."""

import gc
import logging
import os
import sys
from itertools import pairwise

from kernelcache.cli.output import printable
from kernelcache.errors import KernelCacheError


def main() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        # A closed stream. This takes its number, and `run`'s command does not inherit it.
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    logging.basicConfig(format="kernelcache: %(message)s")
    try:
        try:
            _dispatch(sys.argv[1:])
        finally:
            sys.stdout.flush()
    except KernelCacheError as error:
        sys.exit(f"kernelcache: error: {printable(str(error), lines=True)}")
    except OSError as error:  # Such as a full disk behind standard output.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Or Python would fail to flush it again.
        sys.exit(f"kernelcache: error: {printable(str(error))}")


def _dispatch(words: list[str]) -> None:
    """`run` has a parser of its own, and imports none of the other commands."""
    with_last = enumerate(pairwise(["", *words]))
    names = (n for n, (last, word) in with_last if last != "--dir" and not word.startswith("-"))
    if (first := next(names, None)) is not None and words[first] == "run":
        gc.set_threshold(100_000)  # Searching the imports for garbage would delay the command.
        from kernelcache.cli.run_command import run

        run([*words[:first], *words[first + 1 :]])
    else:
        from kernelcache.cli.app import app

        app(_with_dir_first(words), prog_name="kernelcache")


def _with_dir_first(words: list[str]) -> list[str]:
    """`ls --dir ROOT` means `--dir ROOT ls`."""
    for index, word in enumerate(words):
        if word == "--":
            break
        end = index + (2 if word == "--dir" else 1)
        if word.partition("=")[0] == "--dir" and end <= len(words):
            return [*words[index:end], *words[:index], *words[end:]]
    return words
