"""Numba on the CPU: a hit behaves as a compile would, and only what a function uses is keyed."""

import json
import sys

import pytest

from tests.integrations.programs import Site, program
from tests.support import finish, write

pytestmark = [pytest.mark.slow, pytest.mark.needs("numba")]


def serve(site, script, *options, status=0, **variables):
    """What the program reports, and the names of what was built."""
    before = {entry.library_path for entry in site.entries()}
    command = ("-m", "kernelcache", "run", "--report", "report.json", *options, "--")
    done = finish(site.start(*command, sys.executable, script, **variables), status)
    site.log, site.report = done.stderr, json.loads((site.folder / "report.json").read_text())
    assert "kernelcache leaves" not in site.log, site.log
    new = [entry for entry in site.entries() if entry.library_path not in before]
    built = sorted(entry.name for entry in new if entry.backend == "numba")
    return json.loads(done.stdout.splitlines()[-1]), built


EVERY_KIND = """
import collections, ctypes, enum, warnings
import numba, numpy as np
from numba import cfunc, guvectorize, njit, prange, stencil, vectorize
from numba.core import event
from numba.experimental import jitclass

warnings.simplefilter("error")
Pair = collections.namedtuple("Pair", "a b")
LARGE = np.arange(200_000.0)
cosine = ctypes.CDLL("libm.so.6").cos
cosine.argtypes, cosine.restype = [ctypes.c_double], ctypes.c_double

class Refused(Exception): pass
class Color(enum.Enum): RED = 1

@jitclass([("n", numba.int64)])
class Counter:
    def __init__(self, n): self.n = n
    def next(self): return self.n + 1

@njit
def classes(x):
    if x < 0:
        raise Refused("negative")
    return Pair(x, 2), Color.RED

@njit(parallel=True)
def threads(values):
    total = 0.0
    for i in prange(len(values)):
        total += values[i]
    return total + (numba.get_num_threads() > 0)

@njit
def addresses(i): return LARGE[i] + cosine(0.0)
@njit(["i8(i8)", "f8(f8)"], locals={"y": numba.int32}, fastmath={"nsz", "arcp", "afn", "reassoc"})
def typed(x):
    y = 1
    if x > 0:
        y = 2
    return x * y
@njit
def twice(x): return typed(x)
@njit
def apply(f, x): return f(x)
@njit
def depth(n, step=1): return 0 if n <= 0 else 1 + depth(n - step, step)
@njit
def even(n): return True if n == 0 else odd(n - 1)
@njit
def odd(n): return False if n == 0 else even(n - 1)
@njit
def constant(n): return numba.literally(n)
@njit
def count(n):
    for i in range(n):
        yield i
@vectorize
def plus(a, b): return a + b
@njit
def uses_ufunc(x): return plus(x, x)
@vectorize(["f8(f8)"], target="parallel")
def half(a): return a / 2
@guvectorize(["f8[:], f8[:]"], "(n)->()", cache=True)
def first(row, out): out[0] = row[0]
@cfunc("f8(f8)")
def callback(x): return x + 1
@stencil
def mean(a): return (a[-1] + a[1]) / 2

x = np.arange(4.0)
with event.install_recorder("numba:compile") as compiles:
    try:
        classes(-1)
    except Refused as error:
        raised = str(error)
    pair, color = classes(1)
    results = [
        raised, type(pair) is Pair, color is Color.RED, threads(x), addresses(7), apply(twice, 4),
        depth(3), even(5), constant(6), list(count(2)), uses_ufunc(1.5), plus(1, 2).item(),
        half(x).tolist(), first(x + 1).item(), callback.ctypes(1), mean(x).tolist(),
        Counter(2).next(), len(twice.signatures),
        "define" in twice.inspect_llvm(twice.signatures[0]),
    ]
if os.environ.get("MORE"):  # New code links to loaded code, and Numba's notes are there.
    results = [njit(lambda x, n: sum([i for i in count(n)]) + threads(x) + addresses(n))(x, 3)]
    results.append(njit(lambda n: depth(n) + even(n))(2))
    results.append("parfors" in threads.get_metadata(threads.signatures[0]))
report(results=results, compiled=bool(compiles.buffer))
"""


def test_every_kind_of_function_is_loaded_in_a_fresh_pod(tmp_path):
    site, script = Site(tmp_path / "ci"), program(tmp_path, EVERY_KIND)
    right = ["negative", True, True, 7, 8, 8, 3, False, 6, [0, 1], 3, 3]
    right += [[0, 0.5, 1, 1.5], 1, 2, [0, 1, 2, 0], 3, 1, True]
    assert serve(site, script)[0] == {"results": right, "compiled": True}
    assert not list(tmp_path.rglob("*.nb[ic]"))

    pod = site.copy_to(tmp_path / "pod")
    warm = serve(pod, script, "--strict", NUMBA_NUM_THREADS=3)
    assert warm == ({"results": right, "compiled": False}, [])
    more, built = serve(pod, script, MORE=1)
    assert more["results"] == [14, 3, True] and built == ["<lambda>"] * 2
    assert "get_metadata needs a compile" in json.dumps(pod.report["uncovered"])


