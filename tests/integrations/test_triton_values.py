"""A Triton kernel is keyed by each value that it reads, however it gets there."""

import pytest

from kernelcache.store.disk import Store
from tests.integrations.programs import Site, program
from tests.support import write

pytestmark = [pytest.mark.slow, pytest.mark.oldest, pytest.mark.needs("triton")]

TUNING = """
import dataclasses, os, typing
import triton, triton.language as tl

USED, SPARE = int(os.environ["USED"]), int(os.environ["SPARE"])
LIMIT = tl.constexpr(USED)
TABLE = (0, USED)
class Limits: used, spare = USED, SPARE
class Pair(typing.NamedTuple): first: int

@dataclasses.dataclass(frozen=True)
class Quiet:
    value_: int = dataclasses.field(repr=False)

@triton.jit
def old(): return 1111
@triton.jit
def new(): return 2222
@triton.jit
def reads(): return Limits_.value.used + tl.full((), 0, tl.int32)
@triton.jit
def with_default(x: tl.constexpr = USED): return x
@triton.constexpr_function
def worked_out(): return USED
@triton.constexpr_function
def from_variable(): return int(os.environ["USED"])
@triton.constexpr_function
def imports():
    import tuning
    return tuning.USED

Limits_, PAIR = tl.constexpr(Limits), Pair(USED)
CHOSEN = old if USED == 1111 else new
WRAPPED = tl.constexpr(CHOSEN)
"""
# What each kernel stores, and its constexpr argument.
KERNELS = {
    "attribute": ("tuning.LIMIT", None),
    "plain_attribute": ("tuning.USED", None),
    "class_attribute": ("tuning.Limits.used", None),
    "subscript": ("tuning.TABLE[1]", None),
    "by_getattr": ("getattr(tuning, 'LIMIT')", None),
    "named_tuple": ("tuning.PAIR.first", None),
    "unprinted": ("QUIET.value.value_", None),
    "closure": ("enclosed.value.used", None),
    "dtype": ("1111 * (DTYPE.primitive_bitwidth // 16)", None),
    "builtin": ("pick(1111, 2222)", None),
    "callee": ("tuning.reads()", None),
    "callee_by_getattr": ("getattr(tuning, 'CHOSEN')()", None),
    "callee_in_constexpr": ("tuning.WRAPPED()", None),
    "callee_default": ("tuning.with_default()", None),
    "callee_as_argument": ("A()", "tuning.reads"),
    "object_as_argument": ("A.value_", "tuning.Quiet(tuning.USED)"),
    "constexpr_function": ("tuning.worked_out()", None),
    "variable": ("tuning.from_variable()", None),
    "inner_import": ("tuning.imports()", None),
    "gluon_kernel": ("tuning.LIMIT", None),
    "covered": ("LIMIT + tl.cdiv(0, 1) + tuning.CHOSEN() * tl.float32.is_int()", "(tl.int8, 'a')"),
}
HEAD = """
import re
sys.modules["torch"] = None
import triton, triton.language as tl, tuning
from triton.backends.compiler import GPUTarget
from triton.experimental import gluon
from triton.experimental.gluon import _runtime, language as gl
from tuning import LIMIT

QUIET = tl.constexpr(tuning.Quiet(tuning.USED))
DTYPE, pick = (tl.int16, tl.minimum) if tuning.USED == 1111 else (tl.int32, tl.maximum)
value = tuning.SPARE  # The kernels' local hides it.
hits, results = [], {}
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)

def build(kernel, argument=None):
    kind = _runtime.GluonASTSource if kernel.is_gluon() else triton.compiler.ASTSource
    source = kind(kernel, {"out": "*i32", "A": "constexpr"}, {"A": argument})
    ptx = triton.compile(source, target=GPUTarget("cuda", 80, 32)).asm["ptx"]
    results[kernel.__name__] = [hits[-1], *set(re.findall(r"\\b(1111|2222)\\b", ptx))]
"""
KERNEL = """
def make(enclosed):
    @{jit}.jit
    def {name}(out, A: {tl}.constexpr):
        value = {value}
        {tl}.store(out, value)
    return {name}
build(make(tuning.Limits_), {argument})
"""


def script_of(folder, names, more=""):
    write(folder / "tuning.py", TUNING)
    code = HEAD + more
    for name in names:
        jit, tl = ("gluon", "gl") if name == "gluon_kernel" else ("triton", "tl")
        value, argument = KERNELS[name]
        code += KERNEL.format(name=name, value=value, argument=argument, jit=jit, tl=tl)
    return program(folder, code + "report(**results)")


def test_a_kernel_misses_when_a_value_that_it_reads_changes(tmp_path):
    site, script = Site(tmp_path / "site"), script_of(tmp_path, KERNELS)
    assert site.run(script, USED=1111, SPARE=1) == {name: [False, "1111"] for name in KERNELS}
    assert site.run(script, USED=1111, SPARE=2) == {name: [True, "1111"] for name in KERNELS}
    site.variables |= {"USED": 2222, "SPARE": 2}
    assert "tuning.LIMIT in attribute: 1111 became 2222" in site.fail(script)
    assert site.run(script) == {name: [False, "2222"] for name in KERNELS}
    records = [file.record for file in Store(site.root).scan()]
    assert {record.name for record in records if len(record.parts) == 2} == {"covered"}


def test_a_value_that_changes_while_the_program_runs_spoils_no_entry(tmp_path):
    more = """
@triton.jit
def constant(out, A: tl.constexpr): tl.store(out, LIMIT)
@triton.jit
def callee(out, A: tl.constexpr): tl.store(out, tuning.CHOSEN())

if "change" in sys.argv:
    build(constant), build(callee)
    LIMIT, tuning.CHOSEN = tl.constexpr(2222), tuning.new
build(constant, 1), build(callee, 1)
"""
    site, script = Site(tmp_path / "site", USED=1111, SPARE=1), script_of(tmp_path, [], more)
    assert site.run(script, "change") == {name: [False, "2222"] for name in ("constant", "callee")}
    assert site.run(script) == {name: [False, "1111"] for name in ("constant", "callee")}


def test_what_cannot_be_keyed_is_stored_nowhere(tmp_path):
    more = "tuning.TABLE += ((x for x in ()),)\n"
    site = Site(tmp_path / "site", USED=1111, SPARE=1)
    script = script_of(tmp_path, ["subscript"], more)
    assert site.run(script) == {"subscript": [False, "1111"]}
    assert "tuning.TABLE in subscript" in site.log
    assert "holds a generator" in site.fail(script)
    assert site.entries() == []
    assert not (site.home / ".triton").exists()
