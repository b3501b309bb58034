"""Many processes load, submit, fork, edit, ship, prune, clear, damage and get killed, on one cache.

Each worker edits a header of its own, so it knows the one right result of every load. Workers'
headers take the same few values, so they share entries, locks and blobs. Exits 1 on a wrong
result, a hang or a crash.
"""

import argparse
import ctypes
import fcntl
import logging
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path

import kernelcache as kc
from kernelcache.bundles import choosing, exports
from kernelcache.bundles.imports import import_bundle
from kernelcache.store.upkeep import Selection

# Anything that forces a compile is rare, so that the run is not all compiling.
WEIGHTS = {
    "load": 560,
    "reopen": 300,
    "edit": 120,
    "explain": 10,
    "damage": 6,
    "prune": 3,
    "clear": 1,
    "submit": 20,
    "fork": 4,
    "ship": 2,
    "heavy": 1,
}
COUNTS = [*WEIGHTS, "builds", "kills"]
HANG_SECONDS = 120


@contextmanager
def gate(top, mode):
    """Keeps damage to a library out of the instant between its check and dlopen: a stated hole."""
    with open(top / "inside", "w") as inside:
        with open(top / "queue", "w") as queue:
            fcntl.flock(queue, fcntl.LOCK_EX)
            fcntl.flock(inside, mode)
        yield


