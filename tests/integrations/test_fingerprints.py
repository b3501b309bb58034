"""A fingerprint changes with what a value depends on, and with nothing else."""

import os
import subprocess
import sys

import pytest

from kernelcache.integrations.fingerprints import Unkeyable, fingerprint

HEAD = """
import collections, contextlib, dataclasses, enum, functools, logging, math, os, re, threading
import tuning
"""
TUNING = """
LIMIT = {0}
OTHER = {1}
def helper(x): return x + LIMIT
def unused(): return {1}
"""
# In each, `f` depends on USED and not on SPARE. So it is with `tuning.LIMIT` and `tuning.OTHER`.
PROGRAMS = {
    "constant": "def f(): return USED",
    "docstring": "def f():\n 'SPARE'\n return USED",
    "default": "def f(x=USED): return x",
    "keyword default": "def f(*, x=USED): return x",
    "global": "A, B = USED, SPARE\ndef f(): return A",
    "inner function": "A = USED\ndef f(): return [(lambda: A)() for _ in 'ab']",
    "closure": "def make(a, b): return lambda: a\nf = make(USED, SPARE)",
    "module attribute": "def f(): return tuning.LIMIT",
    "getattr": "def f(): return getattr(tuning, 'LIMIT', None)",
    "callee": "def f(): return tuning.helper(1)",
    "inner import": "def f():\n import tuning as t\n return t.LIMIT",
    "inner from": "def f():\n from tuning import OTHER, helper\n return helper(1)",
    "optional import": "def f():\n try: from absent import x\n"
    " except ImportError: from tuning import LIMIT as x\n return x",
    "class attribute": "class C: a, b = USED, SPARE\ndef f(): return C.a",
    "method": "class C:\n def __init__(s): s.a, s.b, s.c = USED, SPARE, (x for x in ())\n"
    " def get(s): return s.a\n def run(s): return s.get()\n def no(s): return SPARE\nf = C().run",
    "property": "class C:\n b = SPARE\n @property\n def a(s): return USED\n"
    "c = C()\nf = lambda: c.a",
    "super": "class B:\n def run(s): return s.a\nclass C(B):\n"
    " def run(s): return super().run()\nc = C(); c.a = USED; f = c.run",
    "class method": "class C:\n a, b = USED, SPARE\n @classmethod\n def f(c): return c.a\nf = C.f",
    "callable": "class C:\n def __call__(s): return tuning.LIMIT\nf = C()",
    "slots": "class C: __slots__ = ('a',)\nf = C(); f.a = USED",
    "hidden state": "class C:\n def __getstate__(s): return {}\nf = C(); f.a = USED",
    "partial": "f = functools.partial(max, USED)",
    "lru_cache": "@functools.lru_cache\ndef g(x): return USED\ng(SPARE)\nf = lambda: g(1)",
    "wrapper": "@contextlib.contextmanager\ndef f(): yield USED",
    "wrapped object": "class C:\n def __call__(s): yield s.a\n"
    "c = C(); c.a = [USED]; f = contextlib.contextmanager(c); del f.a",
    "function attribute": "def g(): pass\ng.a = USED\nf = lambda: g.a",
    "containers": "T = {'a': [collections.deque([{USED, 'x', 'y'}])]}\nf = lambda: T['a']",
    "set of functions": "def g(): return h()\ndef h(): return g() + USED\nf = {g, h, 'x', 'y'}",
    "enum": "class E(enum.Flag): A = USED\nf = E.A",
    "dataclass": "@dataclasses.dataclass(frozen=True)\nclass D:\n a: int | None = 0\nf = D(USED)",
    "named tuple": "f = collections.namedtuple('P', 'a')(USED)",
    "pattern": "f = re.compile('USED').match",
    "cycle": "f = [USED]; f.append(f)",
    "logger and lock": "log, lock = logging.getLogger('SPARE'), threading.Lock()\n"
    "def f():\n with lock: log.info(math.pi * USED)",
    "log file": "def f(p): open(os.path.join(p, 'l'), 'a'), p.open(mode='w').write(USED)",
    "variable": "def f(): return os.environ.get('APP_USE', '0')",
    "variable by index": "def f(): return os.environ['APP_USE']",
    "variable by argument": "def get(n): return os.getenv(n)\nf = lambda: get('APP_USE')",
    "variable worked out": "def f(n): return os.environ[f'APP_U{n}']",
    "library release": "import library\nf = lambda: library.Thing",
    "library state": "import fixed\nfixed.config.scale, fixed.config.started = USED, SPARE\n"
    "f = fixed.run",
    "library constant": "import fixed\nfixed.MODE = USED\nf = fixed.run",
    "library hook": "import fixed\nfixed.HOOKS.append(lambda: USED)\nf = fixed.run",
    "library closure": "import fixed\nf = fixed.make(fixed.Config(USED))",
}
LIBRARY = """
import os, socket, sys
class Config:
    def __init__(self, scale): self.scale, self.pid = scale, None
config, MODE, HOOKS, connection = Config(0), 0, [], socket.socket()
config.pid = os.getpid()
def current(): return config
def run(): return current().scale, MODE, HOOKS, connection, sys.modules, sys.path
def make(given): return lambda: given
"""
REPORT = """
import importlib, sys
from kernelcache.integrations.fingerprints import fingerprint
for index in range(int(sys.argv[1])):
    sys.modules.pop("fixed", None)
    print(fingerprint(importlib.import_module(f"program{index}").f, keyed=["torch"]))
"""