HELPERS = """
import numba, numpy as np
from numba.extending import overload, overload_method
{before}
SCALE, TABLE = {scale}, np.array([{item}])

@numba.njit(cache=True)
def callee(x): return x + {step}

def chosen(x): ...

@overload(chosen)
def choose(x): return lambda x: {chosen}
"""
USES = """
import numba, helpers

@numba.njit(cache=True)
def calls(x): return helpers.callee(x)
@numba.njit(cache=True)
def scales(x): return x * helpers.SCALE
@numba.njit(cache=True)
def looks_up(x): return helpers.TABLE[0]
@numba.njit(cache=True)
def overloaded(x): return helpers.chosen(x)
@numba.njit(cache=True)
def untouched(x): return -x

report(results=[f(1) for f in (calls, scales, looks_up, overloaded, untouched)])
"""


def test_an_edit_rebuilds_what_depends_on_it_and_nothing_else(tmp_path):
    site, script = Site(tmp_path / "site", PYTHONDONTWRITEBYTECODE=1), program(tmp_path, USES)

    def edit(before="", value=1):
        values = dict.fromkeys(("scale", "item", "step", "chosen"), value)
        write(tmp_path / "helpers.py", HELPERS.format(before=before, **values))

    edit(value=9)
    site.run(script, plain=True)  # Numba's own cache now holds code that will be stale.
    assert list(tmp_path.rglob("*.nbc"))
    edit()
    assert serve(site, script)[0] == {"results": [2, 1, 1, 1, -1]}
    edit("def unrelated(): pass\nOTHER = 4\n")
    assert serve(site, script, "--strict") == ({"results": [2, 1, 1, 1, -1]}, [])
    edit(value=5)
    changed = ["callee", "calls", "looks_up", "overloaded", "scales"]
    assert serve(site, script) == ({"results": [6, 5, 5, 5, -1]}, changed)
    reasons = {miss["name"]: miss["reason"] for miss in site.report["misses"]}
    assert "the code of callee" in reasons["calls"] and "extensions" in reasons["overloaded"]


HISTORY = """
import numba, numpy as np
from numba.extending import overload_method

K, early = 1, bool(os.environ.get("EARLY"))

@numba.njit
def frozen(): return K
@numba.njit
def caller(): return frozen()
@numba.njit
def divide(a, b): return a / b
@numba.njit(error_model="numpy")
def lenient(a, b): return divide(a, b)
@numba.njit
def unnamed(x): return x.secret()

def adder(n): return numba.njit(lambda x: x + n)
def attempt(f, *args):
    try:
        return str(f(*args))
    except ZeroDivisionError:
        return "raised"

if early:
    frozen(), divide(1.0, 1.0)
K = 2
results = [caller(), attempt(lenient, 1.0, 0.0), attempt(divide, 1.0, 0.0)]
K = 3
results.append(frozen())
one, other = adder(1), adder(10 if early else 20)  # They have one name, in different processes.
results.append(numba.njit(lambda: one(0) + other(0))())
overload_method(numba.types.Integer, "secret")(lambda x: lambda x: 7 + early)
report(results=[*results, unnamed(0)])
"""


def test_what_the_process_compiled_earlier_counts_as_it_does_without_a_cache(tmp_path):
    site, script = Site(tmp_path / "site"), program(tmp_path, HISTORY)
    right = {"": [2, "inf", "inf", 2, 21, 7], "1": [1, "raised", "raised", 1, 11, 8]}
    for options in (), ("--strict",):
        for early, results in right.items():
            assert serve(site, script, *options, EARLY=early)[0] == {"results": results}


UNSTORED = """
import numba, numpy as np

@numba.njit
def leaves(x):
    with numba.objmode(y="int64"):
        y = int(str(x) * 2)
    return y

@numba.experimental.jitclass([("open", numba.int64)])
class Price:
    def __init__(self): self.open = 3

@numba.njit
def listed(): return numba.typed.List([Price()])
@numba.njit
def opening(price): return price.open
@numba.njit
def beyond(values): return values[1]

try:
    checked = beyond(np.arange(2)[:1]) != 1
except IndexError:
    checked = True
prices = listed()
prices.append(Price())
report(results=[leaves(4), checked, opening(prices[1])])
"""


def test_what_cannot_be_stored_compiles_and_settings_are_keyed(tmp_path):
    site, script = Site(tmp_path / "site"), program(tmp_path, UNSTORED)
    found, built = serve(site, script)
    assert found == {"results": [44, False, 3]}
    assert {"beyond", "opening"} <= set(built) and not {"leaves", "listed"} & set(built)
    assert serve(site, script) == (found, [])
    reasons = {miss["name"]: miss["reason"] for miss in site.report["misses"]}
    assert "object mode" in reasons["leaves"] and "jitclass objects" in reasons["listed"]
    assert serve(site, script, NUMBA_BOUNDSCHECK=1)[0] == {"results": [44, True, 3]}