def damage(root, dice):
    """Replaces a file, since writing into a loaded library would crash whoever has it mapped."""
    files = [Path(folder, name) for folder, _, names in os.walk(root) for name in names]
    with suppress(FileNotFoundError, IndexError):
        path = dice.choice([file for file in files if file.parent.name != "tmp"])
        data = bytearray(path.read_bytes())
        how = dice.randrange(4)
        if how == 0 or not data:
            path.unlink()
            return
        if how == 1:
            data = b""
        elif how == 2:
            data = data[: len(data) // 2]
        else:
            data[dice.randrange(len(data))] ^= 1 << dice.randrange(8)
        (staged := root.parent / f"damaged{os.getpid()}").write_bytes(data)
        with gate(root.parent, fcntl.LOCK_EX if path.suffix == ".so" else fcntl.LOCK_SH):
            staged.replace(path)


def check_in_a_fork(cache, spec, expected):
    """Forks from a new thread, while another one is loading."""
    statuses = []

    def fork():
        if (pid := os.fork()) == 0:
            try:
                os._exit(cache.load(spec).f() != expected)
            finally:
                traceback.print_exc()
                os._exit(2)
        statuses.append(os.waitpid(pid, 0)[1])

    (thread := threading.Thread(target=fork)).start()
    thread.join()
    assert statuses == [0], f"the fork ended with status {statuses}"


def ship(cache, bundle):
    """An export may fail beside damage and eviction. One that succeeds must import whole."""
    try:
        exports.export_bundle(cache, choosing.matching(cache, [Selection()]), bundle)
    except kc.StoreError:
        return
    with suppress(kc.StoreError):
        import_bundle(cache, bundle)
    private = kc.KernelCache(bundle.with_name("imported"))
    assert import_bundle(private, bundle) and not private.verify(repair=True)


def check_heavy_header(cache, folder, dice):
    """A header that is worth precompiling, and that clamps a define, against a plain build."""
    header, limit, block = folder / "heavy.h", 64, dice.choice([16, 128, 256])
    clamp = f"#if BLOCK > {limit}\n#undef BLOCK\n#define BLOCK {limit}\n#endif\n"
    header.write_text(
        f"#pragma once\n#include <map>\n#include <string>\n#include <vector>\n{clamp}"
    )
    source = f'#include <heavy.h>\nextern "C" int f() {{ return BLOCK + {dice.randrange(3)}; }}'
    plain = folder / f"plain{os.urandom(8).hex()}.so"
    command = [
        "c++",
        "-shared",
        "-fPIC",
        f"-I{folder}",
        f"-DBLOCK={block}",
        "-xc++",
        "-",
        "-o",
        plain,
    ]
    subprocess.run(command, input=source, text=True, check=True, capture_output=True)
    spec = kc.KernelSpec(
        source, functions=["f"], backend="ctypes", include_dirs=[folder], defines={"BLOCK": block}
    )
    got, expected = (
        kc.KernelCache(cache.settings.root.with_name("heavy")).load(spec).f(),
        ctypes.CDLL(plain).f(),
    )
    plain.unlink()
    assert got == expected, f"wrong result: {got}, where a plain build gives {expected}"


def work(top, number, seed, counts, beats):
    logging.disable(logging.WARNING)
    tempfile.tempdir = str(top)
    dice, root, header = random.Random(seed), top / "cache", top / f"worker{number}/value.h"
    header.parent.mkdir(exist_ok=True)
    cache, action = kc.KernelCache(root, max_size="1M"), "edit"
    while True:
        kernel = dice.randrange(3)
        spec = kc.KernelSpec(
            f"#include <value.h>\nint f() {{ return {kernel * 10} + VALUE; }}",
            functions=["f"],
            backend="tvm_ffi" if kernel == 0 else "ctypes",
            include_dirs=[header.parent],
        )
        if action == "edit":
            header.write_text(f"#define VALUE {(value := dice.randrange(2))}\n")
        elif action in ("load", "reopen"):
            cache = kc.KernelCache(root, max_size="1M") if action == "reopen" else cache
            with gate(top, fcntl.LOCK_SH):
                before, got = cache.stats.builds, cache.load(spec).f()
            assert got == kernel * 10 + value, f"wrong result: {got} for {kernel * 10 + value}"
            counts[number * len(COUNTS) + COUNTS.index("builds")] += cache.stats.builds - before
        elif action in ("submit", "fork"):
            with gate(top, fcntl.LOCK_SH):
                future = cache.submit(spec)
                if action == "fork":
                    check_in_a_fork(cache, spec, kernel * 10 + value)
                assert future.result().f() == kernel * 10 + value, "wrong result from submit"
        elif action == "ship":
            ship(cache, top / f"worker{number}/bundle.kcb")
        elif action == "heavy":
            with gate(top, fcntl.LOCK_SH):
                check_heavy_header(cache, header.parent, dice)
        elif action == "explain":
            cache.explain(spec)
        elif action == "damage":
            damage(root, dice)
        elif action == "prune":
            cache.prune(dice.randrange(50_000, 200_000))
        else:
            cache.clear()
        counts[number * len(COUNTS) + COUNTS.index(action)] += 1
        beats[number] = time.time()
        (action,) = dice.choices(list(WEIGHTS), list(WEIGHTS.values()))


def stress(top, operations, processes, seed):
    context, dice = multiprocessing.get_context("fork"), random.Random(seed)
    counts, beats = context.RawArray("q", processes * len(COUNTS)), context.RawArray("d", processes)

    def start(number):
        beats[number] = time.time()
        process = context.Process(target=work, args=(top, number, dice.random(), counts, beats))
        process.start()
        return process

    def totals():
        return {name: sum(counts[index :: len(COUNTS)]) for index, name in enumerate(COUNTS)}

    workers, next_kill = list(map(start, range(processes))), 0
    try:
        while (done := sum(totals()[name] for name in WEIGHTS)) < operations:
            time.sleep(dice.uniform(0, 0.1))
            for number, worker in enumerate(workers):
                if not worker.is_alive():
                    sys.exit(f"worker {number} crashed with status {worker.exitcode}")
                if time.time() - beats[number] > HANG_SECONDS:
                    sys.exit(f"worker {number} hangs")
            if done >= next_kill:
                number, next_kill = dice.randrange(processes), done + dice.randrange(1, 400)
                workers[number].kill()
                workers[number].join()
                if workers[number].exitcode != -signal.SIGKILL:
                    sys.exit(f"worker {number} crashed with status {workers[number].exitcode}")
                counts[number * len(COUNTS) + COUNTS.index("kills")] += 1
                workers[number] = start(number)
    finally:
        for worker in workers:
            worker.kill()
            worker.join()
    print(f"{done:,} operations, no wrong result, hang or crash: {totals()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/stress", description=__doc__)
    parser.add_argument("--operations", type=int, default=100_000)
    parser.add_argument("--processes", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        stress(Path(folder), **vars(parser.parse_args()))