def fingerprints(folder, programs, used, spare):
    """From a process of its own, with another folder, hash seed and line numbers."""
    # `pip install --target` may install packages in a folder of any name.
    site = folder / ("site-packages" if spare % 2 else "vendor")
    for name, text, digest in [("library", "class Thing: pass", used), ("fixed", LIBRARY, 0)]:
        (site / f"{name}-1.dist-info").mkdir(parents=True)
        (site / f"{name}-1.dist-info/RECORD").write_text(f"{name}.py,sha256={digest},1\n")
        (site / f"{name}.py").write_text(text)
    (folder / "tuning.py").write_text(TUNING.format(used, spare))
    for index, program in enumerate(programs.values()):
        text = program.replace("USED", str(used)).replace("SPARE", str(spare))
        (folder / f"program{index}.py").write_text("\n" * spare + HEAD + text)
    variables = {"APP_USE": used, "APP_SPARE": spare, "PYTHONHASHSEED": spare, "PYTHONPATH": site}
    output = subprocess.check_output(
        [sys.executable, "-c", REPORT, str(len(programs))],
        cwd=folder,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        text=True,
    )
    return dict(zip(programs, output.split(), strict=True))


def check_both_ways(tmp_path, programs):
    first = fingerprints(tmp_path / "first", programs, 1, 5)
    unrelated = fingerprints(tmp_path / "unrelated", programs, 1, 6)
    edited = fingerprints(tmp_path / "edited", programs, 2, 5)
    assert [name for name in programs if unrelated[name] != first[name]] == []
    assert [name for name in programs if edited[name] == first[name]] == []


def test_only_what_a_value_depends_on_changes_it(tmp_path):
    check_both_ways(tmp_path, PROGRAMS)


@pytest.mark.slow
def test_arrays_and_tensors_count_by_content(tmp_path):
    pytest.importorskip("torch")
    programs = {
        "array": "import numpy\nA = numpy.ones(5000); A[2500] = USED\nf = lambda: numpy.sin(A)",
        "tensor": "import torch\nf = torch.tensor(USED, dtype=torch.bfloat16)",
        "dtype": "import torch\nf = [0, torch.float16, torch.bfloat16][USED]",
        "operator": "import torch\nf = [0, torch.ops.aten.sin.default, torch.ops.aten.cos][USED]",
        "module": "import torch\ntorch.manual_seed(USED)\nf = torch.nn.Linear(2, 2)",
        "decorator": "import torch\n@torch.no_grad()\ndef f(x): return torch.ops.aten.add(x, USED)",
        "autograd": "import torch\nclass F(torch.autograd.Function):\n @staticmethod\n"
        " def backward(c, g): return g * tuning.LIMIT\nf = lambda x: F.apply(x)",
    }
    check_both_ways(tmp_path, programs)


def test_values_that_compare_equal_differ():
    values = [1, 1.0, True, "1", b"1", (1,), [1], {1}, {1: 1}, 0.0, -0.0, None, "None", (), [], {}]
    assert len({fingerprint(value) for value in values}) == len(values)


@pytest.mark.parametrize(
    ("program", "why"),
    [
        ("S = (x for x in ())\ndef f(): return S", "S, which f reads, holds a generator"),
        ("def f(): return open('scale.txt').read()", "open, which f reads, opens a file"),
        ("def f(path): return path.read_text()", "f reads a file"),
        ("def f(load): return load(open('scale.json'))['w']", "opens a file"),
        ("def f(paths): return open(paths['a']), open(paths.get('x'), 'w')", "opens a file"),
        ("def f(path): print(path.read_text(), file=open('log', 'a'))", "f reads a file"),
        ("def f(): return eval('A')", "known only when it runs"),
        ("f = []\nfor _ in range(9999): f = [f]", "nested too deeply"),
    ],
)
def test_what_cannot_be_keyed_is_named(program, why):
    scope = {"__name__": "program"}
    exec(program, scope)  # noqa: S102
    with pytest.raises(Unkeyable, match=why):
        fingerprint(scope["f"])


def test_a_caller_keys_its_own_types():
    def by_name(value):
        return value.__name__ if hasattr(value, "gi_frame") else NotImplemented

    def numbers():
        yield 1

    same = {fingerprint([numbers()], reduce=by_name) for _ in range(2)}
    assert len(same) == 1
    assert fingerprint([(x for x in ())], reduce=by_name) not in same
